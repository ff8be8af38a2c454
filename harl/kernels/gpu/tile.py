"""A thread's register tile. A team of threads may share the steps of its folds."""

import functools
from collections.abc import Callable, Sequence

from harl.core.dtypes import bits
from harl.core.gpu import WARP
from harl.kernels.expr import (
    INDEX,
    Expr,
    Reduction,
    Var,
    axis,
    index,
    load,
    spare,
    substituted,
    transformed,
)
from harl.kernels.gpu import instructions
from harl.kernels.gpu.builder import ThreadBuilder
from harl.kernels.gpu.plan import EXCHANGED_BYTES
from harl.kernels.gpu.threads import Team
from harl.kernels.nest import Address, Memory, Value
from harl.kernels.program import Fold
from harl.kernels.rewrites.reductions import identity
from harl.kernels.tile import Tile

EXCHANGE = ""
"""The name of the shared memory through which teams pass their results. No buffer has it."""


class ThreadTile(Tile):
    """Each of the team takes `run` adjacent steps at a time."""

    _builder: ThreadBuilder

    def __init__(
        self,
        builder: ThreadBuilder,
        expect: Callable[[Sequence[Expr]], None],
        unroll: Sequence[int],
        team: Team | None,
        run: int,
    ) -> None:
        super().__init__(builder, expect, unroll)
        self._team, self._run = team, run

    @property
    def _spreads(self) -> bool:
        return self._team is not None and self._team.size > 1

    def _guarded(self, values: Sequence[Expr], test: Expr) -> list[Expr]:
        def change(x: Expr) -> Expr:
            return load(x.value, x.args[1:], x.args[0] & test) if x.op == "load" else x

        return transformed(values, change)

    def _spread(self, bundle: Sequence[Expr], depth: int) -> None:
        """Every thread of the team gets each result."""
        builder, wholes = self._builder, list(map(Reduction.of, bundle))
        operations = [fold.op for each in wholes if (fold := Fold.of(each))]
        parts = [self._part(*each).results()[0] for each in zip(wholes, operations, strict=True)]
        self._loop([each.args[0] for each in parts], depth)
        totals = self._combined(list(map(builder.value, parts)), operations)
        results = {
            each.results()[0]: builder.compute(op, builder.value(each.starts[0]), total)
            for each, op, total in zip(wholes, operations, totals, strict=True)
        }
        self._finish(bundle, results)

    def _part(self, whole: Reduction, op: str) -> Reduction:
        """This thread's steps along the fold's last axis."""
        assert self._team is not None
        (size, member, *_), run = self._team, self._run
        last, extent = whole.axes[-1], whole.extents[-1]
        turn, step = _axes(last, size, run)
        count = extent.args[1] if extent.op == "spare" else extent
        count = (count // run + size - 1 - member) // size
        count = spare(extent.args[0], count) if extent.op == "spare" else count
        place = (turn * size + member) * run + (step if run > 1 else 0)
        return whole._replace(
            axes=(*whole.axes[:-1], turn, step)[: None if run > 1 else -1],
            extents=(*whole.extents[:-1], count, index(run))[: None if run > 1 else -1],
            starts=(identity(op, whole.starts[0]),),
            updates=tuple(substituted(whole.updates, {last: place})),
        )

    def _combined(self, parts: list[Value], operations: Sequence[str]) -> list[Value]:
        """Within each warp by shuffles, and then through shared memory, in a fixed order."""
        assert self._team is not None
        builder, team = self._builder, self._team
        together = min(team.size, WARP) if team.is_adjacent else 1
        for bit in range(together.bit_length() - 1):
            mask = builder.value(index(1 << bit))
            others = [builder.call(instructions.SHUFFLE, x, mask, dtype=x.dtype) for x in parts]
            parts = list(map(builder.compute, operations, parts, others))
        if together == team.size:
            return parts

        def cell(number: int, thread: Expr) -> Address:
            dtype = parts[number].dtype
            first = number * team.size * team.teams * EXCHANGED_BYTES * 8 // _bits(parts[number])
            return Address(Memory(EXCHANGE, dtype), builder.value(thread), first)

        own = team.thread(0) + team.member * (1 if team.is_adjacent else team.teams)
        for number, part in enumerate(parts):
            builder.write(cell(number, own), part)
        builder.call(instructions.BARRIER)
        totals = []
        for number, op in enumerate(operations):
            cells = (cell(number, team.thread(n)) for n in range(0, team.size, together))
            values = [builder.read(each, 1) for each in cells]
            totals.append(functools.reduce(functools.partial(builder.compute, op), values))
        builder.call(instructions.BARRIER)
        return totals


@functools.lru_cache(maxsize=256)
def _axes(last: Var, size: int, run: int) -> tuple[Var, Var]:
    """The copies of a fold must have the same ones, since they share their loops."""
    return axis("turn", int(last.high) // (size * run) + 1), axis("step", run)


def _bits(value: Value) -> int:
    return 32 if value.dtype == INDEX else bits(value.dtype)
