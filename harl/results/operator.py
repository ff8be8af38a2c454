"""What `harl.tune` returns."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import tvm
from tvm import s_tir
from tvm.s_tir import meta_schedule as ms

from harl.build import export as shipping
from harl.build.cuda import any_cuda_compiler
from harl.core.files import destination
from harl.core.goal import Goal, pareto_front
from harl.core.trial import Trial
from harl.runtime.threads import warn_of_threads
from harl.targets.boards import linker_for
from harl.targets.device import Site
from harl.targets.hardware import config_of
from harl.tir.operator import Operator
from harl.tir.traces import REFUSALS


@dataclass(frozen=True, eq=False)
class Result:
    """The checked winner of a task, and all its trials in the work folder."""

    latency_s: float
    """Seconds for one call of the winner, timed again after the search."""
    schedule: s_tir.Schedule = field(repr=False)
    """`schedule.mod` builds with plain TVM."""
    target: tvm.target.Target
    threads: int
    work_dir: Path
    trials: list[Trial] = field(repr=False)
    _operator: Operator = field(repr=False)
    _records: list[list[Any]] = field(repr=False)
    _stopped: str = field(repr=False)
    _remote: bool = field(repr=False)
    _spelling: str = field(repr=False)
    """The arguments that name this task in a call of `harl.tune`."""
    _goal: Goal = field(repr=False)

    def build(self) -> tvm.runtime.Module:
        """The kernel: call it as `["main"](*tensors)`, or `export_library` it."""
        if self.target.kind.name == "cuda":
            with any_cuda_compiler():
                return tvm.tirx.build(self.schedule.mod, target=self.target)
        if not self._remote:
            warn_of_threads("kernel", self.threads)
        return tvm.tirx.build(self.schedule.mod, target=self.target)

    def export(self, path: str | os.PathLike[str]) -> Path:
        """Write a shared library (`.so`), or a Python file (`.py`) that needs only TVM."""
        if destination(path, (".so", ".py")).suffix == ".py":
            return shipping.export_script(self._operator.mod, self.schedule, path, self._config)
        with any_cuda_compiler():
            built = tvm.tirx.build(self.schedule.mod, target=self.target)
        return shipping.export_library(built, path, Site(self.target, linker_for(self.target)))

    @cached_property
    def pareto(self) -> list[Trial]:
        """The trials that no other beats in latency, workspace and traffic. Fastest first."""
        return pareto_front(self.trials)

    @property
    def _config(self) -> dict[str, Any]:
        return config_of(self.target)

    @cached_property
    def database(self) -> ms.Database:
        """This task's records, with the winner first."""
        database = ms.database.MemoryDatabase()
        workload = database.commit_workload(self._operator.workload)
        for record in self._records:
            try:
                database.commit_tuning_record(ms.database.TuningRecord.from_json(record, workload))
            except REFUSALS:
                continue  # A stock record that this TVM can't replay.
        return database
