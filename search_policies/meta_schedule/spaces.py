"""The sketches of a program."""

from collections.abc import Callable, Sequence

import tvm
from tvm import s_tir
from tvm.s_tir import meta_schedule as ms

from harl.core.gpu import TENSOR_CORES_FROM, capability
from harl.core.hardware import Hardware
from harl.search_policies.meta_schedule.bounded import bounded
from harl.search_policies.meta_schedule.sketch import TraceSketch
from harl.search_policies.sketches.cpu.catalogue import our_spaces
from harl.search_policies.sketches.cpu.loops import LABEL
from harl.search_policies.sketches.generated import GeneratedSketch, generated_sketches
from harl.search_policies.sketches.plans.schedules import why_not_planned
from harl.search_policies.sketches.settings import QUICK, RULES
from harl.targets.hardware import hardware_of
from harl.tir.attention import ATTENTION_KEY
from harl.tir.blocks import blocks_of
from harl.tir.intrinsics import import_intrinsics
from harl.tir.traces import ignoring_schedule_errors, mark_unscheduled
from harl.tir.variables import is_varying

AnySketch = TraceSketch | GeneratedSketch
SketchFinder = Callable[[tvm.IRModule, tvm.target.Target, Hardware], Sequence[AnySketch]]


def sketches_of(
    context: ms.TuneContext,
    design_spaces: Sequence[s_tir.Schedule],
    hardware: Hardware,
    first: int = 0,
) -> list[TraceSketch]:
    """A context's design spaces, numbered from `first`. One that TVM can't replay is left out."""
    sketches, postprocs = [], context.space_generator.postprocs or []
    for number, space in enumerate(design_spaces, first):
        with ignoring_schedule_errors():
            sketches.append(TraceSketch(number, context.mod, space.trace, postprocs, hardware))
    return sketches


def sketches_for(
    mod: tvm.IRModule, target: tvm.target.Target, hardware: Hardware
) -> list[AnySketch]:
    """Those that `harl.tune` searches. A rule of TVM's that raises costs only its own sketches."""
    # A trace tiles only fixed extents, and would hold all of attention's scores.
    if is_varying(mod["main"]) or ATTENTION_KEY in mod["main"].attrs:
        return [*generated_sketches(mod, hardware, 0)]
    sketches: list[TraceSketch] = []
    seen: set[str] = set()
    is_planned = hardware.gpu is None and why_not_planned(mod) is None
    contexts = stock_contexts(
        mod, target, RULES.effort_beside_plans if is_planned else RULES.describing_effort
    )
    for context in contexts:
        with ignoring_schedule_errors():
            spaces = {str(space.trace): space for space in context.generate_design_space()}
            new = [space for text, space in spaces.items() if text not in seen]
            seen.update(spaces)
            sketches += sketches_of(context, new, hardware, len(sketches))
    ours = added_spaces(mod, target, hardware)
    sketches += sketches_of(contexts[0], ours, hardware, len(sketches))
    return [*sketches, *generated_sketches(mod, hardware, len(sketches))]


def our_sketches(
    mod: tvm.IRModule, target: tvm.target.Target, hardware: Hardware
) -> Sequence[AnySketch]:
    """A network's subgraphs start with these alone. The others take longer to describe."""
    return generated_sketches(mod, hardware, 0, QUICK) or all_our_sketches(mod, target, hardware)


def all_our_sketches(
    mod: tvm.IRModule, target: tvm.target.Target, hardware: Hardware
) -> list[AnySketch]:
    spaces = added_spaces(mod, target, hardware)
    traces = sketches_of(stock_contexts(mod, target)[0], spaces, hardware) if spaces else []
    return [*traces, *generated_sketches(mod, hardware, len(traces), QUICK)]


def added_spaces(
    mod: tvm.IRModule, target: tvm.target.Target, hardware: Hardware
) -> list[s_tir.Schedule]:
    applies = target.kind.name == "llvm" and not is_varying(mod["main"])
    applies &= ATTENTION_KEY not in mod["main"].attrs
    return our_spaces(mod, hardware) if applies else []


def fallback_sketches(
    mod: tvm.IRModule, target: tvm.target.Target, given: Sequence[s_tir.Schedule], first: int
) -> list[TraceSketch]:
    """What a host's `given` design spaces lack, to find a stock schedule that can carry a plan.

    A plan takes its arguments as they are laid out, and so must that schedule.
    """
    hardware, spaces = hardware_of(target), list(given) if is_layout_free(mod) else []
    if not any(LABEL in str(each.trace) for each in given):
        spaces += added_spaces(mod, target, hardware)
    return sketches_of(stock_contexts(mod, target)[0], spaces, hardware, first) if spaces else []


def is_layout_free(mod: tvm.IRModule) -> bool:
    """Whether TVM's postprocessors may change the layout of some of its arguments."""
    return bool(mod["main"].attrs.get("layout_free_buffers"))


def plain_sketches(
    mod: tvm.IRModule, target: tvm.target.Target, hardware: Hardware
) -> list[TraceSketch]:
    """For a program that has no other schedule: it stays as it is, but for a GPU's threads."""
    postprocs = list(ms.postproc.Postproc.create("cuda")) if hardware.gpu else []
    context = quiet_context(
        mod, target, ms.space_generator.ScheduleFn(mark_unscheduled, [], postprocs, {})
    )
    return sketches_of(context, context.generate_design_space(), hardware)


def stock_contexts(
    mod: tvm.IRModule, target: tvm.target.Target, effort: int = RULES.describing_effort
) -> list[ms.TuneContext]:
    """TVM's own rules, for kernels that take their arguments as they are laid out.

    `TuneContext(...)` imports the tensor intrinsics, which takes seconds. They are all for 8-bit
    integers or a GPU's float16, so any other program is spared them.
    """
    dtypes = {str(access.buffer.dtype) for block in blocks_of(mod) for access in block.accesses}
    kind = str(target.kind.name)
    rule_sets = [(ms.schedule_rule.ScheduleRule.create(kind), ms.postproc.Postproc.create(kind))]
    if kind == "llvm" and dtypes & {"int8", "uint8"}:
        import_intrinsics()
        generator = quiet_context(mod, target, ms.space_generator.PostOrderApply()).space_generator
        rule_sets = [(generator.sch_rules, generator.postprocs)]
    elif _suits_tensor_cores(mod, target):
        # Where a tensor-core rule applies, stock TVM has no other sketch. One rule may raise.
        import_intrinsics()
        rules = list(ms.schedule_rule.ScheduleRule.create("cuda-tensorcore"))
        special = [r for r in rules if isinstance(r, ms.schedule_rule.MultiLevelTilingTensorCore)]
        postprocs = ms.postproc.Postproc.create("cuda-tensorcore")
        for kept in special:
            others = [rule for rule in special if rule is not kept]
            rule_sets.append(([r for r in rules if all(r is not o for o in others)], postprocs))
    contexts = []
    for rules, postprocs in rule_sets:
        postprocs = [p for p in postprocs if not isinstance(p, ms.postproc.RewriteLayout)]
        generator = ms.space_generator.PostOrderApply(
            None, bounded(rules, mod, effort), postprocs, {}
        )
        contexts.append(quiet_context(mod, target, generator))
    return contexts


def _suits_tensor_cores(mod: tvm.IRModule, target: tvm.target.Target) -> bool:
    """TVM can't build its tensor-core sketches where the sums are wider than the operands."""
    sums = {
        str(block.accesses[0].buffer.dtype) for block in blocks_of(mod) if any(block.reductions)
    }
    arch = capability(str(target.attrs.get("arch"))) or 0
    return "float16" in sums and arch >= TENSOR_CORES_FROM


def quiet_context(
    mod: tvm.IRModule, target: tvm.target.Target, generator: object
) -> ms.TuneContext:
    def quiet(*_: object) -> None:
        """Without a logger, the rules write to standard error."""

    context = ms._ffi_api.TuneContext(mod, target, generator, None, "main", 1, 1, quiet)
    ms._ffi_api.TuneContextInitialize(context)
    return context
