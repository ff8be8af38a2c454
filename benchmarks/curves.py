"""Best speed against wall time: `python -m benchmarks.curves FOLDER`, under each of the two TVMs.

Each tuner's best kernels along the way are timed afresh, in turn with torch's, which both
environments have. Under TVM 0.27 the command then draws all that the folder holds.
"""

from __future__ import annotations

import json
from functools import partial
from pathlib import Path

import click
import torch

from benchmarks.peers import peer_run
from benchmarks.suites import LONG_TRIALS, REGULAR
from benchmarks.turns import ROUNDS, in_turn, paired
from harl.core.installed_tvm import Host, installed_host

WORKLOAD = REGULAR[2]
HARL_S = 30.0
Curves = dict[str, list[tuple[float, float]]]


@click.command()
@click.argument("folder", type=Path)
def main(folder: Path) -> None:
    """Run it under the old TVM first. The picture is FOLDER/curves.svg."""
    folder.mkdir(parents=True, exist_ok=True)
    old = installed_host() is Host.ANSOR
    for name, points in (_ansor() if old else _harl_and_metaschedule()).items():
        (folder / f"{name}.json").write_text(json.dumps(points))
    if not old:
        curves = {path.stem: json.loads(path.read_text()) for path in folder.glob("*.json")}
        draw(curves, folder / "curves.svg")


def _ansor() -> Curves:
    from benchmarks.drop_in.ansor_kernels import checked_call, task_of, this_cpu
    from benchmarks.drop_in.subjects import subject

    stages = peer_run(WORKLOAD, target := this_cpu(), "ansor").stages()
    task = task_of(WORKLOAD, program := subject(WORKLOAD), target)
    calls = {str(s.wall_s): checked_call(task, program, "Ansor", s.trace) for s in stages}
    seconds = in_turn({**calls, "torch": partial(torch.matmul, *program.inputs)}, ROUNDS)
    return {"Ansor": [(s.wall_s, paired(seconds["torch"], seconds[str(s.wall_s)])) for s in stages]}


def _harl_and_metaschedule() -> Curves:
    from benchmarks.harl_run import harl_run
    from benchmarks.judge import judge
    from benchmarks.race import this_cpu

    stages = peer_run(WORKLOAD, target := this_cpu(), trials=LONG_TRIALS).stages()
    run = harl_run(WORKLOAD, HARL_S, 1)
    points = [("Warm MetaSchedule", stage.wall_s, stage.trace) for stage in stages]
    points += [("HARL", *each) for each in (*run.leaders, (run.wall_s, run.trace))]
    verdict = judge(WORKLOAD, target, {str(i): point[2] for i, point in enumerate(points)})
    curves: Curves = {}
    for (name, wall_s, _), kernel in zip(points, verdict.kernels.values(), strict=True):
        curves.setdefault(name, []).append((wall_s, paired(kernel, verdict.libraries["torch"])))
    return curves


def draw(curves: Curves, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((7, 3.4), layout="constrained")
    axes = figure.subplots()
    for name, points in sorted(curves.items()):
        seconds, speeds = zip(*points, strict=True)
        axes.step(seconds, speeds, "o-", where="post", label=name, markersize=4)
    axes.set(xscale="log", xlabel="Wall time (s)", ylabel="Speed over torch's", title=WORKLOAD)
    axes.set_ylim(bottom=0)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.grid(alpha=0.3, which="both")
    axes.legend(loc="lower left")
    figure.savefig(path, metadata={"Date": None})


if __name__ == "__main__":
    main()
