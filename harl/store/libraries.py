"""Compiled functions, kept so that a later process needs neither TVM nor a compiler.

Loading a library runs its code, so they lie in the user's own cache, and never in a shared folder.
"""

import contextlib
import functools
import hashlib
import re
from collections.abc import Callable
from pathlib import Path

from harl.core.errors import HarlError
from harl.core.files import cache_folder, unused_since
from harl.store import log


class StoredLibrary:
    """It stands for the log that it was compiled from, and lapses when that changes or is deleted.

    `key` must tell all that the library computes.
    """

    def __init__(self, key: str) -> None:
        digest = hashlib.sha256(f"{key} {_this_harl_and_cpu()}".encode()).hexdigest()[:32]
        self._link = _folder() / f"{digest}.log"

    def find(self, *, tuned: bool) -> Path | None:
        """Unless it must be `tuned`, one that has had no trial will do."""
        for has_trials in (True,) if tuned else (True, False):
            with contextlib.suppress(OSError):
                if (path := self._path(has_trials)).exists():
                    path.touch()
                    return path
        return None

    def store(self, export: Callable[[Path], object], work_dir: Path, *, tuned: bool) -> None:
        """A failure only costs later processes their time."""
        with contextlib.suppress(OSError, HarlError):
            _folder().mkdir(0o700, parents=True, exist_ok=True)
            for old in _folder().glob(f"{self._link.stem}*"):
                old.unlink()
            self._link.symlink_to(work_dir / log.FILE_NAME)
            export(path := self._path(tuned))
            path.with_suffix(".h").unlink()

    def _path(self, tuned: bool) -> Path:
        state = f"{self._link.stat().st_size}{'' if tuned else '-untuned'}"
        return self._link.with_name(f"{self._link.stem}-{state}.so")


def prune(days: float) -> None:
    """Remove those that no process has used for so long. 0 is all."""
    before = unused_since(days)
    for path in _folder().glob("*.so"):
        with contextlib.suppress(OSError):
            if path.stat().st_mtime <= before:
                path.unlink()
                path.with_name(f"{path.name.partition('-')[0]}.log").unlink()


def _folder() -> Path:
    return cache_folder() / "libraries"


@functools.cache
def _this_harl_and_cpu() -> str:
    digest, package = hashlib.sha256(), Path(__file__).parents[1]
    for path in sorted([*package.glob("*/**/*.py"), *package.glob("runtime/*.[ch]")]):
        digest.update(path.read_bytes())
    cpus = re.findall(r"(?m)^(?:model name|flags|Features).*", Path("/proc/cpuinfo").read_text())
    return f"{digest.hexdigest()} {sorted(set(cpus))}"
