"""A network on a CPU whose kernels read its weights where PyTorch keeps them."""

import threading
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from harl.core.dtypes import Array
from harl.core.errors import HarlError
from harl.runtime.executor import CpuNetwork
from harl.runtime.signature import sizes_of


class LiveNetwork(CpuNetwork):
    """Of a network whose last `count` inputs are weights.

    A model has hundreds, so they are spared what a call does to its other inputs, which costs
    microseconds for each. The executor still checks their shapes.
    """

    def __init__(self, network: CpuNetwork, count: int) -> None:
        executor, inputs = network._executor, network._signature.inputs
        super().__init__(lambda: executor, replace(network._signature, inputs=inputs[:-count]))
        self._declared, self._of_this_call = inputs[-count:], threading.local()
        self._last_dtypes: object = None

    def with_weights(self, inputs: Sequence[object], weights: Sequence[torch.Tensor]) -> Any:
        if (dtypes := [each.is_cpu and each.dtype for each in weights]) != self._last_dtypes:
            if not all(dtypes):
                raise HarlError("A weight has left the CPU.")
            sizes_of(self._declared, weights)
            self._last_dtypes = dtypes
        self._of_this_call.weights = [each.contiguous() for each in weights]
        try:
            return self(*inputs)
        finally:
            self._of_this_call.weights = None

    def _run(self, inputs: Sequence[Array]) -> list[Array]:
        weights = self._of_this_call.weights
        places = [each.data_ptr() for each in weights], [each.shape for each in weights]
        return self._restored(self._executor.run(inputs, *places))
