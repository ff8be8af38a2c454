"""`HarlRunner`: HARL's timing behind MetaSchedule's runner interface."""

from dataclasses import replace
from pathlib import Path

from tvm.ir.utils import derived_object
from tvm.s_tir.meta_schedule.runner import PyRunner, RunnerFuture, RunnerInput
from tvm.s_tir.meta_schedule.runner.local_runner import LocalRunnerFuture

from harl.build.compiler import library_from
from harl.build.workers import ForkServer, WorkerError
from harl.core.errors import brief
from harl.core.goal import Goal
from harl.core.ranking import Ranking, Record
from harl.measure import timing
from harl.measure.check import Argument, Role
from harl.measure.device_runner import DeviceRunner, KernelError
from harl.measure.settings import TIMING
from harl.measure.timing_worker import Kernel, Setup, TimingWorker
from harl.runtime.threads import claim_threads

_Signature = tuple[str, tuple[Argument, ...]]


@derived_object
class HarlRunner(PyRunner):
    """A `runner=` for this machine, which spends its time on the kernels that might win.

    A slow kernel is dropped after one run, a contender is timed in turn with the best so far, and
    after a batch that brings a new best its fastest are timed again. A crash or a hang fails one
    trial, with its reason. A runner never sees the unscheduled program, so it checks no output:
    `HarlSearch` does that. It sets `TVM_NUM_THREADS` to the usable cores, unless that is set.
    """

    def __init__(self) -> None:
        self._threads, self._server = claim_threads(None), ForkServer(TimingWorker.__module__)
        self._tasks: dict[_Signature, _Task] = {}

    def run(self, runner_inputs: list[RunnerInput]) -> list[RunnerFuture]:
        """Kernels with the same arguments count as one task, and one task holds its data."""
        signatures = list(map(_signature, runner_inputs))
        results: dict[int, float | str] = {}
        for signature in dict.fromkeys(signatures):
            for other in self._tasks.keys() - {signature}:
                self._tasks[other].runner.close()
            if signature not in self._tasks:
                setup = Setup(signature[1], self._threads, kind=signature[0])
                self._tasks[signature] = _Task(self._server, setup)
            indices = [index for index, each in enumerate(signatures) if each == signature]
            artifacts = [Path(runner_inputs[index].artifact_path) for index in indices]
            results.update(zip(indices, self._tasks[signature].measure(artifacts), strict=True))
        return [
            LocalRunnerFuture(None, each) if isinstance(each, str) else LocalRunnerFuture([each])
            for _, each in sorted(results.items())
        ]


class _Task:
    """A record's id is the path of its library."""

    def __init__(self, server: ForkServer, setup: Setup) -> None:
        self._server, self.runner = server, DeviceRunner(server, setup)
        self._ranking = Ranking(Goal())

    def measure(self, artifacts: list[Path]) -> list[float | str]:
        """Each one's latency, or why it has none."""
        before = self._ranking.incumbent
        results = {str(self._server.new_path(".so")): artifact for artifact in artifacts}
        found = {key: self._measure(artifact, key) for key, artifact in results.items()}
        while self._ranking.incumbent != before and (finalists := self._ranking.finalists()):
            try:
                found |= self._remeasured(finalists)
                break
            except KernelError as error:
                found[error.kernel_id] = error.failure.reason
                self._ranking.reject(error.kernel_id)
        best = self._ranking.incumbent
        for key in {*found, *([before.id] if before else [])} - {best and best.id}:
            self._ranking.reject(key)
            Path(key).unlink(missing_ok=True)
        return [found[key] for key in results]

    def _measure(self, artifact: Path, key: str) -> float | str:
        try:
            library_from(artifact, Path(key))  # The artifact is deleted after its batch.
        except (OSError, RuntimeError, WorkerError) as error:
            return f"load: {brief(error)}"
        while True:
            best = self._ranking.incumbent
            try:
                timed = self.runner.measure(Kernel(key, Path(key)), _kernel(best) if best else None)
            except KernelError as error:
                if error.kernel_id == key:
                    return error.failure.reason
                self._ranking.reject(error.kernel_id)
            else:
                self._ranking.add(Record(key, [], timed.latency_s, margin=timed.margin))
                return timed.latency_s

    def _remeasured(self, finalists: list[Record]) -> dict[str, float]:
        """A database ranks by latency, so the fastest must be in order, and on the same scale."""
        samples = self.runner.in_turn([[_kernel(r)] for r in finalists], TIMING.batch_final_s)
        latencies_s = timing.latencies(samples)
        scale = finalists[0].latency_s / latencies_s[0]
        timed = [
            replace(r, latency_s=scale * s) for r, s in zip(finalists, latencies_s, strict=True)
        ]
        self._ranking.add(best := replace(self._ranking.ranked(timed)[0], margin=1.0))
        self._ranking.confirm(best, best.latency_s)
        return {each.id: each.latency_s for each in timed}


def _kernel(record: Record) -> Kernel:
    return Kernel(record.id, Path(record.id), record.latency_s)


def _signature(given: RunnerInput) -> _Signature:
    kind = "cpu" if str(given.device_type) in ("llvm", "c") else str(given.device_type)
    shapes = [(tuple(map(int, info.shape)), str(info.dtype)) for info in given.args_info]
    return kind, tuple(Argument("", shape, dtype, Role.UNKNOWN) for shape, dtype in shapes)
