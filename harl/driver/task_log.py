"""One task's entries in the log: it replays the stored ones, and appends this run's."""

import math
from collections.abc import Sequence
from dataclasses import replace

from tvm import s_tir

from harl.build.pass_context import Passes
from harl.build.workspace import workspace_bytes
from harl.core.goal import Goal
from harl.core.trial import Failure, TraceJson, is_outdated
from harl.driver.run import Run
from harl.measure.check import Argument
from harl.search_policies.sketches.generated import replay
from harl.store.entries import Conditions, Entry, RejectionEntry, TranslationEntry
from harl.store.history import History
from harl.store.tasks import digest, task_for
from harl.store.translations import current, translations
from harl.tir.operator import Operator
from harl.tir.traces import TraceError


class TaskLog(History):
    def __init__(self, run: Run, operator: Operator, arguments: Sequence[Argument]) -> None:
        device, passes = run.device, Passes.current()
        conditions = Conditions(
            cold_weights=tuple(i for i, each in enumerate(arguments) if each.weight),
            vector_maths=device.vector_maths,
            passes=None if passes == Passes() else digest(passes),
            gpu=device.gpu_info.name if device.gpu_info else None,
        )
        task = task_for(run.log, operator.name, operator.workload, device.config, conditions)
        super().__init__(run.log.entries, task, run.request.goal)
        self._run, self._mod = run, operator.mod
        self._unrecorded = False
        """Whether the log is read-only and outdated, so that this run's entries stay in memory."""
        self._translate()
        self.similar = [] if self.ranking.incumbent else self.alike()
        """If it has no kernel yet, the log's other tasks whose best schedule may fit it."""
        for other in self.similar:
            if other.task.workload == task.workload and (best := other.ranking.incumbent):
                self.ranking.offer(replace(best, trace=self.current(best.trace)))

    @property
    def best_s(self) -> float:
        """The incumbent's latency, comparable with the trials'. Infinity if there is none."""
        return self.ranking.incumbent.latency_s if self.ranking.incumbent else math.inf

    def record(self, entry: Entry) -> None:
        if self._unrecorded:
            self.entries.append(entry)
        self.add(entry if self._unrecorded else self._run.record(entry))

    def current(self, trace: TraceJson) -> TraceJson:
        return current(self._mod, trace, self._run.device.hardware)

    def _translate(self) -> None:
        """Plans take the place of an earlier release's generated kernels. They inherit the best
        one's latency as a scale, and win nothing until a final re-measurement has checked them."""
        old = self.ranking.best(lambda record: is_outdated(record.trace))
        if old is None:
            return
        self._unrecorded = not self._run.log.writable
        for trace in translations(self._mod, old.trace, self._run.device.hardware):
            known = {"task": self.task.id, "source": old.id, "latency_s": old.latency_s}
            needs = {"workspace_bytes": self._workspace(trace), "traffic_bytes": old.traffic_bytes}
            self.record(TranslationEntry(id=self._run.new_id(), trace=trace, **known, **needs))  # type: ignore[arg-type]

    def _workspace(self, trace: TraceJson) -> int | None:
        """Only a goal that counts it is worth lowering the kernel for."""
        if self._run.request.goal == Goal():
            return None
        return workspace_bytes(replay(self._mod, trace).mod, self._run.device.target)

    def reject(self, record_id: str, failure: Failure) -> None:
        """Drop a schedule that was right before: for this run if the failure is transient."""
        self._run.say(f"A schedule that was right before is passed over. {failure.reason[:160]}")
        if failure.transient:
            self.ranking.reject(record_id)
        else:
            self.record(RejectionEntry(task=self.task.id, source=record_id, error=failure.reason))

    def best_schedule(self) -> s_tir.Schedule | None:
        """Replay the incumbent's trace. If this TVM can't, the next best takes its place."""
        while record := self.ranking.incumbent:
            try:
                return replay(self._mod, record.trace)
            except TraceError as error:
                self.reject(record.id, Failure(str(error), transient=True))
        return None
