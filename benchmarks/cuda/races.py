"""HARL beside cuBLAS, cuDNN, MetaSchedule and PyTorch, timed in turn on one GPU."""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import tvm
import tvm_ffi
from tvm import te, topi

import harl
from benchmarks.cuda.checks import TORCH_DEVICE, checked_call
from benchmarks.harl_run import harl_run
from benchmarks.heats import check
from benchmarks.peers import ROOT
from benchmarks.programs import suite
from benchmarks.programs.program import Program, einsum
from benchmarks.resuming import result_path
from benchmarks.turns import ROUNDS, paired
from harl.build.cuda import our_compiler
from harl.graph.importers.model import made_up
from harl.graph.importers.pytorch.precision import exactly
from harl.runtime import arrays
from harl.runtime.cuda import local_gpu
from harl.search_policies.sketches.generated import replay
from harl.targets.cuda import cuda_target
from harl.targets.device_info import gpu_info
from harl.targets.hardware import config_of
from harl.tir.operator import operator_of
from harl.workloads import models, names
from harl.workloads.libraries import Calls, library_calls

SAMPLE_S = 0.02
GRAPH_CALLS, FUSED_CALLS = 50, 5
HALF_ATTENTION = "attention_float16"
FUSED = HALF_ATTENTION, "attention", "corners", "kernel_sum", "rms_rope", "gated_scan"
LIBRARY = "the library"
Figures = dict[str, Any]


def operator(workload: str, seconds: float, folder: Path, *, peer: bool) -> Figures:
    """No side may use TF32. In float16, HARL and the library sum in float32."""
    device, op, named = local_gpu(0), operator_of(workload), names.parse(workload)
    target, dtype = cuda_target({"kind": "cuda"}, gpu_info(device)), named.options["dtype"]
    run = harl_run(workload, seconds, 1, "cuda", kept=result_path(folder, workload).with_suffix(""))
    traces = {"HARL": run.trace}
    figures: Figures = {"GPU": device.device_name, "trials": run.trials}
    if peer:
        with tempfile.TemporaryDirectory() as scratch:
            winner, began = Path(scratch, "winner.json"), time.time()
            arguments = [workload, json.dumps(config_of(target)), "warm", "10000", str(winner)]
            command = [sys.executable, "-m", "benchmarks.metaschedule", *arguments]
            subprocess.run([*command, f"--seconds={seconds}"], cwd=ROOT, check=True)
            traces["MetaSchedule"] = json.loads(winner.read_text())["trace"]
            figures["MetaSchedule's seconds"] = round(time.time() - began)
    *inputs, output = (made_up(tuple(map(int, p.shape)), dtype) for p in op.mod["main"].params)
    wide = [arrays.to_torch(each).double() for each in inputs]
    expected = arrays.to_numpy(library_calls(named, wide)["torch"](), "The output")

    def error(result: Any) -> float:
        """The largest, over the output's deviation."""
        array = arrays.to_numpy(result.to_dense() if arrays.is_torch(result) else result, "Output")
        return float(f"{abs(array - expected).max() / expected.std():.2g}")

    torch.backends.cudnn.benchmark = True
    found = library_calls(named, [arrays.to_torch(each).to(TORCH_DEVICE) for each in inputs])
    calls = {f"{LIBRARY}, {number}": call for number, call in enumerate(found.values())}
    with exactly():
        figures["the library's error"] = max(error(call()) for call in calls.values())
        for name, trace in traces.items():
            with our_compiler(target):
                main = tvm.tirx.build(replay(op.mod, trace).mod, target=target)["main"]
            tensors = [tvm.runtime.tensor(each, device) for each in (*inputs, output)]
            calls[name] = partial(main, *tensors)
            calls[name]()
            figures[f"{name}'s error"] = error(tensors[-1])
        assert figures["HARL's error"] < (1e-4 if dtype == "float32" else 1e-2), figures
        return figures | {
            "called from Python": _compared(_in_turn(calls)),
            "replayed": _compared(_in_turn({n: _graph(c) for n, c in calls.items()}), GRAPH_CALLS),
        }


def fused(name: str, seconds: float, folder: Path, *, small: bool) -> Figures:
    """One of the programs that no library has. For attention, eager is PyTorch's fused kernel."""
    subject = half_attention(small) if name == HALF_ATTENTION else suite.program(name, small=small)
    work_dir = tempfile.mkdtemp(prefix=f"{name}-", dir=folder)
    result = harl.tune(subject.definition, "cuda", time_limit_s=seconds, work_dir=work_dir, seed=1)
    calls, inputs = {}, [each.to(TORCH_DEVICE) for each in subject.inputs]
    compiled = torch.compile(subject.function, mode="max-autotune-no-cudagraphs", dynamic=False)
    with torch.no_grad(), exactly():
        calls["HARL"] = checked_call(subject, "HARL", result.build())
        for side, function in (("eager", subject.function), ("Inductor", compiled)):
            calls[side] = partial(function, *inputs)
            check(side, function(*inputs).cpu(), subject.expected())
        times = _in_turn({side: _graph(call, FUSED_CALLS) for side, call in calls.items()})
    figures = {"GPU": local_gpu(0).device_name, "trials": len(result.trials)}
    return figures | _compared(times, FUSED_CALLS)


def half_attention(small: bool) -> Program:
    """In float16, with float32 sums, as PyTorch's fused kernel computes it."""
    shape = (1, 2, 128, 32) if small else (4, 12, 1024, 64)
    q, k, v = (te.placeholder(shape, "float16", name) for name in "qkv")
    scores = einsum("bhqd,bhkd->bhqk", *(x.astype("float32") for x in (q, k))) * shape[-1] ** -0.5
    shares = topi.nn.softmax(scores).astype("float16")
    output = einsum("bhqk,bhkd->bhqd", *(x.astype("float32") for x in (shares, v)))
    inputs = [torch.randn(shape).half() for _ in range(3)]
    function = torch.nn.functional.scaled_dot_product_attention
    return Program([q, k, v, output.astype("float16")], function, inputs)


def network(name: str | None, seconds: float, folder: Path) -> Figures:
    """With no name, a model that the emulator can run."""
    small = torch.nn.Linear(16, 8).eval(), [torch.randn(4, 16)]
    model, inputs = models.parse(name).build() if name else small
    model, inputs = model.to(TORCH_DEVICE), [each.to(TORCH_DEVICE) for each in inputs]
    work_dir = tempfile.mkdtemp(prefix="network-", dir=folder)
    net = harl.tune_network(model, inputs, "cuda", time_limit_s=seconds, work_dir=work_dir, seed=1)
    calls: Calls = {"HARL": partial(net, *inputs), "eager": partial(model, *inputs)}
    with torch.no_grad(), exactly():
        try:
            calls["eager, replayed"] = _graph(calls["eager"], 1)
        except RuntimeError as error:  # A model that reads a tensor on the host has no graph.
            print(f"PyTorch can't record this model: {error}")
        figures = _compared(_in_turn(calls))
    return {"GPU": local_gpu(0).device_name, "trials": len(net.trials)} | figures


def _compared(times: dict[str, list[float]], calls: int = 1) -> Figures:
    """Of the library's spellings, the fastest counts."""
    ours = times.pop("HARL")
    if spellings := [times.pop(name) for name in list(times) if name.startswith(LIBRARY)]:
        times[LIBRARY] = min(spellings, key=statistics.median)
    ratios = {f"over {name}": round(paired(theirs, ours), 2) for name, theirs in times.items()}
    return {"microseconds": round(1e6 * statistics.median(ours) / calls, 2), **ratios}


def _graph(call: Callable[[], object], count: int = GRAPH_CALLS) -> Callable[[], object]:
    """Calls recorded as a CUDA graph, since Python takes longer to launch a short kernel than the
    GPU to run it. The emulator records nothing.
    """
    if TORCH_DEVICE != "cuda":
        return call
    graph = torch.cuda.CUDAGraph()
    stream = torch.cuda.Stream()  # type: ignore[no-untyped-call]
    with (
        torch.cuda.graph(graph, stream=stream),
        tvm_ffi.use_raw_stream(local_gpu(0), stream.cuda_stream),
    ):
        for _ in range(count):
            call()
    return graph.replay


def _in_turn(calls: Calls) -> dict[str, list[float]]:
    """Both TVM and PyTorch launch on the default stream."""

    def sample(call: Callable[[], object], count: int) -> float:
        began = time.perf_counter()
        for _ in range(count):
            call()
        tvm.cuda().sync()
        return (time.perf_counter() - began) / count

    counts = {
        n: int(np.ceil(SAMPLE_S / min(sample(c, 3) for _ in range(3)))) for n, c in calls.items()
    }
    rounds = [[sample(call, counts[name]) for name, call in calls.items()] for _ in range(ROUNDS)]
    return dict(zip(calls, map(list, zip(*rounds, strict=True)), strict=True))
