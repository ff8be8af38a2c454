"""A client of TVM's tracker. TVM's own has no timeout, can't withdraw a request, and hides which
server it was given."""

import contextlib
import ipaddress
import select
import socket
import struct
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from tvm.rpc import base

from harl.core.errors import HarlError, suggestion
from harl.measure.settings import BOARDS
from harl.targets.rpc import Rpc

PRIORITY = 1
"""That of TVM's own runners, so that the tracker serves them and us in turn."""
_INT = struct.Struct("<i")
_TROUBLES = (OSError, ValueError, LookupError, TypeError)


@dataclass(frozen=True)
class Grant:
    """The right to one session on one board."""

    key: str
    host: str
    port: int
    match_key: str

    @property
    def name(self) -> str:
        return f"{self.key}@{self.host}:{self.port}"

    def decline(self) -> None:
        """Open a session and end it. An unused grant keeps its board from others for seconds."""
        greeting = f"client:{self.match_key}".encode()
        with (
            contextlib.suppress(OSError),
            socket.create_connection((self.host, self.port), BOARDS.tracker_s) as board,
        ):
            board.sendall(_INT.pack(base.RPC_MAGIC) + _INT.pack(len(greeting)) + greeting)
            base.recvall(board, _INT.size)
            base.recvall(board, _INT.unpack(base.recvall(board, _INT.size))[0])


def require_keys(rpc: Rpc) -> dict[str, int]:
    """Each key's boards. Raises unless the tracker knows every key, and one has a board."""
    began = time.monotonic()
    while True:
        boards = boards_by_key(rpc)
        unknown = [key for key in rpc.keys if key not in boards]
        if not unknown and any(boards[key] for key in rpc.keys):
            return {key: boards[key] for key in rpc.keys}
        if time.monotonic() - began > BOARDS.key_s:
            break
        time.sleep(BOARDS.retry_s)
    key, served = (unknown or rpc.keys)[0], sorted(key for key in boards if boards[key])
    raise HarlError(
        f"The tracker at {rpc} has no board with the key {key!r}.{suggestion(key, served)} "
        + (f"Its keys are {', '.join(served)}. " if served else "It has no board at all. ")
        + f"On a board, run: python -m tvm.exec.rpc_server --tracker {rpc} --key {key}"
    )


class TrackerClient:
    """For each key, a thread that asks for one board at a time, for as long as one is `wanted`.

    The tracker serves requests in the order of their arrival, so its users take turns.
    """

    def __init__(
        self, rpc: Rpc, wanted: Callable[[], bool], found: Callable[[Grant], None]
    ) -> None:
        self._rpc, self._wanted, self._found = rpc, wanted, found
        self._closed = threading.Event()
        self._trouble: str | None = None
        """Why the tracker can't be asked just now."""
        self._threads = [
            threading.Thread(
                target=self._keep_asking, args=(key,), name="harl-tracker", daemon=True
            )
            for key in rpc.keys
        ]
        for thread in self._threads:
            thread.start()

    def waiting_for(self, trouble: str | None = None) -> str:
        cause = self._trouble or trouble or "none is free"
        keys = " or ".join(self._rpc.keys)
        return f"Waiting for a board with the key {keys} at {self._rpc}: {cause}"

    def close(self) -> None:
        self._closed.set()
        for thread in self._threads:
            thread.join(4 * BOARDS.poll_s)

    def _keep_asking(self, key: str) -> None:
        while not self._closed.is_set():
            try:
                with _connected(self._rpc) as tracker:
                    self._trouble = None
                    while not self._closed.wait(BOARDS.poll_s / 5):
                        if self._wanted() and (grant := self._request(tracker, key)):
                            self._found(grant)
            except _TROUBLES as error:
                self._trouble = f"the tracker doesn't answer ({_cause(error)})"
                self._closed.wait(BOARDS.retry_s)

    def _request(self, tracker: socket.socket, key: str) -> Grant | None:
        base.sendjson(tracker, [base.TrackerCode.REQUEST, key, "", PRIORITY])
        heard = pinged = time.monotonic()
        while True:
            if select.select([tracker], [], [], 0 if self._closed.is_set() else BOARDS.poll_s)[0]:
                heard = time.monotonic()
                if (reply := base.recvjson(tracker)) != base.TrackerCode.SUCCESS:
                    host, port, match_key = reply[1]
                    return Grant(key, self._reachable(host), port, match_key)
            elif self._closed.is_set():
                return None
            elif time.monotonic() - heard > BOARDS.ping_s + BOARDS.tracker_s:
                raise TimeoutError("timed out")
            elif time.monotonic() - pinged > BOARDS.ping_s:
                # A machine that loses power closes no connection.
                pinged = time.monotonic()
                base.sendjson(tracker, [base.TrackerCode.PING])

    def _reachable(self, host: str) -> str:
        """A server on the tracker's own machine may be listed under a loopback address."""
        with contextlib.suppress(ValueError):
            if ipaddress.ip_address(host).is_loopback:
                return self._rpc.host
        return host


def boards_by_key(rpc: Rpc) -> dict[str, int]:
    try:
        with _connected(rpc) as tracker:
            base.sendjson(tracker, [base.TrackerCode.SUMMARY])
            summary = base.recvjson(tracker)[1]
        served = [info["key"].removeprefix("server:") for info in summary["server_info"]]
        return {key: served.count(key) for key in [*summary["queue_info"], *served]}
    except _TROUBLES as error:
        raise HarlError(
            f"No TVM RPC tracker answers at {rpc} ({_cause(error)}). Check the address, or start "
            f"one there: python -m tvm.exec.rpc_tracker --host {rpc.host} --port {rpc.port}"
        ) from None


@contextlib.contextmanager
def _connected(rpc: Rpc) -> Iterator[socket.socket]:
    with socket.create_connection((rpc.host, rpc.port), BOARDS.tracker_s) as tracker:
        tracker.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        magic = _INT.pack(base.RPC_TRACKER_MAGIC)
        tracker.sendall(magic)
        if base.recvall(tracker, len(magic)) != magic:
            raise ValueError("something else does")
        yield tracker


def _cause(error: Exception) -> str:
    return str(getattr(error, "strerror", None) or error).lower()
