"""TVM's own tracker and servers on 127.0.0.1, for tests and benchmarks. They start in no time."""

from __future__ import annotations

import contextlib
import os
import random
import signal
import socket
import struct
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tvm

from harl.build.workers import ForkServer, Worker
from harl.targets.rpc import Rpc

HOST = "127.0.0.1"
KEY = "board"
SIMULATED_LATENCY_S = 1e-3
START_S = 120.0


@dataclass(frozen=True)
class Simulation:
    """Kernels are loaded, run and checked. To time one, the board waits and makes a figure up."""

    wait_s: float
    slowdown: float = 1.0
    noise: float = 0.0

    def evaluator(self, *_: object) -> Callable[..., bytes]:
        def timed(*_: object) -> bytes:
            time.sleep(self.wait_s * self.slowdown)
            error = random.lognormvariate(0, self.noise)
            return struct.pack("d", SIMULATED_LATENCY_S * self.slowdown * error)

        return timed


class Daemon:
    """What runs in a worker. Each method gives the process's id."""

    def tracker(self, port: int) -> int:
        from tvm.rpc.tracker import PopenTrackerServerState

        self._state: Any = PopenTrackerServerState(HOST, port, port + 1, silent=True)
        return os.getpid()

    def server(
        self, port: int, rpc: Rpc, folder: str, threads: int, simulation: Simulation | None
    ) -> int:
        tempfile.tempdir, os.environ["TVM_NUM_THREADS"] = folder, str(threads)
        if simulation is not None:
            tvm.register_global_func(
                "runtime.RPCTimeEvaluator", simulation.evaluator, override=True
            )
        self._state = tvm.rpc.server.PopenRPCServerState(
            HOST, port, port + 1, tracker_addr=(HOST, rpc.port), key=rpc.keys[0], silent=True
        )
        return os.getpid()


@dataclass(frozen=True)
class Board:
    name: str
    folder: Path
    """Where its sessions keep their files."""
    pid: int

    def kill(self) -> None:
        os.killpg(self.pid, signal.SIGKILL)

    def freeze(self) -> None:
        os.killpg(self.pid, signal.SIGSTOP)


class Rack:
    def __init__(self, fork_server: ForkServer) -> None:
        self._fork_server, self.rpc = fork_server, Rpc(HOST, free_port(), KEY)
        self._servers: list[Worker[Daemon]] = []
        self.tracker = Worker(fork_server, Daemon)
        self.start_tracker()

    def start_tracker(self) -> None:
        self.tracker.call(START_S, Daemon.tracker, self.rpc.port)

    def add(self, simulation: Simulation | None = None, key: str = KEY, threads: int = 1) -> Board:
        """Start a server, and wait until the tracker lists it."""
        port, folder = free_port(), tempfile.mkdtemp(dir=self._fork_server.folder)
        self._servers.append(server := Worker(self._fork_server, Daemon))
        rpc = Rpc(HOST, self.rpc.port, key)
        pid = server.call(START_S, Daemon.server, port, rpc, folder, threads, simulation)
        patience = time.monotonic() + START_S
        while not self._lists(port) and time.monotonic() < patience:
            time.sleep(0.01)
        return Board(f"{key}@{HOST}:{port}", Path(folder), pid)

    def _lists(self, port: int) -> bool:
        with contextlib.closing(tvm.rpc.connect_tracker(HOST, self.rpc.port)) as tracker:
            return any(each["addr"][1] == port for each in tracker.summary()["server_info"])

    def close(self) -> None:
        for worker in (*self._servers, self.tracker):
            worker.stop()


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind((HOST, 0))
        return int(probe.getsockname()[1])
