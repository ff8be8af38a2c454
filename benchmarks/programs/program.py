"""One program of the suite, and what its definitions share."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from tvm import te, tirx

Expr: TypeAlias = Any
Size: TypeAlias = Callable[[int], int]
"""A definition applies it to each of its free sizes."""


@dataclass(frozen=True)
class Program:
    definition: Sequence[te.Tensor]
    """The inputs, and then the one output."""
    function: Callable[..., torch.Tensor]
    """The same, as a user of PyTorch would write it."""
    inputs: Sequence[torch.Tensor]
    decided_by_data: bool = False
    """Whether its work depends on its inputs, so that a tuner must be given them."""

    def expected(self) -> torch.Tensor:
        """PyTorch's output, computed in float64."""
        return self.function(*(x.double() if x.is_floating_point() else x for x in self.inputs))


def shrunk(size: int) -> int:
    """Small enough for a GPU's emulator, and a multiple of 4."""
    return size if size <= 16 else 4 * round(math.sqrt(size) / 2)


def dense(definition: Sequence[te.Tensor], function: Callable[..., torch.Tensor]) -> Program:
    """One that takes any floats."""
    return Program(definition, function, [torch.randn(shape_of(each)) for each in definition[:-1]])


def shape_of(tensor: te.Tensor) -> list[int]:
    return [int(size) for size in tensor.shape]


def placeholders(*shapes: Sequence[int], size: Size = int) -> list[te.Tensor]:
    return [te.placeholder([*map(size, x)], name=f"input{n}") for n, x in enumerate(shapes)]


def summed(shape: Sequence[int], lengths: Sequence[int], term: Callable[..., Expr]) -> te.Tensor:
    """`term` takes the output's indices, and then those of the sum."""
    axes = [te.reduce_axis((0, length), f"k{number}") for number, length in enumerate(lengths)]
    return te.compute(shape, lambda *index: te.sum(term(*index, *axes), axes), "sum")


def mapped(function: Callable[..., Expr], *tensors: te.Tensor) -> te.Tensor:
    return te.compute(tensors[0].shape, lambda *i: function(*(t(*i) for t in tensors)), "map")


def einsum(formula: str, *operands: te.Tensor) -> te.Tensor:
    """As one sum, whatever order of products would be cheapest."""
    given, result = formula.split("->")
    labels = given.split(",")
    pairs = zip(labels, map(shape_of, operands), strict=True)
    sizes = {label: n for each, shape in pairs for label, n in zip(each, shape, strict=True)}
    terms = [label for label in sizes if label not in result]

    def term(*index: Expr) -> Expr:
        at, product = dict(zip([*result, *terms], index, strict=True)), tirx.const(1.0)
        for each, operand in zip(labels, operands, strict=True):
            product = product * operand(*(at[label] for label in each))
        return product

    return summed([sizes[label] for label in result], [sizes[label] for label in terms], term)
