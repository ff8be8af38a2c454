"""The timing behind `HarlRunner`, which spends its time on the kernels that might win. No TVM."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import NamedTuple

from harl.build.workers import ForkServer
from harl.core.goal import Goal
from harl.core.ranking import Ranking, Record
from harl.measure import timing
from harl.measure.check import Argument
from harl.measure.device_runner import DeviceRunner, KernelError, MakeWorker
from harl.measure.settings import TIMING
from harl.measure.timing_worker import Kernel, Setup
from harl.runtime.threads import claim_threads


class Entrant(NamedTuple):
    task: Hashable
    """Equal for kernels that are timed against one another, on the same data."""
    kind: str
    arguments: Sequence[Argument]
    kernel: Kernel | str
    """Or why there is none. Its library lies in the server's folder, and is deleted if it loses."""


class Contests:
    """One for each task. Only one at a time holds its data."""

    def __init__(self, server: ForkServer, worker: MakeWorker) -> None:
        self._server, self._worker, self._threads = server, worker, claim_threads(None)
        self._contests: dict[Hashable, _Contest] = {}

    def measure(self, entrants: Sequence[Entrant]) -> list[float | str]:
        """Each one's latency, or why it has none."""
        found = dict[str, float | str]()
        for task, first in {each.task: each for each in entrants}.items():
            for other in self._contests.keys() - {task}:
                self._contests[other].runner.close()
            if task not in self._contests:
                setup = Setup(first.arguments, self._threads, kind=first.kind)
                self._contests[task] = _Contest(DeviceRunner(self._server, setup, self._worker))
            own = (each.kernel for each in entrants if each.task == task)
            found |= self._contests[task].measure([x for x in own if isinstance(x, Kernel)])
        return [x if isinstance(x := each.kernel, str) else found[x.id] for each in entrants]


class _Contest:
    def __init__(self, runner: DeviceRunner) -> None:
        self.runner, self._ranking, self._kernels = runner, Ranking(Goal()), dict[str, Kernel]()

    def measure(self, kernels: Sequence[Kernel]) -> dict[str, float | str]:
        before = self._ranking.incumbent
        self._kernels |= {each.id: each for each in kernels}
        found = {each.id: self._measure(each.id) for each in kernels}
        while self._ranking.incumbent != before and (finalists := self._ranking.finalists()):
            try:
                found |= self._remeasured(finalists)
                break
            except KernelError as error:
                found[error.kernel_id] = error.failure.reason
                self._ranking.reject(error.kernel_id)
        best = self._ranking.incumbent
        for key in self._kernels.keys() - {best and best.id}:
            self._ranking.reject(key)
            self._kernels.pop(key).library.unlink(missing_ok=True)
        return found

    def _measure(self, key: str) -> float | str:
        while True:
            best = self._ranking.incumbent
            try:
                timed = self.runner.measure(
                    self._kernels[key], self._kernel(best) if best else None
                )
            except KernelError as error:
                if error.kernel_id == key:
                    return error.failure.reason
                self._ranking.reject(error.kernel_id)
            else:
                self._ranking.add(Record(key, [], timed.latency_s, margin=timed.margin))
                return timed.latency_s

    def _remeasured(self, finalists: list[Record]) -> dict[str, float]:
        """A database ranks by latency, so the fastest must be in order, and on the same scale."""
        samples = self.runner.in_turn([[self._kernel(r)] for r in finalists], TIMING.batch_final_s)
        latencies_s = timing.latencies(samples)
        scale = finalists[0].latency_s / latencies_s[0]
        timed = [
            replace(r, latency_s=scale * s) for r, s in zip(finalists, latencies_s, strict=True)
        ]
        self._ranking.add(best := replace(self._ranking.ranked(timed)[0], margin=1.0))
        self._ranking.confirm(best, best.latency_s)
        return {each.id: each.latency_s for each in timed}

    def _kernel(self, record: Record) -> Kernel:
        return replace(self._kernels[record.id], latency_s=record.latency_s)
