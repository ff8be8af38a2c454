"""`harl serve`: TVM's RPC server on a board. It needs only TVM's runtime, so it uses no click."""

import argparse
import contextlib
import ipaddress
import multiprocessing
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor

from harl.core.errors import HarlError, brief
from harl.runtime.threads import claim_threads
from harl.targets.rpc import Rpc, parse_rpc

SUMMARY = "Offer this machine as a board to a TVM RPC tracker."
PORTS = range(9090, 9200)
_CONNECT_S, _RESTART_S = 5.0, 1.0


def main(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser("harl serve", description=SUMMARY)
    parser.add_argument("--tracker", required=True, metavar="HOST:PORT")
    parser.add_argument("--key", required=True, help="The name by which runs ask for this board.")
    parser.add_argument("--host", help="To listen on. Default: the one that reaches the tracker.")
    parser.add_argument("--port", type=int, help=f"Default: a free one from {PORTS[0]} on.")
    given = parser.parse_args(arguments)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        tracker = parse_rpc(given.tracker, [given.key])
        assert tracker is not None
        serve(tracker, given.host, PORTS if given.port is None else [given.port])
    except HarlError as error:
        sys.exit(f"Error: {error}")
    except KeyboardInterrupt:
        for session in multiprocessing.active_children():
            session.kill()


def serve(tracker: Rpc, host: str | None, ports: Sequence[int]) -> None:
    """It never returns. TVM's server ends when a session crashes, and is then started again."""
    reaching = _address_towards(tracker)
    listener = _listening(host or reaching, ports)
    address, port = listener.getsockname()[:2]
    threads = claim_threads(None)
    _import_tvm()
    with ProcessPoolExecutor(1) as pool:  # Sessions can't use CUDA once this process has.
        gpu = pool.submit(_gpu).result()
    is_any = ipaddress.ip_address(address).is_unspecified
    chosen = "as --host says" if host else "the address that reaches the tracker"
    print(
        f"Serving as {tracker.keys[0]} for the tracker {tracker}, with {threads} thread(s).\n"
        f"{gpu}\nListening on {'every interface' if is_any else f'{address} only'}, {chosen}, at "
        f"port {port}. Whoever can reach that can run any code on this machine.",
        flush=True,
    )
    from tvm.rpc import server

    server.logger.setLevel("ERROR")
    threading.excepthook = lambda failure: print(
        f"Starting again after this: {brief(failure.exc_value or Exception())}", flush=True
    )
    announced, home = None if is_any else address, os.path.abspath(os.curdir)  # noqa: PTH100
    options = listener, port, tracker.keys[0], (tracker.host, tracker.port), None, announced
    while True:
        (thread := threading.Thread(target=server._listen_loop, args=options, daemon=True)).start()
        thread.join()
        os.chdir(home)
        time.sleep(_RESTART_S)


def _address_towards(tracker: Rpc) -> str:
    try:
        with socket.create_connection((tracker.host, tracker.port), _CONNECT_S) as connection:
            return str(connection.getsockname()[0])
    except OSError as error:
        raise HarlError(
            f"No tracker answers at {tracker} ({error.strerror or error}). Start one on that "
            f"machine: python -m tvm.exec.rpc_tracker --host {tracker.host} --port {tracker.port}"
        ) from None


def _listening(host: str, ports: Sequence[int]) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    for port in ports:
        try:
            return socket.create_server((host, port), family=family)
        except (OSError, OverflowError) as error:
            cause = getattr(error, "strerror", None) or error
    raise HarlError(f"Can't listen on {host}: {cause}. Name another --host or --port.")


def _import_tvm() -> None:
    # TVM would import PyTorch and ask it for a GPU, after which CUDA fails in any forked session.
    sys.modules["torch"] = None  # type: ignore[assignment]
    multiprocessing.set_start_method("fork", force=True)
    try:
        import tvm.rpc
    except (ImportError, OSError, RuntimeError) as error:
        raise HarlError(
            f"`import tvm` fails with {brief(error)}. Install TVM 0.27, or only its runtime with "
            "its Python package."
        ) from None
    if tvm.get_global_func("rpc.ServerLoop", allow_missing=True) is None:
        raise HarlError("This TVM was built without RPC. Build it with USE_RPC=ON.")
    from harl.runtime.cuda import load_runtime

    with contextlib.suppress(HarlError):  # `_gpu` says why.
        load_runtime()


def _gpu() -> str:
    from harl.targets.device_info import GpuInfo, LocalGpu

    found = LocalGpu().info(0)
    if isinstance(found, GpuInfo):
        return f"Its first GPU is {found.name} ({found.arch})."
    return f"It has no CUDA GPU to offer, only its CPU. {found}"
