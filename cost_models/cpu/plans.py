"""The prior and the features of any plan: its events are counted, group by group, and priced."""

from __future__ import annotations

from dataclasses import astuple

import numpy as np
from numpy.typing import ArrayLike

from harl.core.hardware import Hardware
from harl.core.sketch import Floats, Ints
from harl.cost_models.cpu.groups import GroupCounts
from harl.cost_models.estimate import Estimate, scaled_log
from harl.cost_models.nest import LINE_BYTES
from harl.cost_models.settings import CPU, PLAN
from harl.kernels.plan import Knobs
from harl.kernels.work import elements, work

_COSTS = np.array(astuple(PLAN))
_DESCRIBED = 3
"""The stages whose register tiles are features: those with the most work."""


class PlanFeatures:
    def __init__(self, knobs: Knobs, hardware: Hardware) -> None:
        self._knobs, self._hardware, program = knobs, hardware, knobs.structure.program
        self._work = {
            (g, m): work(program, each.stage) * elements(program, each.stage)
            for g, group in enumerate(knobs.groups)
            for m, each in enumerate(group.members)
        }

    def cycles(self, decisions: Ints) -> Floats:
        cycles: Floats = _COSTS @ self.events(decisions)
        return cycles

    def events(self, decisions: Ints) -> Floats:
        """[kind, plan], on the busiest core, in the order of `PlanCosts`."""
        events: Floats = np.sum([each.events for each in self._counts(decisions)], axis=0)
        return events

    def __call__(self, decisions: Ints) -> Estimate:
        groups, hardware = self._counts(decisions), self._hardware
        events = np.sum([each.events for each in groups], axis=0)
        parts = events * _COSTS[:, None]
        cycles, heaviest = parts.sum(axis=0), sorted(self._work, key=lambda x: -self._work[x])
        at_peak = sum(self._work.values()) / hardware.lanes(4) / hardware.cores / CPU.issue_width
        main = groups[heaviest[0][0]]
        tile, plan = main.plan.members[heaviest[0][1]], main.plan
        columns = [
            scaled_log(cycles / max(at_peak, 1)),
            scaled_log(tile.vectors * hardware.lanes(4)),
        ]
        columns += [scaled_log(tile.rows), *(parts / cycles)]
        columns += [plan.threads / 2, plan.clip * 1.0, plan.columns_first * 1.0]
        first, second, _ = hardware.cache_bytes
        sizes: list[ArrayLike] = [plan.jobs, plan.steps, main.step_lines * LINE_BYTES / first]
        sizes += [main.job_lines * LINE_BYTES / second, len(groups), len(self._work)]
        columns += [scaled_log(each) for each in sizes]
        for group, number in heaviest[:_DESCRIBED]:
            member, own = (
                groups[group].plan.group.members[number],
                groups[group].plan.members[number],
            )
            axes = member.style.vector, member.style.row
            extents = (1 if each is None else own.computed[each] for each in axes)
            columns += map(scaled_log, (own.rows, own.vectors, *own.unroll, *extents))
            columns += [own.vector_outside * 1.0, own.overlap * 1.0]
            columns += [np.array(-1 if each is None else each) / 4 for each in axes]
        code_size = np.sum([each.code_size for each in groups], axis=0) / 8
        traffic = events[list(vars(PLAN)).index("far_line")] * LINE_BYTES * hardware.cores
        return Estimate(columns, cycles * CPU.uncounted / CPU.clock_hz, code_size, traffic)

    def _counts(self, decisions: Ints) -> list[GroupCounts]:
        plans = self._knobs.plans(decisions)
        return [GroupCounts(self._knobs.structure, each, self._hardware) for each in plans]
