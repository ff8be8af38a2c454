"""The events of one member of a GPU's group, for all the steps of one block."""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from harl.core.dtypes import bits
from harl.core.gpu import REGISTER_BYTES, VECTOR_BYTES, WARP
from harl.core.sketch import Floats
from harl.cost_models.settings import GPU
from harl.kernels.expr import INDEX, Expr, Reduction, Var
from harl.kernels.gpu.plan import BlockPlan, MemberPlan
from harl.kernels.gpu.threads import WARP_SHAPE, is_shaped
from harl.kernels.gpu.traits import FRAGMENT, Access, TensorProduct, Traits
from harl.kernels.program import loads_in
from harl.kernels.regions import Reach, reach_of
from harl.kernels.work import mean_extents, with_loops

Batch: TypeAlias = Any
"""A number, or an array with one for each plan."""
Loops: TypeAlias = tuple[Expr, ...]
_FREE = "const", "var", "load", "reduce", "result", "bitcast", "linear", "spare", "word"
_INSTRUCTIONS = {"min": 2, "max": 2, "div": 8, "sqrt": 8, "rsqrt": 16, "exp": 8, "share": 5}
_INSTRUCTIONS |= {"sigmoid": 18, "tanh": 14, "erf": 22, "log": 22, "floordiv": 4, "floormod": 5}
_INSTRUCTIONS |= dict.fromkeys(("pow", "sin", "cos", "tan", "atan", "atan2", "fmod", "log1p"), 50)
_WAVEFRONT_BYTES, _LOOP_INSTRUCTIONS, _MOST_OPERANDS = 128, 3, 48


class MemberCounts:
    """Instructions and wavefronts are a warp's, summed over the block."""

    def __init__(self, block: BlockPlan, own: Traits, plan: MemberPlan) -> None:
        self._block, self._own, self._plan, zero = block, own, plan, 0.0 * block.threads
        self._counts: list[Batch] = list(plan.counts)
        for number, lanes in ((own.row, 8), (own.column, 4)) if own.products else ():
            self._counts[number or 0] = plan.counts[number or 0] / lanes
        self._warps, self._passes = (np.ceil(plan.tasks / n) for n in (WARP, block.threads))
        if own.folds and not own.scatter:  # Idle threads take part in the exchanges of others.
            is_idle = (plan.team == 1) | (plan.team == WARP) & own.member.style.along
            self._warps = np.where(is_idle, self._warps, self._passes * block.threads / WARP)
        self._repeats: Batch = 1
        if own.stage.scan is not None:
            number = own.stage.axes.index(own.stage.scan)
            self._repeats = np.ceil(plan.extents[number] / plan.counts[number])
        self._lanes = self._lanes_by_axis()
        self.instructions, self.doubles, self.tensor_products = zero, zero, zero
        self.wavefronts, self.cached_wavefronts, self.second_cache_bytes = zero, zero, zero
        """The second are of what it computes with straight from global memory."""
        self.accesses = zero
        """The instructions that load or store."""
        self.latency = zero
        """The cycles that one warp waits."""
        self.code_size, self.sums, self.operands = zero, zero, zero
        """The last two are a thread's registers."""
        self.vectors, self.staged, self.guards = zero, zero, zero
        """Of a copy: those that a thread moves in one call, their registers, and their tests."""
        self._count()

    @property
    def serial_instructions(self) -> Floats:
        """Those of the scheduler that has the most."""
        count: Floats = self.instructions / self._warps * np.ceil(self._warps / GPU.schedulers)
        return count

    @property
    def serial_products(self) -> Floats:
        """Those of the scheduler whose tensor core has the most."""
        count: Floats = self.tensor_products / self._warps * np.ceil(self._warps / GPU.schedulers)
        return count

    def _count(self) -> None:
        own, plan, tensors = self._own, self._plan, {each.node for each in self._own.products}
        for (axes, loops, is_index), (count, doubles) in _arithmetic(own).items():
            if tensors.isdisjoint(loops):
                copies = math.prod(self._counts[each] for each in axes)
                if is_index and own.is_fetch:  # A vector has one address. nvcc hoists what it can.
                    copies = (
                        1 if any(self._moves(own.region[n]) for n in axes) else 1 / self._calls(())
                    )
                self._issue(count * copies, loops)
                self.doubles = self.doubles + doubles * copies * self._times(loops)
        waits = dict[Loops, float]()
        for access in own.loads:
            is_shared = access.buffer.name in self._block.traits.writers
            if tensors.isdisjoint(access.loops) and access.buffer not in own.stage.outputs:
                self._access(access, is_store=False)
            depth = 1 + bool(loads_in(access.nodes[0].args[1:]))
            wait = GPU.shared_latency_cycles if is_shared else GPU.global_latency_cycles * depth
            waits[access.loops] = max(waits.get(access.loops, 0), wait)
        for access in own.stores:
            self._access(access, is_store=True)
        for node, loops in with_loops(own.stage.values):
            if node.op == "reduce":
                self._reduction(node, loops, waits.pop((*loops, node), 0))
        self._issue(_LOOP_INSTRUCTIONS * (1 + len(own.stage.axes)) * (not own.is_fetch), ())
        passes = 0 if own.is_fetch else self._passes * self._repeats * self._calls(())
        self.latency = self.latency + passes * waits.get((), 0)
        if own.folds and not own.scatter:
            together = np.minimum(plan.team, WARP) if own.member.style.along else 1
            rounds, cells = (
                np.log2(together),
                np.where(plan.team > together, plan.team / together, 0),
            )
            self._issue(len(own.folds) * math.prod(self._counts) * 2 * (rounds + cells), ())
            waiting = rounds * GPU.shared_latency_cycles + 2 * GPU.barrier_cycles * (cells > 0)
            self.latency = self.latency + passes * waiting

    def _moves(self, reach: Reach | None) -> bool:
        """Whether that side of its region moves from one step of the block to the next."""
        return bool(reach and reach.slope(self._block.traits.group.slide))

    def _reduction(self, node: Expr, outer: Loops, wait: float) -> None:
        own, loops = self._own, (*outer, node)
        copies = self._copies(node.free)
        words = sum(max(bits(x.dtype) // 32, 1) for x in node.value[1] if x.dtype != INDEX)
        self.sums = self.sums + copies * words * (not (outer and own.products))
        product = next((each for each in own.products if each.node is node), None)
        if product is not None:
            self._multiply(product, loops)
            return
        steps, unroll = self._steps(loops), self._unroll(loops)
        self._issue(_LOOP_INSTRUCTIONS * (steps > unroll) / unroll, loops)
        chain = np.maximum(GPU.chain_cycles - copies, 0)
        waiting = np.ceil(steps / unroll) * wait * (steps > 0) + steps * chain
        self.latency = self.latency + waiting * self._passes * self._repeats * self._calls(loops)

    def _multiply(self, product: TensorProduct, loops: Loops) -> None:
        own, plan = self._own, self._plan
        *outer, last = self._extents(loops[-1], len(loops) - 1)
        depths = self._steps(loops[:-1]) * math.prod(outer) * np.ceil(last / product.depth)
        sides = [plan.counts[number or 0] / FRAGMENT for number in (own.row, own.column)]
        times = depths * self._warps * self._calls(loops)
        self.tensor_products = self.tensor_products + times * math.prod(sides) * FRAGMENT**3
        count, step = 2 * math.prod(sides), loops[-1].value[0][-1]
        for operand, fragments, number in zip(
            product.operands, sides, (own.row, own.column), strict=True
        ):
            access = next((x for x in own.loads if operand in x.nodes), None)
            is_shared = access is not None and access.buffer.name in self._block.traits.writers
            is_quick: Batch = is_shared & (np.asarray(last) % product.depth == 0)
            if access is not None:
                across = self._block.stride(access, own.stage.axes[number or 0]) == 1
                is_quick = is_quick & (
                    (self._block.stride(access, step) == 1) | across & (product.item == 2)
                )
                if not is_shared:
                    self._from_second_cache(access, 0)
            loads = np.where(is_quick, 1, 4 * REGISTER_BYTES / product.item * (2 - is_shared))
            count = count + fragments * (loads + 4 * (product.kinds[0] == "tf32"))
            self.wavefronts = self.wavefronts + times * fragments * np.maximum(loads, 4) * (
                3 - 2 * is_shared
            )
            self.accesses = self.accesses + times * fragments * loads
            self.operands = self.operands + 4 * fragments
        self.instructions = self.instructions + times * count
        self.code_size = self.code_size + count * np.minimum(depths, 8)
        self.latency = (
            self.latency + self._passes * self._calls(loops) * 2 * GPU.shared_latency_cycles
        )

    def _sides(self, access: Access) -> list[tuple[Var, Batch, Batch]]:
        """Along each of its axes: a warp's lanes, and the adjacent elements that each takes."""
        own, plan, free, loops = self._own, self._plan, access.nodes[0].free, access.loops
        axes = enumerate(own.stage.axes)
        sides = [(a, self._lanes[a], plan.runs[n]) for n, a in axes if a in free]
        if (step := _step(loops)) is not None and step in free:
            lanes = self._lanes[None] if Reduction.of(loops[-1]) in own.folds else 1
            sides.append((step, lanes, np.where(lanes > 1, plan.step_run, self._unroll(loops))))
        return sides

    def _width(self, access: Access) -> Batch:
        """The elements that one instruction moves."""
        block, widest = self._block, VECTOR_BYTES // access.item
        width: Batch = 1
        for along, _, run in self._sides(access):
            is_dense = np.abs(block.stride(access, along)) == 1
            width = np.maximum(width, np.where(is_dense, np.gcd(run, widest), 1))
        innermost = block.traits.innermost(access)
        if access.buffer.name not in block.traits.writers and innermost is not None:
            size = access.buffer.shape[innermost]
            width = np.gcd(width, size.value if size.op == "const" else 1)
        return np.where(width * access.item < REGISTER_BYTES, 1, width)

    def _access(self, access: Access, *, is_store: bool) -> None:
        own, block, loops, step = self._own, self._block, access.loops, _step(access.loops)
        is_shared = access.buffer.name in block.traits.writers
        copies, unroll = len(access.nodes) * self._copies(access.nodes[0].free), self._unroll(loops)
        width, is_direct = self._width(access), own.is_fetch & block.is_async & _is_copy(own)
        if own.is_fetch:  # A direct copy is only as wide as both its ends.
            both = functools.reduce(np.minimum, map(self._width, (access, *own.loads, *own.stores)))
            is_direct = is_direct & (both * access.item >= REGISTER_BYTES)
            width = np.where(is_direct, both, width)
        lines: Batch = 1
        span: Batch = 1
        for along, lanes, run in self._sides(access):
            if along is not step and (taps := access.window(along)) > 1:
                taps = np.clip(unroll * taps / self._steps(loops[-1:]), 1, taps) if loops else taps
                copies = copies * (run + taps - 1) / (run * taps)
            stride = np.abs(block.stride(access, along))
            is_near = (stride > 0) & (stride * access.item <= GPU.sector_bytes)
            lines = lines * np.where(is_near, 1, lanes)
            span = np.maximum(span, is_near * ((lanes - 1) * run * stride + 1))
        span = (span + width - 1) * access.item
        sectors = lines * np.ceil(span / GPU.sector_bytes)
        waves = lines * np.maximum(span, VECTOR_BYTES) / _WAVEFRONT_BYTES
        waves = np.maximum(waves if is_shared else np.maximum(sectors / 4, lines / 2), 1)
        # However many lanes share an address, their registers are filled 8 bytes at a time.
        waves = np.maximum(waves, width * access.item / 8)
        count = copies / width
        self._issue(count * ~(is_direct & is_store), loops)
        self.accesses = self.accesses + count * ~(is_direct & is_store) * self._times(loops)
        waves = count * waves * self._times(loops)
        if is_shared or own.is_fetch:
            self.wavefronts = self.wavefronts + waves * ~(is_direct & is_store)
        else:
            self.cached_wavefronts = self.cached_wavefronts + waves
        if not is_shared:
            self._from_second_cache(access, count * sectors * self._times(loops) * GPU.sector_bytes)
        if is_store:
            return
        words = copies * max(access.item / REGISTER_BYTES, 0.5)
        if own.is_fetch:
            self.vectors = self.vectors + count * self._passes
            self.staged = self.staged + words * self._passes * ~is_direct
            self.guards = self.guards + count * self._passes * (
                access.nodes[0].args[0].op != "const"
            )
        else:
            deep = width if step is None else np.where(block.stride(access, step) == 1, width, 1)
            held = words * (deep if loops else 1)
            self.operands = np.minimum(
                self.operands + held, np.maximum(_MOST_OPERANDS, held * bool(loops))
            )

    def _from_second_cache(self, access: Access, requested: Batch) -> None:
        """The first cache holds what a block reads again soon, if that is little."""
        own, plan, block = self._own, self._plan, self._block
        sizes = [*plan.extents, block.tile[-1] if block.tile else 1]
        shape = list(map(own.program.typical, access.buffer.shape))
        pairs = zip(_reaches(own, access), shape, strict=True)
        extents = [np.minimum(reach.extent(sizes), size) for reach, size in pairs]
        used = (
            n
            for n, a in zip(plan.extents, own.stage.axes, strict=True)
            if a in access.nodes[0].free
        )
        touched = math.prod(used) * len(access.nodes) * self._steps(access.loops, whole=True)
        size = np.minimum(math.prod(extents, start=1.0), touched) * access.item
        if (innermost := block.traits.innermost(access)) is not None:
            line = extents[innermost] * access.item
            size = size * np.where(
                extents[innermost] < shape[innermost], np.maximum(GPU.sector_bytes / line, 1), 1
            )
        missed = np.clip(size / GPU.first_cache_bytes - 1, 0, 1)
        once = size * self._calls(access.loops)
        self.second_cache_bytes = self.second_cache_bytes + np.maximum(once, missed * requested)

    def _issue(self, count: Batch, loops: Loops) -> None:
        """So many instructions in each step of these loops."""
        self.instructions = self.instructions + count * self._times(loops)
        unrolled = math.prod(self._unroll(loops[: n + 1]) for n in range(len(loops)))
        self.code_size = self.code_size + count * unrolled * (
            self._passes if self._own.is_fetch else 1
        )

    def _times(self, loops: Loops) -> Batch:
        return self._steps(loops) * self._warps * self._repeats * self._calls(loops)

    def _calls(self, loops: Loops) -> Batch:
        own = self._own
        return self._block.turns if own.slides and (loops or not own.is_blocked) else 1

    def _copies(self, free: frozenset[Var]) -> Batch:
        return math.prod(
            n for n, a in zip(self._counts, self._own.stage.axes, strict=True) if a in free
        )

    def _extents(self, node: Expr, depth: int, *, whole: bool = False) -> list[Batch]:
        """Those that one call takes of a reduction's axes: one thread of it, unless `whole`."""
        own = self._own
        extents: list[Batch] = list(_mean_extents(own, node))
        if depth == 0 and own.is_blocked:
            extents[0] = self._block.tile[-1]
        elif depth == 0 and not whole and Reduction.of(node) in own.folds:
            number, run = 0 if own.scatter else -1, self._plan.step_run
            extents[number] = np.ceil(extents[number] / run / self._plan.team) * run
        return extents

    def _steps(self, loops: Sequence[Expr], *, whole: bool = False) -> Batch:
        depths = {node: depth for depth, node in enumerate(loops)}
        return math.prod(n for x, d in depths.items() for n in self._extents(x, d, whole=whole))

    def _unroll(self, loops: Loops) -> Batch:
        if not loops or len(loops) > len(self._plan.unroll):
            return 1
        steps = np.ceil(math.prod(self._extents(loops[-1], len(loops) - 1))).astype(np.int64)
        return np.clip(steps, 1, self._plan.unroll[len(loops) - 1])

    def _lanes_by_axis(self) -> dict[Var | None, Batch]:
        """The different places along each axis that a warp's lanes have. None is for a team."""
        own, plan, axes = self._own, self._plan, self._own.stage.axes
        is_adjacent = own.member.style.along or own.scatter
        team = (
            np.minimum(plan.team, WARP)
            if is_adjacent
            else np.ceil(WARP * plan.team / self._block.threads)
        )
        found: dict[Var | None, Batch] = {None: 1 if own.products else team}
        left = WARP / found[None]
        for number in sorted(range(len(axes)), key=lambda n: (n == own.column, n == own.row))[::-1]:
            found[axes[number]] = lanes = np.minimum(plan.slots[number], left)
            left = np.maximum(left / lanes, 1)
        sides = [n for n in (own.row, own.column) if n is not None]
        if own.products:
            found |= {a: {sides[0]: 8, sides[1]: 4}.get(n, 1) for n, a in enumerate(axes)}
        elif is_shaped(own):
            pairs = list(zip(sides, WARP_SHAPE, strict=True))
            fits = np.all([plan.slots[n] % by == 0 for n, by in pairs], axis=0) & (team == 1)
            found |= {axes[n]: np.where(fits, by, found[axes[n]]) for n, by in pairs}
        return found


def _step(loops: Loops) -> Var | None:
    return loops[-1].value[0][-1] if loops and loops[-1].value[0] else None


@functools.lru_cache(maxsize=1024)
def _arithmetic(own: Traits) -> dict[tuple[tuple[int, ...], Loops, bool], tuple[float, float]]:
    """By the axes that they depend on, their loops and whether they compute with indices: the
    instructions, and those of float64."""
    counts, doubles = Counter[Any](), Counter[Any]()
    for node, loops in with_loops(own.stage.values):
        if node.op not in _FREE and node.free and not (node.op == "select" and _is_copy(own)):
            axes = tuple(n for n, a in enumerate(own.stage.axes) if a in node.free)
            key = axes, loops, not loads_in([node]) and node.dtype in (INDEX, "bool")
            counts[key] += (count := _INSTRUCTIONS.get(node.op, 1))
            doubles[key] += count * (node.dtype == "float64")
    return {key: (count, doubles[key]) for key, count in counts.items()}


@functools.lru_cache(maxsize=4096)
def _mean_extents(own: Traits, node: Expr) -> list[float]:
    return mean_extents(own.program, node)


@functools.lru_cache(maxsize=4096)
def _reaches(own: Traits, access: Access) -> list[Reach]:
    """Of its indices, over the member's region and then a block of its steps."""
    axes = own.stage.axes
    known = {a: Reach(((n, 1),)) for n, a in enumerate(axes)}
    if own.is_blocked and access.loops:
        known[access.loops[0].value[0][0]] = Reach(((len(axes), 1),))
    found = []
    for indices in zip(*(each.args[1:] for each in access.nodes), strict=True):
        reaches = [reach_of(each, known) for each in indices]
        low, high = min(x.low for x in reaches), max(x.high for x in reaches)
        found.append(Reach(reaches[0].slopes, low, min(high, low + 2**30)))
    return found


@functools.lru_cache(maxsize=1024)
def _is_copy(own: Traits) -> bool:
    """Whether its values are loads, or zeros."""
    values = list(own.stage.values)
    while values and values[-1].op in ("select", "word", "load", "const"):
        value = values.pop()
        values += (
            value.args[1:] if value.op == "select" else value.args if value.op == "word" else ()
        )
    return not values
