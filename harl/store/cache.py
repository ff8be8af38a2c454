"""The winners of all of a user's runs, by device and computation. No TVM."""

import contextlib
import os
import sqlite3
from collections.abc import Iterator, Sequence

import msgspec
from msgspec.structs import replace

from harl.core.errors import HarlError
from harl.core.files import (
    PathLike,
    UnwritableError,
    cache_folder,
    destination,
    replacing,
    typed_path,
    unused_since,
)
from harl.core.json_lines import json_lines
from harl.store.winners import Key, Stored, Winner, in_database, in_files, require_known, write

VARIABLE, FOLDER_NAME, DATABASE_NAME = "HARL_CACHE", "tuning-v2", "tuning.sqlite"
_OFF = ("off", "0", "no", "false")


class Cache:
    """Any number of processes and hosts may use it at once. If it fails, it raises `HarlError`.

    A key may have several records for a while, of which the fastest counts. A writer removes only
    records that it has seen, and only once it has stored what replaces them.
    """

    def __init__(self) -> None:
        typed = os.environ.get(VARIABLE, "").strip()
        named = typed and typed.lower() not in (*_OFF, "on", "1", "yes", "true")
        home = typed_path(typed) if named else cache_folder()
        self.folder, self.path = home / FOLDER_NAME, home / DATABASE_NAME

    @staticmethod
    def is_on() -> bool:
        return os.environ.get(VARIABLE, "").strip().lower() not in _OFF

    def of_family(self, key: Key) -> list[Winner]:
        with self._using():
            return _fastest(self._stored(key, alike=True))

    def winners(self) -> list[Winner]:
        with self._using():
            stored = self._stored()
        return _fastest(sorted(stored, key=lambda s: (s.winner.key.device, -s.used_at)))

    def add(self, winners: Sequence[Winner], *, beaten: Sequence[Winner] = ()) -> int:
        """The faster one stays, but for those that were timed beside it and `beaten`.

        It gives how many were stored.
        """
        count = 0
        with self._using():
            for winner in winners:
                stored = self._stored(winner.key)
                others = [each for each in stored if each.winner not in beaten]
                faster = [s for s in others if s.winner.latency_s <= winner.latency_s]
                if not faster:
                    write(self.folder, winner)
                    count += 1
                for each in stored:
                    if each not in faster:
                        each.remove()
        return count

    def prune(self, days: float) -> int:
        """Those that no run has used for so long."""
        before = unused_since(days)
        with self._using():
            unused = [each for each in self._stored() if each.used_at <= before]
            for each in unused:
                each.remove()
        return len(_fastest(unused))

    def export_to(self, path: PathLike) -> int:
        real = (file := destination(path)).resolve()
        if real == self.path.resolve() or real.is_relative_to(self.folder.resolve()):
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

    def _stored(self, key: Key | None = None, *, alike: bool = False) -> list[Stored]:
        rows = in_database(self.path, self.folder, key, alike=alike)
        return rows + in_files(self.folder, key, alike=alike)

    @contextlib.contextmanager
    def _using(self) -> Iterator[None]:
        advice = f"set {VARIABLE} to another folder or to off."
        try:
            yield
        except (sqlite3.Error, msgspec.DecodeError) as error:
            raise HarlError(
                f"The tuning cache, {self.path}, can't be used: {error}. Delete it if it is "
                f"damaged, or {advice}"
            ) from None
        except (OSError, UnwritableError) as error:
            cause = getattr(error, "cause", f"{error}.")
            raise HarlError(
                f"The tuning cache, {self.folder}, can't be used: {cause} Mend that, or {advice}"
            ) from None


def _fastest(stored: Sequence[Stored]) -> list[Winner]:
    """Of each key. Between equals, one that has been checked here, and then the longer tuned."""
    by_key: dict[Key, list[Winner]] = {}
    for each in stored:
        by_key.setdefault(each.winner.key, []).append(each.winner)
    return [
        min(group, key=lambda w: (w.latency_s, w.imported, -w.effort.trials))
        for group in by_key.values()
    ]


def _parsed(value: object, where: str) -> Winner:
    if isinstance(value, dict) and isinstance(version := value.get("version"), int):
        require_known(version, where)
    try:
        return msgspec.convert(value, Winner)
    except msgspec.ValidationError as error:
        cause = "it is not JSON in UTF-8" if value is None else error
        raise HarlError(
            f"{where} is not as `harl cache export` writes it: {cause}. Nothing was imported."
        ) from None
