"""`HarlRunner`: HARL's timing behind MetaSchedule's runner interface."""

from pathlib import Path

from tvm.ir.utils import derived_object
from tvm.s_tir.meta_schedule.runner import PyRunner, RunnerFuture, RunnerInput
from tvm.s_tir.meta_schedule.runner.local_runner import LocalRunnerFuture

from harl.build.compiler import library_from
from harl.build.workers import ForkServer, WorkerError
from harl.core.errors import brief
from harl.measure.check import Argument, Role
from harl.measure.contest import Contests, Entrant
from harl.measure.local_worker import LocalWorker
from harl.measure.timing_worker import Kernel


@derived_object
class HarlRunner(PyRunner):
    """A `runner=` for this machine, which spends its time on the kernels that might win.

    A slow kernel is dropped after one run, a contender is timed in turn with the best so far, and
    after a batch that brings a new best its fastest are timed again. A crash or a hang fails one
    trial, with its reason. A runner never sees the unscheduled program, so it checks no output:
    `HarlSearch` does that. It sets `TVM_NUM_THREADS` to the usable cores, unless that is set.
    """

    def __init__(self) -> None:
        self._server = ForkServer(LocalWorker.__module__)
        self._contests = Contests(self._server, LocalWorker)

    def run(self, runner_inputs: list[RunnerInput]) -> list[RunnerFuture]:
        return [
            LocalRunnerFuture(None, each) if isinstance(each, str) else LocalRunnerFuture([each])
            for each in self._contests.measure(list(map(self._entrant, runner_inputs)))
        ]

    def _entrant(self, given: RunnerInput) -> Entrant:
        """Kernels with the same arguments count as one task."""
        kind = "cpu" if str(given.device_type) in ("llvm", "c") else str(given.device_type)
        shapes = [(tuple(map(int, info.shape)), str(info.dtype)) for info in given.args_info]
        arguments = tuple(Argument("", shape, dtype, Role.UNKNOWN) for shape, dtype in shapes)
        library = self._server.new_path(".so")
        kernel: Kernel | str = Kernel(library.name, library)
        try:
            library_from(Path(given.artifact_path), library)  # That is deleted after its batch.
        except (OSError, RuntimeError, WorkerError) as error:
            kernel = f"load: {brief(error)}"
        return Entrant((kind, arguments), kind, arguments, kernel)
