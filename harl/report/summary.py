"""What a run says when it ends."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from typing import TYPE_CHECKING

from harl.core import units
from harl.core.goal import OBJECTIVES
from harl.core.trial import Trial, carried_text
from harl.report.settings import REPORT
from harl.report.tables import aligned, profile_table
from harl.sizes.ranges import text_of
from harl.targets.text import spelt

if TYPE_CHECKING:
    from harl.report.compare import Comparison
    from harl.results.network import TunedNetwork
    from harl.results.operator import Result

_NOT_RUN = "compiled, but not run"


def summary(result: Result) -> str:
    operator = result._operator
    folder = str(result.work_dir)
    threads = f", with TVM_NUM_THREADS={result.threads}" * (result.target.kind.name == "llvm")
    use = 'build()["main"](*inputs, *outputs)'
    if result._remote:
        use = 'export("kernel.so")  # On a board: tvm.runtime.load_module("kernel.so")'
    goal, options = result._request.goal, ""
    if not goal.by_latency:
        options += f", objectives={ {name: getattr(goal, name) for name in OBJECTIVES} }"
    if goal.max_workspace_bytes is not None:
        options += f", max_workspace_bytes={goal.max_workspace_bytes}"
    outcome = result.latency_s and units.speed(result.latency_s, operator.flops)
    winners = [f"  winner   {result._origin}"]
    if operator.ranges and outcome:
        outcome = units.count(len(result._variants), "variant")
        winners = [
            f"  variant  {text_of(each.ranges)}: {units.speed(seconds, each.flops)}, "
            + units.count(count, "trial")
            for each, seconds, count in result._variants
        ]
    options += f", ranges={result._request.ranges}" * bool(result._request.ranges)
    lines = [
        f"{operator.name}: " + (f"{outcome}, output checked" if outcome else _NOT_RUN),
        f"  trials   {_counted(result.trials)}",
        *winners,
        f"  stopped  {result._stopped}",
        f"  target   {units.device(result._config)}",
        f"  folder   {folder}",
        f"To use the kernel{threads}:",
        f"  result = harl.tune({_spelling(result)}, max_trials=0, work_dir={folder!r}{options})",
        f"  result.{use}",
    ]
    if operator.ranges:
        return "\n".join(lines)
    if why := result._why_not_planned:
        lines.append(f"HARL's generator has no kernel for this program, since {why}.")
    lines.append("Stock TVM reads the folder too: ms.database.JSONDatabase(work_dir=...).")
    if (share := result._stock_share) is not None:
        found = f"Its best there has {share:.0%} of the speed" if share else "It finds no record"
        is_carried = any(carried_text(record[0]) for record in result._records[:1])
        cause = "needs `import harl` for" if is_carried else "can't replay"
        lines.append(f"  {found}: it {cause} the winner, which HARL wrote itself.")
    return "\n".join(lines)


def _spelling(result: Result) -> str:
    """The arguments that name its task in a call of `harl.tune`."""
    workload, target = result._request.workload, result._request.target
    if result._remote:
        target = spelt(result._config)
    elif target is not None and not isinstance(target, str):
        target = str(result.target)
    named = repr(workload) if isinstance(workload, str) else "workload"
    return named if target is None else f"{named}, {target!r}"


def compared(found: Sequence[Comparison]) -> tuple[str, dict[str, object]]:
    """In words, and for JSON. Over a range, the figures are geometric means."""
    name = statistics.mode(each.library for each in found)
    library_s = statistics.geometric_mean(each.library_s for each in found)
    ratio = statistics.geometric_mean(each.speed_over_it for each in found)
    fields: dict[str, object] = {"name": name, "latency_s": library_s, "speed_over_it": ratio}
    text = f"Timed in turn, it runs at {ratio:.2f} times the speed of the fastest library"
    if not found[0].sizes:
        return f"{text}, {name} ({units.latency(library_s)}).", fields
    lines = [
        f"  {each.speed_over_it:5.2f}  {each.library:<7}{units.latency(each.library_s):>10}  at "
        + ", ".join(f"{label}={size}" for label, size in each.sizes.items())
        for each in found
    ]
    return "\n".join([f"{text}:", *lines]), fields | {"sizes": list(map(vars, found))}


def network_summary(network: TunedNetwork) -> str:
    timed = [(each.calls * each.latency_s, each) for each in network._shares if each.latency_s]
    timed.sort(key=lambda each: -each[0])
    total_s, untimed = sum(part for part, _ in timed), len(network._shares) - len(timed)
    outcome = "output checked, but not timed" if network._spec.at_hand else _NOT_RUN
    if network.latency_s is not None:
        outcome = f"{units.latency(network.latency_s)} end to end, output checked"
    sums = f"{len(timed)} add up to {units.latency(total_s)}" if timed else "none was timed"
    lines = [
        f"{network._name}: {outcome}",
        f"  subgraphs  {sums}" + (f"; {untimed} had no trial" if timed and untimed else ""),
        f"  trials     {_counted(network.trials)}",
        f"  stopped    {network._stopped}",
        f"  target     {units.device(network._signature.target)}",
        f"  folder     {network.work_dir}",
    ]
    if network._profile:
        table = profile_table(network._profile)
        rest = network._profile[REPORT.rows :]
        more = f"  {sum(r.share for r in rest):6.1%}  {len(rest)} more, which `harl report` lists"
        return "\n".join([*lines, *aligned(table)[: REPORT.rows + 1], *[more] * bool(rest)])
    lines += ["   share  calls        each  subgraph"] * bool(timed)
    for part, each in timed[: REPORT.rows]:
        one = units.latency(part / each.calls)
        lines.append(
            f"  {part / total_s:6.1%}  {units.calls(each.calls):>5}  {one:>10}  {each.name}"
        )
    if others := timed[REPORT.rows :]:
        share = sum(part for part, _ in others) / total_s
        lines.append(f"  {share:6.1%}{'':21}{len(others)} more, which `harl report` lists")
    if network._spec.rpc is not None:
        lines += ["To export it later, with no board:", f"  {network._recall}"]
    return "\n".join(lines)


def _counted(trials: Sequence[Trial]) -> str:
    failed = sum(trial.error is not None for trial in trials)
    return f"{len(trials)}" + (f", {failed} failed" if failed else "")


def as_json(result: Result) -> dict[str, object]:
    speeds = [each.flops / seconds / 1e9 for each, seconds, _ in result._variants]
    variants = [
        {
            "ranges": each.ranges,
            "latency_s": seconds if seconds < math.inf else None,
            "trials": count,
        }
        for each, seconds, count in result._variants
    ]
    return {
        "workload": result._operator.name,
        "latency_s": result.latency_s,
        "gflops": result.latency_s and math.prod(speeds) ** (1 / len(speeds)),
        "trials": len(result.trials),
        "failed_trials": sum(trial.error is not None for trial in result.trials),
        "target": result._config,
        "threads": result.threads,
        "work_dir": str(result.work_dir),
        **({"variants": variants} if result._operator.ranges else {}),
    }


def network_as_json(network: TunedNetwork) -> dict[str, object]:
    return {
        "workload": network._name,
        "latency_s": network.latency_s,
        "trials": len(network.trials),
        "failed_trials": sum(trial.error is not None for trial in network.trials),
        "target": network._signature.target,
        "threads": network._spec.threads,
        "work_dir": str(network.work_dir),
        "subgraphs": [
            {"name": each.name, "calls": each.calls, "latency_s": each.latency_s}
            for each in network._shares
        ],
        "profile": list(map(vars, network._profile)),
    }
