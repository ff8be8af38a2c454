"""The output check of `harl.tune`, for the kernels of an Ansor task."""

import contextlib
import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import tvm
from tvm import auto_scheduler, te, tir
from tvm.auto_scheduler.measure import BuildResult, MeasureInput, prepare_runner_args

from harl.build.workers import WorkerError
from harl.core.dtypes import Array, is_float
from harl.core.errors import HarlError, brief
from harl.core.hardware import usable_cores
from harl.core.trial import Failure
from harl.kernels.program import UnsupportedError
from harl.measure.answers import Answers
from harl.measure.check import Argument, Precision, Role
from harl.measure.device_runner import DeviceRunner, KernelError
from harl.measure.program_traits import ProgramTraits
from harl.measure.settings import TIMEOUTS, TIMING
from harl.measure.timing_worker import Kernel, Setup
from harl.search_policies.ansor.reader import program_of
from harl.search_policies.ansor.worker import AnsorWorker, Board, kernel_of, kind_of, server


class StateCheck:
    """Making it runs the unscheduled program on this CPU, or raises `HarlError` with the cause."""

    def __init__(self, task: auto_scheduler.SearchTask) -> None:
        self._task, dag, kind = task, task.compute_dag, kind_of(task.target)
        try:
            traits = ProgramTraits(program_of(dag))
            arguments, precision = traits.arguments(_samples(task)), traits.precision
        except UnsupportedError:
            arguments, precision = plain_arguments(task), _cautious_precision(dag)
        precision, answers = (
            replace(precision, library_maths=True),
            Answers(server().new_path(".npz")),
        )
        setup = Setup(arguments, usable_cores(), precision, calls=[range(len(arguments))])
        timeout_s = 30 + max(dag.flop_ct, 0) / TIMEOUTS.iterations_per_s
        with contextlib.closing(DeviceRunner(server(), setup, AnsorWorker)) as runner:
            try:
                runner.write_answers(_reference(dag), answers, timeout_s)
                fault = runner.cross_check(tvm.ir.save_json(dag.tensors), answers)
            except WorkerError as error:  # It may have taken some of the made-up data.
                fault = None if answers else f"it fails on its data: {error}"
        if fault:
            raise HarlError(f"The unscheduled program can't be trusted ({fault}).")
        timeout_s = TIMEOUTS.run_s + TIMEOUTS.run_slowdown * answers.seconds
        self._setup = replace(
            setup, answers=answers, kind=kind, first_timeout_s=timeout_s, probes=len(answers)
        )

    def failures(
        self, builds: Sequence[BuildResult], board: Board | None, index: int
    ) -> list[Failure | None]:
        """What is wrong with each kernel that was built, on the device of that `index`."""
        setup = replace(self._setup, index=index)
        if board is not None:
            # Only the end of its session stops a kernel that hangs there, so each has its own.
            timeout_s = TIMEOUTS.board_slowdown * (setup.first_timeout_s or 0)
            setup = replace(setup, first_timeout_s=timeout_s)
            board = board._replace(timeout_s=math.ceil(board.timeout_s + setup.probes * timeout_s))
        runner, found = DeviceRunner(server(), setup, partial(AnsorWorker, board=board)), []
        with contextlib.closing(runner):
            for built in builds:
                found.append(None if built.error_no else self._failure(runner, built))
                if board is not None:
                    runner.close()
        return found

    def _failure(self, runner: DeviceRunner, built: BuildResult) -> Failure | None:
        if isinstance(kernel := kernel_of(self._task, built), str):
            return Failure(kernel)
        for _ in range(TIMING.attempts):
            try:
                runner.check(kernel)
                failure = None
            except KernelError as error:
                failure = error.failure
            if failure is None or not failure.transient:
                break
        kernel.library.unlink()
        return failure


def plain_arguments(task: auto_scheduler.SearchTask) -> list[Argument]:
    """Without reading the program, which may use any integer as an index."""
    found = []
    for tensor, sample in zip(task.compute_dag.tensors, _samples(task), strict=True):
        role = Role.UNKNOWN if isinstance(tensor.op, te.PlaceholderOp) else Role.OUTPUT
        shape = tuple(map(int, tensor.shape))
        found.append(Argument(str(tensor.name), shape, str(tensor.dtype), role, sample=sample))
    return found


def _samples(task: auto_scheduler.SearchTask) -> list[Array | None]:
    """The task's `task_inputs`, as a runner finds them."""
    dag = task.compute_dag
    try:
        return list(
            prepare_runner_args(
                MeasureInput(task, dag.init_state), BuildResult("", dag.tensors, 0, "", 0)
            )
        )
    except (ValueError, RuntimeError) as error:
        raise HarlError(str(error)) from None


def _cautious_precision(dag: auto_scheduler.ComputeDAG) -> Precision:
    ops = [each for each in dag.ops if isinstance(each, te.ComputeOp)]
    dtypes = [str(each.output(0).dtype) for each in ops]
    floats = [Precision(each) for each in dtypes if is_float(each)] or [Precision()]
    extents = ([getattr(x.dom.extent, "value", 1) for x in each.reduce_axis] for each in ops)
    coarsest = max(floats, key=lambda each: each.epsilon)
    return replace(
        coarsest, reduction=max([1, *map(math.prod, extents)]), inexact=True, rounds=True
    )


def _reference(dag: auto_scheduler.ComputeDAG) -> Kernel:
    """Each element's terms keep their order, but its neighbours are summed beside it."""
    schedule = te.create_schedule([x.op for x in dag.tensors if isinstance(x.op, te.ComputeOp)])
    for stage in schedule.stages:
        if isinstance(op := stage.op, te.ComputeOp) and op.reduce_axis and len(op.axis) > 1:
            bounds = (x for each in op.reduce_axis for x in (each.dom.min, each.dom.extent))
            if all(isinstance(each, tir.IntImm) for each in bounds):
                stage.reorder(*op.reduce_axis, op.axis[-1])
            stage.parallel(max(op.axis[:-1], key=lambda each: int(each.dom.extent)))
    library = server().new_path(".tar")
    try:
        with tvm.transform.PassContext():  # The caller's passes are among what is checked.
            tvm.build(schedule, dag.tensors, "llvm").export_library(str(library))
    except (tvm.TVMError, ValueError) as error:
        raise HarlError(f"TVM can't compile the unscheduled program: {brief(error)}") from None
    return Kernel("reference", library)
