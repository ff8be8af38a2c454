"""A PyTorch model, run eagerly on arrays: what its network is compared with."""

import contextlib
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch.utils import _pytree as pytree

from harl.core.dtypes import Array
from harl.core.errors import HarlError, brief
from harl.graph.importers.pytorch.caches import flattened
from harl.graph.importers.pytorch.dynamic_shapes import Arguments
from harl.graph.importers.pytorch.parameters import tensors_in
from harl.graph.importers.pytorch.precision import exactly
from harl.graph.importers.pytorch.state import requiring_unchanged
from harl.graph.importers.pytorch.symbols import memory_order, traced_at
from harl.runtime import arrays


class _FailureError(HarlError):
    """The original raises on some inputs."""


@dataclass(frozen=True)
class Original:
    module: torch.nn.Module
    arguments: Arguments

    def returned(self, inputs: Sequence[Array], names: Sequence[str]) -> object:
        """It raises if the model changes a buffer, or one of the inputs, which have these names."""

        def watched(arguments: Arguments) -> object:
            given = dict(zip(names, tensors_in(arguments), strict=True))
            with requiring_unchanged(dict(self.module.named_buffers()) | given):
                return self._called(arguments)

        with for_inference(), exactly():
            returned = watched(arguments := self._given(inputs))
            # `contiguous` and `reshape` return their input only where that is contiguous.
            if not all(each.is_contiguous() for each in tensors_in(arguments)):
                with contextlib.suppress(_FailureError):
                    watched(pytree.tree_map_only(torch.Tensor, torch.Tensor.contiguous, arguments))
            return returned

    def prepared(self, inputs: Sequence[Array]) -> Callable[[], object]:
        return partial(self._called, self._given(inputs))

    def __call__(self, inputs: Sequence[Array]) -> list[Array]:
        with for_inference(), exactly():
            returned = self.prepared(inputs)()
        return [arrays.to_numpy(each, "An output") for each in tensors_in(returned)]

    def _given(self, inputs: Sequence[Array]) -> Arguments:
        left = iter(inputs)
        given: Arguments = pytree.tree_map_only(
            torch.Tensor, lambda like: laid_out(like, next(left)), self.arguments
        )
        return given

    def _called(self, arguments: Arguments) -> object:
        try:
            with torch.no_grad():
                return flattened(self.module(*arguments[0], **arguments[1]))
        except Exception as error:
            raise _FailureError(f"The model fails on these inputs: {brief(error)}") from error


def laid_out(like: torch.Tensor, array: Array) -> torch.Tensor:
    """A copy with the example's strides, on which a traced view may count."""
    if tuple(map(traced_at, like.shape)) == array.shape:
        meta = torch.empty_strided(array.shape, list(map(traced_at, like.stride())), device="meta")
        copy = torch.empty_strided(array.shape, torch.empty_like(meta).stride(), dtype=like.dtype)
    else:
        copy = torch.empty_permuted(array.shape, memory_order(like), dtype=like.dtype)
    return copy.copy_(arrays.to_torch(array)).to(like.device)


@contextlib.contextmanager
def for_inference() -> Iterator[None]:
    """PyTorch warns itself of its own deprecations while it exports."""
    with torch.inference_mode(False), torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        yield
