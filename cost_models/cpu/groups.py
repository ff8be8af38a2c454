"""What happens in one group of a plan, and how often: instructions, loops and cache misses."""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from harl.core.dtypes import bits
from harl.core.hardware import Hardware
from harl.core.sketch import Floats, Ints, Mask, ceil_div
from harl.cost_models.cpu.footprints import Footprints
from harl.cost_models.cpu.instructions import Instructions, TileCost
from harl.cost_models.nest import LINE_BYTES
from harl.cost_models.settings import PLAN
from harl.kernels.expr import Buffer, Var
from harl.kernels.plan import GroupPlan, MemberPlan, Threads
from harl.kernels.program import Program
from harl.kernels.structure import Layout, Member, Structure
from harl.kernels.tile import MOST_JOINED
from harl.kernels.work import scatter_of, table_axes

_CALL, _JOB = 3, 4
"""Levels of loops. The first three are a register tile, and the two loops around it."""
_GATHER_STEPS = 24
"""A gather that is prefetched fewer steps ahead gains nothing over the core's own look ahead."""
_RESULT_SHARE = 0.1
"""How far a program's result counts as handed on. Most kernels that follow share it out by rows."""
_ACTIVATION_SHARE = 0.15
"""The same of all that a layer with packed weights reads and writes, but for those weights."""
_ALIASED_RUNS = 8
"""A step whose broadcast falls into the same set of a cache as the last costs so many stretches."""
_AWAKE = 0.25
"""The share of a launch that it takes while the threads still spin after the one before."""
_LATE_JOB = 0.06
"""Cores differ in speed, and the others can only wait for the job that a slow one has begun."""
_THREADS_PER_LAUNCH = 64
"""Each thread reports its end in one cache line, so this many more double a launch's time."""
_LINE_CYCLES = (1.0, 2.5, 8.0)
"""The least that a line takes to come from the second cache, from the third, and from memory."""


class MemberCounts(NamedTuple):
    """Of one member. The arrays are [access, level, plan], as `Footprints` gives them."""

    number: int
    footprints: Footprints
    touched: Floats
    """The lines that one core touches, if nothing stays cached from one iteration to the next."""
    runs: Floats
    lines: Floats
    crowding: Floats
    """What its lines lose of a cache, where they reach only some of the sets."""
    tile: TileCost
    events: dict[str, Floats]
    """By the names in `PlanCosts`, on the busiest core. The last member has its group's own."""


@functools.lru_cache(maxsize=4096)
def _analysed(
    program: Program,
    member: Member,
    layouts: tuple[tuple[Buffer, Layout | None], ...],
    blocked: tuple[Var, ...],
    hardware: Hardware,
) -> tuple[Instructions, Instructions | None, Footprints]:
    """The instructions are those of its interior, and of its border, if it has one."""
    given, interior = (program, member, dict(layouts)), member.interior
    border = Instructions(*given, hardware, member.stage.values) if interior.margins else None
    return Instructions(*given, hardware, interior.values), border, Footprints(*given, blocked)


def _interior_shares(member: Member, tile: Floats, sizes: list[int]) -> tuple[Floats, float]:
    """The share of its register tiles that touch no border, and that of its single vectors."""
    tiles, vectors = np.ones(tile.shape[1]), 1.0
    for number, (axis, size) in enumerate(zip(member.stage.axes, sizes, strict=True)):
        if sides := sum(axis in each.free for each in member.interior.margins):
            width = member.lanes if number == member.style.vector else 1
            tiles *= np.maximum(1 - sides / np.ceil(size / tile[number]), 0)
            vectors *= max(1 - sides / math.ceil(size / width), 0)
    return tiles, vectors


def _mean_side(
    member: Member, own: MemberPlan, axis: int | None, side: Ints, counts: Floats, sizes: list[int]
) -> Floats:
    """Of the register tiles along that axis, in rows or vectors.

    The rest of a size that varies is cut as in `pieces`, and those tiles join the `counts`.
    """
    if axis is None:
        return side * 1.0
    lanes = member.lanes if axis == member.style.vector else 1
    length, extent = own.computed[axis], member.stage.axes[axis].extent
    overlaps = own.overlap * (extent.op == "const" or extent.low >= side * lanes)
    if extent.op != "const":
        digits = np.log2(side / (MOST_JOINED / 2 if lanes > 1 else 1)) / 2
        rests = np.maximum(digits - 0.5, 0) * length / sizes[axis] * (1 - overlaps)
        counts[axis, 0] = np.minimum(counts[axis, 0] + rests, np.ceil(length / lanes))
    mean: Floats = np.where(overlaps, side, np.ceil(length / lanes) / counts[axis, 0])
    return mean


@functools.lru_cache(maxsize=64)
def argument_lines(program: Program) -> float:
    sizes = (math.prod(map(program.typical, x.shape)) * bits(x.dtype) for x in program.arguments)
    return sum(sizes) / 8 / LINE_BYTES


class GroupCounts:
    """Each array has a value for each plan of a batch. Footprints are in cache lines."""

    def __init__(self, structure: Structure, plan: GroupPlan, hardware: Hardware) -> None:
        self.plan, self._structure, self._hardware = plan, structure, hardware
        group, zero = plan.group, np.zeros(len(plan.jobs))
        self.threads = np.where(plan.threads > 0, np.minimum(plan.jobs, hardware.cores), 1)
        self.jobs = self._busiest()
        """Of the busiest thread."""
        self._scratch = group.scratch
        self.code_size, self.step_lines, self.job_lines = zero.copy(), zero + 1, zero + 1
        is_cut = np.array([*(each > 1 for each in plan.counts), plan.jobs == 1])
        earliest, latest = is_cut.argmax(axis=0), len(is_cut) - 1 - is_cut[::-1].argmax(axis=0)
        slowest, self._fastest = np.where(
            plan.columns_first, [latest, earliest], [earliest, latest]
        )
        self.shared_axis = np.where(plan.threads == Threads.TURNS, self._fastest, slowest)
        """Along which the threads' jobs differ. The number after the last stands for none."""
        # What a member's transfers cost depends on all the members' footprints.
        self.members = list(map(self._member, range(len(group.members))))
        launches, events = 1 + _AWAKE * plan.steps * group.in_lockstep, self.members[-1].events
        launches = launches * (1 + np.maximum(self.threads - 2, 0) / _THREADS_PER_LAUNCH)
        if group.in_lockstep:  # All of a thread's tiles come between two steps of one.
            self.step_lines *= self.jobs
            events["call"] += (self.jobs - 1) * plan.steps
        for each in self.members:
            self._transfers(each)
        events["job"], events["launch"] = self.jobs, (plan.threads > 0) * launches + 0.01
        kinds = vars(PLAN)
        self.events = np.array([[x.events.get(k, zero) for k in kinds] for x in self.members])
        """[member, kind, plan]"""

    def _busiest(self) -> Floats:
        """The jobs of the core that has the most work, counted in whole tiles."""
        plan = self.plan
        jobs: Floats = np.ceil(plan.jobs / self.threads)
        last, whole = plan.group.last, np.ones(len(jobs))
        for number, (extent, size) in enumerate(zip(plan.extents, plan.tile, strict=True)):
            lanes = last.lanes if number == last.style.vector else 1
            whole *= extent // size + ceil_div(extent % size, lanes) / ceil_div(size, lanes)
        # Clipped tiles are smaller, but mostly fall to one core.
        clipped = jobs - (plan.jobs - whole) / self.threads**2
        jobs = np.where(plan.clip, np.clip(clipped, whole / self.threads, whole), jobs)
        jobs = jobs + _LATE_JOB * (self._hardware.own_pool & (self.threads > 1))
        axes = {each for member in plan.group.members for each in member.stage.axes}
        reductions = (x for member in plan.group.members for x in member.reductions[0])
        if any(
            x.free & axes and x.op != "select" and x.high < 2**24
            for each in reductions
            for x in each.extents
        ):
            lead = np.where(plan.threads == Threads.TURNS, 1 / jobs, 1) * (1 - 1 / self.threads)
            jobs = jobs * (1 + lead)  # The last rows of a triangle are the longest.
        return jobs

    def _member(self, number: int) -> MemberCounts:
        """Count its instructions, and add its footprints to the group's."""
        plan, group, program = self.plan, self.plan.group, self._structure.program
        member, own, region = group.members[number], plan.members[number], group.regions[number]
        buffers = dict.fromkeys(
            [*member.stage.outputs, *(each.value for each in member.stage.loads)]
        )
        layouts = tuple((each, self._structure.layouts.get(each.name)) for each in buffers)
        blocked = tuple(group.blocked) if member is group.last else ()
        instructions, on_border, footprints = _analysed(
            program, member, layouts, blocked, self._hardware
        )
        sizes = [program.typical(each.extent) for each in member.stage.axes]
        of_job = [
            np.minimum(x.extent(plan.tile), n) if x else n
            for x, n in zip(region, sizes, strict=True)
        ]
        boxes = self._boxes(member, own, of_job)
        if blocked:
            boxes = np.vstack([boxes, [[*[plan.step[-1]] * _JOB, plan.tile[-1]]]])
        blocks = plan.steps if blocked else 1
        calls = self.jobs * (plan.steps if group.slides[number] else 1)
        if (ring := group.rings[number]) is not None:
            calls = calls + self.jobs * (own.held[ring] / own.computed[ring] - 1)
        counts = np.ceil(boxes[:, _CALL, None] / boxes[:, :_JOB])
        rows, vectors = (
            _mean_side(member, own, axis, side, counts, sizes)
            for axis, side in ((member.style.row, own.rows), (member.style.vector, own.vectors))
        )
        visits = np.vstack([counts.prod(axis=0) * calls, self.jobs])
        tiles, cost = visits[0] / blocks, instructions(own, rows, vectors, blocks)
        parts = [(tiles, cost)]
        if on_border:  # A register tile that touches it is cut into single vectors.
            inside, unmasked = _interior_shares(member, boxes[:, 0], sizes)
            one = np.ones_like(own.rows)
            single = replace(own, rows=one, vectors=own.vectors if member.style.along else one)
            given = single, one * 1.0, single.vectors * 1.0, blocks
            pieces = tiles * rows * vectors / single.vectors
            parts = [
                (tiles * inside, cost),
                (pieces * np.maximum(unmasked - inside, 0), instructions(*given)),
                (pieces * (1 - unmasked), on_border(*given)),
            ]
        events: dict[str, Floats] = defaultdict(lambda: 0 * tiles, call=calls + 0.0)
        for count, part in parts:
            for kind, each in (*part.events.items(), ("tile", 1)):
                events[kind] += count * each
        peeled = (rows < own.rows) * 0.6 + (vectors < own.vectors) * 0.6
        self.code_size += cost.code_size * (1 + peeled + plan.clip / 2)
        for stream in group.streams[number]:
            events["prefetch"] += cost.steps * tiles * own.fetches(member, stream)
            events["call"] += tiles * blocks * own.prefetch  # For finding their addresses.
        lines, runs, room = footprints(boxes)
        # Each scratch buffer is counted half by its writer and half by a reader.
        shares = np.array([0.5 if each.name in self._scratch else 1 for each in footprints.buffers])
        near = group.revisited[number] - self._scratch
        is_new = np.array([each.name not in near for each in footprints.buffers])
        is_in_step = group.slide is None or group.slides[number]
        self.step_lines += (shares * is_new) @ lines[:, _CALL] * is_in_step
        of_tile = np.where(shares[:, None] < 1, lines[:, _CALL] / 2, lines[:, _JOB])
        self.job_lines += is_new @ of_tile
        known = number, footprints, lines * visits, runs, lines, room - lines
        return MemberCounts(*known, cost, events)

    def _boxes(self, member: Member, own: MemberPlan, of_job: list[Ints | int]) -> Floats:
        """[axis, level, plan]: what one iteration covers at each level."""
        boxes = np.ones((len(own.computed), _JOB + 1, len(own.rows)))
        whole = ((scatter := scatter_of(member.stage)) and scatter.places) or table_axes(
            member.stage
        )
        orders = [member.loop_order(vector_outside=each)[::-1] for each in (False, True)]
        for axis, extent in enumerate(own.computed):
            first = own.rows if axis == member.style.row else 1
            first = own.vectors * member.lanes if axis == member.style.vector else first
            first = extent if member.stage.axes[axis] in whole else first
            depth = np.where(own.vector_outside, orders[1].index(axis), orders[0].index(axis))
            inside = np.arange(_CALL)[:, None] > depth
            boxes[axis, :_CALL] = np.where(inside, extent, np.minimum(first, extent))
            boxes[axis, _CALL], boxes[axis, _JOB] = extent, of_job[axis]
        return boxes

    def _unfetched(self, number: int, buffers: list[Buffer]) -> Floats:
        """[access, plan]: the share of a stream that no reduction has prefetched.

        A thread's first panel is not, and neither are the vectors for which no tile has a turn.
        """
        plan, group = self.plan, self.plan.group
        shares = np.zeros((len(buffers), len(plan.jobs)))
        for reader, streams in enumerate(group.streams):
            for stream in streams:
                (loads, copier), member, own = stream, group.members[reader], plan.members[reader]
                if group.members[number].stage.name != (copier or member.stage.name):
                    continue
                vector = member.style.vector or 0
                vectors, reach = (
                    np.ceil(own.computed[vector] / member.lanes),
                    group.regions[reader][vector],
                )
                panels, sharing = np.ceil(vectors / own.vectors), own.turns(member, stream)
                turns = sharing * own.fetches(member, stream) / len(loads)
                is_blocked = plan.steps > 1 if group.blocked and member is group.last else False
                by_panel = own.vector_outside * (copier is None) * np.logical_not(is_blocked)
                batch = (n for n in member.batch if member.stage.axes[n] in loads[0].free)
                run = np.where(by_panel, panels, 1.0) * math.prod(own.computed[n] for n in batch)
                run = np.where(is_blocked, plan.steps, run)
                for axis, _ in reach.slopes if reach else ():
                    onward = (self._fastest == axis) & (plan.threads != Threads.TURNS)
                    run = run * np.where(onward, np.minimum(plan.counts[axis], self.jobs), 1)
                fetched = np.minimum(turns / own.vectors, 1) * (1 - 1 / run)
                # With one row there is no arithmetic that could hide the wait.
                fetched = fetched * (1 - 1 / (sharing * own.rows))
                shares[[each == loads[0].value for each in buffers]] = 1 - fetched
        for node in group.members[number].gathers:
            is_fetched = plan.members[number].ahead >= _GATHER_STEPS
            shares[[each == node.value for each in buffers]] = np.where(is_fetched, 0, 0.5)
        return shares

    def _between_cores(
        self, counts: MemberCounts, follows: Floats, lines: Floats, is_handed_on: Mask
    ) -> None:
        """`lines` are a core's own of each buffer. Those that are handed on are another group's.

        Two groups that share a buffer out along its outermost dimension keep to their own parts.
        """
        plan, is_parallel = self.plan, self.threads > 1
        footprints, events = counts.footprints, counts.events
        outermost, innermost = (
            np.pad(each @ follows, [(0, 0), (0, 1)]) > 0 for each in footprints.ends
        )
        is_turns = plan.threads == Threads.TURNS
        crossed = lines * (is_turns | ~outermost[:, self.shared_axis]) * is_parallel
        shares = np.zeros(is_handed_on.shape)
        shares[0] = _RESULT_SHARE
        if footprints.is_cold.any():
            shares = np.maximum(shares, _ACTIVATION_SHARE * (1 - footprints.is_cold))
        events["crossed_line"] += (crossed * is_handed_on).sum(axis=0)
        events["neighbours_line"] += (crossed * shares * ~is_handed_on).sum(axis=0)
        tiles = np.choose(self._fastest, [*plan.counts, plan.jobs])
        borders = np.where(is_turns, tiles - 1, 1) * innermost[0, self.shared_axis]
        # A thread's run of jobs may also end in the middle of a row of tiles.
        ends_within = (plan.jobs // self.threads % tiles > 0) & innermost[0, self._fastest]
        borders = np.maximum(borders, ends_within * tiles / plan.jobs)
        is_shared = footprints.buffers[0].name not in self._scratch
        borders = borders * footprints.rows * is_parallel * is_shared
        events["border"] += borders
        events["split_line"] += borders * footprints.is_uneven

    def _transfers(self, counts: MemberCounts) -> None:
        """Data that an outer loop uses again are still cached if one iteration's footprint fits."""
        number, footprints, touched, runs, lines, crowding, _, events = counts
        plan, layouts = self.plan, self._structure.layouts
        is_outer = np.array([each.name not in self._scratch for each in footprints.buffers])[
            :, None
        ]
        region = (*plan.group.regions[number], None)[: footprints.moves.shape[1]]
        # Along which axes of the jobs an access moves. The last column stands for a single job.
        follows = np.array(
            [[bool(x and x.slope(n)) for n in range(len(plan.tile))] for x in region]
        ).reshape(footprints.moves.shape[1], len(plan.tile))
        moves = np.hstack([footprints.moves @ follows, np.ones((len(is_outer), 1), bool)])
        fastest, is_shared_out = self._fastest, moves[:, self.shared_axis]
        # Each line comes once to the core, again for its later jobs, and again within a job.
        own = np.minimum(
            footprints.whole_lines / np.where(is_shared_out, self.threads, 1), touched[:, _JOB]
        )
        again = np.maximum(touched[:, :-1] - touched[:, 1:], 0)
        again[:, _CALL] = np.where(is_outer, again[:, _CALL], touched[:, _CALL])
        later = (touched[:, _JOB] - own) * is_outer
        apart = self.job_lines + crowding[:, _JOB] + own * moves[:, fastest]
        everything = argument_lines(self._structure.program)
        # What another group has written may lie in another core's cache.
        is_handed_on = np.array([each.name in layouts for each in footprints.buffers])[:, None]
        distances = np.vstack([lines[:, :_CALL].sum(axis=0), self.step_lines]) + crowding[:, :_JOB]
        near = plan.group.revisited[number]
        is_near = np.array([each.name in near for each in footprints.buffers])[:, None]
        transfers = []
        for size in self._hardware.cache_bytes[:2]:

            def missed(lines: Floats, size: int = size) -> Floats:
                share: Floats = np.clip(lines * LINE_BYTES / size - 0.6, 0, 1)
                return share

            first = np.maximum(
                missed(everything / self.threads + own), is_handed_on * (self.threads > 1) / 2
            )
            first = np.maximum(first, footprints.is_cold)
            first = np.where(is_near, np.minimum(first, missed(self.job_lines)), first)
            reused = (again * missed(distances)).sum(axis=1)
            transfers.append(reused + later * missed(apart) + own * first * is_outer)
        held = everything + footprints.whole_lines * is_handed_on
        beyond = np.clip(held * LINE_BYTES / self._hardware.cache_bytes[2] - 0.5, 0, 1)
        from_memory = own * is_outer * ~is_near * np.maximum(beyond, footprints.is_cold)
        totals = [each.sum(axis=0) for each in (*transfers, from_memory)]
        unfetched = self._unfetched(number, footprints.buffers)
        events["unfetched_line"] += (unfetched * transfers[1]).sum(axis=0)
        events["unfetched_cold_line"] += (unfetched * from_memory).sum(axis=0)
        streams = {x.value for x in plan.group.members[number].shared_loads}
        is_stream = np.array([each in streams for each in footprints.buffers])[:, None]
        late = (transfers[0] * is_stream).sum(axis=0)
        pages = transfers[0] * is_stream / np.maximum(runs[:, 0], 1) * footprints.page_share
        events["near_run"] += pages.sum(axis=0) / 2
        strided = plan.group.members[number].strided
        is_strided = np.array([each.name in strided for each in footprints.buffers])[:, None]
        aliased = transfers[0] * is_strided * footprints.set_share
        events["near_run"] += _ALIASED_RUNS * aliased.sum(axis=0)
        events["late_line"] += late * (plan.members[number].ahead == 0)
        events["broadcast_line"] += (transfers[0][1:].sum(axis=0) - late) * bool(streams)
        events["evicted_line"] += (transfers[1] * ~is_outer).sum(axis=0)
        events["stored_line"] += transfers[1][0]
        self._between_cores(counts, follows, own * is_outer * ~is_near, is_handed_on)
        for kind, count in zip(("near_line", "far_line", "memory_line"), totals, strict=True):
            events[kind] += count
        events["run"] += (transfers[1] / np.maximum(runs[:, 1], 1)).sum(axis=0)
        if not plan.group.members[number].reductions[0]:
            events["near_run"] += (transfers[0] / np.maximum(runs[:, 1], 1)).sum(axis=0)
        least = np.max(
            [count * cycles for count, cycles in zip(totals, _LINE_CYCLES, strict=True)], axis=0
        )
        events["stall"] += np.maximum(least - events["bound"], 0) / 2
