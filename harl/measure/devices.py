"""From a target as it was typed to a site that is known to run it. Nothing is searched before."""

from __future__ import annotations

import contextlib
import math
import os
import queue
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from pathlib import Path
from typing import Any

from tvm.support import cc

from harl.build.compiler import run_compiler
from harl.build.cuda import require_nvcc
from harl.build.pass_context import Passes
from harl.build.workers import Worker, WorkerError, Workers
from harl.core.errors import HarlError, brief
from harl.core.limits import require_count
from harl.measure import rpc as rpc_package
from harl.measure.rpc.remote_session import CONNECT_S, CUDA_START_S
from harl.measure.rpc.tracker import TIMEOUT_S, Grant, Scouts, require_keys
from harl.runtime.threads import claim_threads
from harl.targets.boards import (
    Demands,
    board_target,
    board_triple,
    cross_compiler,
    linker_for,
)
from harl.targets.cpu import local_target, parsed_target, require_kind, tidied
from harl.targets.cuda import cuda_target, gpu_unfit
from harl.targets.device import Site
from harl.targets.rpc import Rpc
from harl.targets.text import target_config

PROBE_EXPIRY_S = 120.0
QUIET_S = 2.0


def site_of(
    config: dict[str, Any],
    rpc: Rpc | None,
    workers: Workers,
    say: Callable[[str], None],
    deadline: float = math.inf,
) -> Site:
    """If every board is busy, it waits until the `deadline`, and says so."""
    require_kind(config)
    require_count("The target's num-cores", config.get("num-cores"))
    require_count("The GPU's index", config.get("gpu"))
    require_compiler()
    Passes.current()
    gpu = int(config.get("gpu", 0)) if config["kind"] == "cuda" else None
    if rpc is not None:
        site = _boards(config, gpu, rpc, workers, say, deadline)
    elif gpu is not None:
        site = _local_gpu(config, gpu, workers)
    else:
        site = Site(local_target(config, claim_threads(config.get("num-cores"))))
    if gpu is not None:
        require_nvcc(str(site.target.attrs["arch"]))
    return site


def absent_site(config: dict[str, Any], stored: Sequence[dict[str, Any]]) -> Site | None:
    """For compiling alone. None unless the target, with the `stored` ones, says which it is."""
    gpu = config["kind"] == "cuda"
    typed = {k: v for k, v in tidied(config).items() if not gpu or k in ("kind", "arch")}
    if not typed.keys() & ({"arch"} if gpu else {"mtriple", "mcpu"}):
        return None
    fitting = [each for each in stored if all(each.get(k) == v for k, v in typed.items())]
    if len(fitting) == 1:
        target = parsed_target(fitting[0])
    elif gpu:
        target = cuda_target(config, None)
    elif {"mcpu", "num-cores"} <= typed.keys():
        target = parsed_target(typed)
    else:
        return None
    if gpu:
        require_nvcc(str(target.attrs["arch"]))
    return Site(target, linker_for(target), 0 if gpu else None, at_hand=False)


@contextlib.contextmanager
def visited_board(
    site: Site, workers: Workers, say: Callable[[str], None], service: str, seconds: float
) -> Iterator[Worker]:
    """One session, as `service`, on the first free board that can run the site's target."""
    assert site.rpc is not None
    with contextlib.closing(_grants(site.rpc, say, time.monotonic() + seconds)) as grants:
        for grant in grants:
            with _session(workers, grant, service, seconds) as session:
                timeout_s = CONNECT_S + CUDA_START_S
                facts = session.call("begin", site.guard, site.gpu, timeout_s=timeout_s)
                if not Demands.of(site.target).unmet(facts):
                    yield session
                    return
    raise HarlError(f"No board at {site.rpc} came free. The trials are kept.")


def require_compiler() -> str:
    if (compiler := cc.get_cc()) is None:
        raise HarlError("No C compiler was found to link kernels with. Install gcc or clang.")
    return str(compiler)


def _local_gpu(config: dict[str, Any], index: int, workers: Workers) -> Site:
    worker = Worker(workers, "harl.targets.device_info:LocalGpu")
    try:
        gpu = worker.call("facts", index, timeout_s=3 * CUDA_START_S)
    except WorkerError as error:
        raise HarlError(f"CUDA doesn't start on this machine: {error}") from None
    finally:
        worker.stop()
    if gpu is None:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        raise HarlError(
            f"TVM finds no CUDA GPU{f' number {index}' if index else ''} on this machine"
            + ("" if visible is None else f" (CUDA_VISIBLE_DEVICES is {visible!r})")
            + ". It needs NVIDIA's driver, and the CUDA runtime that TVM was built for. To measure "
            "on another machine's GPU, add --rpc HOST:PORT --key KEY, or rpc=harl.Rpc(...)."
        )
    target = cuda_target(config, gpu)
    if unfit := gpu_unfit(str(target.attrs["arch"]), gpu):
        raise HarlError(f"This machine can't run that target: {unfit}. Type just cuda.")
    return Site(target, gpu=index, multiprocessors=gpu.multiprocessors)


def _boards(
    config: dict[str, Any],
    gpu: int | None,
    rpc: Rpc,
    workers: Workers,
    say: Callable[[str], None],
    deadline: float,
) -> Site:
    """The first board that can run the target completes it. One that can't is passed over."""
    count = sum(require_keys(rpc).values())
    refusals: dict[str, HarlError] = {}
    with contextlib.closing(_grants(rpc, say, deadline)) as grants:
        for grant in grants:
            again = grant.name in refusals
            try:
                return _probe(config, gpu, rpc, workers, grant)
            except HarlError as error:
                refusals[grant.name] = error
            if len(refusals) >= count:
                break
            time.sleep(QUIET_S / 2 * again)
    if refusals:
        raise next(iter(refusals.values()))
    raise HarlError(f"No board with the key {' or '.join(rpc.keys)} at {rpc} came free in time.")


def _grants(rpc: Rpc, say: Callable[[str], None], deadline: float) -> Generator[Grant, None, None]:
    found: queue.SimpleQueue[Grant] = queue.SimpleQueue()
    wanted, said = True, False
    scouts = Scouts(rpc, lambda: wanted and found.empty(), found.put)
    try:
        while True:
            try:
                grant = found.get(timeout=QUIET_S)
            except queue.Empty:
                if time.monotonic() >= deadline:
                    return
                if not said:
                    say(scouts.waiting_for())
                said = True
                continue
            wanted = False
            yield grant
            wanted = True
    finally:
        scouts.close()
        while not found.empty():
            found.get().decline()


def _probe(
    config: dict[str, Any], gpu: int | None, rpc: Rpc, workers: Workers, grant: Grant
) -> Site:
    host = config if gpu is None else target_config(config.get("host"))
    typed = host.get("mtriple") if isinstance(host, dict) else None
    with _session(workers, grant) as session:
        found = session.call("architecture", timeout_s=CONNECT_S)
        triple = board_triple(typed, found, grant.name)
        linker = cross_compiler(triple)
        guard = compile_guard(linker, workers.new_path(".so"))
        facts = session.call("begin", guard, gpu, timeout_s=CONNECT_S + CUDA_START_S)
    if gpu is not None and facts.gpu is None:
        raise HarlError(
            f"The board {grant.name} has no CUDA GPU{f' number {gpu}' if gpu else ''} that its TVM "
            "finds. It needs NVIDIA's driver, and a TVM runtime that was built with CUDA."
        )
    if gpu is None:
        site = Site(board_target(config, triple, facts), linker, rpc=rpc, guard=guard)
    else:
        target = cuda_target(config, facts.gpu, triple)
        site = Site(target, linker, gpu, facts.gpu.multiprocessors, rpc, guard)
    if unmet := Demands.of(site.target).unmet(facts):
        raise HarlError(
            f"The board {grant.name} can't run that target: {unmet}. Type just {config['kind']} "
            "to have it detected."
        )
    return site


@contextlib.contextmanager
def _session(
    workers: Workers,
    grant: Grant,
    service: str = "harl.measure.rpc.connection:Session",
    expiry_s: float = PROBE_EXPIRY_S,
) -> Iterator[Worker]:
    session = Worker(workers, service, grant, expiry_s)
    try:
        yield session
    except WorkerError as error:
        raise HarlError(
            f"The board {grant.name} fails: {error}. This machine must be able to reach that "
            "address, and the board must run the RPC server of TVM 0.27."
        ) from None
    finally:
        if session.running:
            with contextlib.suppress(WorkerError):
                session.call("close", timeout_s=TIMEOUT_S)
        session.stop()


def compile_guard(linker: str | None, library: Path) -> Path:
    source = Path(rpc_package.__file__).with_name("guard.c")
    try:
        run_compiler(linker, "-O2", "-fPIC", "-x", "c", source, "-o", library)
    except (OSError, RuntimeError) as error:
        raise HarlError(
            f"{linker or cc.get_cc()} can't build a library for the boards ({brief(error)}). "
            "Install the C library's headers for their architecture."
        ) from None
    return library
