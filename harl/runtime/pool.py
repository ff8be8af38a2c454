"""The process's one thread pool: pool.c, as an exported file brings it or as it is built here."""

from __future__ import annotations

import ctypes
import functools
import os
import shutil
from collections.abc import Callable
from typing import TypeVar

from harl.core.errors import HarlError
from harl.core.scratch import NoRoomError, scratch_folder
from harl.runtime import library, toolchain
from harl.runtime.library import Library

_POINTERS = ("ParallelLaunch", "AllocWorkspace", "FreeWorkspace")
_BORROW, _OPENMP = "harl_borrow_1", ("GOMP_parallel", "omp_get_thread_num", "omp_get_max_threads")
_T = TypeVar("_T")
_loaded: list[Pool] = []


class Pool:
    def __init__(self, content: bytes) -> None:
        self._library = Library.of(content, "the thread pool")
        ctypes.CDLL(self._library.path, os.RTLD_GLOBAL)
        # Threads may each have loaded one. All take the first, as standalone libraries do.
        functions = (ctypes.c_size_t * 6).in_dll(ctypes.CDLL(None), library.POOL)
        *self._for_kernels, enter, leave, trim = functions
        # These are too short to be worth giving up the GIL for.
        self.enter: Callable[[int], None] = ctypes.PYFUNCTYPE(None, ctypes.c_int)(enter)
        self._leave: Callable[[], None] = ctypes.PYFUNCTYPE(None)(leave)
        self.trim: Callable[[], None] = ctypes.PYFUNCTYPE(None)(trim)

    def borrowing(self, user: str) -> Callable[[], object] | None:
        """A function after which this thread's next call runs on the OpenMP threads of a library.

        None if that library has none, or if the pool is an earlier release's.
        """
        borrow, theirs = getattr(ctypes.PyDLL(None), _BORROW, None), ctypes.CDLL(user)
        if borrow is None or not all(hasattr(theirs, name) for name in _OPENMP):
            return None
        functions = (ctypes.cast(theirs[name], ctypes.c_void_p) for name in _OPENMP)
        return functools.partial(borrow, (ctypes.c_void_p * len(_OPENMP))(*functions))

    def run(self, threads: int, function: Callable[..., _T], *arguments: object) -> _T:
        """Call a function whose kernels the pool serves. pool.h explains `threads`.

        A signal's handler can raise only once a call into C has returned, so each entry is paired
        with a leave. Python code round either, as in a context manager, would break that.
        """
        try:
            self.enter(threads)
            return function(*arguments)
        finally:
            self._leave()

    def serve(self, path: str) -> None:
        """Take the place of TVM's pool, in a library that TVM has loaded."""
        handle = ctypes.CDLL(path)
        for name, address in zip(_POINTERS, self._for_kernels, strict=True):
            library.point(handle, f"__TVMBackend{name}", address)
        library.close(handle)


def pool(brought: bytes = b"") -> Pool:
    if not _loaded:
        _loaded.append(Pool(brought or built(None)))
    return _loaded[0]


def is_at_hand() -> bool:
    return bool(_loaded) or any(map(shutil.which, toolchain.COMPILERS))


def for_export(compiler: str | None) -> bytes:
    """Empty if that compiler's C library can't build it, as Android's. Plain TVM needs no pool."""
    try:
        return built(compiler)
    except NoRoomError:
        raise
    except HarlError:
        return b""


@functools.cache
def built(compiler: str | None) -> bytes:
    with scratch_folder() as folder:
        code = toolchain.written(folder, {"pool.o": toolchain.compiled(compiler, "pool.c")})
        return toolchain.link(compiler, folder, *code, portable=True).read_bytes()
