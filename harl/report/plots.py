"""A report's figures, each as a title, a caption and an SVG."""

import io
import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from harl.core import units
from harl.core.dtypes import Array
from harl.report import findings, overlay
from harl.report.reading import RunView
from harl.report.settings import REPORT
from harl.report.tables import printable

BLUE, ORANGE, GREY = "#0072b2", "#d55e00", "#999999"
BANDS = (BLUE, "#e69f00", "#009e73", "#cc79a7", "#56b4e9", ORANGE, "#f0e442", GREY)
SIGNALS = {
    "reward": "reward",
    "kl": "KL",
    "entropy": "entropy",
    "explained_variance": "critic's fit",
}
_STYLE: Any = {
    "text.parse_math": False,
    "svg.fonttype": "none",
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "legend.fontsize": 8.5,
}
Plot = tuple[str, str, Figure]
Image = tuple[str, str, bytes]


def figures(view: RunView) -> list[Image]:
    kinds = _sweeps, _progress, _shares, _predictions, _agent, _trade_off
    return _images(plot for draw in kinds for plot in draw(view))


def overlaid(views: Sequence[RunView]) -> list[Image]:
    return _images(_overlays(overlay.curves(views)))


def _images(plots: Iterator[Plot]) -> list[Image]:
    drawn = []
    with matplotlib.rc_context(_STYLE):
        for title, caption, figure in plots:
            figure.savefig(svg := io.BytesIO(), format="svg", dpi=150, metadata={"Date": None})
            drawn.append((title, caption, svg.getvalue()))
    return drawn


def _overlays(curves: Sequence[overlay.Curve]) -> Iterator[Plot]:
    sides = (
        ("trials", [each.by_trial for each in curves], "Each latency is from its run's own timer."),
        ("time", [each.by_time for each in curves], "A run that kept no times is left out."),
    )
    for against, lines, caption in sides:
        figure, axes = _axes("seconds of tuning" if against == "time" else "trials", "best latency")
        drawn = {}
        for number, (curve, steps) in enumerate(zip(curves, lines, strict=True)):
            if steps:
                style = "-" if number < len(BANDS) else "--", BANDS[number % len(BANDS)]
                (line,) = axes.step(*np.array(steps).T, style[0], where="post", color=style[1])
                axes.plot(*steps[-1], "o", color=style[1], ms=4)
                drawn[line] = printable(curve.name)[-44:]
        if drawn:
            ends = [steps[-1][1] for steps in lines if steps]
            axes.set(xlim=(0, None), ylim=(0, REPORT.overlay_height * max(ends)))
            axes.yaxis.set_major_formatter(ticker.EngFormatter(unit="s"))
            axes.legend(drawn.keys(), drawn.values(), loc="upper right")
            yield f"Best latency against {against}", caption, figure


def _sweeps(view: RunView) -> Iterator[Plot]:
    for sweep in (each for each in view.sweeps.values() if each.sizes):
        label = printable(" x ".join(sweep.sizes[0]))[:60]
        sizes = [math.prod(each.values()) for each in sweep.sizes]
        work = [each / 1e9 for each in sweep.flops] or sizes
        figure, axes = _axes(label, "GFLOPS" if sweep.flops else f"{label}, a second")
        sides = ("HARL", sweep.latencies_s, BLUE), (sweep.library, sweep.library_s, ORANGE)
        for name, latencies_s, colour in sides:
            if points := [(n, w / s) for n, w, s in zip(sizes, work, latencies_s, strict=False)]:
                axes.plot(*np.array(points).T, "o-", color=colour, label=printable(name or ""))
        axes.set(xscale="log", ylim=(0, None))
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_formatter(ticker.EngFormatter(sep=""))
        axes.legend(loc="lower center", bbox_to_anchor=(0.5, 0.98), ncols=2)
        when = "for this report" if sweep.flops else "as its run ended"
        yield "Speed against size", f"{printable(sweep.name)}, timed once {when}.", figure


def _progress(view: RunView) -> Iterator[Plot]:
    if not (steps := findings.gains(view)):
        return
    best_s = {task: min(task.history.gains.values(), default=1) for task in view.tasks}
    at = np.array([view.at_s[trial.id] for _, trial in view.trials])
    speeds = np.array([best_s[t] / x.latency_s if x.latency_s else 0 for t, x in view.trials])
    figure, axes = _axes("seconds of tuning" if view.has_times else "trial", "speed, over the best")
    _points(axes, at[speeds > 0], speeds[speeds > 0], label="a trial")
    if (speeds == 0).any():
        _points(axes, at[speeds == 0], speeds[speeds == 0], ORANGE, "x", label="failed")
    times, totals_s = np.array([(at[n - 1], s) for n, s in [*steps, (len(at), steps[-1][1])]]).T
    axes.step(times, totals_s[-1] / totals_s, where="post", color="black", label="best so far")
    axes.set(ylim=(-0.04, 1.04), xlim=(0, None))
    axes.legend(loc="lower center", bbox_to_anchor=(0.5, 0.98), ncols=3)
    several = " A point is over its own task's best; the line is all tasks together."
    caption = f"1 is {units.latency(totals_s[-1])}." + several * (len(view.tasks) > 1)
    yield "Speed against time", caption, figure


def _shares(view: RunView) -> Iterator[Plot]:
    trials = view.trials
    if len(view.tasks) > 1 and trials:
        names = [task.name for task, _ in trials]
        yield "Trials of each subgraph", "As the subgraph bandit shared them.", _stacked(names)
    sketches = [trial.sketch for _, trial in trials if trial.sketch]
    if len(view.tasks) > 1:
        sketches = [re.sub(r"^\d+:|\(.*?\)", "", name) for name in sketches]
    if sketches:
        yield "Trials of each sketch", "As the sketch bandit shared them.", _stacked(sketches)


def _stacked(names: Sequence[str]) -> Figure:
    counts = Counter(names)
    listed = [name for name, _ in counts.most_common(len(BANDS) - (len(counts) > len(BANDS)))]
    arms = np.array([listed.index(name) if name in listed else len(listed) for name in names])
    labels = [printable(name)[:44] for name in listed] + ["the others"] * (
        len(counts) > len(listed)
    )
    marks = np.unique(np.linspace(0, len(names), 200).astype(int))
    bands = [np.r_[0, np.cumsum(arms == arm)][marks] for arm in range(len(labels))]
    figure, axes = _axes("trial", "trials so far")
    axes.legend(axes.stackplot(marks, bands, colors=BANDS)[::-1], labels[::-1], loc="upper left")
    axes.set(xlim=(0, len(names)), ylim=(0, 1.3 * len(names)))
    return figure


def _predictions(view: RunView) -> Iterator[Plot]:
    pairs = [(trial.predicted_s or 0, trial.latency_s) for _, trial in view.trials]
    if pairs := [pair for pair in pairs if 0 < pair[0] < np.inf and pair[1]]:
        speeds = 1 / np.array(pairs)
        figure, axes = _axes("predicted calls a second", "measured calls a second")
        _points(axes, speeds[:, 0], speeds[:, 1])
        ends = [speeds.min() / 1.1, speeds.max() * 1.1]
        axes.plot(ends, ends, color=GREY, linewidth=1)
        axes.set(xscale="log", yscale="log", xlim=ends, ylim=ends)
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_locator(
                ticker.FixedLocator([float(f"{x:.2g}") for x in np.geomspace(ends[0], ends[1], 6)])
            )
            axis.set_major_formatter(ticker.EngFormatter(sep=""))
            axis.set_minor_locator(ticker.NullLocator())
        caption = "The cost model's estimate before each trial. On the line it was right."
        yield "Predicted against measured speed", caption, figure


def _agent(view: RunView) -> Iterator[Plot]:
    if len(view.agent) > 1:
        figure = Figure((5.4, 3.6))
        figure.subplots_adjust(0.12, 0.14, 0.97, 0.91, wspace=0.34, hspace=0.4)
        for axes, (key, label) in zip(
            figure.subplots(2, 2, sharex=True).flat, SIGNALS.items(), strict=True
        ):
            axes.plot([getattr(update, key) for update in view.agent], color=BLUE, linewidth=1)
            axes.set_title(label, fontsize=10)
            axes.tick_params(labelsize=8)
            axes.xaxis.set_major_locator(ticker.MaxNLocator(4, integer=True))
        figure.supxlabel("walk", fontsize=10)
        yield "The agent's learning", "A small sketch is listed whole, and needs no walk.", figure


def _trade_off(view: RunView) -> Iterator[Plot]:
    if len(view.tasks) == 1 and (front := findings.front_of(task := view.tasks[0])):
        best_s = front[0].latency_s or 1
        timed, kept = (
            np.array(
                [
                    (t.workspace_bytes / 1024, t.latency_s / best_s)
                    for t in trials
                    if t.latency_s and t.workspace_bytes is not None
                ]
            )
            for trials in (task.history.public_trials(), front)
        )
        figure, axes = _axes("workspace in KiB", "latency, over the best")
        _points(axes, timed[:, 0], timed[:, 1])
        axes.scatter(kept[:, 0], kept[:, 1], s=70, facecolors="none", edgecolors=ORANGE)
        axes.set_xscale("symlog", linthresh=1)
        axes.xaxis.set_major_formatter(ticker.StrMethodFormatter("{x:,.0f}"))
        left = timed[:, 0].min() / 2 - 0.2
        axes.set(ylim=(0.95, max(min(kept[:, 1].max() * 1.1, 6), 2)), xlim=(left, None))
        caption = "No trial beats a ringed one in latency, workspace and estimated traffic at once."
        yield "Latency against workspace", caption, figure


def _axes(across: str, up: str) -> tuple[Figure, Axes]:
    figure = Figure((5.4, 3.6))
    return figure, figure.add_axes((0.16, 0.14, 0.8, 0.77), xlabel=across, ylabel=up)


def _points(
    axes: Axes, x: Array, y: Array, colour: str = BLUE, marker: str = "o", label: str = ""
) -> None:
    many = len(x) > REPORT.vector_points
    size, alpha = (2, 0.3) if many else (4, 0.55)
    axes.plot(x, y, marker, color=colour, label=label, ms=size, alpha=alpha, rasterized=many)
