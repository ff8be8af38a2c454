import contextlib
import json
import re
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
import tvm
from torch import nn

import harl
from benchmarks.networks.exports import relax_of, write_onnx
from harl.build.cuda import compile_cubin, find_nvcc
from harl.core.hardware import usable_cores
from harl.store.entries import TrialEntry
from harl.store.log import Log
from tests import models
from tests.helpers import FIXTURES, log_entries
from tests.models import assert_same


def as_onnx(model, inputs, **options):
    write_onnx(model, inputs, "my model.onnx", **options)
    return "my model.onnx"


def test_a_module_is_tuned_and_its_folder_serves_other_weights_with_no_trial(tune, capsys):
    model, inputs = models.transformer()
    net = tune(model, inputs, max_trials=10, work_dir="work", verbose=True)
    assert_same(net(*inputs), model, inputs)
    assert len(net.trials) == 10
    assert not any(trial.error for trial in net.trials)
    assert re.search(r"end to end.*share +calls.*roofline", capsys.readouterr().out, re.DOTALL)
    rows = net.profile()
    assert sum(row.share for row in rows) == pytest.approx(1)
    assert [row.share for row in rows] == sorted((row.share for row in rows), reverse=True)
    assert all(row.latency_s > 0 and row.roofline > 0 for row in rows)
    assert any("intermediate.dense" in layer for row in rows for layer in row.layers)
    assert len(log_entries("work", "network")[0]["profile"]) == len(rows)
    calls = [part["calls"] for part in log_entries("work", "network")[0]["subgraphs"]]
    assert max(calls) == 6

    other, inputs = models.transformer(seed=1)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*holds no trial")
        again = tune(other, inputs, work_dir="work")
    assert again.trials == net.trials
    assert_same(again(*inputs), other, inputs)


@pytest.mark.parametrize(
    ("form", "make"),
    [("exported", models.mlp), ("onnx", models.transformer), ("relax", models.cnn)],
)
@pytest.mark.slow(after=1)
def test_each_other_form_is_tuned(make, form, tune):
    model, inputs = make()
    if form == "exported":
        net = tune(torch.export.export(model, inputs), max_trials=1)
    elif form == "onnx":
        net = tune(as_onnx(model, inputs), inputs, max_trials=1)
    else:
        net = tune(relax_of(model, inputs), inputs, max_trials=1)
    assert len(net.trials) == 1
    inputs = make(seed=2)[1]
    assert_same(net(*inputs), model, inputs)


@pytest.mark.filterwarnings("ignore:This network was tuned for 1 thread")
def test_over_rpc_the_trials_and_the_check_run_on_the_board(tune, rack):
    board, x = rack.add(), torch.randn(8, 16)
    model = nn.Sequential(nn.Linear(16, 32), nn.Softmax(-1)).eval()
    net = tune(model, x, max_trials=2, rpc=rack.rpc)
    assert [trial.device for trial in net.trials] == [board.name] * 2
    assert net.latency_s > 0
    assert_same(net(x), model, [x])


@pytest.mark.skipif(find_nvcc() is None, reason="needs nvcc")
def test_with_no_trial_and_no_gpu_every_kernel_compiles_to_a_cubin(tune):
    layers = nn.Conv2d(4, 8, 3), nn.MaxPool2d(2), nn.Softmax(-1)
    with pytest.warns(UserWarning, match="not checked or timed"):
        net = tune(nn.Sequential(*layers).eval(), torch.ones(1, 4, 10, 10), "cuda -arch=sm_90")
    (kernels,) = net._compiled.for_export._collect_from_import_tree(
        lambda module: module.kind == "cuda"
    )
    source = kernels.inspect_source("cuda")
    assert source.count("__global__") > 4
    assert compile_cubin(source, "sm_90", may_spill=True).code.startswith(b"\x7fELF")
    assert net.latency_s is None
    assert b"__global__" not in net.export("net.so").read_bytes()
    if not tvm.cuda().exist:
        with pytest.raises(harl.HarlError, match="NVIDIA's driver"):
            harl.load("net.so")


PLAIN_TVM = """
import sys
sys.modules['torch'] = None
import numpy as np, tvm
machine = tvm.relax.VirtualMachine(tvm.runtime.load_module("./net.so"), tvm.cpu())
np.save("output.npy", machine["main"](tvm.runtime.tensor(np.load("input.npy"))).numpy())
assert "harl" not in sys.modules
"""


def test_the_result_takes_any_array_and_its_export_runs_with_and_without_harl(tune):
    model = nn.Conv2d(3, 8, 3).eval()
    net = tune(model, image := torch.randn(1, 3, 9, 9))
    views = [
        image.transpose(2, 3),
        image.contiguous(memory_format=torch.channels_last),
        torch.randn(1, 3, 20, 20)[:, :, 1:19:2, 3:12],
        image.clone().requires_grad_(),
    ]
    with torch.no_grad():
        outputs = [net(view) for view in views]
    for view, output in zip(views, outputs, strict=True):
        assert_same(output, model, [view])
    flipped = image.numpy()[..., ::-1]
    assert isinstance(net(flipped), np.ndarray)
    assert_same(net(flipped), model, [image.flip(-1)])
    assert_same(net(tvm.runtime.tensor(image.numpy())).numpy(), model, [image])

    assert_same(harl.load(net.export("net.so"))(input=image), model, [image])
    np.save("input.npy", image.numpy())
    plain = subprocess.run([sys.executable, "-c", PLAIN_TVM], check=True, capture_output=True)
    assert b"Warning" not in plain.stderr
    assert_same(np.load("output.npy"), model, [image])
    other = nn.Conv2d(3, 8, 3).eval()
    assert_same(harl.load(tune(other, image).export("net.so"))(image), other, [image])

    for wrong in (image[:, :, 1:], image.double()):
        with pytest.raises(harl.HarlError, match=r"Give float32 of shape \(1, 3, 9, 9\)"):
            net(wrong)
    with pytest.raises(harl.HarlError, match="inputs are input"):
        net(image, image)
    Path("torn.so").write_bytes(Path("net.so").read_bytes()[:9000])
    for path in ("input.npy", "torn.so", "missing.so"):
        with pytest.raises(harl.HarlError, match=path):
            harl.load(path)


@pytest.mark.skipif("x86" not in tvm.target.codegen.llvm_get_system_triple(), reason="x86 code")
def test_an_export_of_version_1_runs():
    """It doubles a vector of 4, and adds 1."""
    assert harl.load(FIXTURES / "network_v1.so")(np.arange(4, dtype="f")).tolist() == [1, 3, 5, 7]


@pytest.mark.skipif("x86" not in tvm.target.codegen.llvm_get_system_triple(), reason="x86 code")
def test_an_export_of_version_2_runs():
    """It gives `picked`, which is `x[at]`, and `doubled`."""
    net, x = harl.load(FIXTURES / "network_v2.so"), np.arange(4, dtype="f")
    outputs = net(x, np.array([-1, 1]))
    assert (outputs.picked.tolist(), outputs.doubled.tolist()) == ([3, 1], [0, 2, 4, 6])
    with pytest.raises(harl.HarlError, match="table of 4 rows"):
        net(x, np.array([4, 1]))


def test_a_kernel_that_is_cut_otherwise_starts_from_its_predecessors_winner(tune, simulated):
    model, inputs = models.mlp()
    tune(model, inputs, max_trials=3, work_dir="work")
    (source,) = [each["source"] for each in log_entries("work", "winner")]
    model[1] = nn.Tanh().eval()
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        assert_same(tune(model, inputs, work_dir="work")(*inputs), model, inputs)
    tune(model, inputs, max_trials=1, work_dir="work")
    *earlier, first = log_entries("work", "trial")
    winner = next(each for each in earlier if each["id"] == source)
    assert (first["sketch"], first["trace"][1]) == (winner["sketch"], winner["trace"][1])


def test_an_operator_that_only_tvm_knows_keeps_its_kernel_and_a_lookup_is_checked(tune):
    x, at = (
        tvm.relax.Var(n, tvm.relax.TensorType([6], t))
        for n, t in (("x", "float32"), ("at", "int64"))
    )
    builder, op = tvm.relax.BlockBuilder(), tvm.relax.op
    with builder.function("main", [x, at]):
        builder.emit_func_output(op.take(op.tile(op.cos(x), 2), at))
    values, index = np.arange(6, dtype="f"), np.arange(6) * 2
    net = tune(builder.get(), (values, index))
    np.testing.assert_allclose(net(values, index), np.cos(index % 6), rtol=1e-5)
    with pytest.raises(harl.HarlError, match="table of 12 rows"):
        net(values, index + 2)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_model_of_16_bit_floats_is_right(dtype, tune):
    model = nn.Sequential(nn.Conv1d(8, 16, 1), nn.GELU(), nn.Softmax(-1)).to(dtype).eval()
    x = torch.randn(1, 8, 32).to(dtype)
    torch.testing.assert_close(tune(model, x)(x), model(x), rtol=0.05, atol=1e-3)


def test_an_embedding_is_timed_with_valid_indices_and_refuses_others(tune):
    model, tokens = nn.Embedding(50, 64).eval(), torch.arange(40)[None]
    net = tune(model, tokens, max_trials=2)
    assert not any(trial.error for trial in net.trials)
    with pytest.raises(harl.HarlError, match="table of 50 rows"):
        net(tokens + 11)


def test_a_heavy_subgraph_with_no_schedule_keeps_its_default_with_a_warning(tune, monkeypatch):
    monkeypatch.setattr("harl.driver.task.Task.untimed", lambda *_, **__: None)
    model, inputs = models.mlp()
    with pytest.warns(UserWarning, match="linear.* is heavy, and stays unscheduled"):
        assert_same(tune(model, inputs)(*inputs), model, inputs)


@pytest.mark.skipif(usable_cores() < 2, reason="one core needs no pool")
def test_its_trials_are_timed_on_the_pool_that_will_run_it(tune, monkeypatch):
    def append(log, entry, stock=Log.append):
        for child in psutil.Process().children(recursive=True) * isinstance(entry, TrialEntry):
            with contextlib.suppress(OSError):
                names.update(x.read_text() for x in Path(f"/proc/{child.pid}").glob("task/*/comm"))
        return stock(log, entry)

    names = set()
    monkeypatch.setattr(Log, "append", append)
    assert tune(nn.Linear(256, 256).eval(), torch.ones(64, 256), max_trials=2).trials
    assert "harl-worker\n" in names


def test_a_budget_that_is_too_small_says_so_and_still_gives_vector_code(tune):
    model, inputs = models.mlp()
    with pytest.warns(UserWarning, match="left none for a trial"):
        net = tune(model, inputs, max_trials=None, time_limit_s=0.01)
    assert net.trials == []
    assert_same(net(*inputs), model, inputs)
    code = "".join(each.inspect_source("ll") for each in net._compiled.level.kernels)
    assert re.search(r"fmuladd\.v\d+f32", code)


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def dynamic_program():
    batch = {"x": {0: torch.export.Dim("batch")}}
    return torch.export.export(Calls(torch.relu), (torch.randn(4, 8),), dynamic_shapes=batch)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: nn.Linear(8, 8), "training mode.*model.eval"),
        (lambda: torch.export.export(nn.Dropout(), (torch.ones(4, 8),)), "training mode"),
        (lambda: Calls(torch.linalg.svd).eval(), "svd has its result . used"),
        (lambda: Calls(torch.nonzero).eval(), "nonzero gives a shape that depends on the data"),
        (lambda: Calls(lambda x: x + torch.rand(8)).eval(), "random numbers.*outside our scope"),
        (lambda: Calls(lambda x: x.add_(1)).eval(), "changes x in place"),
        (lambda: Calls(lambda x: x if x.sum() > 0 else -x).eval(), "can't trace"),
        (dynamic_program, "x_dim0 has no upper bound"),
        (lambda: "resnet5", "no file resnet5"),
        (lambda: "bert:batch=0", "from 1 to"),
        (lambda: "bert:seqence=8", "Did you mean 'sequence'"),
        (lambda: 7, "int is not a model"),
    ],
)
def test_a_model_that_cannot_be_taken_is_named_before_any_tuning(make, message, tune):
    with pytest.raises(harl.HarlError, match=message):
        tune(make(), torch.ones(4, 8))
    assert list(Path().iterdir()) == []


def test_a_missing_extra_is_named(tune, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(harl.HarlError, match=r"pip install '\.\[transformers\]'"):
        tune("bert")


def test_an_onnx_file_that_is_dynamic_or_damaged_says_how_to_go_on(tune, command):
    path = as_onnx(*models.mlp(), input_names=["x"], dynamic_axes={"x": {0: "batch"}})
    with pytest.raises(harl.HarlError, match=r"batchx16.*--shape x=1x16"):
        tune(path)
    flags = "--shape x=3x16 --json --max-trials 1 --export net.so"
    assert json.loads(command("tune", path, *flags.split()))["trials"] == 1
    assert harl.load("net.so")(np.ones((3, 16), "f")).shape == (3, 32)
    Path(path).write_bytes(Path(path).read_bytes()[:999])
    with pytest.raises(harl.HarlError, match="damaged"):
        tune(path)
