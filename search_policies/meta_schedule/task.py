"""One tuning task of MetaSchedule, under the engine."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import tvm
from tvm import s_tir
from tvm.s_tir import meta_schedule as ms

from harl.search_policies.engine.learners import Learners
from harl.search_policies.engine.search import Point, Search
from harl.search_policies.meta_schedule.blocks import blocks_of
from harl.search_policies.meta_schedule.intrinsics import import_intrinsics
from harl.search_policies.meta_schedule.sketch import TraceSketch
from harl.search_policies.meta_schedule.targets import hardware_of
from harl.search_policies.meta_schedule.traces import TraceJson


class Task:
    """A context's design spaces as sketches, and the search among them."""

    def __init__(
        self, context: ms.TuneContext, design_spaces: Sequence[s_tir.Schedule], learners: Learners
    ) -> None:
        self.sketches = sketches_of(context, design_spaces)
        self.search = Search(self.sketches, hardware_of(context.target), learners)

    def recall(self, records: Iterable[tuple[TraceJson, float | None]]) -> None:
        """Learn from stored traces and their latencies. Those of other sketches teach nothing."""
        results = []
        for trace, latency_s in records:
            for index, sketch in enumerate(self.sketches):
                if (decisions := sketch.recover(trace)) is not None:
                    results.append((Point(index, decisions), latency_s))
                    break
        self.search.observe(results)


def sketches_of(
    context: ms.TuneContext, design_spaces: Sequence[s_tir.Schedule]
) -> list[TraceSketch]:
    hardware, postprocs = hardware_of(context.target), context.space_generator.postprocs or []
    return [
        TraceSketch(number, context.mod, space.trace, postprocs, hardware)
        for number, space in enumerate(design_spaces)
    ]


def stock_context(mod: tvm.IRModule, target: tvm.target.Target) -> ms.TuneContext:
    """A context with TVM's own sketches, whose kernels take their arguments as they are laid out.

    `TuneContext(...)` imports the tensor intrinsics, which takes seconds. On a CPU they are all for
    8-bit integers, so a program without any is spared them.
    """
    buffers = [touch.buffer for block in blocks_of(mod) for touch in block.touches]
    on_cpu = target.kind.name == "llvm"
    if on_cpu and not any(str(buffer.dtype).endswith("int8") for buffer in buffers):
        generator = ms.space_generator.PostOrderApply(None, "llvm", "llvm", "llvm")
    else:
        import_intrinsics()
        generator = _context(mod, target, ms.space_generator.PostOrderApply()).space_generator
    postprocs = [p for p in generator.postprocs if not isinstance(p, ms.postproc.RewriteLayout)]
    return _context(
        mod, target, ms.space_generator.PostOrderApply(None, generator.sch_rules, postprocs, {})
    )


def unscheduled_context(mod: tvm.IRModule, target: tvm.target.Target) -> ms.TuneContext:
    """A context whose one schedule changes nothing. A database ignores an empty trace."""

    def name_the_root(schedule: s_tir.Schedule) -> None:
        schedule.annotate(schedule.get_sblock("root"), "harl.unscheduled", 1)

    return _context(mod, target, ms.space_generator.ScheduleFn(name_the_root, [], [], {}))


def _context(mod: tvm.IRModule, target: tvm.target.Target, generator: object) -> ms.TuneContext:
    context = ms._ffi_api.TuneContext(mod, target, generator, None, "main", 1, 1, None)
    ms._ffi_api.TuneContextInitialize(context)
    return context
