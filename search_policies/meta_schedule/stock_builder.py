"""What a strategy must know of the call's builder, which MetaSchedule doesn't show it."""

import sys
import traceback

from tvm.s_tir import meta_schedule as ms

from harl.tir.intrinsics import import_intrinsics


def hasten_builder() -> None:
    """The stock builder's workers import TVM's intrinsics within each build's timeout, which a
    slow machine exceeds. An initializer runs before that clock starts, and ours is quicker."""
    builder = _tuning_call().get("builder")
    if isinstance(builder, ms.builder.LocalBuilder) and builder.initializer is None:
        builder._inst.initializer = import_intrinsics


def build_errors() -> list[str | None]:
    """For each candidate of the batches that are under way, why its build failed."""
    tasks = getattr(_tuning_call().get("self"), "tasks_", ())
    return [result.error_msg for task in tasks for result in task.builder_results or ()]


def _tuning_call() -> dict[str, object]:
    """The arguments of the `TaskScheduler.tune` that has called the strategy, if one has."""
    code = ms.task_scheduler.TaskScheduler.tune.__code__
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    return next((frame.f_locals for frame in frames if frame.f_code is code), {})
