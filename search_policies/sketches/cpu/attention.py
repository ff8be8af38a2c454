"""Attention in one kernel, with an online softmax, so that only a block of scores is ever held.

Each lane is a query. A softmax then needs no sum across lanes, and keys and values are read where
they lie, one number at a time.

jobs: batch, some vectors of queries
  turn the queries
  blocks of keys
    their scores, and the highest
    unless they are all negligible: their shares, and the values weighted by those
  turn the results back
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated, Literal

import msgspec
import numpy as np
import tvm
import tvm_ffi
from tvm import s_tir, tirx

from harl.core.attention import ATTENTION_KEY, Attention, AttentionKnob, Softmax, tile_rows
from harl.core.hardware import Hardware
from harl.core.sketch import Choice, Head, Ints, Realised, Sketch
from harl.core.trial import TraceJson
from harl.kernels.maths import NEGLIGIBLE
from harl.search_policies.sketches.code import (
    Code,
    Expr,
    Index,
    Indices,
    ceil,
    least,
    most,
    quotient,
)
from harl.search_policies.sketches.cpu.generated.transforms import transposed
from harl.search_policies.sketches.program import at, loads_of, place_of
from harl.tir import maths, traces
from harl.tir.blocks import Block, blocks_of, find

_VECTORS, _KEYS = (1, 2, 3, 4), (4, 8, 16, 32)
_LOWEST = float(np.finfo(np.float32).min)


class _Stored(msgspec.Struct, forbid_unknown_fields=True):
    """All that the kernel depends on beside its program."""

    version: Literal[1]
    form: Literal["attention"]
    lanes: Literal[4, 8, 16]
    registers: Literal[16, 32]
    cores: Annotated[int, msgspec.Meta(ge=1, le=2**16)]
    parallel: Literal[0, 1]
    vectors: Literal[1, 2, 3, 4]
    keys: Literal[4, 8, 16, 32]


@dataclass(frozen=True)
class _Program:
    """The axes of `product` and `scores` are the batch's, the query, the key and the depth."""

    func: tirx.PrimFunc
    product: Block
    scores: Block
    weighted: Block
    attended: Block

    @classmethod
    def of(cls, mod: tvm.IRModule) -> _Program | None:
        if ATTENTION_KEY not in (func := mod["main"]).attrs:
            return None
        blocks = {block.name: block for block in blocks_of(mod)}
        return cls(func, *map(blocks.__getitem__, ("product", "scores", "weighted", "attended")))

    @property
    def places(self) -> list[int]:
        """The axis of `weighted` for each of the scores', then for a value's elements."""
        shares, axes = loads_of(self.weighted)[0], self.weighted.axes
        found = [next(n for n, a in enumerate(axes) if a.var.same_as(i)) for i in shares.indices]
        return [*found, next(n for n in range(len(axes)) if n not in found)]

    def sizes(self, block_sizes: Callable[[Block], Indices]) -> list[Index]:
        """The batch's, then of queries, keys, a query's depth and a value's width."""
        return [*block_sizes(self.product), block_sizes(self.weighted)[self.places[-1]]]

    def factor(self, index: Indices, *, of_query: bool) -> Expr:
        query = self.product.axes[-3].var
        loads = sorted(
            loads_of(self.product), key=lambda x: any(map(query.same_as, find(x.indices, tirx.Var)))
        )
        return at(self.product, loads[of_query], dict(enumerate(index)))

    def score(self, index: Indices, total: Expr) -> Expr:
        value = at(self.scores, self.scores.node.body.value, dict(enumerate(index)))
        sums = self.product.node.body.buffer
        swap = tvm.ir.TensorLoad, lambda load: total if load.source.same_as(sums) else load
        return tvm_ffi.structural_map(value, swap)

    def value(self, index: Indices) -> Expr:
        axes = dict(zip(self.places, index, strict=True))
        return at(self.weighted, loads_of(self.weighted)[1], axes)


class _Job:
    """Some vectors of queries, of one product of the batch."""

    def __init__(
        self,
        code: Code,
        program: _Program,
        stored: _Stored,
        batch: Indices,
        first: Index,
        count: int,
    ) -> None:
        self._code, self._program, self._batch, self._lanes = code, program, batch, stored.lanes
        *_, self._queries, self._keys, self._depth, self._width = program.sizes(lambda b: b.limits)
        self._first, self._count, self._rows = first, count, tile_rows(count, stored.registers)
        self._block, wide = self._rows * stored.keys, count * stored.lanes
        self._turned, self._scores, self._sums, self._state = (
            code.buffer(
                name,
                [rows, wide],
                "float32",
                "local" if isinstance(rows, int) and rows <= 512 else "",
            )
            for name, rows in zip(
                ("queries", "scores", "sums", "state"),
                (self._depth, self._block, self._width, 4),
                strict=True,
            )
        )

    def write(self) -> None:
        code, (peak, total) = self._code, range(2)
        self._take_queries()
        for (row,) in code.grid([self._width]):
            self._set(self._sums, row, lambda _: _float(0))
        self._set(self._state, peak, lambda _: _float(_LOWEST))
        self._set(self._state, total, lambda _: _float(0))
        for block in code.loop(ceil(self._keys, self._block)):
            start = block * self._block
            count = code.opaque(least(self._keys - start, self._block))
            self._multiply_keys(start, count)
            with code.only_if([self._finish_scores(start, count) > _float(NEGLIGIBLE)]):
                self._share(count)
                self._weigh(start, count)
        self._give_results()

    def _set(self, buffer: tirx.Buffer, row: Index, value: Callable[[Index], Expr]) -> None:
        for vector in self._code.unrolled(self._count):
            for lane in self._code.lanes(self._lanes):
                column = vector * self._lanes + lane
                self._code.store(buffer, [row, column], value(column))

    def _start(self, vector: Index) -> Index:
        """The last vector overlaps the one before."""
        start = least((self._first + vector) * self._lanes, self._queries - self._lanes)
        return self._code.opaque(most(start, 0))

    def _query(self, start: Index, lane: Index) -> Index:
        few = self._program.product.variables.fewest(self._queries) < self._lanes
        return least(start + lane, self._queries - 1) if few else start + lane

    def _squares(self, size: Index) -> Iterator[tuple[Index, Index, Index, bool]]:
        """A vector of queries, its first, a first element of theirs, and whether a square fits."""
        code, lanes = self._code, self._lanes
        fits = isinstance(size, int) and size >= lanes
        for vector in code.loop(self._count):
            start = self._start(vector)
            for step in code.loop(ceil(size, lanes) if fits else size):
                yield (
                    vector,
                    start,
                    code.opaque(least(step * lanes, size - lanes)) if fits else step,
                    fits,
                )

    def _square(self, read: Callable[[Index, Index], Expr]) -> tirx.Buffer:
        """Element `[i, j]` is `read(j, i)`."""
        code, lanes, whole = self._code, self._lanes, tirx.Ramp(0, 1, self._lanes)
        given, turned = (
            code.buffer("square", [lanes, lanes], "float32", "local") for _ in range(2)
        )
        for row in code.unrolled(lanes):
            for lane in code.lanes(lanes):
                code.store(given, [row, lane], read(row, lane))
        for row, value in enumerate(transposed(code, [given[row, whole] for row in range(lanes)])):
            code.store(turned, [row, whole], value)
        return turned

    def _take_queries(self) -> None:
        code, lanes = self._code, self._lanes
        for vector, start, first, fits in self._squares(self._depth):

            def read(lane: Index, step: Index, start: Index = start, first: Index = first) -> Expr:
                index = [*self._batch, self._query(start, lane), 0, first + step]
                return self._program.factor(index, of_query=True)

            square = self._square(read) if fits else None
            for step in code.unrolled(lanes if fits else 1):
                for lane in code.lanes(lanes) if fits else code.loop(lanes):
                    value = read(lane, 0) if square is None else square[step, lane]
                    code.store(self._turned, [first + step, vector * lanes + lane], value)

    def _tile(
        self,
        rows: int,
        steps: Index,
        start: Callable[[Index, Index], Expr],
        term: Callable[[Index, Index, Index], Expr],
        result: tuple[tirx.Buffer, Index],
    ) -> None:
        """`start` takes a row and a column, and `term` also a step. `result` has the first row."""
        code, lanes = self._code, self._lanes
        sums = [code.buffer("tile", [rows, lanes], "float32") for _ in range(self._count)]

        def places() -> Iterator[tuple[tirx.Buffer, Index, Index, Index]]:
            for row in code.unrolled(rows):
                for vector, each in enumerate(sums):
                    for lane in code.lanes(lanes):
                        yield each, row, lane, vector * lanes + lane

        for each, row, lane, column in places():
            code.store(each, [row, lane], start(row, column))
        for step in code.loop(steps):
            for each, row, lane, column in places():
                code.store(each, [row, lane], each[row, lane] + term(row, column, step))
        for each, row, lane, column in places():
            code.store(result[0], [result[1] + row, column], each[row, lane])

    def _multiply_keys(self, start: Index, count: Index) -> None:
        """Past the last key, that is taken again."""
        for tile in self._code.loop(ceil(count, self._rows)):
            first = tile * self._rows

            def term(row: Index, column: Index, step: Index, first: Index = first) -> Expr:
                index = [*self._batch, 0, least(start + first + row, self._keys - 1), step]
                return self._program.factor(index, of_query=False) * self._turned[step, column]

            self._tile(self._rows, self._depth, lambda *_: _float(0), term, (self._scores, first))

    def _finish_scores(self, start: Index, count: Index) -> Expr:
        """It gives how far the block's highest score lies above the peak, in any lane."""
        code, lanes, scores, state = self._code, self._lanes, self._scores, self._state
        highest, starts = code.buffer("highest", [1, self._count * lanes], "float32"), []
        self._set(highest, 0, lambda _: _float(_LOWEST))
        starts = [self._start(vector) for vector in range(self._count)]
        for key in code.loop(count):
            for vector, first in enumerate(starts):
                for lane in code.lanes(lanes):
                    column = vector * lanes + lane
                    index = [*self._batch, self._query(first, lane), start + key]
                    code.store(
                        scores, [key, column], self._program.score(index, scores[key, column])
                    )
            # A NaN must not be passed over, and an infinite peak makes NaNs too.
            self._set(
                highest,
                0,
                lambda n, key=key: tirx.Select(  # type: ignore[misc]
                    tirx.isnan(scores[key, n]),
                    _float(math.inf),
                    tirx.max(highest[0, n], scores[key, n]),
                ),
            )
        self._set(state, 2, lambda n: tirx.max(highest[0, n], state[0, n]))
        gaps = [
            highest[0, tirx.Ramp(n * lanes, 1, lanes)] - state[0, tirx.Ramp(n * lanes, 1, lanes)]
            for n in range(self._count)
        ]
        gap = gaps[0]
        for other in gaps[1:]:
            gap = tirx.max(gap, other)
        return code.folded(code.bind(gap), lanes, tirx.max)

    def _share(self, count: Index) -> None:
        """The state's rows are the peak, the total, the new peak, and what the old shares lose."""
        code, scores, state = self._code, self._scores, self._state
        total = code.buffer("total", [1, self._count * self._lanes], "float32")
        self._set(state, 3, lambda n: maths.exp_up_to_one(state[0, n] - state[2, n]))
        self._set(state, 0, lambda n: state[2, n])
        self._set(total, 0, lambda _: _float(0))
        for key in code.loop(count):
            self._set(scores, key, lambda n, k=key: maths.exp_up_to_one(scores[k, n] - state[0, n]))  # type: ignore[misc]
            self._set(total, 0, lambda n, k=key: total[0, n] + scores[k, n])  # type: ignore[misc]
        self._set(state, 1, lambda n: state[1, n] * state[3, n] + total[0, n])

    def _weigh(self, start: Index, count: Index) -> None:
        code, width = self._code, self._width
        fixed = width if isinstance(width, int) else 0
        whole, rest = divmod(fixed, rows := self._rows if fixed else 1)
        if 0 < rest < rows // 2 + 1 and whole:  # Two lower tiles are quicker than one very low.
            whole, rest = whole - 1, rest + rows
        tails = [(rest + 1) // 2, rest // 2] if rest > rows else [rest] * bool(rest)

        def tile(first: Index, height: int) -> None:
            def term(row: Index, column: Index, key: Index) -> Expr:
                value = self._program.value([*self._batch, 0, start + key, first + row])
                return value * self._scores[key, column]

            def kept(row: Index, column: Index) -> Expr:
                return self._sums[first + row, column] * self._state[3, column]

            self._tile(height, count, kept, term, (self._sums, first))

        for number in code.loop(whole if fixed else width):
            tile(number * rows, rows)
        if len(set(tails)) == 1:
            for number in code.loop(len(tails)):
                tile(whole * rows + number * tails[0], tails[0])
        for number, height in enumerate(tails) if len(set(tails)) > 1 else ():
            tile(whole * rows + number * tails[0], height)

    def _give_results(self) -> None:
        code, lanes, program, state = self._code, self._lanes, self._program, self._state
        output, mode = program.attended, Softmax(int(program.func.attrs[ATTENTION_KEY]))
        self._set(state, 3, lambda n: _float(1) / state[1, n])
        for vector, start, first, fits in self._squares(self._width):

            def read(step: Index, lane: Index, at: tuple[Index, Index] = (first, vector)) -> Expr:
                column = at[1] * lanes + lane
                scaled = self._sums[at[0] + step, column] * state[3, column]
                return normalised(mode, scaled, state[1, column])

            square = self._square(read) if fits else None
            for lane in code.loop(lanes):
                for step in code.lanes(lanes if fits else 1):
                    index = [*self._batch, self._query(start, lane), 0, first + step]
                    place = place_of(output, dict(zip(program.places, index, strict=True)))
                    value = read(0, lane) if square is None else square[lane, step]
                    code.store(output.node.body.buffer, place, value)


def normalised(mode: Softmax, scaled: Expr, total: Expr) -> Expr:
    """A weighted sum over its total of shares, which is at least 1 unless it is 0 or a NaN."""
    if mode is not Softmax.PLAIN:
        scaled = tirx.Select(total < _float(0.5), _float(0), scaled)
    return tirx.Select(tirx.isnan(total), _float(0), scaled) if mode is Softmax.CLEANED else scaled


def _float(value: float) -> Expr:
    return tirx.const(value, "float32")


def _schedule(program: _Program, stored: _Stored) -> s_tir.Schedule:
    """The vectors that fill no job are each a job of their own."""
    code, (*batch, queries, _, _, _) = Code(), program.sizes(lambda block: block.limits)
    vectors, parts = ceil(queries, stored.lanes), stored.cores if stored.parallel else 1
    whole, rest = quotient(vectors, stored.vectors), vectors % stored.vectors
    for part in code.parallel(parts):
        jobs = code.opaque(whole + rest)
        for (job,) in code.over(code.share(part, parts, math.prod(batch) * jobs)):
            *index, number = code.split(job, [*batch, jobs])
            known = not whole if isinstance(whole, int) and not (whole and rest) else None
            wide = True if stored.vectors == 1 else number < whole if known is None else not known
            for is_wide in code.either(wide):
                first = (
                    number * stored.vectors if is_wide else whole * (stored.vectors - 1) + number
                )
                _Job(code, program, stored, index, first, stored.vectors if is_wide else 1).write()
    return traces.generated(code.module(program.func), stored)


class AttentionSketch:
    """Implements `HostSketch`."""

    def __init__(self, number: int, program: _Program, hardware: Hardware) -> None:
        self._program, self._hardware = program, hardware
        *batch, queries, keys, depth, width = program.sizes(
            lambda b: [max(n, 1) for n in b.extents]
        )
        problem = Attention(math.prod(batch), queries, keys, depth, width, hardware.lanes(4))
        self._values: Sequence[Sequence[int]] = (0, 1)[: hardware.cores], _VECTORS, _KEYS
        heads = Head.PARALLEL, Head.UNROLL, Head.COMPUTE_AT
        choices = map(Choice, AttentionKnob, map(tuple, self._values), heads)
        self.description = Sketch(f"{number}:attention", (), tuple(choices), (), problem=problem)

    def realise(self, decisions: Ints) -> Realised[s_tir.Schedule]:
        hardware = self._hardware
        known = hardware.lanes(4), hardware.registers, hardware.cores, *decisions.tolist()
        schedule = _schedule(self._program, _Stored(1, "attention", *known))  # type: ignore[arg-type]
        return Realised(schedule, decisions, traces.program_key(schedule.mod.clone()))

    def recover(self, trace: TraceJson, parts: object = None) -> Ints | None:
        """The decision vector of a stored trace, or None if another sketch made it."""
        stored = traces.description(trace, _Stored)
        if stored is None or stored.parallel not in self._values[0]:
            return None
        return np.array([stored.parallel, stored.vectors, stored.keys])

    def decisions_like(self, trace: TraceJson, annotation: object = None) -> Ints | None:
        return self.recover(trace)


def attention_sketches(mod: tvm.IRModule, hardware: Hardware, first: int) -> list[AttentionSketch]:
    return [AttentionSketch(first, program, hardware)] if (program := _Program.of(mod)) else []


def attention_kernel(mod: tvm.IRModule, trace: TraceJson) -> s_tir.Schedule | None:
    """None unless the trace describes one of this program's."""
    if (stored := traces.description(trace, _Stored)) and (program := _Program.of(mod)):
        return _schedule(program, stored)
    return None
