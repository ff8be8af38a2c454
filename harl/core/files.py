"""Paths as people type them, and files that are whole whenever their writer dies."""

import contextlib
import errno
import math
import os
import re
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path

from harl.core.errors import HarlError, shortened

RUNS = "harl-runs"
PathLike = str | os.PathLike[str]


def typed_path(path: PathLike) -> Path:
    """With its `~` expanded. `Path.expanduser` raises on a name such as `~draft`."""
    if "\0" in os.fspath(path):
        raise HarlError(f"The system refuses the path {os.fspath(path)!r}: it holds a null byte.")
    try:
        (found := Path(os.path.expanduser(path))).exists()  # noqa: PTH111
    except OSError as error:
        raise HarlError(
            f"The system refuses the path {os.fspath(path)}: {error.strerror}."
        ) from None
    return found


def cache_folder() -> Path:
    return typed_path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "harl"


def work_folder(work_dir: PathLike | None, name: str) -> Path:
    """The folder, made if need be. None is a fresh one, named after the workload."""
    if work_dir is not None and not (isinstance(work_dir, str | os.PathLike) and str(work_dir)):
        raise HarlError(f"The work folder must be a path, not {work_dir!r}.")
    try:
        folder = typed_path(work_dir or RUNS).absolute()
        folder.mkdir(parents=True, exist_ok=True)
        prefix = re.sub(r"[^A-Za-z0-9_]+", "-", name)[-60:].strip("-")
        return folder if work_dir else Path(tempfile.mkdtemp(prefix=f"{prefix}-", dir=folder))
    except OSError as error:
        raise unwritable(work_dir or RUNS, error) from None


def destination(path: object, suffixes: tuple[str, ...] | None = None) -> Path:
    """Checked before a run, so that no run ends in a path that can't be written."""
    if not isinstance(path, str | os.PathLike) or (suffixes and Path(path).suffix not in suffixes):
        raise HarlError(f"Can't write to {path!r}. Name a {' or '.join(suffixes or ['new'])} file.")
    file = typed_path(path).absolute()
    if not file.parent.is_dir() or file.is_dir() or not os.access(file.parent, os.W_OK):
        raise HarlError(f"Can't write to {path}: it is not a file in a folder that can be written.")
    return file


class UnwritableError(HarlError):
    cause: str


@contextlib.contextmanager
def warning_of_failure(say: Callable[[str], None]) -> Iterator[None]:
    """Round the writing of a file that a result can do without."""
    try:
        yield
    except UnwritableError as error:
        say(f"{error.cause} The result and its trials are kept.")


def unwritable(path: PathLike, error: OSError) -> HarlError:
    advice = "Name a folder that can be written, with --work-dir or work_dir=."
    if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        advice = "The finished trials are kept: make room, and run again."
    cause = "it is a file, not a folder" if isinstance(error, FileExistsError) else error.strerror
    said = f"Can't write to {os.fspath(path)}: {cause}."
    (failure := UnwritableError(f"{said} {advice}")).cause = shortened(said)
    return failure


@contextlib.contextmanager
def opened(path: Path) -> Iterator[int]:
    """The descriptor of a file or a folder."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def sync(path: Path) -> None:
    try:
        with opened(path) as descriptor:
            os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:  # Some file systems can't sync a folder.
            raise unwritable(path, error) from None


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A draft to write. A reader finds the old file or the new one."""
    draft = path.with_name(f".new-{uuid.uuid4().hex[:12]}{path.suffix}")
    try:
        yield draft
        sync(draft)
        draft.replace(path)
        sync(path.parent)
    except OSError as error:
        raise unwritable(path, error) from None
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def unused_since(days: float) -> float:
    """The time of last use up to which a cache is pruned. 0 days is all: a clock may be ahead."""
    return time.time() - days * 86400 if days else math.inf
