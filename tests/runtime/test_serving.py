"""Both forms of export, as a service uses them."""

import pickle
import platform
import shutil
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from onnx.reference import ReferenceEvaluator
from torch import nn
from tvm.script import tirx as T

import harl
from harl.core import hardware
from harl.runtime.library import machine_of
from tests import helpers
from tests.helpers import FIXTURES, ROOT, WITHOUT_TORCH
from tests.models import Function, assert_same
from tests.runtime.guest import X

on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="x86 code")
QUANTISED = """<ir_version: 9, opset_import: ["": 19]> g (float[3, 32] x) => (float[3, 10] y) {
    q, scale, zero = DynamicQuantizeLinear(x)
    sums = MatMulInteger(q, w, zero)
    wide = Cast<to = 1>(sums)
    y = Mul(wide, scale)
}"""


def test_each_form_is_a_good_guest_and_a_damaged_one_is_refused(tune, capfd):
    model = nn.Sequential(nn.Linear(96, 700), nn.LayerNorm(700)).eval()
    net = tune(model, x := torch.from_numpy(X))
    assert_same(pickle.loads(pickle.dumps(net))(x), model, [x])
    clean = {name: value for name, value in WITHOUT_TORCH.items() if not name.startswith("TVM_")}
    for name in ("usual.so", "alone.so"):
        content = net.export(name, standalone=name == "alone.so").read_bytes()
        assert not capfd.readouterr().err
        command = [sys.executable, Path(__file__).with_name("guest.py"), name]
        subprocess.run(command, env=clean, check=True, timeout=100)
        np.testing.assert_array_equal(np.load("output.npy"), net(X))

        half, flipped = len(content) // 2, bytearray(content)
        flipped[half] ^= 1
        for damaged in (content[:half], content[:half].ljust(len(content), b"\0"), flipped, b""):
            Path("damaged.so").write_bytes(damaged)
            with pytest.raises(harl.HarlError, match=r"damaged\.so .* is damaged"):
                harl.load("damaged.so")
    with pytest.raises(harl.HarlError, match="number of threads"):
        harl.load("alone.so", threads=0)


def test_a_standalone_network_gives_all_that_the_tuned_one_does(tune):
    def function(x, at, table):
        doubled = x * 2
        return (
            table(at).sum(1) + x[:, :1],
            doubled,
            doubled.flatten(),
            x,
            table.weight.detach(),
            x > 0,
        )

    model, rows = Function(function, nn.Embedding(9, 6)), torch.export.Dim("rows", max=7)
    inputs = [torch.randn(3, 5), torch.randint(9, (3, 2))]
    net = tune(model, tuple(inputs), dynamic_shapes=(({0: rows}, {0: rows}),))
    alone = harl.load(net.export("my net.so", standalone=True))
    assert "int harl_my_net_run(" in Path("my net.h").read_text()
    for count in (7, 1, 4):
        inputs = [torch.randn(count * 5 + 1)[1:].view(count, 5), torch.randint(9, (2, count)).T]
        assert_same(list(alone(*inputs))[:-1], lambda *x: model(*x)[:-1], inputs)
        assert alone(*inputs)[-1].equal(inputs[0] > 0)
    with pytest.raises(harl.HarlError, match="table of 9 rows"):
        alone(inputs[0], inputs[1] + 9)
    with pytest.raises(harl.HarlError, match=r"rows=1\.\.7"):
        alone(torch.ones(8, 5), torch.ones(8, 2).long())

    flat = tune(Function(torch.flatten), inputs[0])
    for standalone in (False, True):
        loaded = harl.load(flat.export("no kernel.so", standalone=standalone))
        assert loaded(inputs[0]).equal(inputs[0].flatten())


@T.prim_func(s_tir=True)
def add_into(A: T.Buffer((8, 16), "float32"), B: T.Buffer((8, 16), "float32")):
    for i, j in T.grid(8, 16):
        with T.sblock("B"):
            vi, vj = T.axis.remap("SS", [i, j])
            B[vi, vj] = B[vi, vj] + A[vi, vj]


def test_an_operator_stands_alone_too(command):
    command("tune", "gemm:1..3x16x8", "--max-trials", "0", "--export", "gemm.so", "--standalone")
    a, b = np.ones((2, 8), "f"), np.arange(128, dtype="f").reshape(8, 16)
    np.testing.assert_array_equal(harl.load("gemm.so")(a, b), a @ b)
    assert "--export" in command("tune", "gemm:4x4x4", "--standalone", status=1)

    kernel = harl.load(helpers.tune(add_into, max_trials=1).export("add.so", standalone=True))
    a, b = b, np.ones((8, 16), "f")
    assert (kernel(a, b) == a + 1).all()
    assert (b == 1).all()


@on_x86
@pytest.mark.parametrize(
    ("machine", "target", "instruction", "cpus"),
    [
        ("aarch64", "-mtriple=aarch64-linux-gnu -mcpu=cortex-a76", "sdot", ["max", "cortex-a53"]),
        ("x86_64", "-mcpu=haswell", "pmaddwd", ["max", "Nehalem"]),
    ],
)
def test_a_c_program_under_qemu_is_right_or_is_told_why_not(
    machine, target, instruction, cpus, tune
):
    compiler, qemu = (
        f"{machine}-linux-gnu-gcc",
        [f"qemu-{machine}", "-L", f"/usr/{machine}-linux-gnu"],
    )
    if not (shutil.which(compiler) and shutil.which(qemu[0])):
        pytest.skip(f"needs {qemu[0]} and {compiler}")
    model, rows = onnx.parser.parse_model(QUANTISED), torch.randn(3, 32)
    weights = np.random.default_rng(0).integers(-128, 128, (32, 10), np.int8)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "No device here")
        net = tune(model, rows, f"llvm {target} -num-cores=2")
    assert instruction in "".join(x.inspect_source("s") for x in net._compiled.level.kernels)
    assert machine_of(net.export("usual.so").read_bytes()) == machine
    net.export("classifier.so", standalone=True)
    source = ROOT / "tutorials" / "serve.c"
    subprocess.run([compiler, "-Wall", "-Werror", source, "-I.", "./classifier.so"], check=True)

    def served(cpu, numbers):
        text = " ".join(map(str, numbers.flatten().tolist()))
        return subprocess.run(
            [*qemu, "-cpu", cpu, "a.out"], input=text, text=True, capture_output=True
        )

    (expected,) = ReferenceEvaluator(model).run(None, {"x": rows.numpy()})
    actual = np.loadtxt(served(cpus[0], rows).stdout.splitlines(), "f")
    np.testing.assert_allclose(actual, expected, rtol=1e-6)
    short, old = served(cpus[0], rows[:2]), served(cpus[1], rows)
    assert (short.returncode, old.returncode) == (1, 2)
    assert "has 2 elements on axis 0. Give 3." in short.stderr
    assert "its CPU lacks" in old.stderr
    if machine == "aarch64":
        with pytest.raises(harl.HarlError, match="is for aarch64"):
            harl.load("classifier.so")


@on_x86
def test_a_standalone_export_of_version_1_runs():
    """It doubles a vector of 4, and adds 1."""
    assert harl.load(FIXTURES / "standalone_v1.so")(np.arange(4, dtype="f")).tolist() == [
        1,
        3,
        5,
        7,
    ]


@pytest.mark.parametrize(
    ("line", "files"),
    [
        (
            "0::/a/b",
            {"a/cpu.max": "150000 100000", "a/b/cpu.max": "max 100000", "a/b/memory.max": "5000"},
        ),
        (
            "3:cpu,memory:/a",
            {
                "cpu/a/cpu.cfs_quota_us": "50000",
                "cpu/a/cpu.cfs_period_us": "100000",
                "memory/a/memory.limit_in_bytes": "5000",
            },
        ),
    ],
)
def test_the_limits_are_those_of_the_processs_own_control_group(line, files, monkeypatch):
    for name, text in {"cgroup": line, **files}.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    monkeypatch.setattr(hardware, "_PROCESS", Path())
    monkeypatch.setattr(hardware, "_GROUPS", Path())
    assert (hardware.usable_cores(), hardware.free_bytes()) == (1, 5000)


def test_a_limit_on_addresses_counts_and_so_do_the_allowed_cpus_caches(monkeypatch):
    monkeypatch.setattr(hardware.resource, "getrlimit", lambda _: (2**20, 2**20))
    assert hardware.free_bytes() == 0
    for cpu, size in ((90, "2048K"), (91, "1024K")):
        (folder := Path(f"cpu{cpu}/cache/index2")).mkdir(parents=True)
        (folder / "size").write_text(size), (folder / "level").write_text("2")
    monkeypatch.setattr(hardware, "_CPUS", Path())
    monkeypatch.setattr(hardware, "allowed_cpus", lambda: {91})
    assert hardware.cpu([], 1, local=True).cache_bytes[1] == 2**20
