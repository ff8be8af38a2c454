"""Rewrites, each of which turns a program into another with the same results.

Those in `reductions`, `online`, `variance`, `winograd` and `precision` change how a result is
rounded, and say by how much.
"""

import functools
import re
from collections.abc import Collection
from typing import Annotated, TypeAlias

import msgspec

from harl.kernels.program import Program
from harl.kernels.rewrites import (
    axes,
    dilation,
    indices,
    inlining,
    matrices,
    online,
    precision,
    products,
    reductions,
    variance,
    winograd,
)

_NAMES = (
    r"^(keep|recompute|factor|split|rows|online|variance|flatten|im2col|matrices|pairs"
    r"|winograd[1-5](x[1-5]){0,2})\Z"
)
Rewrite: TypeAlias = Annotated[str, msgspec.Meta(pattern=_NAMES)]
"""The optional ones. Logs hold these names, so their meanings are fixed.

- `keep` inlines only what costs no extra work, and no reduction into another.
- `recompute` also inlines cheap stages that are read several times.
- `factor` multiplies the operands of a long product two at a time, and takes a window by rows.
- `split` gives each core a part of a reduction that has few results.
- `rows` takes a sum down a tensor's columns in blocks of rows.
- `online` takes a softmax's keys in blocks, and `variance` reads a long row only once.
- `flatten` makes one axis of a product's rows, and `im2col` also copies them into a matrix.
- `matrices` makes a matrix of each operand of a product, for a GPU's shared memory.
- `pairs` takes two products of `bfloat16` in a step, and subnormal numbers as zeros.
- `winograd4x4` and its like use Winograd's algorithm, with tiles of so many outputs.
"""
_EXTRA_WORK = {"keep": 0.0, "usual": 2.0, "recompute": 24.0}
"""The operations that inlining a stage may add, for each of its elements."""


def rewritten(
    program: Program,
    rewrites: Collection[Rewrite],
    cores: int,
    vector_bytes: int,
    *,
    on_gpu: bool = False,
) -> Program:
    """A GPU's `cores` are its multiprocessors."""
    policy = "keep" if "keep" in rewrites else "recompute" if "recompute" in rewrites else "usual"
    program = _with_wide_folds(program) if on_gpu else program
    if "online" in rewrites and (new := _online(program, on_gpu=on_gpu)):
        return new
    program = _in_one_pass(program) if "variance" in rewrites else program
    as_matrices = "matrices" in rewrites
    program = _inlined(program, policy, factor="factor" in rewrites, words=not as_matrices)
    if as_matrices:
        return matrices.as_matrices(program, flatten=True)
    if sizes := winograd_sizes(rewrites):
        return winograd.transformed_by(program, sizes, vector_bytes)
    if "flatten" in rewrites or "im2col" in rewrites:
        program = products.flattened(program, copies="im2col" in rewrites)
    elif "split" in rewrites:
        program = reductions.split(program, cores)
    elif "rows" in rewrites:
        program = reductions.in_row_blocks(program)
    has_pairs = "pairs" in rewrites and not on_gpu
    return products.in_words(program, products.OF_HALVES) if has_pairs else program


def winograd_sizes(rewrites: Collection[Rewrite]) -> winograd.Sizes:
    """Empty if none of these is Winograd's."""
    name = next((each for each in rewrites if each.startswith("winograd")), "")
    return tuple(map(int, re.findall(r"\d", name)))


def winograd_of(sizes: winograd.Sizes) -> Rewrite:
    return f"winograd{'x'.join(map(str, sizes))}"


@functools.lru_cache(maxsize=16)
def _normalised(program: Program) -> Program:
    program = reductions.separated(indices.affine(axes.squeezed(program)))
    return dilation.undilated(inlining.inlined(program, 0.0, nest=False))


_with_wide_folds = functools.lru_cache(maxsize=16)(precision.wide_folds)


def _online(program: Program, *, on_gpu: bool) -> Program | None:
    """None if it has no such softmax. No other rewrite follows, since its blocks must match."""
    old = _normalised(program)
    if (new := online.online(old, on_gpu=on_gpu)).stages == old.stages:
        return None
    return matrices.as_matrices(new, flatten=False) if on_gpu else new


@functools.lru_cache(maxsize=16)
def _in_one_pass(program: Program) -> Program:
    return program if (new := variance.in_one_pass(old := _normalised(program))) is old else new


@functools.lru_cache(maxsize=16)
def _inlined(program: Program, policy: str, *, factor: bool, words: bool) -> Program:
    program = _normalised(program)
    if factor:
        program = reductions.factored(reductions.separable(reductions.separable(program)))
    program = inlining.inlined(program, _EXTRA_WORK[policy], nest=policy != "keep")
    program = reductions.narrowed(axes.merged(axes.split(program)))
    return products.in_words(program, products.OF_BYTES) if words else program
