"""The prior and the features of any plan: its events are counted, group by group, and priced."""

from __future__ import annotations

import math
from dataclasses import astuple

import numpy as np
from numpy.typing import ArrayLike

from harl.core.hardware import Hardware
from harl.core.sketch import Floats, Ints
from harl.cost_models.cpu import scratch
from harl.cost_models.cpu.coefficients import factors
from harl.cost_models.cpu.groups import GroupCounts
from harl.cost_models.cpu.members import member_features
from harl.cost_models.estimate import Estimate, scaled_log
from harl.cost_models.nest import LINE_BYTES
from harl.cost_models.settings import CPU, PLAN, UNFIT
from harl.kernels.plan import Knobs
from harl.kernels.work import elements, steps, table_axes, with_loops, work

WIDTH = 62
"""The most columns, beside the three that all sketches have. Saved models depend on it."""
PROFILE = 6, len(vars(PLAN))
"""The stages of a profile, and their kinds of event. The last stands for all the lighter ones."""
_COSTS = np.array(astuple(PLAN))


class PlanFeatures:
    """The features describe the whole, the stage with the most work, and that stage's group."""

    def __init__(self, knobs: Knobs, hardware: Hardware, *, learned: bool = True) -> None:
        """Unless they are `learned`, the costs are those that were set by hand."""
        self._learned = learned
        self._knobs, self._hardware, program = knobs, hardware, knobs.structure.program
        self._work = {
            (g, m): work(program, each.stage) * elements(program, each.stage)
            for g, group in enumerate(knobs.groups)
            for m, each in enumerate(group.members)
        }

    def cycles(self, decisions: Ints, scales: Floats | float = 1.0) -> Floats:
        """At the costs set by hand, times `scales`, with surcharges for a slow build and a cap.

        A descent on the learned costs finds their errors, and ends in slower kernels.
        """
        groups = self._counts(decisions)
        size = sum(each.code_size for each in groups) / CPU.cheap_code_size
        cycles: Floats = (_COSTS * scales) @ sum(each.events.sum(axis=0) for each in groups)
        if self._hardware.max_workspace_bytes is not None:
            excess = scratch.excess(self._knobs, self._hardware, decisions)
            cycles = cycles * np.where(excess > 1, UNFIT * excess, 1)
        return cycles * (1 + CPU.build_cost * np.log2(1 + size))

    def events(self, decisions: Ints) -> Floats:
        """[kind, plan], on the busiest core, in the order of `PlanCosts`."""
        events: Floats = np.vstack([each.events for each in self._counts(decisions)]).sum(axis=0)
        return events

    def stages(self, decisions: Ints) -> tuple[Floats, Floats]:
        """Each stage's cycles at the costs set by hand, and its features: [stage, column, plan]."""
        return self._stages(self._counts(decisions))

    def _stages(self, groups: list[GroupCounts]) -> tuple[Floats, Floats]:
        program, cycles = (
            self._knobs.structure.program,
            [x.events * _COSTS[:, None] for x in groups],
        )
        pairs = zip(groups, cycles, strict=True)
        features = [member_features(program, *each, self._hardware) for each in pairs]
        return np.concatenate(cycles), np.concatenate(features)

    def _learned_cycles(self, groups: list[GroupCounts]) -> Floats:
        """The geometric mean of the networks' estimates."""
        cycles, features = self._stages(groups)
        mean: Floats = np.exp(np.log((cycles * factors(features)).sum(axis=(1, 2))).mean(axis=0))
        return mean

    def __call__(self, decisions: Ints) -> Estimate:
        groups, hardware = self._counts(decisions), self._hardware
        events = np.vstack([each.events for each in groups]).sum(axis=0)
        parts = events * _COSTS[:, None]
        cycles, (group, number) = parts.sum(axis=0), max(self._work, key=self._work.__getitem__)
        at_peak = sum(self._work.values()) / hardware.lanes(4) / hardware.cores / CPU.issue_width
        tile = groups[group].plan.members[number]
        code_size = np.sum([each.code_size for each in groups], axis=0) / 8
        sizes: list[ArrayLike] = [cycles / max(at_peak, 1), tile.vectors * hardware.lanes(4)]
        sizes += [tile.rows, len(groups), len(self._work), code_size / 32 + 0.01]
        sizes += [hardware.vector_bytes / 32, math.sqrt(max(at_peak, 1) / 3e5)]
        shares = dict(zip(vars(PLAN), parts / cycles, strict=True))
        shares["crossed_line"] += shares.pop("neighbours_line")
        columns = [*map(scaled_log, sizes), *shares.values()]
        columns += self._of_group(groups[group]) + self._of_stage(groups[group], number)
        traffic = events[list(vars(PLAN)).index("far_line")] * LINE_BYTES * hardware.cores
        profile = np.sqrt(self._by_stage(groups) * _COSTS[:, None] / cycles, dtype=np.float32)
        cycles = self._learned_cycles(groups) if self._learned else cycles
        return Estimate(
            columns, cycles / CPU.clock_hz, code_size, traffic, np.moveaxis(profile, 2, 0)
        )

    def _by_stage(self, groups: list[GroupCounts]) -> Floats:
        found, ranks = np.zeros((*PROFILE, len(groups[0].jobs))), self._knobs.structure.ranks
        for counts in groups:
            for member, events in zip(counts.plan.group.members, counts.events, strict=True):
                found[min(ranks[member.stage.name], len(found) - 1)] += events
        return found

    def _of_group(self, counts: GroupCounts) -> list[Floats]:
        plan, group, (first, second, _) = counts.plan, counts.plan.group, self._hardware.cache_bytes
        sizes = [
            plan.jobs / self._hardware.cores,
            plan.steps,
            counts.step_lines * LINE_BYTES / first,
        ]
        sizes += [counts.job_lines * LINE_BYTES / second]
        splits_columns = counts.shared_axis == group.last.style.vector
        flags: list[ArrayLike] = [plan.threads / 2, plan.clip, splits_columns, bool(group.blocked)]
        flags += [sum(each.is_pack for each in group.members) / 2]
        flags += [any(table_axes(each.stage) for x in self._knobs.groups for each in x.members)]
        return [*map(scaled_log, sizes), *(np.asarray(each, float) for each in flags)]

    def _of_stage(self, counts: GroupCounts, number: int) -> list[Floats]:
        plan, program, hardware = counts.plan, self._knobs.structure.program, self._hardware
        member, own = plan.group.members[number], plan.members[number]
        rows, columns = (
            1 if n is None else own.computed[n] for n in (member.style.row, member.style.vector)
        )
        depth = max(max(steps(program, loops) for _, loops in with_loops(member.stage.values)), 1)
        block = depth / (plan.steps if plan.group.blocked and member is plan.group.last else 1)
        width = own.vectors * member.lanes
        sizes: list[ArrayLike] = [own.rows * own.vectors * 2 / hardware.registers, own.vectors]
        sizes += [*own.unroll, rows / own.rows, columns / width, block / 128]
        sizes += [block * each * 4 / hardware.cache_bytes[0] for each in (width, own.rows, columns)]
        sizes += [block * rows * 4 / hardware.cache_bytes[1]]
        flags: list[ArrayLike] = [own.vector_outside, own.overlap, own.prefetch, own.ahead / 16]
        flags += [member.style.along, member.is_aligned, rows % own.rows > 0, columns % width > 0]
        return [*map(scaled_log, sizes), *(np.asarray(each, float) for each in flags)]

    def _counts(self, decisions: Ints) -> list[GroupCounts]:
        plans = self._knobs.plans(decisions)
        return [GroupCounts(self._knobs.structure, each, self._hardware) for each in plans]
