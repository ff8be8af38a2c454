"""The winners of all of a user's runs, by device and computation. No TVM."""

import contextlib
import os
import sqlite3
import time
from collections.abc import Iterator, Sequence
from typing import Annotated

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from harl.core.errors import HarlError
from harl.core.files import PathLike, cache_folder, destination, replacing, typed_path
from harl.core.json_lines import json_lines
from harl.store.entries import Bytes, Effort, Seconds, Trace
from harl.targets.text import TargetConfig

VARIABLE, FILE_NAME = "HARL_CACHE", "tuning.sqlite"
VERSION = 1
_OFF = ("off", "0", "no", "false")
_WAIT_S = 20
_TABLE = """CREATE TABLE IF NOT EXISTS winners (device TEXT, computation TEXT, family TEXT,
    latency_s REAL, used_at REAL, record TEXT, PRIMARY KEY (device, computation))"""
_ADD = """INSERT INTO winners VALUES (?, ?, ?, ?, ?, ?) ON CONFLICT (device, computation)
    DO UPDATE SET latency_s = excluded.latency_s, used_at = excluded.used_at,
    record = excluded.record WHERE ? OR excluded.latency_s < latency_s"""
Text = Annotated[str, Meta(max_length=200, pattern=r"^[^\x00-\x1f\x7f-\x9f]*\Z")]


class Key(Struct, frozen=True):
    device: Text
    """A digest of the target and of the conditions of its timings."""
    computation: Text
    family: Text
    """The same for computations that differ in little but their sizes."""
    sizes: tuple[Bytes, ...]


class Winner(Struct, kw_only=True):
    version: int
    key: Key
    name: Text
    target: TargetConfig
    sketch: Text
    trace: Trace
    latency_s: Seconds
    effort: Effort
    workspace_bytes: Bytes | None = None
    traffic_bytes: Bytes | None = None
    imported: bool = False
    """From another's file, and not yet checked here."""


class Cache:
    """Any number of processes may use it at once. Its methods raise `HarlError` if it fails."""

    def __init__(self) -> None:
        typed = os.environ.get(VARIABLE, "").strip()
        named = typed and typed.lower() not in (*_OFF, "on", "1", "yes", "true")
        self.path = (typed_path(typed) if named else cache_folder()) / FILE_NAME

    @staticmethod
    def is_on() -> bool:
        return os.environ.get(VARIABLE, "").strip().lower() not in _OFF

    def of_family(self, key: Key) -> list[Winner]:
        return self._select("WHERE device = ? AND family = ?", key.device, key.family)

    def winners(self) -> list[Winner]:
        return self._select("ORDER BY device, used_at DESC")

    def add(self, winners: Sequence[Winner], *, beaten: Sequence[Key] = ()) -> int:
        """The faster one stays, unless the stored one has been `beaten`. It gives how many did."""
        rows = [
            (
                *(w.key.device, w.key.computation, w.key.family, w.latency_s, time.time()),
                *(msgspec.json.encode(w).decode(), w.key in beaten),
            )
            for w in winners
        ]
        with self._opened() as database:
            return database.executemany(_ADD, rows).rowcount if rows else 0

    def prune(self, days: float) -> int:
        """Those that no run has used for so long."""
        with self._opened() as database:
            before = time.time() - days * 86400
            return database.execute("DELETE FROM winners WHERE used_at <= ?", [before]).rowcount

    def export_to(self, path: PathLike) -> int:
        if (file := destination(path)).resolve() == self.path.resolve():
            raise HarlError(f"{path} is the cache itself. Name another file.")
        winners = self.winners()
        with replacing(file) as draft:
            draft.write_bytes(msgspec.json.Encoder().encode_lines(winners))
        return len(winners)

    def import_from(self, path: PathLike) -> tuple[int, int]:
        """All of it, or none. It gives how many were taken, and how many the file has."""
        try:
            lines = list(json_lines(typed_path(path)))
        except OSError as error:
            raise HarlError(f"Can't read {path}: {error.strerror}.") from None
        winners = [_parsed(value, f"{path}, line {number},") for number, _, value in lines]
        return self.add([replace(each, imported=True) for each in winners]), len(winners)

    def _select(self, clause: str, *values: str) -> list[Winner]:
        if not os.path.exists(self.path):  # noqa: PTH110  (`Path.exists` raises if it's forbidden)
            return []
        with self._opened() as database:
            rows = database.execute(f"SELECT record FROM winners {clause}", values).fetchall()
            return [msgspec.json.decode(text, type=Winner) for (text,) in rows]

    @contextlib.contextmanager
    def _opened(self) -> Iterator[sqlite3.Connection]:
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with contextlib.closing(sqlite3.connect(self.path, _WAIT_S)) as database, database:
                _require_known(
                    version := database.execute("PRAGMA user_version").fetchone()[0], self.path
                )
                if not version:
                    database.executescript(f"{_TABLE}; PRAGMA user_version = {VERSION}")
                yield database
        except (OSError, sqlite3.Error, msgspec.DecodeError) as error:
            raise HarlError(
                f"The tuning cache, {self.path}, can't be used: {error}. Delete it if it is "
                f"damaged, or set {VARIABLE} to another folder or to off."
            ) from None


def _parsed(value: object, where: str) -> Winner:
    if isinstance(value, dict) and isinstance(version := value.get("version"), int):
        _require_known(version, where)
    try:
        return msgspec.convert(value, Winner)
    except msgspec.ValidationError as error:
        cause = "it is not JSON in UTF-8" if value is None else error
        raise HarlError(
            f"{where} is not as `harl cache export` writes it: {cause}. Nothing was imported."
        ) from None


def _require_known(version: int, where: object) -> None:
    if version > VERSION:
        raise HarlError(
            f"{where} has format version {version}, and this HARL reads up to {VERSION}. "
            "Upgrade HARL."
        )
