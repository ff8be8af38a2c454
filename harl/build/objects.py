"""Writing compiled code. LLVM ends the process when a write fails, so it never writes to a disk."""

import errno
import os
import resource
import shutil
import signal
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import tvm

from harl.core.files import sync
from harl.core.hardware import usable_cores


def write_objects(modules: Sequence[tvm.runtime.Module], folder: Path) -> list[Path]:
    """Compile LLVM modules to `.o` files, on all cores. It raises `OSError` if there is no room."""
    paths = [folder / f"{number}.o" for number in range(len(modules))]
    if len(modules) < 2 or _is_size_limited():  # Each would fork, and wait for the others.
        return list(map(_write_object, modules, paths))
    with ThreadPoolExecutor(usable_cores()) as threads:
        return list(threads.map(_write_object, modules, paths))


def _is_size_limited() -> bool:
    return resource.getrlimit(resource.RLIMIT_FSIZE)[0] != resource.RLIM_INFINITY


def _write_object(module: tvm.runtime.Module, path: Path) -> Path:
    with os.fdopen(os.memfd_create("harl-object"), "rb") as memory:
        name = f"/proc/self/fd/{memory.fileno()}"
        if _is_size_limited():
            _write_in_child(module, name)
        else:
            module.write_to_file(name, "o")
        shutil.copyfile(name, path)
    return path


def copy_library(linked: Path, draft: Path) -> None:
    """As a new file, with its folder's group and ACL. A full disk may show only when it syncs."""
    draft.touch(0o777)
    sync(Path(shutil.copyfile(linked, draft)))


def _write_in_child(module: tvm.runtime.Module, name: str) -> None:
    """A limit on the size of files holds in memory too, and only writing tells an object's size."""
    if not (child := os.fork()):
        try:
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            signal.signal(signal.SIGXFSZ, signal.SIG_DFL)  # Python ignores it.
            module.write_to_file(name, "o")
            os._exit(0)
        finally:
            os._exit(1)
    if (status := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])) == -signal.SIGXFSZ:
        raise OSError(errno.EFBIG, os.strerror(errno.EFBIG))
    if status:
        raise OSError(f"the process that compiles them ended with status {status}")
