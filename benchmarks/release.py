"""This tree beside a release, in equal time: `python -m benchmarks.release COMMIT`."""

import compileall
import contextlib
import json
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import click

from benchmarks.harl_run import harl_run
from benchmarks.judge import judge_apart
from benchmarks.peers import machine_name
from benchmarks.race import this_cpu
from benchmarks.suites import SUITES
from benchmarks.turns import paired, table
from harl.core.trial import TraceJson

ROOT = Path(__file__).resolve().parents[1]
BRIEF_S = 10
_REPLAY = """
import json, sys, tvm
from harl.search_policies.sketches.generated import replay
from harl.tir.operator import operator_of

print(tvm.ir.save_json(replay(operator_of(sys.argv[1]).mod, json.loads(sys.argv[2])).mod))
"""


@click.command()
@click.argument("commit")
@click.argument("workloads", nargs=-1)
@click.option("--seconds", default=30.0, show_default=True, help="For each run.")
@click.option("--suite", type=click.Choice(list(SUITES)), default="quick", show_default=True)
def main(commit: str, workloads: tuple[str, ...], seconds: float, suite: str) -> None:
    """Race on the WORKLOADS, or else on a suite. This tree also runs with no trial, and briefly."""
    target, rows, columns = this_cpu(), [], []
    with installed(commit) as folder:
        for workload in workloads or SUITES[suite]:
            limits = {"now": seconds, "none": 0, "brief": BRIEF_S}
            runs = {name: harl_run(workload, s, 1, package=ROOT) for name, s in limits.items()}
            runs["then"] = harl_run(workload, seconds, 1, package=folder)
            winners = {name: each.trace for name, each in runs.items()}
            winners["then"] = _replayed(workload, runs["then"].trace, folder)
            verdict = judge_apart(workload, target, winners)
            now, speeds = verdict.kernels["now"], verdict.kernels
            ratios = [paired(now, speeds["then"]), verdict.over_library("now")]
            ratios += [
                paired(now, verdict.peak),
                *(paired(speeds[n], now) for n in ("none", "brief")),
            ]
            columns.append(ratios)
            trials = f"{runs['now'].trials} ({runs['then'].trials})"
            first = f"{runs['brief'].first_kernel_s:.1f} s"
            rows.append([f"`{workload}`", *(f"{each:.2f}" for each in ratios), trials, first])
            click.echo(" ".join(rows[-1]), err=True)
    means = (f"**{statistics.geometric_mean(each):.2f}**" for each in zip(*columns, strict=True))
    rows.append(["Geometric mean", *means, "", ""])
    header = [f"After {seconds:.0f} s", f"Over {commit}", "Over the library", "Over the peak"]
    header += [
        "No trial, over it",
        f"{BRIEF_S} s, over it",
        "Trials (the release's)",
        "First kernel",
    ]
    click.echo(f"{machine_name(target)}\n\n{table(header, rows)}")


@contextlib.contextmanager
def installed(commit: str) -> Iterator[Path]:
    """A folder that holds that release's package. Both it and this tree get their bytecode."""
    for name in ("harl", "cost_models", "search_policies", "workloads"):
        compileall.compile_dir(ROOT / name, quiet=1)
    with tempfile.TemporaryDirectory() as folder:
        install = ["pip", "install", "-q", "--no-deps", "--target", folder]
        subprocess.run([sys.executable, "-m", *install, f"git+file://{ROOT}@{commit}"], check=True)
        yield Path(folder)


def _replayed(workload: str, trace: TraceJson, package: Path) -> str:
    """By the release itself, since this tree would translate its kernel into another."""
    command = [sys.executable, "-c", _REPLAY, workload, json.dumps(trace)]
    return subprocess.run(command, cwd=package, check=True, capture_output=True, text=True).stdout


if __name__ == "__main__":
    main()
