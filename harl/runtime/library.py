"""An exported file: a shared library, then a trailer. It is checked before any of it runs."""

from __future__ import annotations

import ctypes
import itertools
import json
import os
import struct
import zlib
from dataclasses import dataclass
from pathlib import Path

from harl.core.errors import HarlError
from harl.core.json_lines import Json
from harl.runtime import snapshot

VERSION = 2
"""Version 2 brought `Trailer.operator`. A file without one has version 1."""
POOL, NEXT_LOOP = "harl_pool_1", "harl_next_loop_1"
"""The symbol of the thread pool."""
_BYTECODE = b"__tvm_ffi__library_bin"
_MAGIC = b"\nHARLNET"
_END = struct.Struct("<QQI8s")
"""The bytes of the trailer's libraries and of its JSON, then the CRC-32 of all before these."""
_ELF_HEADER = struct.Struct("<5s13xH20xQ10xHH2x")
_MACHINE = slice(18, 20)
_MACHINES = {3: "i686", 40: "arm", 62: "x86_64", 183: "aarch64", 243: "riscv64"}
_SYMBOLS_BYTES = 2**16
"""The names that a library exports are within so many bytes of its start."""
_NUMBERS = itertools.count()
_LOADER = ctypes.PyDLL(None)
"""Its calls keep the GIL, so no thread forks while the loader's lists are changing."""
_LOADER.dlsym.restype = ctypes.c_void_p


@dataclass(frozen=True)
class Trailer:
    pool: bytes
    """The thread pool, as a library of its own, which can outlive the network's."""
    standalone: Json = None
    """How to call a library that needs no TVM."""
    operator: bytes = b""
    """After an operator's plain library, the same operator as an exported network."""


class Library:
    """It is a snapshot, so nothing that happens to the file at its path changes it."""

    def __init__(self, copy: snapshot.File, name: str, source: snapshot.File | None = None) -> None:
        self._files = copy, source  # While the source is open, other processes find the copy.
        self._descriptor, self.name = copy.fileno(), name
        # dlopen caches by path, and descriptors are reused, so each gets a new spelling.
        steps = f"{next(_NUMBERS):b}".replace("0", "/").replace("1", "./")
        self.path = f"/proc/self/fd/{steps}{self._descriptor}"

    @classmethod
    def at(cls, path: Path, name: str) -> Library:
        """It raises `ValueError` for a file that is no library for this machine."""
        _require_native((source := snapshot.File(path)).read(_ELF_HEADER.size))
        return cls(snapshot.shared(source), name, source)

    @classmethod
    def of(cls, content: bytes, name: str) -> Library:
        return cls(snapshot.private(content), name)

    @property
    def identity(self) -> int:
        """The loader maps libraries of one identity only once, with one set of variables."""
        return os.fstat(self._descriptor).st_ino

    def content(self) -> bytes:
        return Path(self.path).read_bytes()

    def checked(self) -> Trailer | None:
        """None for a whole library with no trailer. It raises `ValueError` for a damaged one."""
        size, header = os.fstat(self._descriptor).st_size, self._read(0, _ELF_HEADER.size)
        _require_native(header)
        magic, _, sections_at, section_bytes, sections = _ELF_HEADER.unpack(header)
        end = max(size - _END.size, 0)
        pool_bytes, json_bytes, checksum, mark = _END.unpack(self._read(end, _END.size))
        if mark != _MAGIC:
            last = sections_at + section_bytes * (sections - 1)
            whole = 0 < last <= size - section_bytes and any(self._read(last, section_bytes))
            if magic.endswith(b"\x02") and not whole:
                raise ValueError("its end is missing")
            symbols = self._read(0, min(sections_at, _SYMBOLS_BYTES))
            if POOL.encode() in symbols and _BYTECODE not in symbols:
                raise HarlError(
                    f"{self.name} is a standalone export that has been stripped or cut, which "
                    "removes what harl.load needs. Export it again, and don't strip it."
                )
            return None
        if pool_bytes + json_bytes > end or checksum != _checksum(self._descriptor, end):
            raise ValueError("its checksum is wrong")
        fields = json.loads(self._read(end - json_bytes, json_bytes))
        if fields["version"] > VERSION:
            raise HarlError(
                f"{self.name} has a trailer of version {fields['version']}, and this HARL reads up "
                f"to {VERSION}. Upgrade HARL."
            )
        held, cut = self._read(end - json_bytes - pool_bytes, pool_bytes), fields.get("operator", 0)
        return Trailer(held[cut:], fields["standalone"], held[:cut])

    def _read(self, start: int, count: int) -> bytes:
        return os.pread(self._descriptor, count, start).ljust(count, b"\0")


def append(path: Path, trailer: Trailer) -> None:
    later = {"version": VERSION, "operator": len(trailer.operator)} if trailer.operator else {}
    text = json.dumps({"version": 1, "standalone": trailer.standalone} | later).encode()
    with path.open("ab+") as file:
        file.write((held := trailer.operator + trailer.pool) + text)
        file.flush()
        checksum = _checksum(file.fileno(), file.tell())
        file.write(_END.pack(len(held), len(text), checksum, _MAGIC))


def machine_of(header: bytes) -> str | None:
    """The architecture, from the first bytes of a program or a library."""
    return _MACHINES.get(header[18]) if header.startswith(b"\x7fELF") and header[18:] else None


def _require_native(header: bytes) -> None:
    if not header.startswith(b"\x7fELF"):
        raise ValueError("it is no shared library")
    with Path("/proc/self/exe").open("rb") as python:
        if header[_MACHINE] != python.read(_ELF_HEADER.size)[_MACHINE]:
            raise ValueError(f"it is for {machine_of(header) or 'another architecture'}")


def close(handle: ctypes.CDLL) -> None:
    _LOADER.dlclose(ctypes.c_void_p(handle._handle))


def point(handle: ctypes.CDLL, name: str, address: int) -> None:
    """Set a pointer that the library has only if it uses it."""
    if place := _LOADER.dlsym(ctypes.c_void_p(handle._handle), name.encode()):
        ctypes.c_void_p.from_address(place).value = address


def _checksum(descriptor: int, count: int) -> int:
    total = 0
    for chunk in snapshot.chunks(descriptor, count):
        total = zlib.crc32(chunk, total)
    return total
