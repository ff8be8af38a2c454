"""What a compiled network of either form does round its kernels. It needs NumPy alone."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from harl.core.dtypes import Array, is_narrow, restored
from harl.core.errors import HarlError
from harl.runtime import arrays
from harl.runtime.gradients import require_untracked
from harl.runtime.outputs import with_names
from harl.runtime.parameters import bound, one_for_each
from harl.runtime.signature import Input, Output, Signature, sizes_of
from harl.sizes.ranges import Ranges


class Network:
    """A compiled network, with its weights. Threads may call it at the same time."""

    def __init__(self, signature: Signature, threads: int | None) -> None:
        self._signature, self._threads = signature, threads
        self._last_kinds: object = None
        self._direct: Callable[[Sequence[Any]], list[Any] | None] | None = None
        """A quicker call, for the inputs that it takes. It gives None for others."""
        # A small network's call takes a few microseconds, so all that can be is settled here.
        inputs, outputs = signature.inputs, signature.outputs or ()
        self._by_position = len(inputs) if signature.parameters is None else None
        self._labels = [f"The input for {each.name}" for each in inputs]
        self._lookups = [(n, each) for n, each in enumerate(inputs) if each.rows is not None]
        self._has_names = any(each.name is not None for each in outputs)
        self._is_plain = signature.outputs is not None and not any(
            "complex" in each.dtype or is_narrow(each.dtype) for each in (*inputs, *outputs)
        )
        """Whether its kernels take and give the caller's own types."""

    def __call__(self, *inputs: object, **named: object) -> Any:
        """Torch tensors give torch tensors, TVM's give TVM's, and others give NumPy arrays.

        One output comes bare, and several as a tuple that also has them under their names.
        """
        is_direct = not named and len(inputs) == self._by_position
        return self._called(inputs if is_direct else self._in_order(inputs, named))

    @property
    def inputs(self) -> list[Input]:
        """Each has a `name`, a `shape` and a `dtype`. A size that varies prints as its name."""
        return [replace(each, shape=list(each.shape)) for each in self._signature.inputs]

    @property
    def outputs(self) -> list[Output]:
        """Each has a `dtype`, and the `name` that it answers to, or None."""
        return list(self._signature.outputs or ())

    @property
    def ranges(self) -> Ranges:
        """The two ends of each size that varies, by its name."""
        return dict(self._signature.ranges)

    def __deepcopy__(self, _memo: object = None) -> "Network":
        """Nothing in it can be changed."""
        return self

    __copy__ = __deepcopy__

    def _require_runnable(self) -> None:
        """It raises if this machine can't run it."""
        raise NotImplementedError

    def _run(self, inputs: Sequence[Array]) -> list[Array]:
        raise NotImplementedError

    def _called(self, values: Sequence[Any]) -> Any:
        """With a value for each input."""
        if self._direct and (outputs := self._direct(values)):
            return self._named(outputs)
        require_untracked(values, self._signature)
        return self._outputs(values)

    def _outputs(self, values: Sequence[Any]) -> Any:
        self._require_fit(given := list(map(arrays.to_numpy, values, self._labels)))
        for number, wanted in self._lookups:
            _require_rows(wanted, given[number])
        outputs: list[Any] = self._run(given)
        for like in values:
            if arrays.is_torch(like) or arrays.is_tvm(like):
                outputs = [arrays.like(like, each) for each in outputs]
                break
        return self._named(outputs)

    def _named(self, outputs: Sequence[Any]) -> Any:
        is_bare = len(outputs) == 1 and not self._has_names
        return outputs[0] if is_bare else with_names(outputs, self._signature.outputs)

    def _require_fit(self, values: Sequence[Any]) -> None:
        if (kinds := [(each.shape, each.dtype) for each in values]) != self._last_kinds:
            sizes_of(self._signature.inputs, values)
            self._last_kinds = kinds

    def _restored(self, outputs: list[Array]) -> list[Array]:
        if self._is_plain or (declared := self._signature.outputs) is None:
            return outputs
        return [restored(x, each.dtype) for x, each in zip(outputs, declared, strict=True)]

    def _in_order(self, inputs: Sequence[object], named: dict[str, object]) -> list[object]:
        declared, parameters = self._signature.inputs, self._signature.parameters
        names = [each.name for each in declared]
        return bound(parameters or one_for_each(names), names, inputs, named)


def _require_rows(wanted: Input, array: Array) -> None:
    if not 0 <= array.min() <= array.max() < (wanted.rows or 0):
        raise HarlError(
            f"{wanted.name} holds values from {array.min()} to {array.max()}, and looks up a "
            f"table of {wanted.rows} rows."
        )
