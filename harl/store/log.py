"""The log: versioned, append-only JSON Lines, and the only truth. docs/formats.md defines it."""

from __future__ import annotations

import fcntl
import json
import os
import warnings
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

from harl.core.collector import collector_paused
from harl.core.errors import HarlError
from harl.core.files import unwritable
from harl.core.json_lines import json_lines
from harl.core.paths import typed_path

FILE_NAME = "trials.jsonl"
VERSION = 1
MOST_NAMED = 10
Entry = dict[str, Any]
Test = Callable[[Any], bool]
MAX_BYTES = 512 * 2**20
"""About 100,000 trials. A run stops a little short of it, and a larger log is refused."""


def _is(*kinds: type) -> Test:
    return lambda value: isinstance(value, kinds) and not isinstance(value, bool)


def _optional(test: Test) -> Test:
    return lambda value: value is None or test(value)


def _is_time(value: Any) -> bool:
    return _is(int, float)(value) and 0 < value < 1e9


def _is_trace(value: Any) -> bool:
    return isinstance(value, list) and len(value) == 2 and all(map(_is(list), value))


def is_record(value: Any) -> bool:
    match value:
        case [trace, list() | None as runs, dict() | None, _]:
            return _is_trace(trace) and all(map(_is(int, float), runs or []))
    return False


_TEXT, _SIZE = _is(str), _optional(lambda value: _is(int)(value) and 0 <= value < 2**63)
_SCHEDULE = {"id": _TEXT, "task": _TEXT, "trace": _is_trace}
_SCHEDULE |= {"workspace_bytes": _SIZE, "traffic_bytes": _SIZE}
_FIELDS: dict[str, dict[str, Test]] = {
    "workload": {"id": _TEXT, "module": _TEXT},
    "task": {
        "id": _TEXT,
        "workload": _TEXT,
        "target": _is(dict),
        "threads": _is(int),
        "arguments": _is(list),
    },
    "trial": {
        **_SCHEDULE,
        "latency_s": _optional(_is_time),
        "error": _optional(_TEXT),
        "device": _TEXT,
        "finished_at_s": _is(int, float),
        "program": _optional(_TEXT),
    },
    "default": {**_SCHEDULE, "latency_s": _is_time},
    "winner": {"task": _TEXT, "source": _TEXT, "latency_s": _is_time},
    "stock": {"id": _TEXT, "workload": _TEXT, "record": is_record},
}


class Log:
    """An open log. Only one run has a folder's log open at a time; a read-only one, any number."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / FILE_NAME
        self._refusal: OSError | None = None
        try:
            self._file = self.path.open("a+b", buffering=0)
        except OSError as error:
            if not os.access(self.path, os.R_OK) or not self.path.is_file():
                raise unwritable(folder, error) from None
            self._file, self._refusal = self.path.open("rb", buffering=0), error
        try:
            if self.writable:
                fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self.entries = read(self.path)
        except BlockingIOError:
            self.close()
            raise HarlError(
                f"Another run is using {folder}. Wait for it to end, or name another work folder."
            ) from None
        except BaseException:
            self.close()
            raise
        self._steps: dict[str, Any] = {}
        self._by_kind: defaultdict[str, list[Entry]] = defaultdict(list)
        for entry in self.entries:
            self._by_kind[entry["kind"]].append(entry)

    @property
    def writable(self) -> bool:
        return self._refusal is None

    @property
    def full(self) -> bool:
        return os.fstat(self._file.fileno()).st_size > 0.98 * MAX_BYTES

    def of_kind(self, kind: str, **fields: Any) -> list[Entry]:
        return [e for e in self._by_kind[kind] if all(e.get(k) == v for k, v in fields.items())]

    def append(self, kind: str, **fields: Any) -> Entry:
        if self._refusal is not None:
            raise unwritable(self.path.parent, self._refusal)
        entry = {"version": VERSION, "kind": kind, **fields}
        line = json.dumps(entry, separators=(",", ":")).encode() + b"\n"
        try:
            size = self._file.seek(0, os.SEEK_END)
            if size and os.pread(self._file.fileno(), 1, size - 1) != b"\n":
                line = b"\n" + line  # A torn line must not take this one with it.
            while line:
                line = line[self._file.write(line) :]
        except OSError as error:
            raise unwritable(self.path, error) from None
        match entry.get("trace"):
            case [list(steps), decisions]:  # They are most of a trial, and few of them are new.
                entry["trace"] = [[self._steps.setdefault(repr(s), s) for s in steps], decisions]
        self.entries.append(entry)
        self._by_kind[kind].append(entry)
        return entry

    def close(self) -> None:
        self._file.close()


@collector_paused()
def read(path: Path) -> list[Entry]:
    """Every sound line, once. A damaged one is reported, and stays in the file."""
    if (size := path.stat().st_size) > MAX_BYTES:
        raise HarlError(
            f"{path} has {size:,} bytes, and the limit is {MAX_BYTES:,}. Name another work folder."
        )
    entries, seen, damaged = [], set(), []
    for number, text, entry in json_lines(path):
        version = entry.get("version") if isinstance(entry, dict) else None
        if isinstance(version, int) and version > VERSION:
            raise HarlError(
                f"{path}, line {number}, has format version {version}, and this HARL reads up to "
                f"{VERSION}. Upgrade HARL, or name another work folder."
            )
        if not isinstance(version, int) or not _complete(entry):
            damaged.append(number)
        elif (key := _key(entry, text)) not in seen:
            seen.add(key)
            entries.append(entry)
    if damaged:
        more = f", and {len(damaged) - MOST_NAMED} more" if len(damaged) > MOST_NAMED else ""
        lines = ", ".join(f"line {number}" for number in damaged[:MOST_NAMED])
        warnings.warn(f"{path} is damaged in {lines}{more}. The rest is read.", stacklevel=2)
    return entries


def stored_targets(work_dir: str | os.PathLike[str] | None) -> list[dict[str, Any]]:
    """The distinct targets that a folder has tasks for."""
    path = typed_path(work_dir or "") / FILE_NAME
    entries = read(path) if work_dir and path.is_file() else []
    targets = [entry["target"] for entry in entries if entry["kind"] == "task"]
    return [target for i, target in enumerate(targets) if target not in targets[:i]]


def _key(entry: Entry, text: str) -> object:
    """What is the same in a copy of a line, even one that was formatted anew."""
    return (entry["kind"], entry["id"]) if isinstance(entry.get("id"), str) else text


def _complete(entry: Entry) -> bool:
    if not isinstance(entry.get("kind"), str):
        return False
    if entry["kind"] == "trial" and not {"latency_s", "error"} <= entry.keys():
        return False
    return all(test(entry.get(key)) for key, test in _FIELDS.get(entry["kind"], {}).items())
