"""A connection to one board. It lives in a worker, since TVM's client can block for ever."""

import contextlib
import math
from pathlib import Path

import tvm
from tvm import rpc

from harl.measure.rpc.tracker import Grant
from harl.runtime.library import machine_of
from harl.targets.device_info import BoardInfo, Platform, cpu_flags, gpu_info

_MACH_O = (b"\xca\xfe\xba\xbe", b"\xcf\xfa\xed\xfe")
_CPUINFO_BYTES = 16384
_BIG_CORES = 1


class Connection:
    """The server ends it after `expiry_s`, whatever has become of us."""

    def __init__(self, grant: Grant, expiry_s: float) -> None:
        self.remote = rpc.connect(grant.host, grant.port, grant.match_key, math.ceil(expiry_s))

    def platform(self) -> Platform:
        """Read off the board's shell: until it is known, no code of ours can be sent."""
        for system, shell in (("android", "/system/bin/sh"), ("linux", "/bin/sh")):
            with contextlib.suppress(RuntimeError):
                header = bytes(self.remote.download(shell)[:20])
                return Platform(
                    machine_of(header), "apple" if header.startswith(_MACH_O) else system
                )
        return Platform()

    def begin(self, guard: Path | None, gpu: int | None) -> BoardInfo:
        assert guard is not None
        self._guard = self.load(guard)
        self._watch, self.outside = self._guard["watch"], self._guard["outside"]
        self.watch(0)
        text = tvm.runtime.empty((_CPUINFO_BYTES,), "uint8", self.remote.cpu())
        size = self._guard["cpuinfo"](text, _CPUINFO_BYTES)
        cpu = None
        with contextlib.suppress(AttributeError, RuntimeError):
            cpu = str(self.remote.get_function("tvm.codegen.llvm.GetHostCPUName")())
        driver = 0 if gpu is None else int(self._guard["cuda_driver"]())
        return BoardInfo(
            threads=int(self.remote.get_function("runtime.NumThreads")()),
            cpu=cpu,
            flags=cpu_flags(text.numpy().tobytes()[:size].decode(errors="replace")),
            gpu=None if gpu is None else gpu_info(self.remote.cuda(gpu), driver),
        )

    def use_threads(self, count: int) -> None:
        self.remote.get_function("runtime.config_threadpool")(_BIG_CORES, count)

    def load(self, library: Path) -> tvm.runtime.Module:
        """The file is deleted before any of its code runs, so no crash or hang leaves it behind."""
        self.remote.upload(str(library))
        try:
            return self.remote.load_module(library.name)
        finally:
            self.remote.remove(library.name)

    def watch(self, seconds: float) -> None:
        """Have the board end the session unless this is called again in time. 0 is never."""
        self._watch(math.ceil(seconds))

    def close(self) -> None:
        """A connection that breaks off in mid-message stops TVM's server for good."""
        self.remote.get_function("CloseRPCConnection")()
