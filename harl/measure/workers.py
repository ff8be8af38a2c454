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
import weakref
from multiprocessing import reduction
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from harl.core.errors import HarlError
from harl.core.hardware import allowed_cpus

_BOOT = (
    "import json, sys; sys.path[:], *arguments = json.loads(sys.argv[1]);"
    "from harl.measure.nursery import main; main(*arguments)"
)


class WorkerError(Exception):
    """A call raised, crashed its worker, or ran out of time. The message says which."""


class Workers:
    """Starts workers, and owns a temporary folder for their files. Closing ends both."""

    def __init__(self) -> None:
        if os.name != "posix":
            raise HarlError("HARL's workers need Linux or macOS. On Windows, use WSL.")
        self.folder = Path(tempfile.mkdtemp(prefix="harl-"))
        self._numbers = itertools.count()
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

    def fork(self) -> tuple[int, Connection]:
        ours, theirs = _pair()
        with theirs:
            return self._ask("fork", None, theirs.fileno()), ours

    def end(self, pid: int) -> int:
        return self._ask("end", pid)

    def _ask(self, request: str, pid: int | None, descriptor: int | None = None) -> int:
        try:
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
        self._pid = 0
        self._busy = False
        self.connection: Connection | None = None

    def call(self, method: str, *arguments: Any, timeout_s: float) -> Any:
        if not self.send(method, *arguments).poll(max(timeout_s, 0)):
            raise self.timed_out(timeout_s)
        return self.receive()

    def send(self, method: str, *arguments: Any) -> Connection:
        """Begin a call. Its answer can be received once the connection is readable."""
        if self.connection is not None and (self._busy or self.connection.poll()):
            self.stop()  # It still owes the answer to an interrupted call, or died while idle.
        self._busy = True
        fresh = self.connection is None
        if self.connection is None:
            self._pid, self.connection = self._workers.fork()
        with contextlib.suppress(ConnectionError):  # `receive` will say why it died.
            if fresh:
                self.connection.send(self._recipe)
            self.connection.send((method, arguments))
        return self.connection

    def receive(self) -> Any:
        assert self.connection is not None
        try:
            result, error = self.connection.recv()
        except (EOFError, OSError):
            log = self._workers.folder / f"{self._pid}.log"
            code = self.stop()
            cause = signal.Signals(-code).name if -code in set(signal.Signals) else f"exit {code}"
            words = log.read_text(errors="replace").split()[-40:] if log.exists() else []
            raise WorkerError(f"crashed ({cause}) {' '.join(words)}".strip()) from None
        self._busy = False
        if error is not None:
            raise WorkerError(error)
        return result

    def timed_out(self, timeout_s: float) -> WorkerError:
        self.stop()
        return WorkerError(f"timed out after {timeout_s:.1f} s")

    def stop(self) -> int:
        """End the process, and give its exit code. The next call starts another."""
        if self.connection is None:
            return 0
        connection, self.connection = self.connection, None
        with connection:
            return self._workers.end(self._pid)


def _pair() -> tuple[Connection, socket.socket]:
    ours, theirs = socket.socketpair()
    # A default timeout that the caller has set would make them non-blocking.
    ours.setblocking(True)
    theirs.setblocking(True)
    return Connection(ours.detach()), theirs


def _close(control: Connection, process: subprocess.Popen[bytes], folder: Path, owner: int) -> None:
    if os.getpid() != owner:
        return
    control.close()
    try:
        process.wait(10)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()
    shutil.rmtree(folder, ignore_errors=True)
