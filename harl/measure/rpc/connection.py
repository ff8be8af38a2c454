"""A connection to one board. It lives in a worker, since TVM's client can block for ever."""

import contextlib
import math
from pathlib import Path

import numpy as np
import tvm
from tvm import rpc

from harl.build.fork_server import WorkerError
from harl.measure.rpc.tracker import Grant
from harl.runtime import cuda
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
        found = None if gpu is None else gpu_info(self.remote.cuda(gpu), driver)
        return BoardInfo(
            threads=int(self.remote.get_function("runtime.NumThreads")()),
            cpu=cpu,
            flags=cpu_flags(text.numpy().tobytes()[:size].decode(errors="replace")),
            gpu=found,
            why_no_gpu="" if found or gpu is None else self._why_no_gpu(gpu, driver),
        )

    def _why_no_gpu(self, index: int, driver: int) -> str:
        if not driver:
            return "NVIDIA's driver is not installed there, or its container has no GPUs."
        if (status := int(self._guard["cuda_status"]())) == cuda.NOT_INITIALISED:
            return (
                "Its server had started CUDA before it forked the session, as TVM's does where "
                "PyTorch is installed. Start it with `harl serve`, or with "
                "TVM_FFI_DISABLE_TORCH_C_DLPACK=1."
            )
        if status not in (0, cuda.NO_DEVICE):
            return f"NVIDIA's driver fails to start, with error {status}. Try nvidia-smi there."
        if status or (index and self.remote.cuda(0).exist):
            return "The driver shows none. See nvidia-smi and the server's CUDA_VISIBLE_DEVICES."
        if driver // 1000 < cuda.RUNTIME_MAJOR:
            return (
                f"Its driver serves CUDA up to {cuda.version_text(driver)}, and TVM's wheel needs "
                f"{cuda.RUNTIME_MAJOR}. Upgrade the driver, or build TVM's runtime for that CUDA "
                "and start it with `harl serve`."
            )
        return (
            "Its server has not loaded TVM's CUDA runtime. Start it with `harl serve`, which "
            "loads that or says what it lacks."
        )

    def use_threads(self, count: int) -> None:
        self.remote.get_function("runtime.config_threadpool")(_BIG_CORES, count)

    def use_pool(self, content: bytes, threads: int) -> None:
        """Kernels that are loaded from now on run on that library's pool, as an export's do."""
        self.remote.upload(bytearray(content), name := "harl-pool.so")
        try:
            path = self.remote.get_function("tvm.rpc.server.workpath")(name)
            text = np.frombuffer(f"{path}\0".encode(), np.uint8)
            is_used = self._guard["use_pool"](tvm.runtime.tensor(text, self.remote.cpu()), threads)
        finally:
            self.remote.remove(name)
        if not is_used:
            raise WorkerError("its server can't load HARL's thread pool")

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
