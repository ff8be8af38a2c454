"""A CPU's register tile. It prefetches, and may spread a fold's steps over its vectors' lanes.

A tile of sums of words' products takes the CPU's instructions for matrices, where it has any.
"""

import functools
from collections.abc import Iterator, Mapping, Sequence

from harl.kernels.builder import Builder, lane_count, lane_of
from harl.kernels.cpu import mmla
from harl.kernels.cpu.amx import Amx
from harl.kernels.cpu.matrices import FEWEST_ROWS, Grid, kind_of
from harl.kernels.cpu.memory import Accesses
from harl.kernels.cpu.pipes import balanced, fills_adders
from harl.kernels.expr import TRUE, Expr, Reduction, Var, index, select, substituted
from harl.kernels.nest import Value
from harl.kernels.program import Fold, guarded
from harl.kernels.rewrites.reductions import identity
from harl.kernels.tile import Tile, Totals


class VectorTile(Tile):
    """With more than one of `lanes`, an outermost fold has so many `vectors` of partial results."""

    def __init__(
        self,
        builder: Builder,
        accesses: Accesses,
        amx: Amx | None,
        unroll: Sequence[int],
        lanes: int = 1,
        vectors: int = 1,
    ) -> None:
        super().__init__(builder, accesses.expect, unroll)
        self._accesses, self._amx, self._lanes, self._vectors = accesses, amx, lanes, vectors
        self.prefetches: Sequence[tuple[Expr, int]] = ()
        """Loads that each step of an outermost reduction prefetches, with the cache's level."""

    @property
    def _spreads(self) -> bool:
        return self._lanes > 1

    def _guarded(self, values: Sequence[Expr], _test: Expr) -> list[Expr]:
        return guarded(values)

    def _updates(self, reduction: Reduction) -> list[Expr]:
        updates = tuple(balanced(self._builder, reduction))
        return super()._updates(reduction._replace(updates=updates))

    def _after_step(self, places: Mapping[Var, Expr], depth: int) -> None:
        for node, level in () if depth else self.prefetches:
            if self._is_ready(node := substituted([node], places)[0]):
                self._accesses.prefetch(node, level)

    def _loop(self, bundle: Sequence[Expr], depth: int) -> None:
        sums = {} if depth else self._by_matrices(bundle)
        self._finish(list(sums), {Reduction.of(x).results()[0]: each for x, each in sums.items()})
        if rest := [each for each in bundle if each not in sums]:
            builder, before = self._builder, self._builder.load_broadcast
            if "adders" in builder.instructions and fills_adders(Reduction.of(rest[0])):
                builder.load_broadcast = self._accesses.broadcast
            super()._loop(rest, depth)
            builder.load_broadcast = before

    def _by_matrices(self, bundle: Sequence[Expr]) -> dict[Expr, Value]:
        """The results of those outermost reductions that an instruction for matrices takes."""
        if not (grid := Grid.of(bundle)) or not (vectors := list(filter(lane_of, grid.vectors))):
            return {}
        grid, sums = grid.part(vectors), dict[Expr, Value]()
        kind = kind_of(grid.op, lane_count(vectors[0]), self._builder.instructions)
        if not kind or len(grid.rows) < FEWEST_ROWS[kind]:
            return {}
        if kind == "mmla":
            steps = (each for each, _ in self._steps([grid.first], -(-self._unroll[0] // 2) * 2))
            after_step = functools.partial(self._after_step, depth=0)
            return mmla.sums(self._builder, grid, steps, after_step)
        assert self._amx is not None
        for part in self._amx.parts(grid, self._accesses):
            by_vectors = functools.partial(super()._loop, list(part.cells.values()), 0)
            sums |= self._amx.sums(part, self._accesses, self._single_steps, by_vectors)
        return sums

    def _single_steps(self, reduction: Reduction) -> Iterator[Sequence[Expr]]:
        return (step for steps, _ in self._steps([reduction], 1) for step in steps)

    def _spread(self, bundle: Sequence[Expr], depth: int) -> None:
        """Each lane takes a share of a fold's steps, and the lanes are combined at the end."""
        builder, lanes, count = self._builder, self._lanes, self._vectors
        reductions, whole = list(map(Reduction.of, bundle)), builder.lane(lanes, index(lanes))
        folds = [fold for each in reductions if (fold := Fold.of(each))]
        starts = [
            identity(fold.op, each.starts[0]) for fold, each in zip(folds, reductions, strict=True)
        ]
        totals = Totals(builder, [(start, whole) for _ in range(count) for start in starts])
        updates = list(map(self._updates, reductions))
        for steps, tested in self._steps(reductions, count, lanes):
            current, size = totals.read(), len(bundle)
            for number, step in enumerate(steps):
                own = slice(number * size, (number + 1) * size)
                in_use = builder.in_use(lane_of(step[-1])) if lane_of(step[-1]) else whole < 1
                new = self._stepped(
                    reductions, updates, [_plain(builder, x) for x in current[own]], step, tested
                )
                current[own] = [
                    select(in_use, *each) for each in zip(new, current[own], strict=True)
                ]
            self.prepare(current, depth + 1)
            totals.write(current)
        parts, results = list(map(builder.value, totals.read())), {}
        for number, (fold, reduction) in enumerate(zip(folds, reductions, strict=True)):
            total = functools.reduce(
                functools.partial(builder.compute, fold.op), parts[number :: len(bundle)]
            )
            total = builder.across(fold.op, total)
            results[reduction.results()[0]] = builder.compute(
                fold.op, builder.value(reduction.starts[0]), total
            )
        self._finish(bundle, results)


def _plain(builder: Builder, total: Expr) -> Expr:
    """The same vector, with no lane variable to be confused with that of a short last step."""
    return builder.variable(builder.value(total), TRUE)
