"""The process's one thread pool: pool.c, as an exported file brings it or as it is built here."""

from __future__ import annotations

import ctypes
import functools
import os
import shutil
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path

from harl.core.errors import HarlError
from harl.runtime import library
from harl.runtime.library import Library

SOURCES = Path(__file__).parent
COMPILERS = [*filter(None, map(os.environ.get, ["CC", "CXX"])), "gcc", "g++", "clang", "clang++"]
_NAME = "harl_pool_1"
_POINTERS = ("ParallelLaunch", "AllocWorkspace", "FreeWorkspace")
_loaded: list[Pool] = []


class Pool:
    def __init__(self, content: bytes) -> None:
        self._library = Library.of(content, "the thread pool")
        handle = ctypes.CDLL(self._library.path, os.RTLD_GLOBAL)
        *self._for_kernels, enter, leave, trim = (ctypes.c_size_t * 6).in_dll(handle, _NAME)
        # These are too short to be worth giving up the GIL for.
        self.enter: Callable[[int], None] = ctypes.PYFUNCTYPE(None, ctypes.c_int)(enter)
        self.leave: Callable[[], None] = ctypes.PYFUNCTYPE(None)(leave)
        self.trim: Callable[[], None] = ctypes.PYFUNCTYPE(None)(trim)

    def serve(self, kernels: Library) -> None:
        """Take the place of TVM's pool, in a library that TVM has loaded."""
        handle = ctypes.CDLL(kernels.path)
        for name, address in zip(_POINTERS, self._for_kernels, strict=True):
            library.point(handle, f"__TVMBackend{name}", address)
        library.close(handle)


def pool(brought: bytes = b"") -> Pool:
    if not _loaded:
        _loaded.append(Pool(brought or built(None)))
    return _loaded[0]


def is_at_hand() -> bool:
    return bool(_loaded) or any(map(shutil.which, COMPILERS))


@functools.cache
def built(compiler: str | None) -> bytes:
    with tempfile.TemporaryDirectory(prefix="harl-") as folder:
        return link(compiler, Path(folder), "-x", "c", SOURCES / "pool.c").read_bytes()


def link(compiler: str | None, folder: Path, *arguments: str | Path) -> Path:
    """A shared library in the folder. With no compiler named, this machine's own makes it."""
    compiler = compiler or next(filter(shutil.which, COMPILERS), "cc")
    options = ["-shared", "-fPIC", "-O2", "-pthread", f"-I{SOURCES}", "-o", "library.so"]
    command = [compiler, *options, *arguments, "-lm", "-ldl"]
    try:
        subprocess.run(command, cwd=folder, check=True, capture_output=True, errors="replace")
    except (OSError, subprocess.CalledProcessError) as error:
        cause = getattr(error, "stderr", None) or str(error)
        raise HarlError(f"{compiler} can't build a library: {cause.strip()[-500:]}") from None
    return folder / "library.so"
