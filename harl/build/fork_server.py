"""The process that workers are forked from. It imports TVM once, so a worker starts in no time.

It never runs a kernel, because a child forked after a parallel kernel would hang in its own. It
outlives nothing: when its parent is gone, by whatever death, it kills the workers and deletes their
folder. `multiprocessing` would do some of this, but runs the user's script again in each worker.
"""

from __future__ import annotations

import contextlib
import gc
import importlib
import os
import shutil
import signal
import sys
import time
from multiprocessing import reduction
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NoReturn

from harl.core.errors import brief

_PRELOADED = ("harl.build.compiler", "harl.measure.rpc.timing_worker")
GRACE_S = 1.0
"""For a dead parent's workers to end their calls: a message to a board must not break off."""


def main(descriptor: int, folder: str, cpus: list[int]) -> NoReturn:
    """Serve `("fork", None)`, which a socket follows, `("end", pid)` and `("close", None)`."""
    children: set[int] = set()
    try:
        if hasattr(os, "sched_setaffinity"):
            os.sched_setaffinity(0, cpus)
        # TVM imports torch if it can, which would double the start-up and each worker's memory.
        sys.modules["torch"] = None  # type: ignore[assignment]
        gc.disable()
        for name in _PRELOADED:
            importlib.import_module(name)
        del sys.modules["torch"]
        gc.freeze()
        gc.enable()
        _serve_parent(Connection(descriptor), Path(folder), children)
    except (EOFError, ConnectionError):
        _await_exits(children)
    except BaseException as error:
        print(brief(error), file=sys.stderr, flush=True)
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


def _await_exits(children: set[int]) -> None:
    began = time.monotonic()
    while children and time.monotonic() - began < GRACE_S:
        children -= {pid for pid in children if os.waitpid(pid, os.WNOHANG)[0]}
        time.sleep(0.01)


def _end(pid: int) -> int:
    """Kill a worker, with any linker that it has started, and give its exit code."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def _work(caller: Connection, folder: Path) -> NoReturn:
    """Make the object that the first message asks for, then answer calls of its methods."""
    try:
        output = os.open(folder / f"{os.getpid()}.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        os.dup2(output, 1)
        os.dup2(output, 2)
        module, name, setup = caller.recv()
        service = None
        reply: tuple[object, str | None]
        while True:
            method, arguments = caller.recv()
            try:
                service = service or getattr(importlib.import_module(module), name)(*setup)
                reply = getattr(service, method)(*arguments), None
            except Exception as error:
                reply = None, brief(error)
            caller.send(reply)
    finally:
        os._exit(0)
