"""What a report says in words and tables. The terminal and the page show the same."""

import math

from harl.core import units
from harl.core.goal import pareto_front
from harl.core.trial import Trial
from harl.report.reading import RunView, TaskView
from harl.report.settings import REPORT
from harl.report.tables import Table, profile_table


def facts(view: RunView) -> list[tuple[str, str]]:
    trials, (task, *others) = view.trials, view.tasks
    failed = sum(trial.error is not None for _, trial in trials)
    lines = []
    if view.network is not None:
        latency_s = view.network.latency_s
        speed = f"{units.latency(latency_s)} end to end" if latency_s else "not run"
        total_s = sum(each.calls * (each.latency_s or 0) for each in view.tasks)
        lines.append(("network", f"{view.network.name}: {speed}"))
        untimed = sum(bool(each.calls) and not each.latency_s for each in view.tasks)
        sums = f"add up to {units.latency(total_s)}" + f", but for {untimed} with no trial" * bool(
            untimed
        )
        lines.append(("subgraphs", sums if total_s else "none has had a trial"))
    elif not others:
        lines += [("workload", task.name), ("winner", _winner(view, task))]
        lines += [("speed-up", _speed_up(task) + " the default schedule")] if task.speed_up else []
    lines.append(
        (
            "target",
            "; ".join(sorted({units.device(each.history.task.target) for each in view.tasks})),
        )
    )
    lines.append(("trials", f"{len(trials)}" + f", {failed} failed" * bool(failed)))
    if outlook := _outlook(view):
        lines.append(("last gain", outlook))
    if not view.is_stock:
        lines.append(("stopped", view.stopped or "not yet: the run is under way, or was killed"))
    return lines


def tables(view: RunView) -> list[Table]:
    found = [_tasks(view)] if len(view.tasks) > 1 else [_trade_off(view.tasks[0])]
    found[:0] = [profile_table(view.network.profile)] if view.network else []
    causes = view.failures().most_common(REPORT.rows)
    found.append(Table("Failures", ["trials", "cause"], [[str(n), why] for why, n in causes]))
    whole_s = sum(view.seconds.values())
    phases = [
        [
            f"{seconds / whole_s:.0%}",
            f"{seconds:.1f} s",
            name.replace("play_off", "final re-measurement").replace("_", "-"),
        ]
        for name, seconds in view.seconds.most_common()
        if seconds > 0 and whole_s > 0
    ]
    found.append(Table("Where the time went", ["share", "time", "phase"], phases))
    return [table for table in found if table.rows]


def gains(view: RunView) -> list[tuple[int, float]]:
    """At each gain, the trials so far and the sum of the tasks' best, once all have one.

    The machine's speed may drift during a run, so the sums are scaled to end at the final timing.
    """
    best_s = {task: math.inf for task in view.tasks if task.calls and task.history.gains}
    steps = []
    for number, (task, trial) in enumerate(view.trials, 1):
        if task in best_s and trial.id in task.history.gains:
            best_s[task] = task.history.gains[trial.id]
            if (total_s := sum(key.calls * each for key, each in best_s.items())) < math.inf:
                steps.append((number, total_s))
    final_s = view.network and view.network.latency_s
    final_s = final_s or sum(task.calls * (task.latency_s or 0) for task in best_s)
    return [(number, total_s * (final_s / steps[-1][1] or 1)) for number, total_s in steps]


def front_of(task: TaskView) -> list[Trial]:
    return pareto_front(task.history.public_trials())


def _winner(view: RunView, task: TaskView) -> str:
    ranking, trials = task.history.ranking, task.history.trials
    if ranking.incumbent is None:
        return "none: every trial failed" if trials else "none yet"
    how = "output checked" if ranking.settled else "so far, output checked"
    how = "as stock TVM timed it" if view.is_stock else how
    origin = "" if view.is_stock else f"; {task.history.origin(ranking.incumbent.id)}"
    return f"{units.latency(ranking.latency_s)}, {how}{origin}"


def _speed_up(task: TaskView) -> str:
    """A long default is only run with its loops in a better order."""
    if task.speed_up is None or task.history.default is None:
        return ""
    return f"{'over ' * task.history.default.reordered}{task.speed_up:,.1f} times"


def _outlook(view: RunView) -> str | None:
    if not (steps := gains(view)):
        return None
    number = next(n for n, total_s in steps if total_s * (1 - REPORT.gain) <= steps[-1][1])
    advice = "unlikely to gain much" if number <= len(view.trials) / 2 else "worth a try"
    return f"within {REPORT.gain:.0%} of the best from trial {number} on; tuning longer is {advice}"


def _share(task: TaskView, total_s: float) -> str:
    if not task.calls:
        return "unused"
    return f"{task.calls * task.latency_s / total_s:.1%}" if task.latency_s else "untimed"


def _tasks(view: RunView) -> Table:
    total_s = sum(task.calls * (task.latency_s or 0) for task in view.tasks) or 1
    rows = [
        [
            *([_share(task, total_s), units.calls(task.calls)] * bool(view.network)),
            units.latency(task.latency_s) if task.latency_s else "none",
            _speed_up(task),
            str(len(task.history.trials)),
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
        for t in front[:: math.ceil(len(front) / REPORT.rows) or 1]
    ]
    header = ["latency", "workspace", "traffic (an estimate)"]
    return Table("Trials that no other beats in all three", header, rows if len(rows) > 1 else [])
