"""The online softmax, after Milakov and Gimelshein (2018): its keys are taken a block at a time.

A sum of `exp(score - peak)` times anything needs the peak before its first term. Here each block
is taken relative to the highest score so far, and the sum is scaled down whenever that rises. So
only one block of scores need be held. A share below `exp(NEGLIGIBLE)` of that peak counts as zero,
and a block of such shares may be skipped.

On a GPU, a softmax of halves is computed in `float32`. If the sum's other factor and its result are
halves, the shares are rounded to that type, so that tensor cores can multiply them.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from dataclasses import replace

from harl.core.dtypes import HALVES
from harl.kernels.expr import (
    TRUE,
    Buffer,
    Expr,
    Reduction,
    Var,
    apply,
    axis,
    const,
    index,
    least,
    load,
    most,
    nodes,
    select,
    spare,
    substituted,
    transformed,
)
from harl.kernels.halves import narrow, rounded, unrounded, wide
from harl.kernels.maths import NEGLIGIBLE
from harl.kernels.program import Fold, Program, Stage, factors_of, folded, guarded, stage_of
from harl.kernels.rewrites.inlining import inlined_into, pruned
from harl.kernels.rewrites.precision import lifted
from harl.kernels.work import outermost, scatter_of

BLOCK = 96
"""The most keys in one. Their scores for a few vectors of queries fit the first cache."""
GPU_BLOCK = 64
"""The keys in each of a GPU's. Those past the last have no share."""
_DEEPEST = 4
"""The stages between a softmax's peak and the sum that uses its shares."""


def online(program: Program, *, on_gpu: bool = False) -> Program:
    stages, writers = list[Stage](), dict[Buffer, Stage]()
    for stage in program.stages:
        is_plain = stage.scan is None and not scatter_of(stage) and not stage.outputs[1:]
        has_sum = is_plain and outermost(stage.values)
        stages += (has_sum and _in_blocks(program, stage, writers, on_gpu)) or [stage]
        writers |= {stage.outputs[0]: stage} if is_plain and stages[-1] is stage else {}
    return pruned(replace(program, stages=tuple(stages)))


def _in_blocks(
    program: Program, stage: Stage, writers: Mapping[Buffer, Stage], on_gpu: bool
) -> list[Stage] | None:
    """The stage must have a sum of shares times values that differ along one of its axes."""

    def exact(each: Stage) -> Stage:
        return replace(each, values=tuple(lifted(each.values))) if on_gpu else each

    whole = stage
    peaks = {x: exact(each) for x, each in writers.items() if _peak(each.values[0], on_gpu)}
    tainted = set(peaks)
    for buffer, writer in writers.items():
        tainted |= {buffer} if any(each.value in tainted for each in writer.loads) else set()
    for _ in range(_DEEPEST):
        for buffer in dict.fromkeys(each.value for each in whole.loads):
            if buffer in tainted - peaks.keys():
                whole = inlined_into(writers[buffer], whole)
    whole = exact(whole)
    found = {_parts(x, peaks) for x in nodes(whole.values) if x.op == "exp"} - {None}
    if len({each and each[2] for each in found}) != 1 or (parts := found.pop()) is None:
        return None
    key, score, peak = parts
    rows = [each for each in stage.axes if each in score.free]
    if len(rows) == len(stage.axes) or program.typical(key.extent) <= BLOCK:
        return None
    for buffer in (x.value for x in Stage((), (), (score,)).loads if x.value in writers):
        if buffer not in tainted and program.readers[buffer.name] <= _users(program, tainted):
            score = inlined_into(writers[buffer], Stage((), (), (score,))).values[0]
    start = Reduction.of(unrounded(peaks[peak.value].values[0]).args[0]).starts[0]
    dtypes = {x.value.dtype for x in stage.loads} | {stage.outputs[0].dtype}
    half = min(dtypes.intersection(HALVES), default=None)
    is_rounded = half == stage.outputs[0].dtype or any(
        x.value in tainted and x.dtype == half for x in stage.loads
    )
    blocks = _Blocks(stage.name, rows, key, score, start, on_gpu, half if is_rounded else None)

    def change(node: Expr) -> Expr:
        if node.op != "result" or not (fold := Fold.of(old := Reduction.of(node.args[0]))):
            return node
        factors = _factors(fold.term)
        shares = [x for x in factors if (own := _parts(x, peaks)) and own[0] is old.axes[0]]
        is_plain = fold.op == "add" and fold.test is TRUE and old.extents == (key.extent,)
        if len(shares) != 1 or not is_plain:
            return node
        factors.remove(shares[0])
        inner = [each for each in factors if old.axes[0] in each.free]
        total = blocks.total(old.axes[0], inner)
        total = functools.reduce(Expr.__mul__, (x for x in factors if x not in inner), total)
        return total if old.starts[0] is const(0, total.dtype) else total + old.starts[0]

    new = whole.changed(change)
    return None if any(each.value in tainted for each in new.loads) else [*blocks.stages, new]


def _factors(term: Expr) -> list[Expr]:
    """A division by a softmax's total counts as a factor too."""
    parts = (x.args if x.op == "div" else (x,) for x in factors_of(term))
    return [x for first, *divisors in parts for x in (first, *(1 / each for each in divisors))]


def _users(program: Program, buffers: set[Buffer]) -> set[int]:
    return {n for n, each in enumerate(program.stages) if each.outputs[0] in buffers}


def _peak(value: Expr, of_halves: bool = True) -> tuple[Var, Expr] | None:
    """The axis and the term, if it is a plain maximum that starts from a finite number."""
    value = unrounded(value) if of_halves else value
    if value.op != "result" or value.dtype != "float32":
        return None
    fold, (start, *_) = Fold.of(each := Reduction.of(value.args[0])), each.starts
    if fold is None or fold.op != "max" or fold.test is not TRUE or each.axes[1:]:
        return None
    is_plain = start.op == "const" and math.isfinite(start.value)
    return (
        (each.axes[0], fold.term) if is_plain and each.extents == (each.axes[0].extent,) else None
    )


def _parts(share: Expr, peaks: Mapping[Buffer, Stage]) -> tuple[Var, Expr, Expr] | None:
    """Of `exp(score - peak)`: its key, its score, and the load of the peak over all keys."""
    if share.op != "exp" or share.args[0].op != "sub":
        return None
    score, peak = share.args[0].args[0], narrow(share.args[0].args[1])
    if peak.op != "load" or (writer := peaks.get(peak.value)) is None:
        return None
    step, term = _peak(writer.values[0]) or (Var("none"), TRUE)
    places = dict(zip(writer.axes, peak.args[1:], strict=True))
    for key in (each for each in score.free - peak.free if each.extent is step.extent):
        if substituted([term], places | {step: key})[0] is score:
            return key, score, peak
    return None


class _Blocks:
    """The stages of a softmax in blocks. On a GPU, its shares may be rounded to a `half`."""

    def __init__(
        self,
        name: str,
        rows: list[Var],
        key: Var,
        score: Expr,
        start: Expr,
        on_gpu: bool,
        half: str | None,
    ) -> None:
        keys, size, self._on_gpu = key.extent, GPU_BLOCK if on_gpu else BLOCK, on_gpu
        if keys.op == "const" and not on_gpu:
            size = 2 * math.ceil(keys.value / math.ceil(keys.value / BLOCK) / 2)
        block, step = axis("block", (keys + size - 1) // size), axis("key", size)
        self._block, self._size, self._keys = block, size, keys
        self.stages = list[Stage]()

        def new(suffix: str, axes: list[Var], value: Expr) -> Expr:
            self.stages.append(stage_of(f"{name}.{suffix}", axes, value))
            return load(self.stages[-1].outputs[0], axes)

        # The last block repeats the last key, which changes no peak, and is left out of the sums.
        (score,) = substituted([_sparing(score)], {key: least(block * size + step, keys - 1)})
        score = new("scores", [*rows, block, step], score)
        shape = tuple(each.extent for each in (*rows, block))
        peak, fade = (Buffer(f"{name}.{each}", "float32", shape) for each in ("peak", "fade"))
        counts = Buffer(f"{name}.counts", "bool", shape)
        before = select(block < 1, start, load(peak, [*rows, block - 1], block >= 1))
        # A NaN must not be passed over. An infinite peak makes NaNs too.
        highest = folded("max", [step], least(score, math.inf), start)
        after = most(highest, before)
        values = after, apply("share", before - after), ~(highest - before < NEGLIGIBLE)
        own = {each: axis(each.value, each.extent) for each in (*rows, block)}
        values = tuple(substituted(values, own))  # type: ignore[assignment]
        self.stages.append(Stage((peak, fade, counts), tuple(own.values()), values, own[block]))
        self._fade, self._counts = (load(each, [*rows, block]) for each in (fade, counts))
        share = apply("share", score - load(peak, [*rows, block]))
        zero, once = const(0, "float32"), axis("once", 1)
        lazy = Reduction(
            (once,), (self._count(index(1)),), (Var("x", "float32"),), (zero,), (share,)
        )
        if on_gpu:
            share = select(block * size + step < keys, share, zero)
            share = rounded(share, half) if half else share
        share = new("shares", [*rows, block, step], share if on_gpu else lazy.results()[0])
        self._step, self._share = step, wide(share)
        self._part = new("parts", [*rows, block], self._sum(self._share, zero))

    def total(self, key: Var, factors: list[Expr]) -> Expr:
        """Over all keys, of the shares times these."""
        total, block = Var("total", "float32"), axis("block", self._block.extent)
        places = {key: self._block * self._size + self._step}
        factors = substituted(factors, places)
        if self._on_gpu:
            factors = [select(places[key] < self._keys, x, 0) for x in guarded(factors)]
        term = functools.reduce(Expr.__mul__, factors, self._share)
        update = apply("fma", total, self._fade, self._part)
        update = self._sum(term, total * self._fade) if factors else update
        updates = tuple(substituted([update], {self._block: block}))
        zero = const(0, "float32")
        return Reduction((block,), (block.extent,), (total,), (zero,), updates).results()[0]

    def _count(self, steps: Expr) -> Expr:
        return spare(self._counts, steps)

    def _sum(self, term: Expr, start: Expr) -> Expr:
        step, total = axis("key", self._size), Var("total", "float32")
        left = self._size if self._on_gpu else self._keys - self._block * self._size
        count = self._count(least(index(self._size), left))
        updates = tuple(substituted([total + term], {self._step: step}))
        return Reduction((step,), (count,), (total,), (start,), updates).results()[0]


def _sparing(score: Expr) -> Expr:
    """Where a mask gives a constant, the product that it hides need not be computed."""
    if score.op != "select" or score.args[2].free or outermost([score.args[0]]):
        return score

    def change(node: Expr) -> Expr:
        if node.op != "reduce" or node not in outer:
            return node
        old = Reduction.of(node)
        extents = spare(score.args[0], old.extents[0]), *old.extents[1:]
        return old._replace(extents=extents).results()[0].args[0]

    outer = {each.results()[0].args[0] for each in outermost([score])}
    return select(score.args[0], transformed([score.args[1]], change)[0], score.args[2])
