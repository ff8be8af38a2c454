import contextlib
import time

import pytest
import tvm
from tvm import auto_scheduler
from tvm.contrib.popen_pool import MapResult, StatusKind
from tvm.rpc.server import Server
from tvm.rpc.tracker import Tracker


@pytest.fixture
def timings(monkeypatch):
    """Replaces the builder and the runner, for tests of what happens between them.

    With no kernel there is no check, and so no plan.
    """
    monkeypatch.setattr("harl.search_policies.ansor.host_task._check_of", lambda _: None)
    seconds = []

    def build(inputs, *_):
        return [auto_scheduler.measure.BuildResult("", [], 0, "", 0.0) for _ in inputs]

    def run(inputs, *_):
        costs = [seconds.pop(0) if seconds else 1.0 for _ in inputs]
        error = auto_scheduler.measure.MeasureErrorNo.RUNTIME_DEVICE
        return [
            auto_scheduler.MeasureResult([cost or 1e10], 0 if cost else error, "broken", 0.0, 0.0)
            for cost in costs
        ]

    names = {"auto_scheduler.local_builder.build": build, "auto_scheduler.local_runner.run": run}
    originals = {name: tvm.get_global_func(name) for name in names}
    for name, function in names.items():
        tvm.register_func(name, function, override=True)
    yield seconds
    for name, function in originals.items():
        tvm.register_func(name, function, override=True)


@pytest.fixture
def in_process(monkeypatch):
    """Ansor's builder and runner, spared the workers that they start anew for each batch."""

    class Pool:
        def __init__(self, *_, **__):
            pass

        def map_with_error_catching(self, function, jobs):
            return [MapResult(StatusKind.COMPLETE, function(job)) for job in jobs]

    monkeypatch.setattr(auto_scheduler.measure, "PopenPoolExecutor", Pool)
    monkeypatch.setattr(
        auto_scheduler.measure, "call_func_with_timeout", lambda _, __, call, args: call(*args)
    )


@pytest.fixture
def rpc_runner():
    with rack() as runner:
        yield runner


@contextlib.contextmanager
def rack():
    """The runner of a tracker with one board."""
    tracker = Tracker("127.0.0.1", port=9400, port_end=9900, silent=True)
    address = "127.0.0.1", tracker.port
    server = Server("127.0.0.1", 9400, 9900, tracker_addr=address, key="board", silent=True)
    try:
        while not tvm.rpc.connect_tracker(*address).summary()["server_info"]:
            time.sleep(0.1)
        yield auto_scheduler.RPCRunner("board", *address, timeout=60, min_repeat_ms=0)
    finally:
        server.terminate()
        tracker.terminate()
