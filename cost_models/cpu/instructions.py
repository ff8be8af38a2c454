"""The instructions of a stage's register tile, and the cycles that they take."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from harl.core.dtypes import bits, is_float
from harl.core.hardware import Hardware
from harl.core.sketch import Floats, Ints, Mask
from harl.cost_models.settings import CPU
from harl.kernels import dots
from harl.kernels.builder import instructions_of
from harl.kernels.cpu.matrices import AMX_VECTORS, FEWEST_ROWS, amx_steps, kind_of
from harl.kernels.cpu.memory import NEAR
from harl.kernels.cpu.pipes import fills_adders, moved_sums
from harl.kernels.expr import INDEX, TRUE, Buffer, Expr, Reduction, Var, nodes, substituted
from harl.kernels.plan import MemberPlan
from harl.kernels.program import Program, loads_in
from harl.kernels.regions import Reach, reach_of
from harl.kernels.structure import Layout, Member, lane_axes
from harl.kernels.tile import has_two_products
from harl.kernels.work import (
    branch_of,
    entries,
    instructions,
    mean_extents,
    panel_of,
    scatter_of,
    table_axes,
    with_loops,
)

_ARITHMETIC, _LOADS, _STORES, _HELD, _ACCUMULATORS, _DOTS, _BY_ROWS, _BY_STEPS, _CLAMPED = range(9)
"""What is counted. The last three are vectors that are transposed among rows, or among steps, and
those whose lanes' indices are clamped."""
_ROW, _VECTOR, _SHARED = 1, 2, 4
"""The bits of a node's class: it differs from row to row, or from vector to vector; or it is shared
by the unrolled steps of the reduction around its own."""
_DOT_COSTS = {"vnni": 1.3, "pmaddwd": 3.3, None: 8}
"""The further instructions for a word's products, where no one instruction takes them."""
_AMX_CYCLES, _AMX_LATENCY, _AMX_LOAD_CYCLES = 16, 52, 8
"""Of a product of two tiles, and of loading one. No timing has checked them."""
_UNIFORM = "select", "spare"
"""Extents that a register tile's rows and lanes have in common, at least on ordinary data."""
_DECODED = 2048
"""About so many decoded instructions fit a core's cache of them."""
_SLACK = 1.25
"""A loop needs more independent chains than its latency implies, to keep all pipes busy."""
_GATHER_COST = 4
"""Of prefetching a gathered vector, whose index must be loaded, in plain prefetches."""
_STORE_LATENCY = 6
"""In spills: the cycles from a store to a load of the same place."""
_PAIR_REGISTERS = 3
"""For a second product's factors, and for the sums that make them."""
_SPILL_RISK = 0.025
_POINTERS = 13
"""The scalar registers that an x86 core has beside its loop's counter and the vectors' address."""
MIX = (
    *("mul", "add", "divide", "function", "select", "integer"),
    *("guard", "unaligned", "strided", "transposed", "gathered"),
)
"""The kinds of arithmetic and of memory access that the learned costs tell apart."""
_MIX_OF = {"mul": "mul", "fma": "mul", "select": "select", "div": "divide", "sqrt": "divide"}
_WINDOW = 32
"""The steps of a loop that a core can overlap with the next loop's."""


@dataclass
class _Body:
    """The steps of the reductions that share their loops, or what lies outside all of them."""

    depth: int
    steps: float = 1
    """For one register tile."""
    innermost: float = 1
    latency: float = 0
    ragged: int = 0
    """As a class: whether its count of steps differs among rows, or among lanes."""
    pointers: int = 0
    """Its loads whose rows lie unevenly apart, so that each row takes a scalar register."""
    counts: Floats = field(default_factory=lambda: np.zeros((9, 8)))


class TileCost(NamedTuple):
    """Of one register tile, for each plan of a batch."""

    events: dict[str, Floats]
    code_size: Floats
    steps: float
    """Of its outermost reductions."""
    loops: Floats
    """[measure, plan], as means over its cycles: the shares of those that the arithmetic, the
    loads, the stores and the latency would each take alone; the share of the registers in use; and
    the logarithms of its loop's instructions and iterations."""
    mix: Floats
    """The share of each of `MIX` among its operations."""


class Instructions:
    """For these `values` of a member. `layouts` has that of each buffer that it reads."""

    def __init__(
        self,
        program: Program,
        member: Member,
        layouts: Mapping[Buffer, Layout | None],
        hardware: Hardware,
        values: tuple[Expr, ...],
    ) -> None:
        self._hardware = hardware
        known = hardware.vector_bytes, hardware.dot_product, hardware.extensions
        self._available = instructions_of(*known)
        self._program, self._member, self._layouts = program, member, layouts
        stage, style, values = member.stage, member.style, entries(member.stage, values)
        self._across = lane_axes(stage, style)
        self._row = None if style.row is None else stage.axes[style.row]
        while (test := branch_of(values)) is not None and not test.free & {
            self._row,
            *self._across,
        }:
            values = values[0].args[1:2]  # One branch stands for all.
        self._bodies: dict[object, _Body] = {}
        self._mix = dict.fromkeys(("load", *MIX), 1e-9)
        # A stencil's next row needs much of what this one has computed.
        is_stencil = self._row is not None and not table_axes(stage)
        ahead = substituted(values, {self._row: self._row + 1}) if is_stencil else []  # type: ignore[dict-item, operator]
        self._reused = set(nodes(ahead))
        self._users = defaultdict[Expr, list[Expr]](list)
        for node, _ in (every := list(with_loops(values))):
            for each in node.args:
                self._users[each].append(node)
        for node, loops in every:
            self._count(node, loops)
        dot = next((node for node, _ in every if node.op in dots.OPERATIONS), None)
        self._dot_cost, self._amx_steps = 0.0, 0
        self._matrix: str | None = None
        if dot is not None:
            self._note_instruction(dot)
        places = entries(stage, tuple(map(stage.element, stage.outputs)))
        for place in (each for each in places if each.op == "load"):
            self._access(place, self._body(()), self._class(place, ()) | _ROW, _STORES)
        if stage.scan is not None:
            self._body(()).latency = 2 * CPU.accumulate_cycles
        self._shares = np.array([self._mix[each] for each in MIX]) / sum(self._mix.values())

    def __call__(
        self, plan: MemberPlan, rows: Floats, vectors: Floats, blocks: Ints | int
    ) -> TileCost:
        """`rows` and `vectors` are a tile's on average, peeled ones included. Its reductions are
        taken in so many `blocks`."""
        along, lanes, one = self._member.style.along, self._member.lanes, np.ones(len(rows))
        widths = one if along else vectors
        classes = np.array([one, rows, widths, rows * widths])
        largest = np.array([one, plan.rows, plan.vectors, plan.rows * plan.vectors])
        events: dict[str, Floats] = defaultdict(lambda: 0 * one)
        size, gathers, hardware = 0 * one, self._member.gathers, self._hardware
        loops, total = np.zeros((7, len(rows))), 1e-9 * one
        split = self._dot_cost > 0
        for body in self._bodies.values():
            outer = plan.unroll[0] if body.depth > 1 else one
            unroll = plan.unroll[body.depth > 1] if body.depth else one
            unroll = plan.vectors if along and body.depth == 1 else unroll
            counts = body.counts[:, :4] @ classes + body.counts[:, 4:] @ classes / outer
            arithmetic, loads = counts[_ARITHMETIC], counts[_LOADS] + 2 * counts[_STORES]
            arithmetic = arithmetic + counts[_DOTS] * self._dot_cost
            for kind, run in ((_BY_ROWS, plan.rows), (_BY_STEPS, unroll)):
                if body.counts[kind].any():
                    rounds = np.minimum(np.floor(np.log2(run)), math.log2(lanes))
                    parts = lanes / 2**rounds * (1 + (run % 2**rounds > 0))
                    arithmetic = arithmetic + counts[kind] * (rounds + parts - 1)
                    loads = loads + counts[kind] * parts * 1.5
            if body.counts[_CLAMPED].any():
                each = np.where(self._has_fixed_lanes(plan), 1, 2 * lanes)
                arithmetic, loads = (x + counts[_CLAMPED] * each for x in (arithmetic, loads))
            latency = body.latency / (unroll if along and body.depth == 1 else outer)
            held = body.counts[[_HELD, _ACCUMULATORS], :4] + body.counts[[_HELD, _ACCUMULATORS], 4:]
            operands = np.minimum(
                held[0, _ROW] * plan.rows * outer, held[0, _VECTOR] * plan.vectors
            )
            live = held[1] @ largest * outer + operands * (1 + split) + held[0, 0] + 1 + 2 * split
            if self._matrix and body.depth == 1:
                usual, applies = (
                    (arithmetic, loads, latency, live),
                    plan.rows >= FEWEST_ROWS[self._matrix],
                )
                pairs = zip(self._of_matrices(plan, rows, vectors), usual, strict=True)
                arithmetic, loads, latency, live = (np.where(applies, *each) for each in pairs)
                if self._matrix == "amx":  # Its sums pass through memory.
                    events["bound"] += applies * blocks * (2 * _AMX_LATENCY + 2 * rows * vectors)
            bound = np.maximum(arithmetic / CPU.arithmetic_pipes, loads / CPU.load_pipes)
            if body.ragged:
                bound = bound * np.where((body.ragged & _VECTOR) | (plan.rows > 1), 2, 1)
            cycles = np.maximum(bound, latency) + 1e-9
            events["bound"] += body.steps * cycles
            if body.depth == 1:
                events["resume"] += held[1] @ classes * (blocks - 1)
                events["loop"] += blocks - 1
                ahead = vectors * (plan.ahead > 0) * (_GATHER_COST * rows if gathers else 1)
                events["prefetch"] += body.steps * ahead
            events["load"] += body.steps * loads
            excess = np.maximum(live - hardware.registers, 0)
            excess += 4 * unroll * np.maximum(body.pointers * plan.rows - _POINTERS, 0)
            # With no register to spare, an accumulator goes through memory at each step.
            is_chained = (excess > 0) & (held[1] @ largest > 0)
            events["spill"] += body.steps / outer * (excess + is_chained * _STORE_LATENCY)
            # LLVM now and then spills a tile that leaves it hardly a register.
            events["spill"] += body.steps * bound * _SPILL_RISK * (live + 1 >= hardware.registers)
            events["iteration"] += body.steps / outer / unroll
            events["loop"] += body.steps / outer / body.innermost * (body.innermost > unroll)
            length = (arithmetic + loads) * outer * unroll
            share = length / _DECODED  # A short loop loses next to nothing.
            events["decode"] += body.steps * bound * share * np.minimum(4 * share, 1)
            size, total = size + length, total + body.steps * cycles
            alone = (
                arithmetic / CPU.arithmetic_pipes,
                loads / CPU.load_pipes,
                counts[_STORES],
                latency,
            )
            sizes = (
                live / hardware.registers,
                np.log2(1 + length),
                np.log2(1 + body.innermost / unroll),
            )
            loops += body.steps * np.array([*alone, *(each * cycles for each in sizes)])
        steps = sum(x.steps for x in self._bodies.values() if x.depth == 1)
        return TileCost(events, size, steps, loops / total, self._shares)

    def _note_instruction(self, dot: Expr) -> None:
        """Which takes this sum of words' products, as the emitter will choose it."""
        member, (a, b, _) = self._member, dot.args
        form = dots.form_of(dot.op, member.lanes, self._available)
        self._dot_cost = 0 if dots.is_one_instruction(dot.op, form) else _DOT_COSTS[form]
        if (
            self._row in a.free - b.free
            and a.free.isdisjoint(self._across)
            and member.reductions[0]
        ):
            self._matrix = kind_of(dot.op, member.lanes, self._available)
        if self._matrix == "amx":
            self._amx_steps = amx_steps(member.reductions[0][0].extents[-1])
            words = [x.args[0] if x.op == "word" else x for x in (a, b)]
            moves = self._is_innermost_step, self._across.__contains__
            is_dense = all(
                x.op == "load" and self._stride(x, own) * bits(x.dtype) == 8 * dots.WORD
                for x, own in zip(words, moves, strict=True)
            )
            self._matrix = "amx" if is_dense and self._amx_steps else None

    def _of_matrices(self, plan: MemberPlan, rows: Floats, vectors: Floats) -> list[Floats]:
        """One step's arithmetic, loads and latency, and the registers in use."""
        if self._matrix == "mmla":
            pairs, live = np.ceil(rows / 2), (plan.rows + plan.rows % 2 + 2) * plan.vectors + 1.0
            return [(pairs + 1) * vectors + pairs / 2, pairs + vectors, 0 * rows + 2, live]
        loops = np.ceil(vectors / AMX_VECTORS)
        cycles = vectors * _AMX_CYCLES * CPU.arithmetic_pipes, loops * _AMX_LATENCY
        loads = (vectors + loops) * _AMX_LOAD_CYCLES * CPU.load_pipes
        return [*(each / self._amx_steps for each in (cycles[0], loads, cycles[1])), 0 * rows]

    def _has_fixed_lanes(self, plan: MemberPlan) -> Mask | bool:
        """With no loop along the vector axis, each lane's index is a constant, and no gather."""
        if (axis := self._member.style.vector) is None:
            return False
        extent = self._program.typical(self._member.stage.axes[axis].extent)
        is_one = extent < 2 * plan.vectors * self._member.lanes
        found: Mask = is_one & (plan.computed[axis] >= extent)
        return found

    def _body(self, loops: tuple[Expr, ...]) -> _Body:
        extents = [mean_extents(self._program, each) or [1] for each in loops]
        if extents and Reduction.of(loops[0]).axes[-1:] and loops[0].value[0][-1] in self._across:
            extents[0][-1] = math.ceil(extents[0][-1] / self._member.lanes)
        steps = math.prod(n for each in extents for n in each)
        body = _Body(len(loops), steps, max(extents[-1][-1], 1) if extents else 1)
        return self._bodies.setdefault(tuple(map(tuple, extents)), body)

    def _class(self, node: Expr, loops: tuple[Expr, ...]) -> int:
        """An accumulator differs wherever its reduction does."""
        free = node.free.union(*(each.free for each in loops if node.free & set(each.value[1])))
        is_shared = len(loops) > 1 and free.isdisjoint(loops[0].value[0])
        by_rows = self._row in free and node not in self._reused
        return _ROW * by_rows + _VECTOR * bool(free & self._across) + _SHARED * is_shared

    def _count(self, node: Expr, loops: tuple[Expr, ...]) -> None:
        body, kind = self._body(loops), self._class(node, loops)
        if node.op == "reduce":
            self._reduction(node, loops, kind)
        elif node.op == "word" and not kind & _VECTOR:
            body.counts[_LOADS, kind] -= len(node.args) - 1
        elif node.op == "load":
            self._access(node, body, kind, _LOADS)
            by_rows = self._stride(node, lambda each: each is self._row)
            body.pointers += bool(loops) and by_rows == math.inf and not loads_in(node.args[1:])
        elif node.dtype != INDEX or (kind & _VECTOR and node.op != "linear"):
            body.counts[_ARITHMETIC, kind] += instructions(node)
            body.counts[_DOTS, kind] += node.op in dots.OPERATIONS
            other = "function" if instructions(node) > 1 else "add"
            sort = _MIX_OF.get(node.op, other) if is_float(node.dtype) else "integer"
            self._mix[sort] += body.steps * instructions(node)
        if node.op not in ("const", "var", "reduce") and node.dtype != INDEX:
            wider = any(self._class(user, loops) & 3 > kind & 3 for user in self._users[node])
            body.counts[_HELD, kind] += wider

    def _reduction(self, node: Expr, loops: tuple[Expr, ...], kind: int) -> None:
        reduction, inner, outer = Reduction.of(node), self._body((*loops, node)), self._body(loops)
        is_spread = not loops and not self._across.isdisjoint(reduction.axes)
        inner.counts[_ACCUMULATORS, kind | _VECTOR * is_spread] += len(reduction.starts)
        if moved_sums(reduction, self._available):
            inner.counts[_HELD, 0] += 2  # The 1, and a copy of a term.
        outer.counts[_ARITHMETIC, kind] += 1 + is_spread * 3 * math.log2(self._member.lanes)
        chain: dict[Expr, float] = dict.fromkeys(reduction.accumulators, 0)
        for each in nodes(reduction.updates):
            if before := [chain[x] for x in each.args if x in chain]:
                is_slow = each.op in ("add", "mul", "fma") and "float" in each.dtype
                is_slow |= each.op in dots.OPERATIONS
                chain[each] = max(before) + (CPU.accumulate_cycles if is_slow else 2)
        latency = _SLACK * max(chain.values()) * min(inner.innermost / _WINDOW + 0.5, 1)
        inner.latency = max(inner.latency, latency)
        if (fold := reduction.updates[0]).op == "add" and fold.args[1].op == "mul":
            inner.counts[_ARITHMETIC, self._class(fold, (*loops, node))] -= instructions(fold)
        if has_two_products(fold):  # Both join the sum, one after the other.
            inner.counts[_ARITHMETIC, kind] -= instructions(fold)
            inner.counts[_HELD, 0] += _PAIR_REGISTERS
            inner.latency *= 2
            if "adders" in self._available and fills_adders(reduction):
                inner.counts[_ARITHMETIC, kind] -= 2 * instructions(fold)
        if scatter_of(self._member.stage):
            inner.counts[[_LOADS, _STORES], kind] += 1
            inner.latency = 0
        elif loads_in(reduction.extents[:1]) and reduction.extents[0].op not in _UNIFORM:
            # Rows or lanes with extents of their own all take the steps of the longest.
            inner.ragged = bool(reduction.extents[0].free & self._across) * 2 + (
                self._row in reduction.extents[0].free
            )

    def _access(self, node: Expr, body: _Body, kind: int, counted: int) -> None:
        counts, lanes = body.counts, self._member.lanes
        counts[_ARITHMETIC, kind] += node.args[0] is not TRUE
        self._mix["guard"] += body.steps * (node.args[0] is not TRUE)
        if node.free.isdisjoint(self._across):
            counts[counted, kind] += 1
            self._mix["load"] += body.steps
            return
        stride = self._stride(node, lambda each: each in self._across)
        clamps = (x for x in nodes(node.args[1:]) if x.op in ("min", "max") and x.dtype == INDEX)
        clamped = frozenset[Var]().union(*(each.free for each in clamps))
        by_rows = self._stride(node, lambda each: each is self._row) == 1
        by_rows &= self._row not in clamped and node not in self._reused
        in_blocks = stride < math.inf and node.args[0] is TRUE
        if stride < math.inf and clamped & self._across:
            sort = "gathered"
            counts[_CLAMPED, kind] += 1
        elif stride == 1:
            sort = "unaligned" if self._crosses_lines(node) else "load"
            counts[counted, kind] += 1 + (sort == "unaligned") * lanes / 16
        elif stride <= NEAR and node.args[0] is TRUE and (counted == _LOADS or by_rows):
            sort = "strided"
            counts[counted, kind] += 1 if by_rows else max(stride, 1)
            counts[_ARITHMETIC, kind] += max(stride - 1, 1)
        elif in_blocks and by_rows:
            sort = "transposed"
            counts[_BY_ROWS, kind] += 1
        elif in_blocks and self._stride(node, self._is_innermost_step) == 1:
            sort = "transposed"
            counts[_BY_STEPS, kind] += 1
        else:
            sort = "gathered"
            counts[[_ARITHMETIC, counted], kind] += lanes * (2 - in_blocks)
        if sort in ("strided", "transposed"):  # A vector whose width varies is gathered instead.
            sizes = [
                self._program.typical(x.extent) for x in self._across if x.extent.op != "const"
            ]
            counts[[_ARITHMETIC, counted], kind] += sum(
                2 * lanes / math.ceil(n / lanes) for n in sizes
            )
        self._mix[sort] += body.steps

    def _is_innermost_step(self, axis: Var) -> bool:
        return any(axis in each.axes[-1:] for depth in self._member.reductions for each in depth)

    def _stride(self, node: Expr, moves: Callable[[Var], bool]) -> float:
        """The elements from one index of these axes to the next. Infinite for a gather."""
        known = {each: Reach(((0, 1),)) for each in node.free if moves(each)}
        if (panel := panel_of(node)) and panel[0] in known:
            return 1
        stride, pitch, shape = 0.0, 1, node.value.shape
        for number in reversed(self._layouts[node.value] or range(len(shape))):
            if not (index := node.args[1 + number]).free.isdisjoint(known):
                stride += float(reach_of(index, known).slope(0) or math.inf) * pitch
            pitch *= self._program.typical(shape[number])
        return stride

    def _crosses_lines(self, node: Expr) -> bool:
        """Whether its vectors may start anywhere. The rows of a scratch buffer are aligned."""
        layout, lanes, shape = self._layouts[node.value], self._member.lanes, node.value.shape
        last = (layout or range(len(shape)))[-1]
        (offset,) = substituted(
            [node.args[1 + last]], {each: each * lanes for each in self._across}
        )
        is_uneven = not layout and len(shape) > 1 and (shape[last] % lanes).high > 0
        return is_uneven or (offset % lanes).high > 0
