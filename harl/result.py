"""What `harl.tune` returns."""

from __future__ import annotations

import warnings
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import tvm
from tvm import s_tir
from tvm.s_tir import meta_schedule as ms

from harl.core.trial import Trial
from harl.frontend.operator import Operator
from harl.frontend.threads import VARIABLE
from harl.measure.cubin import any_cuda_compiler
from harl.search_policies.meta_schedule.traces import REFUSALS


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

    def build(self) -> tvm.runtime.Module:
        """The kernel: call it as `["main"](*tensors)`, or `export_library` it."""
        if self.target.kind.name == "cuda":
            with any_cuda_compiler():
                return tvm.tirx.build(self.schedule.mod, target=self.target)
        if not self._remote and (running := int(tvm.runtime.num_threads())) != self.threads:
            warnings.warn(
                f"This kernel was tuned for {self.threads} thread(s), and TVM runs {running} here. "
                f"Set {VARIABLE}={self.threads} before the process runs its first kernel.",
                stacklevel=2,
            )
        return tvm.tirx.build(self.schedule.mod, target=self.target)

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
