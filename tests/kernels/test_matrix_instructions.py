"""Each instruction for sums of products, in an operator's kernels and in a network's.

The sums are of small integers, so every form must give the plain program's very result.
"""

import functools
from pathlib import Path

import numpy as np
import pytest
import torch
import tvm

from harl.build import lowering
from harl.build.compiler import link
from harl.build.pass_context import Passes
from harl.core.dtypes import numpy_dtype
from harl.driver.apply_best import iterations_of
from harl.graph.importers.dispatch import model_of
from harl.graph.program import lower
from harl.measure.arguments import arguments_of
from harl.measure.check import Precision
from harl.measure.probes import Inputs, Probe
from harl.runtime.cpu import missing_instructions
from harl.search_policies.engine.space import Space
from harl.search_policies.sketches.generated import generated_sketches, replay
from harl.search_policies.sketches.plans.schedules import first_choice
from harl.search_policies.sketches.settings import QUICK
from harl.targets.hardware import hardware_of
from harl.tir.operator import operator_of
from harl.tir.traces import to_json
from tests import foreign
from tests.graph.support import node, onnx_model
from tests.helpers import this_machine


def target(**fields):
    return tvm.target.Target({"kind": "llvm", "num-cores": 2, **fields})


def arm(cpu):
    return target(mtriple=foreign.TRIPLE, mcpu=cpu, mattr=["-sve"])


def work(name, hardware):
    """A named operator, or the heaviest subgraph of a layer with constant weights."""
    if ":" in name:
        return operator_of(name).mod
    torch.manual_seed(0)
    model = torch.nn.Conv2d(64, 40, 3, padding=1).eval().bfloat16()
    inputs = [torch.zeros(1, 64, 5, 19).bfloat16()]
    if name == "one row":
        model, inputs = torch.nn.Linear(64, 40).eval().bfloat16(), [torch.zeros(1, 64).bfloat16()]
    if name == "float16":
        model, inputs = torch.nn.Linear(64, 40).eval().half(), [torch.zeros(9, 64).half()]
    if name == "uint8":
        weights = np.random.default_rng(0).integers(-128, 128, (40, 64, 3, 3), np.int8)
        inputs, layer = (
            {"x": np.zeros((1, 64, 5, 19), name)},
            node("ConvInteger", "x w", pads=[1] * 4),
        )
        model = onnx_model([layer], inputs, {"w": weights})
    subgraphs = lower(model_of(model, inputs).graph, hardware).subgraphs
    func = max(subgraphs, key=iterations_of).func
    return tvm.IRModule({"main": func.with_attr("global_symbol", "main")})


def kernels(mod, hardware, count):
    """The first choice, and some with random knobs."""
    yield first_choice(mod, hardware, QUICK).mod
    rng, sketches = np.random.default_rng(0), generated_sketches(mod, hardware, 0) if count else []
    for sketch in (sketches * count)[:count]:
        made = sketch.realise(Space(sketch.description).sample(1, rng)[0]).candidate
        yield replay(mod, to_json(made.trace)).mod


def data_for(mod):
    """With the plain program's result. Bytes take all their values."""
    arguments, rng = arguments_of(mod), np.random.default_rng(0)
    arrays = Inputs(arguments, Precision("float32", 600)).of(Probe())
    for number, each in enumerate(arguments[:-1]):
        if "int" in each.dtype and not each.pairs:
            own = np.frombuffer(rng.bytes(each.bytes), numpy_dtype(each.dtype))
            arrays[number] = own.reshape(each.shape)
    tensors = list(map(tvm.runtime.tensor, arrays))
    tvm.tirx.build(mod, this_machine())(*tensors)
    return arrays, tensors[-1].numpy()


def check(name, device, command, linker, count):
    """It gives the first choice's assembly, and what its run has printed."""
    mod, found = work(name, hardware := hardware_of(device)), []
    arrays, expected = data_for(mod)
    for kernel in kernels(mod, hardware, count):
        built = lowering.built(kernel, device, Passes.current())
        built.write_to_file("kernel.o")
        link([Path("kernel.o")], Path("kernel.so"), linker)
        actual, printed = foreign.called([*command, "./kernel.so"], arrays)
        assert actual.tobytes() == expected.tobytes()
        found = found or [built.inspect_source("asm"), printed]
    return found


@pytest.fixture
def count(request):
    return 6 * request.config.getoption("--slow")


@foreign.needs_arm
@pytest.mark.parametrize(
    ("cpu", "name", "instruction"),
    [
        ("neoverse-v1", "uint8", "smmla"),
        ("neoverse-v1", "gemm:13x37x44,dtype=int8", "smmla"),
        ("neoverse-v1", "bfloat16", "bfmmla"),
        ("neoverse-v1", "gemm:13x37x46,dtype=bfloat16", "bfmmla"),
        ("neoverse-v1", "one row", "bfdot"),
        ("neoverse-v1", "float16", "fmlal"),
        ("neoverse-n1", "uint8", "sdot"),
    ],
)
def test_arms_instructions_are_used_and_right(cpu, name, instruction, count):
    assembly, _ = check(name, arm(cpu), foreign.on_arm(), f"{foreign.TRIPLE}-gcc", count)
    assert f"\t{instruction}\t" in assembly


def needs(device):
    lacking = missing_instructions(device)
    return pytest.mark.skipif(bool(lacking), reason=f"this CPU lacks {lacking}")


NAMES = "uint8", "bfloat16", "gemm:37x70x128,dtype=int8", "gemm:37x70x96,dtype=bfloat16"
COOPER_LAKE = functools.partial(target, mcpu="cooperlake")
AMX = COOPER_LAKE(mattr=["+amx-tile", "+amx-int8", "+amx-bf16"])


@needs(COOPER_LAKE())
@pytest.mark.parametrize("name", NAMES[1::2])
def test_avx512_multiplies_pairs_of_bfloat16(name, count):
    assert "vdpbf16ps" in check(name, COOPER_LAKE(), foreign.with_amx(), None, count)[0]


@needs(COOPER_LAKE())
@pytest.mark.skipif(not missing_instructions(AMX), reason="this CPU would run some of it itself")
@pytest.mark.parametrize("name", NAMES)
def test_amx_is_used_and_right_in_an_emulation(name, count):
    assert int(check(name, AMX, foreign.with_amx(), None, count)[1]) > 0


@needs(COOPER_LAKE())
def test_where_linux_refuses_amx_the_same_kernel_uses_vectors(monkeypatch):
    monkeypatch.setenv("REFUSE_AMX", "1")
    assembly, products = check("uint8", AMX, foreign.with_amx(), None, 0)
    assert ("tdpbusd" in assembly, products) == (True, "0")
