"""An exported file: a shared library, then a trailer. It is checked before any of it runs."""

from __future__ import annotations

import contextlib
import ctypes
import itertools
import json
import os
import struct
import weakref
import zlib
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from harl.core.errors import HarlError
from harl.core.json_lines import Json

VERSION = 1
_MAGIC = b"\nHARLNET"
_END = struct.Struct("<QQI8s")
"""The bytes of the pool's library and of the JSON, then the CRC-32 of all before these fields."""
_ELF_HEADER = struct.Struct("<5s13xH20xQ10xHH2x")
_MACHINES = {3: "i686", 40: "arm", 62: "x86_64", 183: "aarch64", 243: "riscv64"}
_CHUNK_BYTES = 2**20
_NUMBERS = itertools.count()
_dlclose = ctypes.CDLL(None).dlclose


@dataclass(frozen=True)
class Trailer:
    pool: bytes
    """The thread pool, as a library of its own, which can outlive the network's."""
    standalone: Json = None


class Library:
    """It holds its file open, so a new file at the same path changes nothing."""

    def __init__(self, descriptor: int, name: str) -> None:
        self._descriptor, self.name = descriptor, name
        weakref.finalize(self, os.close, descriptor).atexit = False

    @classmethod
    def of(cls, content: bytes, name: str) -> Library:
        descriptor = os.memfd_create("harl")
        with os.fdopen(descriptor, "wb", closefd=False) as file:
            file.write(content)
        return cls(descriptor, name)

    def content(self) -> bytes:
        return Path(self.path).read_bytes()

    @cached_property
    def path(self) -> str:
        """Spelt as none before it: for a name that it knows, the loader gives the old library."""
        steps = f"{next(_NUMBERS):b}".replace("0", "/").replace("1", "./")
        return f"/proc/self/fd/{steps}{self._descriptor}"

    def checked(self) -> Trailer | None:
        """None for a whole library with no trailer. It raises `ValueError` for a damaged one."""
        size, header = os.fstat(self._descriptor).st_size, self._read(0, _ELF_HEADER.size)
        magic, machine, sections_at, section_bytes, sections = _ELF_HEADER.unpack(header)
        if not magic.startswith(b"\x7fELF"):
            raise ValueError("it is no shared library")
        with Path("/proc/self/exe").open("rb") as python:
            if machine != _ELF_HEADER.unpack(python.read(_ELF_HEADER.size))[1]:
                raise ValueError(f"it is for {machine_of(header) or 'another architecture'}")
        end = max(size - _END.size, 0)
        pool_bytes, json_bytes, checksum, mark = _END.unpack(self._read(end, _END.size))
        if mark != _MAGIC:
            last = sections_at + section_bytes * (sections - 1)
            whole = 0 < last <= size - section_bytes and any(self._read(last, section_bytes))
            if magic.endswith(b"\x02") and not whole:
                raise ValueError("its end is missing")
            return None
        if pool_bytes + json_bytes > end or checksum != _checksum(self._descriptor, end):
            raise ValueError("its checksum is wrong")
        fields = json.loads(self._read(end - json_bytes, json_bytes))
        if fields["version"] > VERSION:
            raise HarlError(
                f"{self.name} has a trailer of version {fields['version']}, and this HARL reads up "
                f"to {VERSION}. Upgrade HARL."
            )
        return Trailer(self._read(end - json_bytes - pool_bytes, pool_bytes), fields["standalone"])

    def _read(self, start: int, count: int) -> bytes:
        return os.pread(self._descriptor, count, start).ljust(count, b"\0")


def append(path: Path, trailer: Trailer) -> None:
    text = json.dumps({"version": VERSION, "standalone": trailer.standalone}).encode()
    with path.open("ab+") as file:
        file.write(trailer.pool + text)
        file.flush()
        checksum = _checksum(file.fileno(), file.tell())
        file.write(_END.pack(len(trailer.pool), len(text), checksum, _MAGIC))


def machine_of(header: bytes) -> str | None:
    """The architecture, from the first bytes of a program or a library."""
    return _MACHINES.get(header[18]) if header.startswith(b"\x7fELF") and header[18:] else None


def close(handle: ctypes.CDLL) -> None:
    _dlclose(ctypes.c_void_p(handle._handle))


def point(handle: ctypes.CDLL, name: str, address: int) -> None:
    """Set a pointer that the library has only if it uses it."""
    with contextlib.suppress(ValueError):
        ctypes.c_void_p.in_dll(handle, name).value = address


def _checksum(descriptor: int, count: int) -> int:
    total = 0
    for start in range(0, count, _CHUNK_BYTES):
        total = zlib.crc32(os.pread(descriptor, min(_CHUNK_BYTES, count - start), start), total)
    return total
