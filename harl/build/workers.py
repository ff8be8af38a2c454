"""Long-lived worker processes. One that crashes or hangs costs one call, and is replaced."""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import weakref
from multiprocessing import reduction
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import psutil

from harl.core.errors import HarlError
from harl.core.hardware import allowed_cpus

MIN_FREE_BYTES = 4 * 2**20
MAX_GROWTH_BYTES = 256 * 2**20
_BOOT = (
    "import json, sys; sys.path[:], *arguments = json.loads(sys.argv[1]);"
    "from harl.build.fork_server import main; main(*arguments)"
)


class WorkerError(Exception):
    """A call raised, crashed its worker, or ran out of time. The message says which."""


class WorkerTimeoutError(WorkerError):
    pass


class Workers:
    """Starts workers, and owns a temporary folder for their files. Closing ends both."""

    def __init__(self) -> None:
        if os.name != "posix":
            raise HarlError("HARL's workers need Linux or macOS. On Windows, use WSL.")
        try:
            self.folder = Path(tempfile.mkdtemp(prefix="harl-"))
        except OSError as error:
            raise HarlError(f"Can't make a temporary folder ({error}). Set TMPDIR.") from None
        self._numbers = itertools.count()
        self._lock = threading.Lock()
        cpus = sorted(allowed_cpus())
        environment = {**os.environ, "OPENBLAS_NUM_THREADS": "1", "TMPDIR": str(self.folder)}
        if len(cpus) != os.cpu_count():
            # TVM binds its threads to the first cores, whether or not they are ours.
            environment.setdefault("TVM_BIND_THREADS", "0")
        self._control, theirs = _pair()
        with theirs:
            arguments = [[str(p) for p in sys.path], theirs.fileno(), str(self.folder), cpus]
            process = subprocess.Popen(
                [sys.executable, "-c", _BOOT, json.dumps(arguments)],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                env=environment,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is the caller's to handle.
            )
        self.close = weakref.finalize(
            self, _close, self._control, process, self.folder, os.getpid()
        )

    def new_path(self, suffix: str) -> Path:
        """A name that was never used: the loader would take a reused one for the old library."""
        return self.folder / f"kernel{next(self._numbers)}{suffix}"

    def require_room(self) -> None:
        """On a full disk every build fails, and that is no schedule's fault."""
        if shutil.disk_usage(self.folder).free < MIN_FREE_BYTES:
            raise HarlError(
                f"The disk of {self.folder.parent} is full. The trials are kept: make room, or set "
                "TMPDIR, and run again."
            )

    def fork(self) -> tuple[int, Connection]:
        ours, theirs = _pair()
        with theirs:
            return self._ask("fork", None, theirs.fileno()), ours

    def end(self, pid: int) -> int:
        return self._ask("end", pid)

    def _ask(self, request: str, pid: int | None, descriptor: int | None = None) -> int:
        try:
            with self._lock:
                self._control.send((request, pid))
                if descriptor is not None:
                    reduction.send_handle(self._control, descriptor, 0)
                return int(self._control.recv())
        except (EOFError, OSError):
            raise HarlError(
                "The process that starts HARL's workers has ended. It may have run out of memory, "
                f"or `{sys.executable} -c 'import tvm'` may fail."
            ) from None


class Worker:
    """An instance of `service` (as `module:Class`) in a process that starts at the first call."""

    def __init__(self, workers: Workers, service: str, *setup: Any) -> None:
        self._workers = workers
        self._recipe = (*service.split(":"), setup)
        self._pid = self._first_bytes = 0
        self._busy = False
        self._connection: Connection | None = None
        self._lock = threading.Lock()

    @property
    def running(self) -> bool:
        return self._connection is not None

    def call(self, method: str, *arguments: Any, timeout_s: float) -> Any:
        connection = self._send(method, arguments)
        if not connection.poll(max(timeout_s, 0)):
            self.stop()
            raise WorkerTimeoutError(f"timed out after {timeout_s:.1f} s")
        try:
            result, error = connection.recv()
        except (EOFError, OSError):
            raise self._crash() from None
        self._busy = False
        if error is not None:
            raise WorkerError(error)
        return result

    def renew_if_grown(self) -> None:
        """LLVM and the loader keep some memory for good. A new worker starts with none of it."""
        with contextlib.suppress(psutil.Error):
            if self.running:
                resident = psutil.Process(self._pid).memory_info().rss
                self._first_bytes = self._first_bytes or resident
                if resident > self._first_bytes + MAX_GROWTH_BYTES:
                    self.stop()

    def interrupt(self) -> None:
        """From any thread: make the call that is under way fail at once."""
        with self._lock, contextlib.suppress(ProcessLookupError):
            if self._connection is not None and self._busy:
                os.killpg(self._pid, signal.SIGKILL)

    def stop(self) -> int:
        """End the process, and give its exit code. The next call starts another."""
        with self._lock:
            connection, self._connection = self._connection, None
        if connection is None:
            return 0
        with connection:
            return self._workers.end(self._pid)

    def _send(self, method: str, arguments: tuple[Any, ...]) -> Connection:
        if self._connection is not None and (self._busy or self._connection.poll()):
            self.stop()  # It still owes the answer to an interrupted call, or died while idle.
        self._busy = True
        fresh = self._connection is None
        if self._connection is None:
            self._pid, self._connection = self._workers.fork()
            self._first_bytes = 0
        with contextlib.suppress(ConnectionError):  # Receiving will say why it died.
            if fresh:
                self._connection.send(self._recipe)
            self._connection.send((method, arguments))
        return self._connection

    def _crash(self) -> WorkerError:
        log = self._workers.folder / f"{self._pid}.log"
        code = self.stop()
        cause = signal.Signals(-code).name if -code in set(signal.Signals) else f"exit {code}"
        words = log.read_text(errors="replace").split()[-40:] if log.exists() else []
        return WorkerError(f"crashed ({cause}) {' '.join(words)}".strip())


def _pair() -> tuple[Connection, socket.socket]:
    ours, theirs = socket.socketpair()
    # A default timeout that the caller has set would make them non-blocking.
    ours.setblocking(True)
    theirs.setblocking(True)
    return Connection(ours.detach()), theirs


def _close(control: Connection, process: subprocess.Popen[bytes], folder: Path, owner: int) -> None:
    if os.getpid() != owner:
        return
    with control, contextlib.suppress(OSError):
        control.send(("close", None))
    try:
        process.wait(10)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()
    shutil.rmtree(folder, ignore_errors=True)
