"""Exports on other machines than the one that wrote them."""

import platform
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
import tvm
from torch import nn

import harl
from tests.helpers import ROOT
from tests.models import Function, assert_same

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="x86 code")


def plain_tvm(path):
    return tvm.relax.VirtualMachine(tvm.runtime.load_module(f"./{path}"), tvm.cpu())["main"]


@pytest.mark.skipif(not shutil.which("qemu-x86_64"), reason="needs qemu-user")
def test_one_file_serves_each_level_of_cpu_and_any_glibc_from_2_17(tune):
    """Here the levels have other weights, so that an output shows which one has run."""
    old, new = (Function(lambda x, f: f(x).sin().fmod(0.7), nn.Linear(32, 10)) for _ in range(2))
    rows = torch.randn(3, 32)
    first, second = tune(old, rows, "llvm -mcpu=x86-64-v2"), tune(new, rows, "llvm -mcpu=x86-64-v3")
    for fallbacks, cause in (([second], "or weights"), (["x86-64-v3"], "a list of")):
        with pytest.raises(harl.HarlError, match=cause):
            first.export("bad.so", fallbacks=fallbacks)
    second._fingerprint = first._fingerprint

    for name in ("usual.so", "classifier.so"):
        file = first.export(name, standalone=name != "usual.so", fallbacks=[second])
        assert_same(harl.load(file)(rows), new, [rows])
        assert not re.findall(rb"GLIBC_|__isoc23", file.read_bytes())  # Its trailer's pool too.
    assert_same(plain_tvm("usual.so")(tvm.runtime.tensor(rows.numpy())).numpy(), new, [rows])

    subprocess.run(["cc", ROOT / "tutorials" / "serve.c", "-I.", "./classifier.so"], check=True)
    text = " ".join(map(str, rows.flatten().tolist()))
    for cpu, model in (("Haswell", new), ("Nehalem", old), ("core2duo", None)):
        command = ["qemu-x86_64", "-cpu", cpu, "a.out"]
        done = subprocess.run(command, input=text, text=True, capture_output=True)
        if model is None:
            assert (done.returncode, "its CPU lacks sse4" in done.stderr) == (2, True)
        else:
            assert_same(np.loadtxt(done.stdout.splitlines(), "f"), model, [rows])


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_the_command_exports_an_operator_or_a_network_with_a_fallback(command):
    typed = "tune", "gemm:4x16x8", "--max-trials", "0", "--export", "gemm.so"
    command(*typed, "--standalone", "--fallback", "llvm -mcpu=x86-64")
    a, b = np.ones((4, 8), "f"), np.arange(128, dtype="f").reshape(8, 16)
    np.testing.assert_array_equal(harl.load("gemm.so")(a, b), a @ b)
    assert b"__level01_main" in Path("gemm.so").read_bytes()
    assert "--standalone" in command(*typed, "--fallback", "native", status=1)

    torch.onnx.export(model := nn.Linear(8, 4), (x := torch.ones(2, 8),), "a.onnx", dynamo=False)
    fallback = "--fallback", "llvm -mcpu=x86-64"
    command("tune", "a.onnx", "--max-trials", "0", "--export", "net.so", *fallback)
    assert_same(harl.load("net.so")(x), model, [x])


def test_plain_tvm_gets_the_outputs_and_the_errors_of_the_executor(tune):
    model = Function(lambda at, table: (table(at), at + 1), nn.Embedding(9, 6))
    rows = torch.export.Dim("rows", max=7)
    tune(model, at := torch.randint(9, (3, 2)), dynamic_shapes=(({0: rows},),)).export("net.so")
    main = plain_tvm("net.so")
    found = main(tvm.runtime.tensor(at[:2].numpy()))
    assert_same([each.numpy() for each in found], model, [at[:2]])
    with pytest.raises(IndexError, match="table of 9 rows"):
        main(tvm.runtime.tensor(at.numpy() + 9))
    with pytest.raises(ValueError, match=r"range, 1\.\.7"):
        main(tvm.runtime.tensor(np.zeros((8, 2), np.int64)))
    with pytest.raises(ValueError, match="contiguous"):
        main(torch.zeros(2, 3).long().T)


def test_the_usual_form_takes_more_axes_than_the_header_has(tune):
    net = tune(model := Function(torch.neg), x := torch.randn([2] + [1] * 14 + [3]))
    assert_same(harl.load(net.export("net.so"))(x), model, [x])
    with pytest.raises(harl.HarlError, match="at most 14 axes"):
        net.export("alone.so", standalone=True)
