"""The C compiler, and the libraries that it links."""

import errno
import functools
import os
import shutil
import signal
import subprocess
from pathlib import Path

from harl.core.errors import HarlError
from harl.core.scratch import scratch_folder

SOURCES = Path(__file__).parent
COMPILERS = [
    *filter(None, map(os.environ.get, ["CC", "CXX"])),
    *("gcc", "g++", "clang", "clang++", "cc"),
]
_GLIBC = "libc.so.6", "libm.so.6", "libpthread.so.0", "libdl.so.2"
_NO_ROOM = [
    *map(os.strerror, (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)),
    str(signal.strsignal(signal.SIGXFSZ)),
]


def own_compiler() -> str:
    if (found := next(filter(None, map(shutil.which, COMPILERS)), None)) is None:
        raise HarlError("No C compiler was found to link kernels with. Install gcc or clang.")
    return found


@functools.cache
def compiled(compiler: str | None, name: str, *options: str) -> bytes:
    """The object file of one of the runtime's sources."""
    with scratch_folder() as folder:
        _run(compiler, folder, "-O2", *options, "-c", "-x", "c", SOURCES / name, "-o", "code.o")
        return (folder / "code.o").read_bytes()


def written(folder: Path, files: dict[str, bytes]) -> list[Path]:
    for name, content in files.items():
        (folder / name).write_bytes(content)
    return [folder / name for name in files]


def link(
    compiler: str | None, folder: Path, *arguments: str | Path, portable: bool = False
) -> Path:
    """A shared library in the folder. With no compiler named, this machine's own makes it.

    A `portable` one names no version of glibc's functions, so it loads under 2.17 and all later
    ones. It raises `OSError` if the compiler runs out of room.
    """
    libraries: list[str | Path] = ["-pthread", "-lm", "-ldl"]
    if portable and (empty := _empty_glibc(compiler)):
        options = "-nodefaultlibs", "-Wl,--no-as-needed,-z,nopack-relative-relocs"
        libraries = [*options, *written(folder, empty), "-lgcc", "-l:libc_nonshared.a"]
    _run(compiler, folder, "-shared", "-o", "library.so", *arguments, "-x", "none", *libraries)
    return folder / "library.so"


@functools.cache
def _empty_glibc(compiler: str | None) -> dict[str, bytes]:
    """Libraries with glibc's names and no symbols, unless the compiler has another C library."""
    with scratch_folder() as folder:
        if not Path(_run(compiler, folder, f"-print-file-name={_GLIBC[0]}")).is_absolute():
            return {}
        for name in _GLIBC:
            options = "-shared", "-nostdlib", f"-Wl,-soname={name},-z,noexecstack", "-o", name
            _run(compiler, folder, *options, "-x", "assembler", os.devnull)
        return {name: (folder / name).read_bytes() for name in _GLIBC}


def _run(compiler: str | None, folder: Path, *arguments: str | Path) -> str:
    compiler, english = compiler or own_compiler(), os.environ | {"LC_ALL": "C"}
    command = [compiler, "-fPIC", f"-I{SOURCES}", *arguments]
    try:
        return subprocess.run(
            command, cwd=folder, env=english, check=True, capture_output=True, errors="replace"
        ).stdout
    except (OSError, subprocess.CalledProcessError) as error:
        cause = getattr(error, "stderr", None) or str(error)
        for message in filter(cause.__contains__, _NO_ROOM):
            raise OSError(message) from None
        raise HarlError(f"{compiler} can't build a library: {cause.strip()[-500:]}") from None
