"""Long-lived worker processes. One that crashes or hangs costs one call, and is replaced."""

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
from collections.abc import Callable
from multiprocessing import reduction
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Concatenate, Generic, ParamSpec, TypeVar

import psutil

from harl.build.fork_server import WorkerBugError
from harl.build.fork_server import WorkerError as WorkerError
from harl.build.settings import WORKERS
from harl.core.errors import HarlError
from harl.core.hardware import allowed_cpus
from harl.core.installed_tvm import Host, installed_host
from harl.core.trial import was_killed

_BOOT = (
    "import json, sys; sys.path[:], *arguments = json.loads(sys.argv[1]);"
    "from harl.build.fork_server import main; main(*arguments)"
)
Service = TypeVar("Service")
P = ParamSpec("P")
R = TypeVar("R")


class WorkerTimeoutError(WorkerError):
    pass


def again_if_killed(work: Callable[[], R], *errors: type[Exception]) -> R:
    """A signal from outside says nothing about the work of a worker, which then starts over."""
    for _ in range(WORKERS.restarts):
        try:
            return work()
        except errors as error:
            if not was_killed(str(error)):
                raise
    return work()


class ForkServer:
    """Starts workers, and owns a temporary folder for their files. Closing ends both."""

    def __init__(self, *preloaded: str) -> None:
        """The modules that are `preloaded` are imported once, and not by each worker."""
        if os.name != "posix":
            raise HarlError("HARL's workers need Linux or macOS. On Windows, use WSL.")
        try:
            self.folder = Path(tempfile.mkdtemp(prefix="harl-"))
        except OSError as error:
            raise HarlError(f"Can't make a temporary folder ({error}). Set TMPDIR.") from None
        self._numbers, self._lock = itertools.count(), threading.Lock()
        cpus = sorted(allowed_cpus())
        environment = {**os.environ, "OPENBLAS_NUM_THREADS": "1", "TMPDIR": str(self.folder)}
        if len(cpus) != os.cpu_count():
            # TVM binds its threads to the first cores, whether or not they are ours.
            environment.setdefault("TVM_BIND_THREADS", "0")
        if installed_host() is Host.META_SCHEDULE:
            preloaded = "harl.build.compiler", *preloaded
        self._control, theirs = _pair()
        with theirs:
            arguments = [sys.path, theirs.fileno(), self.folder, cpus, preloaded]
            process = subprocess.Popen(
                [sys.executable, "-c", _BOOT, json.dumps(arguments, default=str)],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                env=environment,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is the caller's to handle.
            )
        owned = self._control, process, self.folder, os.getpid()
        self.close = weakref.finalize(self, _close, *owned)

    def new_path(self, suffix: str) -> Path:
        """A name that was never used: the loader would take a reused one for the old library."""
        return self.folder / f"kernel{next(self._numbers)}{suffix}"

    def require_room(self) -> None:
        if shutil.disk_usage(self.folder).free < WORKERS.least_disk_bytes:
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


class Worker(Generic[Service]):
    """What `make` gives, in a process that starts at the first call."""

    def __init__(self, server: ForkServer, make: Callable[[], Service]) -> None:
        self._server, self._make, self._lock = server, make, threading.Lock()
        self._pid = self._first_bytes = 0
        self._busy = self._interrupted = False
        self._connection: Connection | None = None

    @property
    def running(self) -> bool:
        return self._connection is not None

    def call(
        self,
        timeout_s: float,
        method: Callable[Concatenate[Service, P], R],
        *arguments: P.args,
        **_: P.kwargs,
    ) -> R:
        connection = self._send((method.__name__, arguments))
        if not connection.poll(max(timeout_s, 0)):
            stopped = self._is_stopped()
            self.stop()
            if stopped:
                raise WorkerError("crashed (SIGSTOP)")
            raise WorkerTimeoutError(f"timed out after {timeout_s:.1f} s")
        try:
            result: R = connection.recv()
        except (EOFError, OSError):
            raise self._crash() from None
        self._busy = False
        if isinstance(result, WorkerError | WorkerBugError):
            raise result
        return result

    def renew_if_grown(self) -> None:
        with contextlib.suppress(psutil.Error):
            if self.running:
                resident = psutil.Process(self._pid).memory_info().rss
                self._first_bytes = self._first_bytes or resident
                if resident > self._first_bytes + WORKERS.growth_bytes:
                    self.stop()

    def interrupt(self) -> None:
        """From any thread: make the call that is under way fail at once."""
        with self._lock, contextlib.suppress(ProcessLookupError):
            if self._connection is not None and self._busy:
                self._interrupted = True
                os.killpg(self._pid, signal.SIGKILL)

    def stop(self) -> int:
        """End the process, and give its exit code. The next call starts another."""
        with self._lock:
            connection, self._connection = self._connection, None
        if connection is None:
            return 0
        with connection:
            return self._server.end(self._pid)

    def _send(self, message: object) -> Connection:
        if self._busy or self._interrupted:
            self.stop()  # It still owes the answer to an interrupted call.
        self._busy, self._interrupted, messages = True, False, [message]
        if self._connection is None:
            self._pid, self._connection = self._server.fork()
            self._first_bytes, messages = 0, [self._make, message]
        with contextlib.suppress(ConnectionError):  # Receiving will say why it died.
            for each in messages:
                self._connection.send(each)
        return self._connection

    def _is_stopped(self) -> bool:
        with contextlib.suppress(psutil.Error):
            return psutil.Process(self._pid).status() == psutil.STATUS_STOPPED
        return False

    def _crash(self) -> WorkerError:
        log = self._server.folder / f"{self._pid}.log"
        code = self.stop()
        if self._interrupted:
            return WorkerError("was given up (SIGKILL)")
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
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(10)
    process.kill()
    process.wait()
    shutil.rmtree(folder, ignore_errors=True)
