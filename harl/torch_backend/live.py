"""A network on a CPU whose kernels read weights and update caches where PyTorch keeps them."""

import threading
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from harl.core.dtypes import Array
from harl.core.errors import HarlError
from harl.runtime.executor import CpuNetwork
from harl.runtime.network import Network
from harl.runtime.signature import sizes_of
from harl.runtime.torch_call import borrowing


class LiveNetwork(CpuNetwork):
    """Of a network whose last `count` inputs are weights.

    A model has hundreds, so they are spared what a call does to its other inputs, which costs
    microseconds for each. The executor still checks their shapes.

    `updates` gives, by an output's number, the input that it replaces and may be written over.
    """

    def __init__(self, network: CpuNetwork, count: int, updates: Mapping[int, int]) -> None:
        executor, inputs = network._executor, network._signature.inputs
        first, self._updates = len(inputs) - count, updates
        super().__init__(lambda: executor, replace(network._signature, inputs=inputs[:first]))
        self._declared, self._of_this_call = inputs[first:], threading.local()
        self._last_dtypes: object = None

    def with_weights(self, inputs: Sequence[torch.Tensor], weights: Sequence[torch.Tensor]) -> Any:
        if (dtypes := [each.is_cpu and each.dtype for each in weights]) != self._last_dtypes:
            if not all(dtypes):
                raise HarlError("A weight has left the CPU.")
            sizes_of(self._declared, weights)
            self._last_dtypes = dtypes
        self._of_this_call.weights = [each.contiguous() for each in weights]
        over = _writable(self._updates, inputs) if self._updates else {}
        self._of_this_call.over = over
        try:
            borrowing()()
            found = Network._outputs(self, inputs)
        finally:
            self._of_this_call.weights = None
        if not over:
            return found
        # PyTorch copies each result to its input, unless that is the same tensor.
        outputs = enumerate(found if isinstance(found, tuple) else [found])
        return tuple(inputs[over[n]] if n in over else each for n, each in outputs)

    def _run(self, inputs: Sequence[Array]) -> list[Array]:
        weights = self._of_this_call.weights
        places = [each.data_ptr() for each in weights], [each.shape for each in weights]
        return self._restored(self._executor.run(inputs, *places, over=self._of_this_call.over))


def _writable(updates: Mapping[int, int], inputs: Sequence[torch.Tensor]) -> dict[int, int]:
    """Those whose inputs are dense and real, and share their memory with no other."""
    places = [each.untyped_storage().data_ptr() for each in inputs]
    counts = Counter(places)
    return {
        output: n
        for output, n in updates.items()
        if inputs[n].is_contiguous() and counts[places[n]] == 1
        if not (inputs[n].is_complex() or inputs[n].is_neg())
    }
