"""The unscheduled program, run on this machine's CPU, as the judge of a kernel's output."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import tvm
from tvm import tirx

from harl.build.pool import BuildPool, Built
from harl.build.workers import WorkerError
from harl.core.errors import HarlError
from harl.core.hardware import usable_cores
from harl.measure.answers import Answers
from harl.measure.arguments import calls_of
from harl.measure.block_traits import BlockTraits
from harl.measure.check import Argument
from harl.measure.device_runner import DeviceRunner
from harl.measure.local_worker import LocalWorker
from harl.measure.settings import TIMEOUTS
from harl.measure.timing_worker import Kernel, Setup
from harl.targets.cpu import local_target
from harl.targets.device import DeviceSpec
from harl.targets.text import allows_tf32
from harl.tir.blocks import blocks_of, find
from harl.tir.entry_checks import with_entry_checks
from harl.tir.sealing import sealed_function
from harl.tir.unscheduled import reference_schedule


class UntunableError(HarlError):
    """No kernel of this program can be checked."""


class Reference:
    """Making one starts its build.

    An operator's check is `thorough`. A network's kernels are sealed, and are checked again there.
    """

    def __init__(
        self,
        pool: BuildPool,
        device: DeviceSpec,
        mod: tvm.IRModule,
        arguments: Sequence[Argument],
        *,
        thorough: bool,
    ) -> None:
        self.device, self.mod, self._pool, self._thorough = device, mod, pool, thorough
        on_gpu, tf32 = device.gpu is not None, allows_tf32(device.config)
        traits = BlockTraits(mod, thorough=thorough, alike=not (on_gpu or device.rpc))
        self._arguments, self._calls = calls_of(mod, arguments, traits)
        self.schedule, self.reordered = reference_schedule(mod)
        self._here, self._answers = device, Answers(pool.server.new_path(".npz"))
        self._precision = replace(traits.precision, library_maths=on_gpu, tf32=tf32)
        if on_gpu or device.rpc:
            target = local_target({"kind": "llvm"}, usable_cores())
            self._here = DeviceSpec(target, vector_maths=device.vector_maths)
        judge = self.schedule.mod
        if thorough:  # So that a hazard which was overlooked fails a kernel.
            judge = tvm.IRModule({"main": sealed_function(judge["main"])})
            if steering := [each for each in arguments if each.steers]:
                _require_extents(mod, steering)
                # It runs on each set of inputs first, so no kernel gets an index outside its table.
                judge = with_entry_checks(judge, mod, on_gpu=False)
        self._build = pool.submit(judge, self._here, TIMEOUTS.long_build_s)

    @property
    def build_s(self) -> float:
        return self._built.seconds

    @property
    def build_timeout_s(self) -> float:
        least_s = TIMEOUTS.build_s if self.device.gpu is None else TIMEOUTS.cuda_build_s
        return max(least_s, TIMEOUTS.build_slowdown * self.build_s)

    def setup(self) -> Setup:
        timeout_s = TIMEOUTS.run_s + TIMEOUTS.run_slowdown * self.latency_s
        known = self._arguments, self.device.threads, self._precision, self._answers
        probes = max(len(self._answers), 1)
        return Setup(*known, first_timeout_s=timeout_s, calls=self._calls, probes=probes)

    @cached_property
    def latency_s(self) -> float:
        """Of the run that gives the first answers. Over several calls, the geometric mean."""
        kernel, server = Kernel("reference", self._built.path), self._pool.server
        iterations = sum(b.at(b.variables.largest).steps for b in blocks_of(self.mod))
        timeout_s = 30 + 2 * len(self._calls) * iterations / TIMEOUTS.iterations_per_s
        setup = Setup(self._arguments, self._here.threads, self._precision, calls=self._calls)
        try:
            with contextlib.closing(DeviceRunner(server, setup, LocalWorker)) as runner:
                seconds = runner.write_answers(kernel, self._answers, timeout_s)
                if self._thorough:
                    self._cross_check(runner)
                return seconds
        except WorkerError as error:
            server.require_room()
            if self._answers:  # It can't take some other made-up data, and is checked without.
                return self._answers.seconds
            held = "".join(
                f" {each.name} holds values from {each.sample.min()} to {each.sample.max()}."
                for each in self._arguments
                if each.steers and each.sample is not None
            )
            raise UntunableError(
                f"The unscheduled program fails on its data: {str(error).rstrip('.')}.{held} If it "
                "needs particular values, give them as inputs=."
            ) from None

    def _cross_check(self, runner: DeviceRunner) -> None:
        if fault := runner.cross_check(str(tvm.ir.save_json(self.mod)), self._answers):
            raise UntunableError(
                "TVM's build of the unscheduled program differs from HARL's evaluation of it in "
                f"NumPy, so no kernel can be checked ({fault.removeprefix('wrong output: ')}). One "
                "of the two misreads this program: spell that output another way."
            )

    @cached_property
    def _built(self) -> Built:
        built = None if self._build.cancelled() else self._build.result()
        if built is None or built.failure:
            cause = built.failure.reason if built and built.failure else ""
            raise UntunableError(f"TVM can't compile the unscheduled program. {cause}")
        return built


def _require_extents(mod: tvm.IRModule, steering: Sequence[Argument]) -> None:
    """Made-up rows would say nothing of a kernel's speed, and little of its correctness."""
    extents = [loop.extent for loop in find(mod["main"].body, tirx.For)]
    if (loads := find(extents, tvm.ir.TensorLoad)) and any(a.sample is None for a in steering):
        raise UntunableError(
            f"The values of {loads[0].source.name} decide how long the loops are, so tuning needs "
            "an example of them. Give an array for each input, as inputs=[...]."
        )
