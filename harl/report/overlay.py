"""Several runs side by side: each one's best latency, as its trials and its time went by."""

import bisect
import os
from collections.abc import Sequence
from typing import NamedTuple

from harl.core import units
from harl.report import findings
from harl.report.reading import RunView
from harl.report.tables import Table

Steps = list[tuple[float, float]]


class Curve(NamedTuple):
    """Each list has a point for each gain, and a last one where the run ended."""

    name: str
    by_trial: Steps
    by_time: Steps
    """Empty if the run kept no times."""


def curves(views: Sequence[RunView]) -> list[Curve]:
    """Of the runs that have a working kernel."""
    found, paths = [], [view.path.absolute() for view in views]
    shared = os.path.commonpath([path.parent for path in paths])
    for view, path in zip(views, paths, strict=True):
        if gains := findings.gains(view):
            times_s = [view.at_s[trial.id] for _, trial in view.trials]
            by_trial = [*gains, (len(times_s), gains[-1][1])]
            by_time = [(times_s[number - 1], latency_s) for number, latency_s in by_trial]
            name = str(path.relative_to(shared))
            found.append(Curve(name, list(by_trial), by_time if view.has_times else []))
    return found


def table(views: Sequence[RunView]) -> Table:
    """The first run that has a kernel is the baseline."""
    found, rows = curves(views), []
    for curve in found:
        (trials, best_s), baseline_s = curve.by_trial[-1], found[0].by_trial[-1][1]
        at = bisect.bisect_left(curve.by_trial, -baseline_s, key=lambda step: -step[1])
        reached = "never"
        if at < len(curve.by_trial):
            reached = f"trial {curve.by_trial[at][0]}"
            reached += f", {curve.by_time[at][0]:.0f} s" if curve.by_time else ""
        seconds = f"{curve.by_time[-1][0]:.0f} s" if curve.by_time else ""
        speed = f"{baseline_s / best_s:.2f}"
        rows.append([units.latency(best_s), speed, reached, str(trials), seconds, curve.name])
    header = ["best", "speed over the first", "matched the first at", "trials", "time", "run"]
    return Table("The runs compared", header, rows)
