"""MetaSchedule's databases and Ansor's logs, as entries of HARL's own log. No TVM."""

import contextlib
import re
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

from harl.core.errors import HarlError
from harl.core.trial import recorded_latency_s
from harl.report.settings import REPORT
from harl.store import ansor_log, log, stock_files
from harl.store.entries import TaskEntry, TrialEntry, WorkloadEntry
from harl.targets.text import TargetConfig, target_config

_ANSOR_ERRORS = (
    *("no usable timing", "the state can't be applied", "the host's code doesn't compile"),
    *("the device's code doesn't compile", "it fails when it runs", "wrong output"),
    *("its build timed out", "its run timed out"),
)
"""By `MeasureErrorNo`."""
_LOGGED = re.compile(
    r"^(\d{4}-\d\d-\d\d \d\d:\d\d:\d\d) \[INFO\] \S+ "
    r"(?:(Initializing Task #0:)|\[Task #.*\] Trial #)",
    re.MULTILINE,
)


class HostRun(NamedTuple):
    entries: log.Entries
    has_times: bool
    """Without times, a trial's number stands for one."""


def database_run(folder: Path) -> HostRun:
    lines = stock_files.lines(folder, stock_files.WORKLOADS)
    modules, records = [stock_files.module_text(value) for *_, value in lines], []
    for number, _, value in stock_files.lines(folder, stock_files.RECORDS):
        if (parsed := stock_files.record_of(value, len(modules))) is None:
            stock_files.report_unreadable(folder / stock_files.RECORDS, number)
        else:
            records.append(parsed)
    times_s, entries = _logged_times_s(folder / "logs"), log.Entries()
    has_times = len(times_s) == len(records)
    for number, (index, (trace, runs, target, arguments)) in enumerate(records):
        shapes = ", ".join(re.findall(r"\[([\d, ]+)\]", str(arguments))).replace(", ", "x")
        name, task = f"workload {index}" + f" ({shapes})" * bool(shapes), f"{index} {target}"
        latency_s = recorded_latency_s(runs)
        trial = TrialEntry(
            id=str(number),
            task=task,
            trace=trace,
            latency_s=latency_s,
            error=None if latency_s else "failed; stock TVM keeps no reason",
            device="",
            finished_at_s=times_s[number] if has_times else number + 1,
        )
        workload = WorkloadEntry(id=str(index), name=name, module=modules[index] or "")
        entries += [workload, task_entry(task, workload.id, target or {}), trial]
    return HostRun(entries, has_times)


def ansor_run(path: Path) -> HostRun | None:
    """None if the file holds none of Ansor's records."""
    records, damaged = ansor_log.records_in(path)
    if not records:
        return None
    ansor_log.report_damaged(path, damaged)
    times_s, entries = _running_s([x.timestamp for x in records if x.timestamp]), log.Entries()
    has_times = len(times_s) == len(records)
    for number, record in enumerate(records):
        key, target = record.workload_key, {"kind": record.target}
        with contextlib.suppress(HarlError):
            target = target_config(record.target)
        known = 0 <= record.error < len(_ANSOR_ERRORS)
        cause = _ANSOR_ERRORS[record.error] if known else "an unknown error"
        trial = TrialEntry(
            id=str(number),
            task=(task := f"{key} {record.target}"),
            trace=[record.steps, []],
            latency_s=record.latency_s,
            error=None if record.latency_s else cause,
            device="",
            finished_at_s=times_s[number] if has_times else number + 1,
        )
        name = key.removeprefix("[").removesuffix("]").replace('"', "")
        entries += [
            WorkloadEntry(id=key, name=name, module=""),
            task_entry(task, key, target),
            trial,
        ]
    return HostRun(entries, has_times)


def task_entry(key: str, workload: str, target: TargetConfig) -> TaskEntry:
    return TaskEntry(id=key, workload=workload, target=target, threads=1, arguments=[])


def _logged_times_s(folder: Path) -> list[float]:
    """The database has no times, but the logs beside it have a line for each run and each trial."""
    events = []
    for path in folder.glob("*.task_[0-9]*.log"):
        for stamp, start in _LOGGED.findall(path.read_text(encoding="utf-8", errors="replace")):
            with contextlib.suppress(ValueError):
                events.append((datetime.fromisoformat(stamp).timestamp(), bool(start)))
    events.sort(key=lambda each: each[0])
    starts = [number for number, (_, is_start) in enumerate(events) if is_start]
    times_s = _running_s([stamp for stamp, _ in events], starts)
    return [at_s for at_s, (_, is_start) in zip(times_s, events, strict=True) if not is_start]


def _running_s(stamps: Sequence[float], starts: Sequence[int] = ()) -> list[float]:
    """The seconds since the first, without the pauses between runs."""
    total_s, found = 0.0, []
    for number, stamp in enumerate(stamps):
        gap_s = stamp - stamps[max(number - 1, 0)]
        total_s += gap_s if 0 < gap_s <= REPORT.pause_from_s and number not in starts else 0
        found.append(total_s)
    return found
