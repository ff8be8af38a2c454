"""The work folder."""

from __future__ import annotations

import contextlib
import errno
import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path

from harl.core.errors import HarlError
from harl.core.paths import typed_path

RUNS = "harl-runs"


def work_folder(work_dir: str | os.PathLike[str] | None, name: str) -> Path:
    """The folder, made if need be. None is a fresh one, named after the workload."""
    if work_dir is not None and not (isinstance(work_dir, str | os.PathLike) and str(work_dir)):
        raise HarlError(f"The work folder must be a path, not {work_dir!r}.")
    try:
        if work_dir is not None:
            folder = typed_path(work_dir).absolute()
            folder.mkdir(parents=True, exist_ok=True)
            return folder
        Path(RUNS).mkdir(exist_ok=True)
        prefix = re.sub(r"[^A-Za-z0-9_]+", "-", name)[-60:].strip("-")
        return Path(tempfile.mkdtemp(prefix=f"{prefix}-", dir=RUNS)).absolute()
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


def unwritable(path: str | os.PathLike[str], error: OSError) -> HarlError:
    if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return HarlError(
            f"Can't write to {os.fspath(path)}: {error.strerror}. The finished trials are kept: "
            "make room, and run again."
        )
    cause = "it is a file, not a folder" if isinstance(error, FileExistsError) else error.strerror
    return HarlError(
        f"Can't write to {os.fspath(path)}: {cause}. Name a folder that can be written, with "
        "--work-dir or work_dir=."
    )


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A draft to write. A reader finds the old file or the new one, whenever the writer dies."""
    draft = path.with_name(f".new-{path.name}")
    try:
        yield draft
        with draft.open("rb") as file:
            os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:
        raise unwritable(path, error) from None
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()
