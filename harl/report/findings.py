"""What a report says in words and tables. The terminal and the page show the same."""

from __future__ import annotations

import math
from dataclasses import dataclass

from harl.core import units
from harl.core.goal import pareto_front
from harl.core.trial import Trial, trial_of
from harl.report.reading import FolderView, TaskView

GAIN = 0.02
MOST_ROWS = 12


@dataclass(frozen=True)
class Table:
    title: str
    header: list[str]
    rows: list[list[str]]
    """The last column is words, and the others are figures."""


def facts(view: FolderView) -> list[tuple[str, str]]:
    trials, (task, *others) = view.trials, view.tasks
    failed = sum(trial["error"] is not None for _, trial in trials)
    lines = []
    if view.network is not None:
        latency_s = view.network.get("latency_s")
        speed = (
            f"{units.latency(latency_s)} end to end" if isinstance(latency_s, float) else "not run"
        )
        total_s = sum(each.calls * (each.latency_s or 0) for each in view.tasks)
        lines.append(("network", f"{view.network.get('name')}: {speed}"))
        lines.append(("subgraphs", f"add up to {units.latency(total_s)}"))
    elif not others:
        lines += [("workload", task.name), ("winner", _winner(view, task))]
        lines += [("speed-up", _speed_up(task) + " the default schedule")] if task.speed_up else []
    lines.append(("target", "; ".join(sorted({units.device(each.target) for each in view.tasks}))))
    lines.append(("trials", f"{len(trials)}" + f", {failed} failed" * bool(failed)))
    if outlook := _outlook(view):
        lines.append(("last gain", outlook))
    if not view.is_stock:
        lines.append(("stopped", view.stopped or "not yet: the run is under way, or was killed"))
    return lines


def tables(view: FolderView) -> list[Table]:
    found = [_tasks(view)] if len(view.tasks) > 1 else [_trade_off(view.tasks[0])]
    causes = view.failures().most_common(MOST_ROWS)
    found.append(Table("Failures", ["trials", "cause"], [[str(n), why] for why, n in causes]))
    whole_s = sum(view.seconds.values())
    phases = [
        [f"{seconds / whole_s:.0%}", f"{seconds:.1f} s", name.replace("_", "-")]
        for name, seconds in view.seconds.most_common()
        if seconds > 0 and whole_s > 0
    ]
    found.append(Table("Where the time went", ["share", "time", "phase"], phases))
    return [table for table in found if table.rows]


def totals(view: FolderView) -> list[tuple[float, float]]:
    """After each trial, the time and the sum of the tasks' best. It starts once all have one."""
    best_s = {
        id(t): math.inf for t in view.tasks if t.calls and any(x["latency_s"] for x in t.trials)
    }
    calls = {id(task): task.calls for task in view.tasks}
    steps = []
    for task, trial in view.trials:
        if id(task) in best_s and (trial["latency_s"] or math.inf) < best_s[id(task)]:
            best_s[id(task)] = trial["latency_s"]
            if (total_s := sum(calls[key] * each for key, each in best_s.items())) < math.inf:
                steps.append((trial["at_s"], total_s))
    return steps


def front_of(task: TaskView) -> list[Trial]:
    return pareto_front([trial_of(trial) for trial in task.trials])


def _winner(view: FolderView, task: TaskView) -> str:
    if task.winner is None or task.latency_s is None:
        return "none: every trial failed" if task.trials else "none yet"
    how = "output checked" if "final_s" in task.winner else "so far, output checked"
    how = "as stock TVM timed it, unchecked" if view.is_stock else how
    sketch = task.winner.get("sketch")
    return f"{units.latency(task.latency_s)}, {how}" + (f"; sketch {sketch}" if sketch else "")


def _speed_up(task: TaskView) -> str:
    """A long default is only run with its loops in a better order."""
    if task.speed_up is None or task.default is None:
        return ""
    return f"{'over ' * bool(task.default.get('reordered'))}{task.speed_up:,.1f} times"


def _outlook(view: FolderView) -> str | None:
    if not (steps := totals(view)):
        return None
    near_at = next(at for at, total_s in steps if total_s * (1 - GAIN) <= steps[-1][1])
    trials = view.trials
    number = sum(trial["at_s"] <= near_at for _, trial in trials)
    advice = "unlikely to gain much" if number <= len(trials) / 2 else "worth a try"
    return f"within {GAIN:.0%} of the best from trial {number} on; tuning longer is {advice}"


def _tasks(view: FolderView) -> Table:
    total_s = sum(task.calls * (task.latency_s or 0) for task in view.tasks) or 1
    rows = [
        [
            *(
                [f"{task.calls * (task.latency_s or 0) / total_s:.1%}", str(task.calls)]
                * bool(view.network)
            ),
            units.latency(task.latency_s) if task.latency_s else "none",
            _speed_up(task),
            str(len(task.trials)),
            task.name,
        ]
        for task in sorted(view.tasks, key=lambda task: -task.calls * (task.latency_s or 0))
    ]
    header = [*["share", "calls"] * bool(view.network), "winner", "over default", "trials", "name"]
    return Table("Subgraphs" if view.network else "Tasks", header, rows)


def _trade_off(task: TaskView) -> Table:
    front = front_of(task)
    rows = [
        [
            units.latency(t.latency_s or 0),
            units.size(t.workspace_bytes or 0),
            units.size(t.traffic_bytes or 0),
        ]
        for t in front[:: math.ceil(len(front) / MOST_ROWS) or 1]
    ]
    header = ["latency", "workspace", "traffic (an estimate)"]
    return Table("Trials that no other beats in all three", header, rows if len(rows) > 1 else [])
