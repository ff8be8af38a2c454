"""Our own sketches: that they are right, where they apply, and where they step aside."""

import re
import subprocess
import sys

import numpy as np
import pytest
import tvm
from hypothesis import given, settings
from hypothesis import strategies as st
from tvm import te
from tvm.s_tir import meta_schedule as ms

import harl
from harl.search_policies.engine.space import Space
from harl.search_policies.meta_schedule.spaces import sketches_of, stock_contexts
from harl.search_policies.sketches.cpu.catalogue import our_spaces, rules_for
from harl.targets.hardware import config_of, hardware_of
from harl.tir.operator import operator_of
from harl.tir.traces import program_key, replay, to_json
from tests.helpers import call, random_inputs, this_machine

AVX2 = tvm.target.Target({"kind": "llvm", "mcpu": "haswell", "num-cores": 2})
AVX512 = tvm.target.Target({"kind": "llvm", "mcpu": "skylake-avx512", "num-cores": 2})
RUNS_AVX2 = "avx2" in tvm.target.codegen.llvm_get_cpu_features(this_machine())
TARGETS = [this_machine(), *[AVX2] * RUNS_AVX2]
GUARD = 4096


def ours(mod, target):
    hardware = hardware_of(target)
    return sketches_of(stock_contexts(mod, target)[0], our_spaces(mod, hardware), hardware)


def kinds(workload, target=AVX2):
    names = [s.description.name for s in ours(operator_of(workload).mod, target)]
    return {kind for name in names for kind in re.findall(r"([a-z]+)\(", name)}


def drawn(sketch, seed):
    row = Space(sketch.description).sample(1, np.random.default_rng(seed))[0]
    return sketch.realise(row).candidate


def assert_right(mod, scheduled, target, inputs=None):
    """Also that nothing is written around the output."""
    func = mod["main"]
    inputs = inputs or random_inputs(func)
    expected = call(tvm.tirx.build(mod, target=target), func, inputs)
    memory = np.full(expected.size + 2 * GUARD + 64, 77, expected.dtype)
    around = memory[-memory.ctypes.data % 64 // memory.itemsize :]
    output = tvm.runtime.from_dlpack(around[GUARD:][: expected.size].reshape(expected.shape))
    tvm.tirx.build(scheduled, target=target)["main"](*map(tvm.runtime.tensor, inputs), output)
    scale = abs(expected[np.isfinite(expected)]).max(initial=0)
    np.testing.assert_allclose(output.numpy(), expected, rtol=1e-4, atol=1e-5 * scale)
    assert (around[:GUARD] == 77).all()
    assert (around[GUARD + expected.size :] == 77).all()


def contraction(m, n, k, reduce=te.sum, combine=lambda a, b: a * b, dtype="float32", tail=None):
    a, b = te.placeholder((m, k), dtype, "a"), te.placeholder((k, n), dtype, "b")
    r = te.reduce_axis((0, k), "r")
    out = te.compute((m, n), lambda i, j: reduce(combine(a[i, r], b[r, j]), axis=r), "out")
    return [a, b, te.compute((m, n), lambda i, j: tail(out, i, j), "tail") if tail else out]


size, channels, image = st.integers(1, 70), st.integers(1, 40), st.integers(5, 15)
window = st.builds(",kernel={},stride={},batch={}".format, *[st.integers(1, n) for n in (3, 2, 2)])
WORKLOADS = {
    "gemm": st.builds("gemm:{}x{}x{}".format, size, st.integers(2, 150), st.integers(2, 70)),
    "dense": st.builds("dense:{}x{}x{}".format, size, size, st.sampled_from([7, 48, 64, 100])),
    "batch": st.builds("batch_matmul:{}x{}x{}x9".format, st.integers(1, 3), size, size),
    "conv": st.builds("conv2d:{}x{}x3x{}{}".format, image, image, channels, window),
    "depthwise": st.builds("depthwise_conv2d:{}x{}x48{}".format, image, image, window),
    "transposed": st.builds("conv2d_transpose:{}x{}x3x16{}".format, image, image, window),
    "rows": st.builds(
        "{}:{}x{}".format,
        st.sampled_from(["softmax", "layer_norm"]),
        size,
        st.sampled_from([24, 100, 256]),
    ),
}


@pytest.mark.parametrize("family", WORKLOADS)
@settings(max_examples=5)
@given(target=st.sampled_from(TARGETS), data=st.data(), seed=st.integers(0, 999))
@pytest.mark.slow(after=2)
def test_random_sizes_and_decisions_match_the_reference(family, target, data, seed):
    mod = operator_of(data.draw(WORKLOADS[family])).mod
    before = program_key(mod)
    if spaces := [rule() for rule in rules_for(mod, hardware_of(target))]:
        context, space = stock_contexts(mod, target)[0], spaces[seed % len(spaces)]
        (sketch,) = sketches_of(context, [space], hardware_of(target))
        assert sketch.description.stages
        assert_right(mod, drawn(sketch, seed).mod, target)
    assert program_key(mod) == before


@pytest.mark.parametrize("workload", ["gemm:29x37x1024", "dense:31x70x2048", "conv2d:7x7x128x35"])
@pytest.mark.slow(after=1)
def test_each_kind_of_sketch_is_right_and_is_recovered_from_its_trace(workload):
    mod, target = operator_of(workload).mod, TARGETS[-1]
    sketches = ours(mod, target)
    for sketch in {re.sub(r"\d+[:x@]", "", s.description.name): s for s in sketches}.values():
        candidate = drawn(sketch, 0)
        stored = to_json(candidate.trace)
        assert [each for each in sketches if each.recover(stored) is not None] == [sketch]
        assert_right(mod, replay(mod, stored).mod, target)


@pytest.mark.parametrize(("workload", "cores"), [("gemm:113x48x64", 2), ("conv2d:13x13x8x37", 5)])
def test_rows_that_the_cores_do_not_divide_are_shared_unevenly(workload, cores):
    target = tvm.target.Target({**config_of(TARGETS[-1]), "num-cores": cores})
    mod = operator_of(workload).mod
    shared = [sketch for sketch in ours(mod, target) if "shared" in sketch.description.name]
    assert shared
    for sketch in shared[:: len(shared) - 1 or 1]:
        assert_right(mod, drawn(sketch, 0).mod, target)


def test_with_64_bit_indices_tiles_that_divide_the_rows_come_first():
    def height(dtype):
        rows, terms, columns = (tvm.tirx.IntImm(dtype, size) for size in (128, 256, 768))
        a, b = te.placeholder((rows, terms), name="a"), te.placeholder((terms, columns), name="b")
        k = te.reduce_axis((0, terms), "k")
        c = te.compute((rows, columns), lambda i, j: te.sum(a[i, k] * b[k, j], axis=k))
        first = ours(operator_of([a, b, c]).mod, AVX512)[0]
        return int(re.search(r"\((\d+)x", first.description.name)[1])

    assert 128 % height("int64") == 0 != 128 % height("int32")


def test_the_sketches_follow_from_the_indexing():
    assert kinds("gemm:200x256x2048") >= {"packed", "prepacked", "blocked"}
    assert kinds("depthwise_conv2d:12x12x32") == {"direct"}
    assert "direct" in kinds("conv2d_transpose:6x6x16x32")
    assert kinds("dense:1x64x256") == kinds("softmax:9x64") == {"lanewise"}
    assert "packed" in kinds(contraction(40, 41, 42, te.max, lambda a, b: a + b))


def gathered():
    a, b = te.placeholder((20, 24), name="a"), te.placeholder((24, 32), name="b")
    rows, r = te.placeholder((20,), "int32", "rows"), te.reduce_axis((0, 24), "r")
    return [a, b, rows, te.compute((20, 32), lambda i, j: te.sum(a[rows[i], r] * b[r, j], axis=r))]


@pytest.mark.parametrize(
    "workload",
    [
        gathered(),
        contraction(20, 33, 24, combine=lambda a, b: a // b, dtype="int32"),
        "gemm:20x32x24,dtype=int8",
        "gemm:20x32x1",
        "softmax:8x101",
    ],
    ids=["gathered", "division", "mixed dtypes", "an extent of 1", "prime rows"],
)
def test_they_step_aside(workload):
    assert kinds(workload) == set()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"dtype": "int32"},
        {"reduce": te.max, "combine": lambda a, b: -te.abs(a) - te.abs(b)},
        {"tail": lambda out, i, j: te.if_then_else(j <= i - 9, out[i, j], -1.0)},
        {"tail": lambda out, i, j: out[22 - i, j] + out[i, j]},
    ],
    ids=["nan and infinity", "integers", "max", "a mask", "no element-wise epilogue"],
)
@pytest.mark.slow(after=2)
def test_padding_changes_no_result(options):
    mod, target = operator_of(contraction(23, 37, 11, **options)).mod, TARGETS[-1]
    inputs = random_inputs(mod["main"])
    if not options:
        inputs[0][3, 2], inputs[0][22, 10], inputs[1][4, 36] = np.nan, np.inf, -np.inf
    sketches = [s for s in ours(mod, target) if "packed" in s.description.name][:2]
    assert sketches
    for sketch in sketches:
        assert_right(mod, drawn(sketch, 1).mod, target, inputs)


def both_outputs():
    a, w = te.placeholder((32, 64), name="a"), te.placeholder((48, 64), name="w")
    r = te.reduce_axis((0, 64), "r")
    out = te.compute((32, 48), lambda i, j: te.sum(a[i, r] * w[j, r], axis=r), "out")
    return [a, w, out, te.compute(out.shape, lambda i, j: out[i, j] * 2.0, "twice")]


def gram():
    a, r = te.placeholder((32, 16), name="a"), te.reduce_axis((0, 16), "r")
    return [a, te.compute((32, 32), lambda i, j: te.sum(a[i, r] * a[j, r], axis=r), "gram")]


def corner():
    a, b = te.placeholder((30, 30), name="a"), te.placeholder((30, 45), name="b")
    r = te.reduce_axis((0, 20), "r")
    return [a, b, te.compute((25, 32), lambda i, j: te.sum(a[i, r] * b[r, j], axis=r), "corner")]


@pytest.mark.parametrize(
    "tensors",
    [
        both_outputs(),
        gram(),
        corner(),
        contraction(*(tvm.tirx.IntImm("int64", n) for n in (23, 37, 11))),
        contraction(23, 37, 11, tail=lambda c, i, j: te.if_then_else(c[i, j] > 0, c[i, j], 0.1)),
    ],
    ids=["sums that are an output", "one buffer twice", "slices", "64-bit indices", "a leak"],
)
def test_a_users_own_contraction_keeps_its_arguments_and_its_answer(tensors):
    mod, target = operator_of(tensors).mod, TARGETS[-1]
    sketches = ours(mod, target)
    assert sketches
    for sketch in sketches[::3]:
        assert_right(mod, drawn(sketch, 2).mod, target)


def test_weights_that_tvm_may_lay_out_anew_give_the_same_answer():
    func, target = operator_of("dense:23x37x16").mod["main"], TARGETS[-1]
    mod = tvm.IRModule({"main": func.with_attr("layout_free_buffers", [1])})
    context = ms.TuneContext(mod, target=target, space_generator=harl.HarlSpace())
    sketches = sketches_of(context, context.generate_design_space(), hardware_of(target))
    packed = [sketch for sketch in sketches if "packed" in sketch.description.name]
    realised = [s.realise(Space(s.description).everything()[0]) for s in packed]
    assert any(realised)
    for each in filter(None, realised):
        assert_right(mod, each.candidate.mod, target)


@pytest.mark.parametrize("target", [AVX2, AVX512], ids=["avx2", "avx512"])
def test_the_hot_loop_of_a_prime_gemm_has_only_whole_vectors_and_no_spill(target):
    mod = operator_of("gemm:211x223x227").mod
    assembly = tvm.tirx.build(drawn(ours(mod, target)[0], 0).mod, target).inspect_source("asm")
    blocks = re.split(r"\n\.LBB|\n\tj[a-z]+\t", assembly)
    hot = max(blocks, key=lambda block: block.count("vfmadd"))
    assert len(re.findall(r"vfmadd\d+ps.*%[yz]mm", hot)) == hot.count("vfmadd") >= 10
    assert not re.search(r"mm\d+, .*\(%r[sb]p\)|call", hot)


def test_a_serial_candidate_leaves_the_users_program_as_it_was():
    """With only the root annotated, TVM would vectorise the original's loops in place."""
    mod, target = operator_of("softmax:6x16").mod, this_machine()
    before, (context,) = program_key(mod), stock_contexts(mod, target)
    for sketch in sketches_of(context, context.generate_design_space(), hardware_of(target)):
        for row in Space(sketch.description).everything()[:4]:
            if realised := sketch.realise(row):
                replay(mod, to_json(realised.candidate.trace))
    assert program_key(mod) == before


PLAIN_TVM = """
import sys
sys.modules['torch'] = None
import numpy as np, tvm
from tvm.s_tir import meta_schedule as ms
records = ms.database.JSONDatabase(work_dir=sys.argv[1]).get_all_tuning_records()
ours = [record for record in records if "harl.sketch" in str(record.trace)]
a, b = np.random.rand(37, 43).astype("f"), np.random.rand(43, 41).astype("f")
for record in ours[:2]:
    tensors = [tvm.runtime.tensor(x) for x in (a, b, np.zeros((37, 41), "f"))]
    tvm.tirx.build(record.as_measure_candidate().sch.mod, target=record.target)["main"](*tensors)
    np.testing.assert_allclose(tensors[2].numpy(), a @ b, rtol=1e-4)
assert ours and "harl" not in sys.modules
"""


def test_harl_space_tunes_in_metaschedule_and_its_records_replay_without_harl(
    tmp_path, shared_server
):
    mod = operator_of("gemm:37x41x43").workload
    quick = {"builder": harl.HarlBuilder(), "runner": harl.HarlRunner(), "cost_model": "random"}
    options = {"space": harl.HarlSpace(), "strategy": harl.HarlSearch(), **quick}
    ms.tune_tir(mod, this_machine(), str(tmp_path), 3, **options)
    subprocess.run([sys.executable, "-c", PLAIN_TVM, str(tmp_path)], check=True)


def test_harl_space_has_tvms_sketches_too_and_serves_tvms_search():
    mod = operator_of("dense:37x41x43").workload
    wider, stock = (
        ms.TuneContext(mod, target=AVX2, space_generator=space, search_strategy="replay-trace")
        for space in (harl.HarlSpace(), ms.space_generator.PostOrderApply())
    )
    labels = ["harl.sketch" in str(space.trace) for space in wider.generate_design_space()]
    assert labels.count(False) == len(stock.generate_design_space()) < len(labels)
    wider.pre_tuning(16, 16)
    assert any("harl.sketch" in str(c.sch.trace) for c in wider.generate_measure_candidates())
