"""Single sessions on a board: to find out what it is, and to run a whole network."""

import contextlib
import queue
import time
from collections.abc import Callable, Generator, Iterator
from functools import partial
from pathlib import Path
from typing import TypeVar

from harl.build.compiler import run_compiler
from harl.build.workers import ForkServer, R, Worker, WorkerError, WorkerTimeoutError
from harl.core.errors import HarlError, brief
from harl.measure.rpc.connection import Connection
from harl.measure.rpc.settings import VISITS
from harl.measure.rpc.tracker import Grant, TrackerClient, require_keys
from harl.measure.settings import BOARDS, TIMEOUTS
from harl.runtime.toolchain import SOURCES, own_compiler
from harl.targets.boards import Demands, board_target, board_triple, cross_compiler
from harl.targets.cuda import cuda_target
from harl.targets.device import DeviceSpec
from harl.targets.rpc import Rpc
from harl.targets.text import TargetConfig, target_config

C = TypeVar("C", bound=Connection)
Say = Callable[[str], None]


class VisitError(HarlError):
    """The work could not be done on a board."""


class NoBoardError(VisitError):
    """Nothing suggests that the work itself is the cause."""


def detect_boards(
    config: TargetConfig, gpu: int | None, rpc: Rpc, server: ForkServer, say: Say, deadline: float
) -> DeviceSpec:
    """The first board that can run the target completes it. One that can't is passed over."""
    count = sum(require_keys(rpc).values())
    refusals: dict[str, HarlError] = {}
    with contextlib.closing(_grants(rpc, say, deadline)) as grants:
        for grant in grants:
            again = grant.name in refusals
            try:
                return _detected(config, gpu, rpc, server, grant)
            except HarlError as error:
                refusals[grant.name] = error
            if len(refusals) >= count:
                break
            time.sleep(BOARDS.shun_s * again)
    if refusals:
        raise next(iter(refusals.values()))
    raise HarlError(f"No board with the key {' or '.join(rpc.keys)} at {rpc} came free in time.")


def visit(
    device: DeviceSpec,
    server: ForkServer,
    say: Say,
    ends_at: float,
    kind: type[C],
    work: Callable[[Worker[C]], R],
) -> R:
    """Do work on the first free board that can run the target, and on the next if that one fails.

    Boards are waited for until shortly after the run `ends_at`.
    """
    assert device.rpc is not None
    now, failures, cause = time.monotonic(), 0, "none came free"
    deadline = min(
        max(ends_at + VISITS.overtime_s, now + 2 * BOARDS.waiting_s), now + BOARDS.visit_s
    )
    with contextlib.closing(_grants(device.rpc, say, deadline)) as grants:
        for grant in grants:
            late, began = time.monotonic() >= deadline, False
            try:
                with _connected(server, grant, kind) as board:
                    timeout_s = response_s(device.gpu)
                    info = board.call(timeout_s, Connection.begin, device.guard, device.gpu)
                    if began := not Demands.of(device.target).unmet(info):
                        return work(board)
            except HarlError as error:
                if not isinstance(error.__cause__, WorkerError):
                    raise
                cause, failures = f"{grant.name} {error.__cause__}", failures + began
                if isinstance(error.__cause__, WorkerTimeoutError):
                    say(f"The board {grant.name} has stopped answering. Restart it.")
            if failures == VISITS.attempts:
                raise VisitError(f"The network ended {failures} sessions on the boards: {cause}.")
            if late:
                break
            time.sleep(BOARDS.shun_s)
    raise NoBoardError(f"No board at {device.rpc} was left to check the network on: {cause}.")


def compile_guard(linker: str | None, library: Path) -> Path:
    """It names no C library, or it would need this machine's version of `dlopen`. A board's server
    has one loaded, where any loader but Android's finds it."""
    source, alone = Path(__file__).with_name("guard.c"), "android" not in (linker or "")
    options = "-O2", "-fPIC", f"-I{SOURCES}", *["-nostdlib"] * alone
    try:
        run_compiler(linker, *options, "-x", "c", source, "-o", library)
    except (OSError, WorkerError) as error:
        raise HarlError(
            f"{linker or own_compiler()} can't build a library for the boards ({brief(error)}). "
            "Install the C library's headers for their architecture."
        ) from None
    return library


def response_s(gpu: int | None) -> float:
    """How long a board may take over a request that is no work."""
    return BOARDS.connect_s + TIMEOUTS.cuda_start_s * (gpu is not None)


def _grants(rpc: Rpc, say: Say, deadline: float) -> Generator[Grant, None, None]:
    found: queue.SimpleQueue[Grant] = queue.SimpleQueue()
    wanted, said = True, False
    tracker = TrackerClient(rpc, lambda: wanted and found.empty(), found.put)
    try:
        while True:
            try:
                grant = found.get(timeout=BOARDS.waiting_s)
            except queue.Empty:
                if time.monotonic() >= deadline:
                    return
                if not said:
                    say(tracker.waiting_for())
                said = True
                continue
            wanted = False
            yield grant
            wanted = True
    finally:
        tracker.close()
        while not found.empty():
            found.get().decline()


def _detected(
    config: TargetConfig, gpu: int | None, rpc: Rpc, server: ForkServer, grant: Grant
) -> DeviceSpec:
    host = config if gpu is None else target_config(config.get("host"))
    with _connected(server, grant, Connection) as board:
        found = board.call(BOARDS.connect_s, Connection.platform)
        triple = board_triple(host.get("mtriple"), found, grant.name)
        linker = cross_compiler(triple)
        guard = compile_guard(linker, server.new_path(".so"))
        info = board.call(response_s(gpu), Connection.begin, guard, gpu)
    if gpu is not None and info.gpu is None:
        raise HarlError(
            f"The board {grant.name} has no CUDA GPU{f' number {gpu}' if gpu else ''} that its TVM "
            f"finds. {info.why_no_gpu}"
        )
    target = (
        cuda_target(config, info.gpu, triple) if info.gpu else board_target(config, triple, info)
    )
    if unmet := Demands.of(target).unmet(info):
        raise HarlError(
            f"The board {grant.name} can't run that target: {unmet}. Type just {config['kind']} "
            "to have it detected."
        )
    return DeviceSpec(target, linker, gpu, info.gpu, rpc, guard)


@contextlib.contextmanager
def _connected(server: ForkServer, grant: Grant, kind: type[C]) -> Iterator[Worker[C]]:
    board: Worker[C] = Worker(server, partial(kind, grant, BOARDS.visit_s))
    try:
        yield board
    except WorkerError as error:
        advice = (
            "Its C library is older than the one that this machine links with. Tune from a "
            "system that is no newer than the board's."
            if "GLIBC_" in str(error)
            else "This machine must be able to reach that address, and the board must run the "
            "RPC server of TVM 0.27."
        )
        raise HarlError(f"The board {grant.name} fails: {error}. {advice}") from error
    finally:
        if board.running:
            with contextlib.suppress(WorkerError):
                board.call(BOARDS.tracker_s, Connection.close)
        board.stop()
