"""This tree beside a release, in equal time: `python -m benchmarks.release COMMIT`."""

import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import click

from benchmarks.harl_run import harl_run
from benchmarks.judge import judge_apart
from benchmarks.peers import machine_name
from benchmarks.race import this_cpu
from benchmarks.suites import SUITES
from benchmarks.turns import paired, table

ROOT = Path(__file__).resolve().parents[1]


@click.command()
@click.argument("commit")
@click.argument("workloads", nargs=-1)
@click.option("--seconds", default=30.0, show_default=True, help="For each run.")
def main(commit: str, workloads: tuple[str, ...], seconds: float) -> None:
    """Race on the WORKLOADS, or else on the quick suite."""
    target, rows, ratios = this_cpu(), [], []
    with tempfile.TemporaryDirectory() as folder:
        install = ["pip", "install", "-q", "--no-deps", "--target", folder]
        subprocess.run([sys.executable, "-m", *install, f"git+file://{ROOT}@{commit}"], check=True)
        harl_run("gemm:8x8x8", 1, 1, package=Path(folder))  # Python compiles its modules.
        for workload in workloads or SUITES["quick"]:
            now, then = (harl_run(workload, seconds, 1, package=p) for p in (ROOT, Path(folder)))
            verdict = judge_apart(workload, target, {"now": now.trace, "then": then.trace})
            ratios.append(paired(verdict.kernels["now"], verdict.kernels["then"]))
            speeds = [f"{ratios[-1]:.2f}", f"{verdict.over_library('now'):.2f}"]
            first = f"{now.first_kernel_s:.1f} s ({then.first_kernel_s:.1f} s)"
            rows.append([f"`{workload}`", *speeds, f"{now.trials} ({then.trials})", first])
    rows.append(["Geometric mean", f"{statistics.geometric_mean(ratios):.2f}", "", "", ""])
    header = ["", f"Over {commit}", "Over the library", "Trials (its)", "First kernel (its)"]
    click.echo(f"{machine_name(target)}\n\n{table(header, rows)}")


if __name__ == "__main__":
    main()
