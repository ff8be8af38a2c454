"""Why a kernel is as fast as it is: its loops, its roofline, and the rewrites that it lacks."""

from __future__ import annotations

import functools
import math
import statistics
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import tvm

from harl.core import units
from harl.core.dtypes import bits
from harl.core.hardware import Hardware
from harl.core.profile import KernelTime
from harl.core.trial import TraceJson
from harl.cost_models.cpu.plans import PlanFeatures
from harl.cost_models.settings import PLAN
from harl.graph.work import Work
from harl.kernels.expr import nodes
from harl.kernels.plan import Knobs
from harl.kernels.program import Program
from harl.kernels.rewrites import Rewrite, winograd, winograd_of
from harl.measure.arguments import arguments_of
from harl.measure.profile import beside_roofline
from harl.results.loops import loops_of
from harl.runtime.cpu import architecture
from harl.search_policies.sketches.plans.schedules import plan_in, read
from harl.search_policies.sketches.plans.stored import StoredPlan, plan_of
from harl.search_policies.sketches.plans.structures import structures_of
from harl.search_policies.sketches.settings import QUICK
from harl.sizes.ranges import measured_in
from harl.targets.hardware import hardware_of
from harl.targets.text import TargetConfig
from harl.tir.operator import operator_of

SLOWEST = 3
"""Of a network's kernels, so many are explained."""
_REWRITES = {
    "winograd": (
        "Winograd's form",
        "no convolution has a window and channels that would gain by it",
    ),
    "online": ("an online softmax", "no softmax's shares go straight into a sum"),
    "variance": (
        "a variance in one pass",
        "no long row is read for its mean and then its variance",
    ),
    "factor": ("a product in steps", "no sum has three operands, or a window that separates"),
    "split": ("a split reduction", "no long reduction has too few results for the cores"),
    "rows": ("column sums by blocks of rows", "no sum runs down a tensor's columns"),
    "flatten": ("flattened rows", "no product has several axes of rows to merge"),
    "im2col": ("im2col", "no product reads windows of an image"),
    "recompute": ("recomputing cheap stages", "no further stage is cheap enough to repeat"),
    "keep": ("storing more stages", "no stage is computed twice, or inside another reduction"),
}
"""By the name of each in a plan: what it is called, and why it may not apply."""
_ON_GPUS = "online", "factor", "split", "recompute", "keep"
_CAUSES = {
    "arithmetic": "bound iteration decode",
    "loads and register spills": "load spill resume",
    "loop overhead": "loop tile call job prefetch",
    "starting threads": "launch",
    "lines that pass between cores": "crossed_line neighbours_line border split_line",
}
"""The cost model's other events are cache misses."""
_NOTABLE = 0.05


@dataclass(frozen=True)
class Kernel:
    name: str
    mod: tvm.IRModule
    """Its program."""
    scheduled: tvm.IRModule | None
    """None if it keeps its default schedule."""
    target: TargetConfig
    latency_s: float | None
    trials: Sequence[tuple[TraceJson, float]] = ()
    """Those that were right, with their latencies."""
    row: KernelTime | None = None
    """Its time inside its network."""
    is_remote: bool = False


def slowest(
    names: Sequence[str], profile: Sequence[KernelTime]
) -> list[tuple[int, KernelTime | None]]:
    """The numbers of those subgraphs, each with its row. With no profile, they are the first."""
    if not profile:
        return [(number, None) for number in range(min(len(names), SLOWEST))]
    pairs = ((row, n) for row in profile[:SLOWEST] for n in range(len(names)))
    return [(n, row) for row, n in pairs if is_variant_of(row, names[n])]


def is_variant_of(row: KernelTime, subgraph: str) -> bool:
    return f"{subgraph} at ".startswith(f"{row.name} at ")


def explained(kernel: Kernel) -> str:
    plan = plan_in(kernel.scheduled) if kernel.scheduled else None
    program, hardware = read(kernel.mod), hardware_of(tvm.target.Target(kernel.target))
    structure = plan.structure(program) if plan and not isinstance(program, str) else None
    lines = [*_speed(kernel), ""]
    if plan is None or structure is None or isinstance(program, str):
        return "\n".join([*lines, *_without_plan(kernel, program)])
    knobs = plan.machine.knobs(structure)
    values = list((plan.values(knobs) or {}).values())
    if isinstance(knobs, Knobs):
        lines.insert(-1, f"By the cost model, its time goes to {_causes(knobs, values, hardware)}.")
    lines += [*loops_of(knobs, values, plan.cores), "", "Rewrites:"]
    return "\n".join([*lines, *(f"  {x}" for x in _rewrites(kernel, program, plan, hardware))])


def _speed(kernel: Kernel) -> Iterator[str]:
    row, title = kernel.row, f"{kernel.name}, for {units.device(kernel.target)}"
    if row is not None:
        calls = units.count(row.calls, "call")
        yield f"{title}: {calls} of {units.latency(row.latency_s)}, {row.share:.0%} of the network."
    elif kernel.latency_s is None:
        yield f"{title}: it has not been timed, so its share of the roofline is not known."
        return
    else:
        work = _work_of(kernel)
        moved = f"{work.data_bytes / kernel.latency_s / 1e9:.3g} GB/s of arguments"
        yield f"{title}: {units.speed(kernel.latency_s, 2 * work.products)}, and {moved}."
        if kernel.is_remote or not _is_this_cpu(kernel.target):
            yield "Its roofline is not measured, since the target is not this machine's CPU."
            return
        (row,) = beside_roofline(kernel.target, {"": work}, {"": kernel.latency_s}, {})
    limit = "peak of multiply-adds" if row.bound == "compute" else "bandwidth for data of this size"
    yield f"It has {row.roofline:.0%} of its roofline, and is bound by {row.bound}: the {limit}."


def _work_of(kernel: Kernel) -> Work:
    """Over a range, it is the geometric mean, as the latency is."""
    operator = operator_of(kernel.mod)
    calls = [arguments_of(kernel.mod, sizes=each) for each in measured_in(operator.ranges)]
    sizes = (sum(math.prod(x.shape) * bits(x.dtype) / 8 for x in each) or 1 for each in calls)
    cost = 2 if any(each.dtype == "float64" for each in calls[0]) else 1
    moved = round(statistics.geometric_mean(sizes))
    return Work(kernel.name, [], 1, round(operator.flops / 2), cost, moved, 0, 0)


def _is_this_cpu(target: TargetConfig) -> bool:
    is_native = architecture(target.get("mtriple")) == architecture(None)
    return is_native and target.get("mcpu") == tvm.target.codegen.llvm_get_system_cpu()


def _causes(knobs: Knobs, values: Sequence[int], hardware: Hardware) -> str:
    events = PlanFeatures(knobs, hardware).events(np.array([values], np.int64))[:, 0]
    cycles = dict[str, float]()
    for (kind, cost), count in zip(vars(PLAN).items(), events, strict=True):
        cause = next((x for x, kinds in _CAUSES.items() if kind in kinds.split()), "cache misses")
        cycles[cause] = cycles.get(cause, 0) + cost * count
    shares = sorted(((n / sum(cycles.values()), x) for x, n in cycles.items()), reverse=True)
    return ", ".join(f"{cause} ({share:.0%})" for share, cause in shares if share >= _NOTABLE)


def _without_plan(kernel: Kernel, program: Program | str) -> Iterator[str]:
    """TVM's own text of its loops and blocks."""
    text = (kernel.scheduled or kernel.mod).script().replace("    ", "  ").replace("T.", "")
    kept = [x for x in text.splitlines() if x.lstrip().startswith(("for ", "with sblock("))]
    yield from textwrap.dedent("\n".join(kept)).splitlines()
    how = "is one of TVM's own schedules" if kernel.scheduled else "keeps its default schedule"
    why = f" The generator has no kernel for it, since {program}." * isinstance(program, str)
    yield f"\nIt {how}, to which no rewrite applies.{why}"


def _rewrites(
    kernel: Kernel, program: Program, plan: StoredPlan, hardware: Hardware
) -> Iterator[str]:
    @functools.cache
    def form(*rewrites: Rewrite) -> object:
        stages = plan.machine.rewritten(program, rewrites).stages
        return [(each.name, len(each.axes), len(list(nodes(each.values)))) for each in stages]

    @functools.cache
    def cycles(rewrites: tuple[Rewrite, ...]) -> float:
        return structures_of(program, hardware, QUICK, [rewrites])[0].cycles

    timed = [(found.rewrites, s) for trace, s in kernel.trials if (found := plan_of(trace))]
    tiles = winograd.promising(plan.machine.rewritten(program, ()), plan.vector_bytes)
    for name, (title, lack) in _REWRITES.items():
        if hardware.gpu and name not in _ON_GPUS:
            continue
        own = winograd_of(tiles[0][0]) if name == "winograd" and tiles else name
        times_s = [s for rewrites, s in timed if any(x.startswith(name) for x in rewrites)]
        if any(each.startswith(name) for each in plan.rewrites):
            yield f"{title}: applied."
        elif own == "winograd" or form(own) == form():
            yield f"{title}: not applied, since {lack}."
        elif times_s:
            ratio = min(times_s) / min(s for _, s in kernel.trials)
            trials = units.count(len(times_s), "trial")
            yield f"{title}: not applied. The best of its {trials} took {ratio:.2f} times as long."
        else:
            ratio = cycles((own,)) / cycles(plan.rewrites)
            expected = f"The cost model expects it to take {ratio:.2f} times as long."
            yield f"{title}: not applied, and had no trial. {expected}"
