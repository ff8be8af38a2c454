import re

import numpy as np
import pytest
import tvm
from tvm import tirx

from harl.build.compiler import BuildJob, Compiler
from harl.kernels.expr import Buffer, Var, index
from harl.kernels.program import Program
from harl.targets.device import DeviceSpec
from harl.tir.dispatch import dispatching
from harl.tir.entry_checks import with_entry_checks
from harl.tir.printer import printed
from harl.tir.variables import in_cell
from tests import nests
from tests.printing import HOST, call, function_of, run, signature_of

AVX512 = {"kind": "llvm", "mtriple": "x86_64-linux-gnu", "mcpu": "skylake-avx512"}
ARM = {"kind": "llvm", "mtriple": "aarch64-linux-gnu", "mattr": ["+neon"]}


def assembly(nest, arrays, target):
    mod = printed(nest, function_of(nest, arrays))
    return tirx.build(mod, tvm.target.Target(target)).inspect_source("asm")


def built_by_a_worker(mod, path):
    device = DeviceSpec(tvm.target.Target(HOST | {"num-cores": 3}))
    _, workspace = Compiler().build(BuildJob.of(mod, device, path))
    return tvm.runtime.load_module(str(path)), workspace


def test_each_operation_keeps_its_meaning():
    nests.suite().check(call)


def test_a_worker_skips_only_passes_that_are_needless(tmp_path):
    cases = nests.cases((nests.accesses, "float32", 4), (nests.booleans, "bool", 4))
    cases.check(lambda *args: call(*args, lambda m: built_by_a_worker(m, tmp_path / "k.so")[0]))


def test_a_kernel_survives_its_script():
    def reparsed(mod):
        return tirx.build(tvm.script.from_source(mod.script()), tvm.target.Target(HOST))

    cases = nests.cases((nests.floats, "float32", 4), (nests.integers, "int32", 1))
    cases.check(lambda *args: call(*args, reparsed))


def test_a_register_tile_is_right_at_a_masked_edge():
    random = np.random.default_rng(0)
    a, b = (random.integers(-4, 5, shape).astype("float32") for shape in [(4, 8), (8, 21)])
    nest = nests.gemm(4, 21, 8, rows=2, vectors=2, lanes=4, unroll=2)
    assert np.array_equal(call(nest, [a, b, np.zeros((4, 21), "float32")])[2], a @ b)


@pytest.mark.parametrize(("target", "lanes", "fma"), [(AVX512, 16, "vfmadd"), (ARM, 4, "fmla")])
def test_a_register_tile_stays_in_registers(target, lanes, fma):
    nest = nests.gemm(12, 150, 256, lanes=lanes, unroll=1)
    text = assembly(nest, [np.empty(shape) for shape in [(12, 256), (256, 150), (12, 150)]], target)
    loops = [block for block in re.split(r"\n\.LBB|\n\t(?:j|b\.)\w+", text) if fma in block]
    assert loops
    assert not any(re.search(r"\(%rsp|\[sp", block) for block in loops)


def test_ldexp_is_one_instruction_of_avx512():
    w, x = nests.Cases(), np.linspace(-3, 3, 64, dtype="float32")
    values, powers = w.given(x), w.given(np.arange(-32, 32, dtype="float32"))
    for lanes in (1, 2, 4, 8, 16, 32):
        for step in w.loop(w.SIZE // lanes):
            place = w.op("mul", step, lanes)
            scaled = w.op("ldexp", w.load(values, lanes, place), w.load(powers, lanes, place))
            w.expect("ldexp", scaled, np.ldexp(x, np.arange(-32, 32)), place)
    if tvm.target.codegen.target_has_features("avx512vl", tvm.target.Target(HOST)):
        w.check(call)
    nest = nests.Nest([*w.inputs, w.outputs["float32"][0]], {}, w.body)
    assert "vscalefps" in assembly(nest, [x, x, np.empty((6, 64))], AVX512)


def test_symbolic_sizes_are_bound_counted_and_dispatched_on(tmp_path):
    n = Var("n", bounds=(1, 99))
    program = Program(tuple(Buffer(name, "float32", (n, index(300))) for name in "AB"), (), {n: 5})
    nest, func = nests.reversed_rows(), signature_of(program)
    a = np.arange(7 * 300, dtype="float32").reshape(7, 300)
    assert np.array_equal(run(nest, program, {"A": a}, {"n": 7})["B"], a[::-1])

    variants = [printed(nest, in_cell(func, {"n": ends})) for ends in [(1, 4), (5, 10)]]
    assert built_by_a_worker(variants[1], tmp_path / "k.so")[1] == (10 + 3) * 300 * 4

    mod = tvm.IRModule({"main": dispatching([each["main"] for each in variants], {"n": (1, 99)})})
    checked = with_entry_checks(mod, tvm.IRModule({"main": func}), on_gpu=False)
    kernel = tirx.build(checked, tvm.target.Target(HOST))
    for rows in (3, 7):
        kernel(tvm.runtime.tensor(a[:rows]), b := tvm.runtime.tensor(a[:rows]))
        assert np.array_equal(b.numpy(), a[:rows][::-1])
