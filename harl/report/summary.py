"""What a run says when it ends."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from harl.core.trial import Trial
from harl.report import units

if TYPE_CHECKING:
    from harl.result import Result


def summary(result: Result) -> str:
    operator, failed = result._operator, sum(trial.error is not None for trial in result.trials)
    folder = str(result.work_dir)
    threads = f", with TVM_NUM_THREADS={result.threads}" * (result.target.kind.name == "llvm")
    use = '["main"](*inputs, *outputs)'
    if result._remote:
        use = '.export_library("kernel.tar")  # On a board: tvm.runtime.load_module("kernel.tar")'
    lines = [
        f"{operator.name}: {units.speed(result.latency_s, operator.flops)}, output checked",
        f"  trials   {len(result.trials)}" + (f", {failed} failed" if failed else ""),
        f"  stopped  {result._stopped}",
        f"  target   {device(result.target)}",
        f"  folder   {folder}",
        f"To use the kernel{threads}:",
        f"  result = harl.tune({result._spelling}, max_trials=0, work_dir={folder!r})",
        f"  result.build(){use}",
        "Stock TVM reads the folder too: ms.database.JSONDatabase(work_dir=...).",
    ]
    return "\n".join(lines)


def device(target: Any) -> str:
    if target.kind.name == "cuda":
        return f"CUDA {target.attrs['arch']}"
    return f"{target.attrs['mcpu']}, {units.count(int(target.attrs['num-cores']), 'thread')}"


def as_json(result: Result) -> dict[str, Any]:
    from harl.search_policies.meta_schedule.targets import config_of

    return {
        "workload": result._operator.name,
        "latency_s": result.latency_s,
        "gflops": result._operator.flops / result.latency_s / 1e9,
        "trials": len(result.trials),
        "failed_trials": sum(trial.error is not None for trial in result.trials),
        "target": config_of(result.target),
        "threads": result.threads,
        "work_dir": str(result.work_dir),
    }


def failures(trials: Sequence[Trial]) -> str:
    """The commonest reasons, a line each."""
    reasons = Counter(trial.error for trial in trials if trial.error)
    return "\n".join(f"  {times} x {reason}" for reason, times in reasons.most_common(3))
