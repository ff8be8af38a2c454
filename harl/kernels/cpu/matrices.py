"""Which register tiles an instruction for whole matrices can take."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from harl.kernels import dots
from harl.kernels.builder import lane_of
from harl.kernels.expr import Expr, Reduction, index, nodes
from harl.kernels.multiplication import Multiplication

FEWEST_ROWS = {"amx": 4, "mmla": 2}
"""With fewer, the instruction for vectors is as fast."""
AMX_SIDE, AMX_VECTORS = 16, 4
"""The most rows, lanes and steps of one instruction; and the tiles that hold sums."""


def kind_of(op: str, lanes: int, instructions: Collection[str]) -> str | None:
    """`amx`, or `mmla` for Arm's `smmla`, `usmmla` and `bfmmla`."""
    if op not in dots.OPERATIONS:
        return None
    if "amx" in instructions and lanes == AMX_SIDE:
        return "amx"
    needed = "bf16" if op == dots.OF_HALVES else "i8mm"
    return "mmla" if needed in instructions and lanes == 4 else None


def amx_steps(extent: Expr) -> int:
    """The steps that one instruction takes, which divide the innermost loop's. 0 if too few do."""
    return next((n for n in range(AMX_SIDE, 3, -1) if extent % n is index(0)), 0)


class Grid(NamedTuple):
    """Reductions that multiply each of some rows' words by each of some vectors' words."""

    op: str
    rows: Sequence[Expr]
    vectors: Sequence[Expr]
    cells: Mapping[tuple[Expr, Expr], Expr]
    """The `reduce` node of each row and vector."""

    @classmethod
    def of(cls, bundle: Sequence[Expr]) -> Grid | None:
        products = [each for x in bundle if (each := Multiplication.of(Reduction.of(x)))]
        kinds = {(x.op, *x.reduction[:2]) for x in products}
        if len(products) < len(bundle) or len(kinds) > 1 or products[0].op == "mul":
            return None
        cells = {x.operands: node for x, node in zip(products, bundle, strict=True)}
        rows, vectors = (list(dict.fromkeys(each)) for each in zip(*cells, strict=True))
        extents = products[0].reduction.extents
        is_whole = len(rows) * len(vectors) == len(cells) == len(bundle)
        if not is_whole or any(map(lane_of, [*rows, *extents])):
            return None
        if any(x.op in ("reduce", "spare") for x in nodes([*rows, *vectors, *extents])):
            return None
        return cls(products[0].op, rows, vectors, cells)

    @property
    def first(self) -> Reduction:
        """The others have its loops."""
        return Reduction.of(self.cells[self.rows[0], self.vectors[0]])

    def start(self, row: Expr, vector: Expr) -> Expr:
        return Reduction.of(self.cells[row, vector]).starts[0]

    def part(self, vectors: Sequence[Expr]) -> Grid:
        cells = {(a, b): self.cells[a, b] for a in self.rows for b in vectors}
        return self._replace(vectors=vectors, cells=cells)
