"""Which register tiles deserve a sketch.

Padding and layouts are literals in a trace, so each tile is a sketch of its own. A rough count of
cycles picks a few of each kind, and measurement chooses among them.
"""

import enum
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from harl.core.hardware import Hardware
from harl.cost_models.cpu import prior, registers
from harl.cost_models.nest import WAY_BYTES
from harl.cost_models.settings import CPU
from harl.search_policies.sketches.contraction import Contraction
from harl.search_policies.sketches.settings import TILES


class Packing(enum.Enum):
    """Where the operand that is loaded as vectors is copied into contiguous panels."""

    NONE = "direct"
    PER_JOB = "packed"
    SHARED = "prepacked"


_QUOTAS = {Packing.PER_JOB: 3, Packing.NONE: 2, Packing.SHARED: 2}


@dataclass(frozen=True)
class Plan:
    """Accumulators for `columns` steps of `axis`, times the given steps of each axis in `rows`."""

    axis: int
    columns: int
    lanes: int
    rows: tuple[tuple[int, int], ...]
    packing: Packing
    block: int | None = None
    """The steps of the outermost reduction axis that are summed in one pass over the output."""
    own_border: bool = False
    """Whether each job makes the part of the bordered input that it needs."""
    share: int | None = None
    """Each core's tiles along the first row axis, where the last core gets fewer."""

    @property
    def vectors(self) -> int:
        return self.columns // self.lanes

    @property
    def name(self) -> str:
        tile = "x".join(map(str, [*(size for _, size in self.rows), self.columns]))
        blocked = f"+blocked({self.block})" if self.block else ""
        extras = f"+shared({self.share})" * bool(self.share) + "+border" * self.own_border
        return f"{self.packing.value}({tile}@{self.axis}){blocked}{extras}"


def plans_for(
    contraction: Contraction, hardware: Hardware, *, bordered: bool = False
) -> list[Plan]:
    """The most promising first. Those of one packing and axis differ in their width."""
    cycles = {plan: _cycles(contraction, plan, hardware) for plan in _plans(contraction, hardware)}
    ranked = sorted(cycles, key=cycles.__getitem__)
    in_panels = any(use.panel for use in contraction.operands)
    quotas = _QUOTAS | {Packing.NONE: 4} if in_panels else _QUOTAS
    chosen: list[Plan] = []
    for plan in ranked:
        kin = [each for each in chosen if (each.axis, each.packing) == (plan.axis, plan.packing)]
        new = len(kin) < quotas[plan.packing] and all(k.columns != plan.columns for k in kin)
        if new and cycles[plan] <= TILES.within * cycles[ranked[0]]:
            chosen.append(plan)
    along = [p for p in chosen if p.axis == contraction.output.contiguous]
    packed = [p for p in along if p.packing is Packing.PER_JOB or in_panels]
    blocked = filter(None, (_blocked(contraction, plan, hardware) for plan in packed))
    borders = [replace(plan, own_border=True) for plan in chosen[:2] if bordered]
    return [*chosen[: TILES.max_plans], *itertools.islice(blocked, 1), *borders]


def _plans(contraction: Contraction, hardware: Hardware) -> Iterator[Plan]:
    lanes = hardware.lanes(contraction.item_bytes)
    in_panels = [use.contiguous for use in contraction.operands if use.panel]
    for axis in [axis for axis in in_panels if axis in contraction.spatial] or contraction.spatial:
        extent, wide = contraction.extents[axis], contraction.wide(axis)
        if not wide:
            continue
        uses = [contraction.operands[i] for i in wide]
        layouts = []
        if all(use.contiguous == axis for use in (*uses, contraction.output)):
            run = math.gcd(extent, *(use.panel or 0 for use in uses))
            for narrow in (lanes, lanes // 2 or 1)[: 2 if run % lanes else 1]:
                widths = [narrow * n for n in range(1, TILES.max_vectors + 1)]
                layouts += [(Packing.NONE, w, narrow) for w in widths if extent % w == 0]
        if len(uses) == 1 and uses[0].dims and contraction.row_axes(axis):
            most = min(TILES.max_vectors, math.ceil(extent / lanes))
            for packing in (Packing.PER_JOB, Packing.SHARED):
                layouts += [(packing, lanes * n, lanes) for n in range(1, most + 1)]
        for packing, columns, used in layouts:
            vectors = columns // used
            # LLVM keeps a row of vectors and one broadcast value beside the accumulators.
            most = (hardware.registers - 1 - vectors) // vectors
            for rows in _row_tiles(contraction, axis, min(most, TILES.max_rows)):
                yield (plan := Plan(axis, columns, used, rows, packing))
                tiles = _first_tiles(contraction, plan)
                uneven = tiles > hardware.cores and tiles % hardware.cores
                if uneven and packing is not Packing.SHARED:
                    yield replace(plan, share=math.ceil(tiles / hardware.cores))


def _first_tiles(contraction: Contraction, plan: Plan) -> int:
    first = contraction.row_axes(plan.axis)[:1]
    return sum(math.ceil(contraction.extents[a] / dict(plan.rows).get(a, 1)) for a in first)


def _row_tiles(
    contraction: Contraction, axis: int, most: int
) -> Iterator[tuple[tuple[int, int], ...]]:
    """Steps of the last row axis; once that is whole, of the one before it too."""
    axes = contraction.row_axes(axis)
    if not axes:
        yield ()
        return
    last = contraction.extents[axes[-1]]
    for use in contraction.operands:
        # Rows that are a page apart compete for the ways of one set of the cache.
        apart = int(use.strides[axes[-1]]) * contraction.item_bytes
        most = (
            min(most, TILES.cache_ways * WAY_BYTES // math.gcd(apart, WAY_BYTES)) if apart else most
        )
    for size in range(1, min(most, last) + 1):
        yield ((axes[-1], size),)
    for size in range(2, most // last + 1) if len(axes) > 1 else ():
        if contraction.extents[axes[-2]] % size == 0:
            yield ((axes[-2], size), (axes[-1], last))


def _cycles(contraction: Contraction, plan: Plan, hardware: Hardware) -> float:
    extents, sizes = contraction.extents, dict(plan.rows)
    row_axes = contraction.row_axes(plan.axis)
    panels = math.ceil(extents[plan.axis] / plan.columns)
    apart = math.prod(extents[a] for a in contraction.spatial if a not in (*row_axes, plan.axis))
    rows = math.prod(extents[axis] for axis in row_axes)
    tiles = math.prod(math.ceil(extents[axis] / sizes.get(axis, 1)) for axis in row_axes)
    # Where the last tile is lower than the others, all are taken to be of the mean height.
    work = apart * panels * tiles * _tile_cycles(contraction, plan, rows / tiles, hardware)
    if not contraction.peels and any(extents[axis] % size for axis, size in plan.rows):
        work *= TILES.guarded_cost

    pack = 0.0
    if plan.packing is not Packing.NONE:
        along = contraction.operands[contraction.wide(plan.axis)[0]].contiguous == plan.axis
        each = (
            contraction.item_bytes * TILES.copy_cycles_per_byte if along else TILES.transpose_cycles
        )
        pack = apart * panels * plan.columns * contraction.depth * each

    def on_all_cores(row_jobs: int) -> float:
        jobs = apart * panels * row_jobs
        share = math.ceil(jobs / hardware.cores) / jobs
        if plan.packing is Packing.SHARED:
            return work * share + TILES.shared_pack_cost * pack / hardware.cores + CPU.launch_cycles
        return (work + pack * row_jobs) * share

    if plan.share:
        return TILES.share_cost * work * plan.share / _first_tiles(contraction, plan) + pack
    splits = _divisors(tiles)
    if plan.rows and extents[plan.rows[-1][0]] % plan.rows[-1][1]:
        in_a_row = math.ceil(extents[plan.rows[-1][0]] / plan.rows[-1][1])
        splits = _divisors(tiles // in_a_row) if len(row_axes) > 1 else splits[:-1]
    return min(map(on_all_cores, splits))


def _tile_cycles(contraction: Contraction, plan: Plan, rows: float, hardware: Hardware) -> float:
    accumulators = rows * plan.vectors
    loads = sum(
        (plan.vectors if plan.axis in use.axes else 1)
        * (rows if any(axis in use.axes for axis, _ in plan.rows) else 1)
        for use in contraction.operands
    )
    step = float(registers.step_cycles(accumulators, loads))
    row_bytes = plan.columns * contraction.item_bytes
    missed = sum(row_bytes * contraction.depth > 0.7 * size for size in hardware.cache_bytes[:2])
    step += row_bytes * float(prior.MISS_CYCLES_PER_BYTE[:missed].sum()) / 4
    across = contraction.output.contiguous != plan.axis
    write_back = rows * plan.columns * TILES.transpose_cycles if across else 2 * accumulators
    return contraction.depth * step + write_back + 2 * CPU.tile_entry_cycles


def _blocked(contraction: Contraction, plan: Plan, hardware: Hardware) -> Plan | None:
    """The same tile, with a panel short enough for the first cache, or else for the second."""
    extent = contraction.extents[contraction.reduced[0]]
    inner = contraction.depth // extent
    step_bytes = inner * plan.columns * contraction.item_bytes
    for room in (hardware.cache_bytes[0] // 2, hardware.cache_bytes[1] // 8):
        fits = max((d for d in _divisors(extent) if d * step_bytes <= room), default=0)
        if fits < extent and fits * inner >= 192:
            return replace(plan, block=fits)
    return None


def _divisors(number: int) -> list[int]:
    low = [d for d in range(1, math.isqrt(number) + 1) if number % d == 0]
    return sorted({*low, *(number // d for d in low)})
