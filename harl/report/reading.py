"""A run as a report sees it: HARL's, MetaSchedule's or Ansor's, finished or not. No TVM."""

import re
from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from harl.core.errors import HarlError
from harl.core.files import typed_path
from harl.core.goal import Goal
from harl.report import hosts
from harl.store import log, stock_files
from harl.store.entries import (
    AgentEntry,
    EndEntry,
    NetworkEntry,
    RunEntry,
    SweepEntry,
    TaskEntry,
    TrialEntry,
    WinnerEntry,
    WorkloadEntry,
)
from harl.store.history import History

_HOW = "Name the work folder of a run, or a log of Ansor's."


@dataclass(eq=False)
class TaskView:
    name: str
    module: str | None
    history: History
    calls: float

    @property
    def latency_s(self) -> float | None:
        return self.history.ranking.latency_s if self.history.ranking.incumbent else None

    @property
    def speed_up(self) -> float | None:
        """Over the default. If that ran in turn with the trials, on their scale."""
        default, best = self.history.default, self.history.ranking.incumbent
        if default is None or default.latency_s is None or best is None:
            return None
        in_turn = default.workspace_bytes is not None
        if default.id == best.id:
            return 1.0
        return default.latency_s / (best.latency_s if in_turn else self.history.ranking.latency_s)


@dataclass
class RunView:
    path: Path
    is_stock: bool
    has_times: bool
    tasks: list[TaskView] = field(default_factory=list)
    network: NetworkEntry | None = None
    sweeps: dict[str, SweepEntry] = field(default_factory=dict)
    stopped: str | None = None
    """None while a run is under way, and after one was killed."""
    seconds: Counter[str] = field(default_factory=Counter)
    agent: list[AgentEntry] = field(default_factory=list)
    at_s: dict[str, float] = field(default_factory=dict)
    """For each trial, the seconds of tuning before it ended, over all runs."""

    @cached_property
    def trials(self) -> list[tuple[TaskView, TrialEntry]]:
        pairs = [(task, trial) for task in self.tasks for trial in task.history.trials.values()]
        return sorted(pairs, key=lambda pair: self.at_s[pair[1].id])

    def failures(self) -> Counter[str]:
        """By cause. Numbers differ from trial to trial, and are left out."""
        errors = (trial.error.partition(" differ;")[0] for _, trial in self.trials if trial.error)
        return Counter(re.sub(r"(?<![\w])\d[\d.,]*", "N", error)[:160] for error in errors)


def read_runs(name: str) -> list[RunView]:
    """`torch.compile` keeps a work folder for each graph in its own."""
    path = typed_path(name)
    own = any(Path(path, each).exists() for each in (log.FILE_NAME, stock_files.RECORDS))
    logs = [] if own else sorted(path.glob(f"*/{log.FILE_NAME}"))
    return [read_run(str(each)) for each in logs if each.stat().st_size] or [read_run(name)]


def read_run(name: str) -> RunView:
    """Any file but a log of Ansor's stands for its folder."""
    if not (path := typed_path(name)).exists():
        raise HarlError(f"There is no folder or file {name}. {_HOW}")
    try:
        if path.is_file() and path.suffix != ".npz" and (run := hosts.ansor_run(path)):
            return _view(RunView(path, is_stock=True, has_times=run.has_times), run.entries)
        path = path.parent if path.is_file() else path
        ours = log.read(path)
        run = hosts.HostRun(ours, has_times=True) if ours else hosts.database_run(path)
    except OSError as error:
        raise HarlError(f"Can't read {error.filename}: {error.strerror}.") from None
    view = _view(RunView(path, is_stock=not ours, has_times=run.has_times), run.entries)
    if not view.tasks:
        raise HarlError(
            f"{name} holds no trial: nothing can be read in {log.FILE_NAME} or in "
            f"{stock_files.RECORDS}. {_HOW}"
        )
    return view


def _view(view: RunView, entries: log.Entries) -> RunView:
    before_s = run_s = 0.0
    phases: Counter[str] = Counter()
    tasks = {task.id: task for task in entries.of(TaskEntry)}
    for entry in entries:
        match entry:
            case RunEntry():
                view.seconds.update(phases)
                before_s, run_s, view.stopped, phases = before_s + run_s, 0.0, None, Counter()
            case EndEntry():
                view.stopped, phases = entry.stopped, Counter(entry.seconds)
                run_s = sum(entry.seconds.values())
            case TrialEntry():
                run_s, view.at_s[entry.id] = entry.finished_at_s, before_s + entry.finished_at_s
                phases.update(entry.seconds)
                if entry.task not in tasks:  # Its task's line is damaged.
                    tasks[entry.task] = hosts.task_entry(entry.task, entry.task, {})
            case NetworkEntry():
                view.network = entry
            case SweepEntry():
                view.sweeps[entry.name] = entry
    view.seconds.update(phases)
    view.agent = entries.of(AgentEntry)
    workloads = {entry.id: entry for entry in entries.of(WorkloadEntry)}
    goals = {entry.task: entry.goal for entry in entries.of(WinnerEntry)}
    calls = {each.task: each.calls for each in view.network.subgraphs} if view.network else {}
    for task in tasks.values():
        workload = workloads.get(task.workload)
        name, module = (workload.name, workload.module) if workload else (None, None)
        history = History(entries, task, goals.get(task.id, Goal()))
        count = calls.get(task.id, 0 if view.network else 1)
        view.tasks.append(TaskView(name or task.workload, module, history, count))
    return view
