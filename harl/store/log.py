"""The log: versioned, append-only JSON Lines, and the only truth. docs/formats.md defines it."""

from __future__ import annotations

import fcntl
import json
import os
import warnings
from pathlib import Path
from typing import Any

from harl.core.errors import HarlError
from harl.core.json_lines import json_lines
from harl.store.folder import unwritable

FILE_NAME = "trials.jsonl"
VERSION = 1
Entry = dict[str, Any]

_NUMBER, _NOTHING = (int, float), type(None)
_NEEDED: dict[str, dict[str, Any]] = {
    "workload": {"id": str, "module": str},
    "task": {"id": str, "workload": str, "target": dict, "threads": int, "arguments": list},
    "trial": {
        "id": str,
        "task": str,
        "trace": list,
        "latency_s": (*_NUMBER, _NOTHING),
        "error": (str, _NOTHING),
        "device": str,
        "finished_at_s": _NUMBER,
    },
    "winner": {"task": str, "source": str, "latency_s": _NUMBER},
    "stock": {"id": str, "workload": str, "record": list},
}


class Log:
    """An open log. Only one run has a folder's log open at a time."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / FILE_NAME
        try:
            self._file = self.path.open("a+b", buffering=0)
        except OSError as error:
            raise unwritable(folder, error) from None
        try:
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

    def of_kind(self, kind: str, **fields: Any) -> list[Entry]:
        return [
            entry
            for entry in self.entries
            if entry["kind"] == kind and all(entry.get(k) == v for k, v in fields.items())
        ]

    def append(self, kind: str, **fields: Any) -> Entry:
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
        self.entries.append(entry)
        return entry

    def close(self) -> None:
        self._file.close()


def read(path: Path) -> list[Entry]:
    """Every sound line, once. A damaged one is reported, and stays in the file."""
    entries, seen = [], set()
    for number, text, entry in json_lines(path):
        version = entry.get("version") if isinstance(entry, dict) else None
        if isinstance(version, int) and version > VERSION:
            raise HarlError(
                f"{path}, line {number}, has format version {version}, and this HARL reads up to "
                f"{VERSION}. Upgrade HARL, or name another work folder."
            )
        if not isinstance(version, int) or not _complete(entry):
            warnings.warn(f"{path}, line {number}, is damaged and was skipped.", stacklevel=2)
        elif text not in seen:
            seen.add(text)
            entries.append(entry)
    return entries


def _complete(entry: Entry) -> bool:
    if not isinstance(entry.get("kind"), str):
        return False
    needed = _NEEDED.get(entry["kind"], {})
    return all(key in entry and isinstance(entry[key], kinds) for key, kinds in needed.items())
