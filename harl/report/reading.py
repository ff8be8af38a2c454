"""A work folder as a report sees it: ours or stock MetaSchedule's, finished or not. No TVM."""

from __future__ import annotations

import math
import re
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from harl.core.errors import HarlError
from harl.core.paths import typed_path
from harl.core.trial import recorded_latency_s
from harl.store import log, stock_files
from harl.store.log import Entry

STOCK_FAILURE = "failed; stock TVM keeps no reason"


@dataclass
class TaskView:
    name: str
    module: str | None
    target: dict[str, Any]
    trials: list[Entry] = field(default_factory=list)
    """Each with `at_s`, the seconds of tuning before it ended, over all runs."""
    winner: Entry | None = None
    """A trial, the default or a stock record; with `final_s` if it has won a play-off."""
    default: Entry | None = None
    calls: int = 1

    @property
    def latency_s(self) -> float | None:
        return self.winner.get("final_s", self.winner["latency_s"]) if self.winner else None

    @property
    def speed_up(self) -> float | None:
        """Over the default. If that ran in turn with the trials, on their scale."""
        if self.default is None or self.winner is None or self.latency_s is None:
            return None
        in_turn = self.default.get("workspace_bytes") is not None and self.winner.get("latency_s")
        return float(self.default["latency_s"] / (in_turn or self.latency_s))


@dataclass
class FolderView:
    path: Path
    tasks: list[TaskView]
    is_stock: bool = False
    network: Entry | None = None
    stopped: str | None = None
    """None while a run is under way, and after one was killed."""
    seconds: Counter[str] = field(default_factory=Counter)
    agent: list[Entry] = field(default_factory=list)

    @property
    def trials(self) -> list[tuple[TaskView, Entry]]:
        pairs = [(task, trial) for task in self.tasks for trial in task.trials]
        return sorted(pairs, key=lambda pair: pair[1]["at_s"])

    def failures(self) -> Counter[str]:
        """By cause. Numbers differ from trial to trial, and are left out."""
        errors = (trial["error"] for task in self.tasks for trial in task.trials if trial["error"])
        return Counter(
            re.sub(r"(?<![\w])\d[\d.,]*", "N", e.partition(" differ;")[0])[:160] for e in errors
        )


def read_folder(folder: str) -> FolderView:
    path = typed_path(folder)
    path = path.parent if path.is_file() else path
    if not path.is_dir():
        raise HarlError(f"There is no folder {folder}. Name the work folder of a run.")
    try:
        entries = log.read(path / log.FILE_NAME) if (path / log.FILE_NAME).is_file() else []
        view = _ours(path, entries) if entries else _stock(path)
    except OSError as error:
        raise HarlError(f"Can't read {error.filename}: {error.strerror}.") from None
    if not view.tasks:
        raise HarlError(
            f"{folder} holds no trial: nothing can be read in {log.FILE_NAME} or in "
            f"{stock_files.RECORDS}. Name the work folder of a run."
        )
    return view


def _ours(path: Path, entries: list[Entry]) -> FolderView:
    view, tasks = FolderView(path, []), {}
    workloads = {entry["id"]: entry for entry in entries if entry["kind"] == "workload"}
    schedules: dict[str, Entry] = {}
    before_s = run_s = 0.0
    phases: Counter[str] = Counter()
    for entry in entries:
        kind = entry["kind"]
        if kind == "task":
            workload = workloads.get(entry["workload"], {})
            name = str(workload.get("name") or entry["workload"])
            tasks[entry["id"]] = TaskView(name, workload.get("module"), entry["target"])
        elif kind == "run":
            view.seconds.update(phases)
            before_s, run_s, view.stopped, phases = before_s + run_s, 0.0, None, Counter()
        elif kind == "end":
            view.stopped, phases = (
                str(entry.get("stopped") or "for no stated reason"),
                Counter(_numbers(entry.get("seconds"))),
            )
            run_s = sum(phases.values())
        elif kind == "stock":
            schedules[entry["id"]] = {"trace": entry["record"][0], "latency_s": None}
        elif kind == "network":
            view.network = entry
        elif kind == "agent":
            view.agent.append(_numbers(entry))
        elif kind in ("trial", "default", "winner"):
            task = tasks.setdefault(entry["task"], TaskView(entry["task"], None, {}))
            if kind == "winner" and entry["source"] in schedules:
                task.winner = {**schedules[entry["source"]], "final_s": entry["latency_s"]}
            elif kind == "default":
                task.default = schedules[entry["id"]] = entry
            elif kind == "trial":
                run_s, schedules[entry["id"]] = entry["finished_at_s"], entry
                phases.update(_numbers(entry.get("seconds")))
                _add(task, entry, before_s + run_s)
    view.seconds.update(phases)
    parts = view.network.get("subgraphs") if view.network else None
    if isinstance(parts, list):
        calls = {
            str(p.get("task")): _numbers(p).get("calls", 0) for p in parts if isinstance(p, dict)
        }
        for key, task in tasks.items():
            task.calls = int(calls.get(key, 0))
    view.tasks = list(tasks.values())
    return view


def _stock(path: Path) -> FolderView:
    """Stock TVM keeps no times, so a trial's number stands for one."""
    modules = [
        stock_files.module_text(value)
        for *_, value in stock_files.lines(path, stock_files.WORKLOADS)
    ]
    tasks: dict[tuple[int, str], TaskView] = {}
    for number, _, value in stock_files.lines(path, stock_files.RECORDS):
        if (parsed := stock_files.record_of(value, len(modules))) is None:
            stock_files.report_unreadable(path / stock_files.RECORDS, number)
            continue
        index, (trace, runs, target, arguments) = parsed
        shapes = ", ".join(re.findall(r"\[([\d, ]+)\]", str(arguments))).replace(", ", "x")
        name = f"workload {index}" + f" ({shapes})" * bool(shapes)
        task = tasks.setdefault((index, str(target)), TaskView(name, modules[index], target or {}))
        latency_s = recorded_latency_s(runs)
        trial = {
            "trace": trace,
            "latency_s": latency_s,
            "error": None if latency_s else STOCK_FAILURE,
        }
        _add(task, trial, number)
    return FolderView(path, list(tasks.values()), is_stock=True)


def _add(task: TaskView, trial: Entry, at_s: float) -> None:
    trial["at_s"] = at_s
    task.trials.append(trial)
    to_beat_s = (task.winner["latency_s"] or task.latency_s) if task.winner else None
    if (trial["latency_s"] or math.inf) < (to_beat_s or math.inf):
        task.winner = trial


def _numbers(fields: Any) -> dict[str, Any]:
    pairs = fields.items() if isinstance(fields, dict) else ()
    return {k: v for k, v in pairs if isinstance(v, int | float) and abs(v) < 1e18}
