"""The product's ways to a GPU, each from the call to a right result. Any of them may raise."""

import contextlib
import runpy
import tempfile
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, cast
from unittest import mock

import numpy as np
import torch
import tvm
import tvm_ffi
from torch import nn
from tvm.relax.frontend.torch import from_exported_program
from tvm.s_tir import meta_schedule as ms

import harl
from benchmarks.cuda import samples
from benchmarks.heats import check
from benchmarks.programs import suite
from benchmarks.programs.program import Program, shape_of
from harl.build.cuda import our_compiler
from harl.build.workers import ForkServer
from harl.core.trial import recorded_latency_s
from harl.graph.compile import ForGpu
from harl.graph.importers.model import made_up
from harl.kernels.expr import INDEX, index
from harl.kernels.gpu.launches import Kernel, Launches
from harl.kernels.nest import Address, Call, Memory, Value
from harl.measure.measurer import MeasureCandidate
from harl.runtime import arrays
from harl.runtime.cuda import local_gpu
from harl.search_policies.sketches.plans.schedules import first_choice
from harl.search_policies.sketches.settings import QUICK
from harl.targets.cuda import cuda_target
from harl.targets.device_info import gpu_info
from harl.targets.hardware import hardware_of
from harl.tir.launches import launching
from harl.tir.operator import operator_of
from harl.torch_backend import backend
from tests.rack import Rack

GEMM = "gemm:40x56x72"
TORCH_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@contextlib.contextmanager
def options(trials: int) -> Iterator[dict[str, Any]]:
    with tempfile.TemporaryDirectory() as folder:
        yield {"max_trials": trials, "work_dir": folder, "seed": 1, "verbose": False}


def kernels(trials: int) -> str:
    """Random generated kernels, as the emulator checks them."""
    ((_, made, right),) = samples.check(["cuda -tf32"], samples.WORKLOADS, trials // 2, 0)
    assert made == right, f"{right} of {made} are right"
    return f"{made} are right"


def programs(_trials: int, names: Sequence[str] = ()) -> str:
    """The first choice for each of the programs that no library has, at small sizes."""
    hardware, wrong = hardware_of(target := _target()), []
    for name in (every := suite.chosen(names)):
        subject = suite.program(name, small=True)
        mod = operator_of(list(subject.definition), None, "cuda").mod
        with our_compiler(target):
            kernel = tvm.tirx.build(first_choice(mod, hardware, QUICK).mod, target)
        try:
            checked_call(subject, name, kernel)
        except AssertionError:
            wrong.append(name)
    assert not wrong, f"These are wrong: {', '.join(wrong)}"
    return f"{len(every)} are right"


def checked_call(subject: Program, side: str, kernel: tvm.runtime.Module) -> Callable[[], object]:
    """Of a program's kernel on the GPU, once its output has agreed with PyTorch's."""
    last, device = subject.definition[-1], local_gpu(0)
    given = [
        *(each.numpy() for each in subject.inputs),
        np.full(shape_of(last), 7, str(last.dtype)),
    ]
    (call := partial(kernel["main"], *(tvm.runtime.tensor(each, device) for each in given)))()
    check(side, torch.from_numpy(call.args[-1].numpy()), subject.expected())
    return call


def operator(trials: int) -> str:
    """Tuned here, then built, and exported in both forms."""
    with options(trials) as given:
        result, folder = harl.tune(GEMM, "cuda", **given), Path(given["work_dir"])
        assert not (errors := [t.error for t in result.trials if t.error and "run" in t.error]), (
            errors
        )
        a, b, c = (made_up(shape, "float32") for shape in ((40, 72), (72, 56), (40, 56)))
        for module in (
            result.build(),
            tvm.runtime.load_module(str(result.export(folder / "kernel.so"))),
            runpy.run_path(str(result.export(folder / "kernel.py")))["build"](),
        ):
            tensors = [tvm.runtime.tensor(each, local_gpu(0)) for each in (a, b, c)]
            module["main"](*tensors)
            np.testing.assert_allclose(tensors[-1].numpy(), a @ b, atol=1e-4)
    return f"{sum(not trial.error for trial in result.trials)} of {trials} trials are right"


def doing(workload: str, statement: str) -> tvm.IRModule:
    """A kernel for the workload whose threads run this C++, in which `out` is its output."""
    func, zero = operator_of(workload).mod["main"], Value(INDEX, 1, 0)
    arguments = [Memory(str(each.name), str(each.dtype)) for each in func.params]
    source = f"static __device__ void run(float* out) {{ {statement} }}\n"
    body = [Call(None, "run", source, [Address(arguments[-1], zero)])]
    numbers = Value(INDEX), Value(INDEX), Value(INDEX)
    kernel = Kernel(index(1), 32, 1, {}, None, {}, numbers, body)
    return launching(Launches(arguments, {}, [kernel]), func)


def faults(trials: int) -> str:
    """A kernel that writes far past its buffer, and one that never ends, cost a trial each."""
    bad = [doing(GEMM, "out[1 << 30] = 1;"), doing(GEMM, "for (;;) *(volatile float*)out = 1;")]

    def candidate(name: str, mod: tvm.IRModule, *limits: float) -> MeasureCandidate:
        return MeasureCandidate(name, bad.pop(0) if bad else mod, *limits)

    with options(trials + 2) as given, mock.patch("harl.driver.task.MeasureCandidate", candidate):
        errors = [trial.error for trial in harl.tune(GEMM, "cuda", **given).trials]
    failed = [each for each in errors if each and each.startswith("run")]
    assert len(failed) == 2, errors
    return " | ".join(each[-80:] for each in failed)


def rpc(trials: int) -> str:
    """Through a tracker and a server on this machine."""
    with contextlib.closing(ForkServer()) as server, options(trials) as given:
        board = (rack := Rack(server)).add()
        result = harl.tune(GEMM, "cuda", rpc=rack.rpc, **given)
    assert {trial.device for trial in result.trials if trial.latency_s} == {board.name}
    return f"{sum(not trial.error for trial in result.trials)} of {trials} trials are right"


def network(trials: int) -> str:
    """Tuned, exported and loaded; then called from the host, and on two streams of the GPU."""
    torch.manual_seed(0)
    layers = nn.Linear(24, 300), nn.GELU(), nn.Linear(300, 20), nn.LayerNorm(20), nn.Softmax(-1)
    image = nn.Conv2d(3, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, 8, 3), nn.AdaptiveAvgPool2d(1)
    cases: list[tuple[nn.Module, Callable[[], torch.Tensor]]] = [
        (nn.Sequential(nn.Embedding(50, 24), *layers), lambda: torch.randint(50, (2, 9))),
        (nn.Sequential(*image), lambda: torch.randn(1, 3, 9, 9)),
    ]
    for model, example in cases:
        model = model.eval().to(TORCH_DEVICE).requires_grad_(False)
        with options(trials) as given:
            tuned = harl.tune_network(model, example().to(TORCH_DEVICE), "cuda", **given)
            loaded = harl.load(tuned.export(Path(given["work_dir"], "net.so")))
        assert "cuda_graph.run_or_capture" in cast(ForGpu, tuned._compiled).for_export["as_text"]()
        device, exact = local_gpu(0), model.cpu()
        for net, stream in ((tuned, 0), (loaded, 0), (loaded, device.create_raw_stream())):
            expected = exact(x := example())
            on_gpu = tvm.runtime.tensor(x.numpy(), device)
            with tvm_ffi.use_raw_stream(device, stream):
                outputs = [net(on_gpu), net(x.numpy())]
            assert outputs[0].device == device
            if TORCH_DEVICE == "cuda":
                with torch.cuda.stream(torch.cuda.Stream()):  # type: ignore[no-untyped-call]
                    output = net(x.cuda())
                    assert output.is_cuda
                    outputs.append(output.cpu())
            for output in outputs:
                torch.testing.assert_close(arrays.to_torch(output), expected, atol=1e-4, rtol=1e-3)
    return f"with PyTorch on the {TORCH_DEVICE}"


def attention(trials: int) -> str:
    """An encoder's layer, whose attention is one subgraph."""
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(32, 2, 48, batch_first=True)
    model, x = layer.eval().requires_grad_(False), torch.randn(2, 21, 32)
    mask = torch.ones(21, 21).triu(1) > 0
    with options(trials) as given:
        net = harl.tune_network(model, (x, mask), "cuda", **given)
    torch.testing.assert_close(net(x, mask), model(x, mask), atol=1e-4, rtol=1e-3)
    return "right"


def ranges(trials: int) -> str:
    model = nn.Sequential(nn.Linear(24, 40), nn.Softmax(0)).eval().requires_grad_(False)
    shapes = ({0: torch.export.Dim("rows", max=300)},)
    with options(trials) as given:
        net = harl.tune_network(model, torch.ones(1, 24), "cuda", dynamic_shapes=shapes, **given)
    for rows in (1, 37, 300):
        x = torch.randn(rows, 24)
        output = net(x.to(TORCH_DEVICE)).cpu()
        torch.testing.assert_close(output, model(x), atol=1e-5, rtol=1e-3)
    return f"{len(net._shares)} variants"


def calls(trials: int) -> str:
    """An operator's result and its export, on arrays of the host and of the GPU."""
    a, b = made_up((40, 72), "float32"), made_up((72, 56), "float32")
    with options(trials) as given:
        result = harl.tune(GEMM, "cuda", **given)
        loaded = harl.load(result.export(Path(given["work_dir"], "kernel.so")))
    on_gpu = [tvm.runtime.tensor(each, local_gpu(0)) for each in (a, b)]
    for call in (result, loaded):
        tensors = (torch.from_numpy(each).to(TORCH_DEVICE) for each in (a, b))
        for output in (call(a, b), call(*on_gpu), call(*tensors)):
            np.testing.assert_allclose(arrays.to_numpy(output, "The output"), a @ b, atol=1e-4)
    return f"with PyTorch on the {TORCH_DEVICE}"


def torch_compile(trials: int) -> str:
    model = nn.Sequential(nn.Linear(24, 40), nn.ReLU(), nn.Linear(40, 8)).eval().to(TORCH_DEVICE)
    x = torch.randn(5, 24, device=TORCH_DEVICE)
    with options(trials) as given, torch.no_grad(), mock.patch("warnings.warn") as warn:
        compiled = torch.compile(model, backend=backend, options={**given, "target": "cuda"})
        for each in (x, -x):
            torch.testing.assert_close(compiled(each), model(each), atol=1e-4, rtol=1e-3)
    assert "eagerly" not in str(warn.call_args_list), warn.call_args_list
    return f"with PyTorch on the {TORCH_DEVICE}"


def harl_search(trials: int) -> str:
    """Inside MetaSchedule, whose runner times what HARL has checked."""
    mod = operator_of(GEMM).mod
    plugs = {"strategy": harl.HarlSearch(), "builder": harl.HarlBuilder(), "cost_model": "random"}
    with options(trials) as given:
        database = ms.tune_tir(mod, target := _target(), given["work_dir"], trials, **plugs)
    main = tvm.compile(ms.tir_integration.compile_tir(database, mod, target).mod, target)["main"]
    a, b, c = (made_up(shape, "float32") for shape in ((40, 72), (72, 56), (40, 56)))
    main(*(tensors := [tvm.runtime.tensor(each, local_gpu(0)) for each in (a, b, c)]))
    np.testing.assert_allclose(tensors[-1].numpy(), a @ b, atol=1e-4)
    timed = [recorded_latency_s(each.run_secs) for each in database.get_all_tuning_records()]
    return f"{sum(map(bool, timed))} of {trials} trials are right"


def relax_pipeline(trials: int) -> str:
    """The calls of TVM's end-to-end tutorial."""
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Linear(128, 10)
    model, x = nn.Sequential(*layers).eval().requires_grad_(False), torch.randn(1, 3, 6, 6)
    mod = from_exported_program(torch.export.export(model, (x,)), keep_params_as_input=True)
    (mod, params), target = tvm.relax.frontend.detach_params(mod), _target()
    with options(trials) as given:
        mod = harl.relax_pipeline(target, **given)(mod)
    with target:
        mod = tvm.s_tir.transform.DefaultGPUSchedule()(mod)
    machine = tvm.relax.VirtualMachine(tvm.compile(mod, target), device := local_gpu(0))
    output = machine["main"](*(tvm.runtime.tensor(t.numpy(), device) for t in (x, *params["main"])))
    np.testing.assert_allclose(output[0].numpy(), model(x).numpy(), atol=1e-4)
    return "right"


def _target() -> tvm.target.Target:
    return cuda_target({"kind": "cuda"}, gpu_info(local_gpu(0)))


CHECKS: dict[str, Sequence[Callable[[int], str]]] = {
    "correct": (kernels, programs, operator, calls, rpc),
    "entrances": (faults, network, attention, ranges, torch_compile, harl_search, relax_pipeline),
}
"""By their steps."""
