"""The process that workers are forked from. It imports TVM once, so a worker starts in no time.

It never runs a kernel, because a child forked after a parallel kernel would hang in its own. It
outlives nothing: when its parent is gone, by whatever death, it kills the workers and deletes their
folder. `multiprocessing` would do some of this, but runs the user's script again in each worker.
"""

import contextlib
import gc
import importlib
import os
import shutil
import signal
import sys
import time
import traceback
from multiprocessing import reduction
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NoReturn

from harl.build.settings import WORKERS
from harl.core.errors import HarlError, brief, raised_by_tvm


class WorkerError(Exception):
    """A call was refused by TVM or the machine, crashed its worker, or ran out of time."""


class WorkerBugError(Exception):
    """Code of ours has raised in a worker. The message is its traceback."""


def main(descriptor: int, folder: str, cpus: list[int], preloaded: list[str]) -> NoReturn:
    """Serve `("fork", None)`, which a socket follows, `("end", pid)` and `("close", None)`."""
    children: set[int] = set()
    try:
        if hasattr(os, "sched_setaffinity"):
            os.sched_setaffinity(0, cpus)
        # TVM imports torch if it can, which would double the start-up and each worker's memory.
        sys.modules["torch"] = None  # type: ignore[assignment]
        gc.disable()
        for name in preloaded:
            importlib.import_module(name)
        del sys.modules["torch"]
        gc.freeze()
        gc.enable()
        _serve_parent(Connection(descriptor), Path(folder), children)
    except (EOFError, ConnectionError):
        patience = time.monotonic() + WORKERS.grace_s
        while children and time.monotonic() < patience:
            children -= {pid for pid in children if os.waitpid(pid, os.WNOHANG)[0]}
            time.sleep(0.01)
    except BaseException:
        traceback.print_exc()
    for pid in children:
        _end(pid)
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)


def _serve_parent(parent: Connection, folder: Path, children: set[int]) -> None:
    while True:
        request, pid = parent.recv()
        if request == "close":
            return
        if request == "end":
            children.remove(pid)
            parent.send(_end(pid))
            continue
        descriptor = reduction.recv_handle(parent)
        if (pid := os.fork()) == 0:
            parent.close()
            _work(Connection(descriptor), folder)
        os.setpgid(pid, pid)
        os.close(descriptor)
        children.add(pid)
        parent.send(pid)


def _end(pid: int) -> int:
    """Kill a worker, with any linker that it has started, and give its exit code."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def _work(caller: Connection, folder: Path) -> NoReturn:
    """Make the object that the first message asks for, then answer calls of its methods."""
    try:
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # So that its exit code names the signal.
        output = os.open(folder / f"{os.getpid()}.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        os.dup2(output, 1)
        os.dup2(output, 2)
        make, service = caller.recv(), None
        while True:
            method, arguments = caller.recv()
            try:
                service = service or make()
                reply = getattr(service, method)(*arguments)
            except WorkerError as error:
                reply = WorkerError(str(error))
            except Exception as error:
                expected = isinstance(error, HarlError | MemoryError | OSError) or raised_by_tvm(
                    error
                )
                bug = WorkerBugError(traceback.format_exc())
                reply = WorkerError(brief(error)) if expected else bug
            caller.send(reply)
    finally:
        os._exit(0)
