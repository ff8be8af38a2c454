"""What every importer returns: a model as a graph, with a way to run its original."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from harl.core.dtypes import Array, carried, is_float, numpy_dtype
from harl.core.errors import HarlError
from harl.core.room import require_free
from harl.graph.graph import Graph
from harl.graph.ops.tensor import Origin, Tensor, evaluate, placeholder
from harl.runtime import arrays
from harl.runtime.parameters import Parameter
from harl.runtime.signature import Input, Output
from harl.sizes.ranges import Coverage, Sizes
from harl.sizes.shapes import around, ranges_of, shape_at

Examples = dict[str, object] | list[object] | None
Intermediate = tuple[Origin, Tensor, Array]
"""An operator of the model, its result in the graph, and its result in the original."""


@dataclass(frozen=True)
class Model:
    name: str
    graph: Graph
    inputs: list[Input]
    outputs: list[Output]
    example: list[Array]
    original: Callable[[Sequence[Array]], list[Array]]
    """It raises `HarlError` on inputs that the original doesn't accept."""
    intermediates: Callable[[Sequence[Array]], Iterable[Intermediate]]
    parameters: list[Parameter] | None = None
    """Those of `forward`. None if they are just the inputs."""
    specified: Callable[[Sequence[Array]], list[Array]] | None = None
    """What the format's own reference gives, where the original is another program."""
    fixed: frozenset[str] = frozenset()
    """The inputs that are weights or decide a shape, and so must keep the example's values."""
    library: tuple[str, Callable[[Sequence[Array]], Callable[[], object]]] | None = None
    """What users run it with, by name, and a way to make a call of that on some inputs."""
    coverage: Coverage | None = None
    """None unless its ranges are PyTorch's guess at what it will be given."""
    guards: Sequence[Tensor] = ()
    """Conditions on the sizes that vary. The network refuses the sizes at which one is false."""
    is_function: bool = False
    """Whether it is a plain function or a training pass, whose kernels are fused more."""

    def admitted(self, wanted: Iterable[Sizes]) -> list[Sizes]:
        """For each of these, the nearest sizes that pass the guards, if any are near."""
        ranges = ranges_of([each.shape for each in self.inputs])
        found = (next(filter(self._admits, around(each, ranges)), None) for each in wanted)
        return list({str(each): each for each in found if each is not None}.values())

    def _admits(self, sizes: Sizes) -> bool:
        empty = {t: np.broadcast_to(0, shape_at(t.shape, sizes)) for t in self.graph.inputs}
        values = evaluate(self.guards, empty)
        return all(values[each] for each in self.guards)


def in_order(examples: Examples, names: Sequence[str]) -> list[Array] | None:
    """The examples for inputs of these names, as arrays."""
    if examples is None:
        return None
    by_name = isinstance(examples, dict)
    if len(examples) != len(names) or (by_name and set(examples) != set(names)):
        given = ", ".join(map(str, examples)) if by_name else len(examples)
        raise HarlError(f"The model's inputs are {', '.join(names)}. The examples are {given}.")
    values = [examples[name] for name in names] if isinstance(examples, dict) else examples
    return [arrays.to_numpy(value, name) for name, value in zip(names, values, strict=True)]


def placeholder_for(wanted: Input, example: Array) -> Tensor:
    """In the type that carries it."""
    like = carried(example)
    return placeholder(wanted.name, [*wanted.shape, *like.shape[example.ndim :]], like.dtype.name)


def made_up(shape: Sequence[int], dtype: str) -> Array:
    """Integers are ones, which are valid as tokens, as masks and as divisors."""
    require_free(12 * math.prod(shape), f"An input of shape {tuple(shape)}")  # float64, and a cast.
    if not is_float(dtype):
        return np.ones(shape, numpy_dtype(dtype))
    return np.asarray(np.random.default_rng(0).standard_normal(shape)).astype(numpy_dtype(dtype))
