"""What the original raises an error for, such as an index out of range, is checked at run time."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass

from harl.graph.ops.primitives import Reduce
from harl.graph.ops.tensor import Tensor, UnsupportedError, current_origin, node


@dataclass(frozen=True)
class Check:
    failed: Tensor
    """One int32, which is not zero if the call must end in an error."""
    message: str


_CHECKS: ContextVar[list[Check]] = ContextVar("checks")
_TAKEN: ContextVar[Tensor | None] = ContextVar("taken", default=None)


@contextlib.contextmanager
def collected() -> Iterator[list[Check]]:
    checks: list[Check] = []
    token = _CHECKS.set(checks)
    try:
        yield checks
    finally:
        _CHECKS.reset(token)


@contextlib.contextmanager
def only_if(condition: Tensor) -> Iterator[None]:
    """Both sides of a branch are computed, and only the side that is taken may fail."""
    outer, condition = _TAKEN.get(), condition.reshape(())
    token = _TAKEN.set(condition if outer is None else outer & condition)
    try:
        yield
    finally:
        _TAKEN.reset(token)


def forbid(fault: Tensor, message: str) -> None:
    """No element of `fault` may be true. The message goes on from the operator's name."""
    if not fault.size or (fault.value is not None and not fault.value.any()):
        return
    if (taken := _TAKEN.get()) is not None:
        fault = fault & taken
    if fault.value is not None:
        raise UnsupportedError(message)
    flags = fault.astype("int32")
    if axes := tuple(axis for axis, size in enumerate(flags.shape) if size != 1):
        flags = node(Reduce("maximum", axes), [flags], [1] * flags.rank, "int32")
    _CHECKS.get().append(Check(flags.reshape((1,)), f"{current_origin()} {message}."))
