"""`harl serve` beside TVM's own server, on a board whose PyTorch starts CUDA at its import."""

import contextlib
import os
import re
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import onnx
import pytest
import tvm

import harl
from harl.build.workers import ForkServer
from harl.measure.devices import device_for
from harl.measure.rpc.tracker import boards_by_key
from harl.measure.rpc.visits import compile_guard
from tests.helpers import ROOT, log_entries
from tests.rack import HOST, KEY, free_port

GEMM = "gemm:32x32x32"
SQUARE = """<ir_version: 8, opset_import: ["": 17]>
square (float[16, 16] x) => (float[16, 16] y) { y = MatMul(x, x) }"""
# What a board lacks can't be imported, and its PyTorch does what the real one does for TVM.
LACKING = "click", "cloudpickle", "msgspec", "psutil", "rich", "xgboost"
TORCH = "import ctypes; ctypes.CDLL('libcuda.so.1').cuInit(0); raise ImportError"


@pytest.fixture
def start(rack):
    processes = []

    def started(*command, lacking=LACKING, **variables):
        (folder := Path(f"board{len(processes)}").absolute()).mkdir()
        (folder / "torch.py").write_text(TORCH if "EMULATED_GPUS" in os.environ else "1 / 0")
        for name in lacking:
            (folder / f"{name}.py").write_text("raise ImportError")
        process = subprocess.Popen(
            [sys.executable, "-m", *command, f"--tracker={rack.rpc}", f"--key={KEY}"],
            env={**os.environ, "PYTHONPATH": f"{folder}:{ROOT}", **variables},
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
        processes.append(process)
        wait_until(lambda: process.poll() is not None or boards_by_key(rack.rpc).get(KEY))
        return process

    yield started
    for process in processes:
        with process, contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def wait_until(holds):
    patience = time.monotonic() + 60
    while not holds():
        assert time.monotonic() < patience
        time.sleep(0.05)


def test_a_runtime_alone_serves_a_whole_run_on_its_gpu(rack, start, emulated_gpus, monkeypatch):
    emulated_gpus(87)
    monkeypatch.setattr("harl.api.tuning.ForkServer", ForkServer)  # The shared one has real nvcc.
    board = start("harl", "serve", TVM_USE_RUNTIME_LIB="1")
    result = harl.tune(GEMM, "cuda", rpc=rack.rpc, max_trials=2, verbose=False)
    assert [trial.error for trial in result.trials] == [None, None]
    board.terminate()
    said = board.communicate()[0]
    assert board.returncode == 0
    assert "Emulated (sm_87)" in said
    assert f"Listening on {HOST} only" in said


@pytest.mark.parametrize(
    ("command", "variables", "cause"),
    [
        (["tvm.exec.rpc_server", "--silent"], {}, "started CUDA before it forked.*harl serve"),
        (["harl", "serve"], {"EMULATED_DRIVER": "12040"}, r"CUDA up to 12\.4.*Upgrade"),
        (["harl", "serve"], {"CUDA_VISIBLE_DEVICES": ""}, "shows none"),
    ],
)
def test_a_board_with_no_usable_gpu_is_named_with_the_cause(
    command, variables, cause, rack, server, start, emulated_gpus
):
    emulated_gpus(86)
    start(*command, f"--host={HOST}", lacking=(), **variables)
    with pytest.raises(harl.HarlError, match=f"{KEY}@{HOST}.* has no CUDA GPU.*{cause}"):
        device_for({"kind": "cuda"}, rack.rpc, server, print)


def test_it_serves_on_after_a_session_has_crashed(rack, server, start):
    board = start("harl", "serve")
    with contextlib.closing(tvm.rpc.connect_tracker(HOST, rack.rpc.port)) as tracker:
        session = tracker.request(KEY)
        session.cpu().exist  # noqa: B018
        children = Path(f"/proc/{board.pid}/task").glob("*/children")
        os.kill(int(" ".join(each.read_text() for each in children).split()[0]), signal.SIGKILL)
        while "Starting again" not in board.stdout.readline():
            assert board.poll() is None
    wait_until(lambda: boards_by_key(rack.rpc).get(KEY))
    assert device_for({"kind": "llvm"}, rack.rpc, server, print).rpc == rack.rpc


def test_what_is_missing_is_named(rack):
    def error(*options):
        command = [sys.executable, "-m", "harl", "serve", "--key=k", *options]
        environment = {**os.environ, "PYTHONPATH": f"{Path.cwd()}:{ROOT}"}
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=60)
        assert done.returncode == 1
        return done.stderr

    assert "No tracker answers" in error(f"--tracker={HOST}:{free_port()}")
    assert "Type it as HOST:PORT" in error(f"--tracker={HOST}")
    assert "Can't listen" in error(f"--tracker={rack.rpc}", f"--port={rack.rpc.port}")
    Path("tvm.py").write_text("raise ImportError('gone')")
    assert "`import tvm` fails" in error(f"--tracker={rack.rpc}")


def test_the_guard_needs_no_version_of_the_c_library(server):
    assert b"GLIBC_" not in compile_guard(None, server.new_path(".so")).read_bytes()


def test_a_network_that_was_tuned_on_a_board_is_exported_without_it(rack, command):
    board = rack.add()
    x = np.arange(256, dtype="float32").reshape(16, 16) / 256
    onnx.save(onnx.parser.parse_model(SQUARE), "my model.onnx")
    options = "--max-trials=2", "--work-dir=work", f"--rpc={rack.rpc}", f"--key={KEY}"
    printed = command("tune", "my model.onnx", "--target=llvm -mcpu=x86-64", *options)
    board.kill()
    tasks = log_entries("work", "task")
    again = shlex.split(re.search(r"harl tune .*", printed)[0])[1:]
    for words in (again, again[:2] + again[4:]):  # The folder says which target it is.
        assert "x86-64, 1 thread" in command(*words)
        assert log_entries("work", "task") == tasks
        np.testing.assert_allclose(harl.load("network.so")(x), x @ x, atol=1e-5)
