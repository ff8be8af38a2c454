"""The generator's sketches, from a TVM function to a kernel and back from its stored trace."""

import json
from pathlib import Path

import numpy as np
import pytest
import tvm
from tvm import te, topi
from tvm.s_tir.meta_schedule.testing import te_workload

from harl.core.hardware import Hardware
from harl.core.trial import generated_text
from harl.cost_models.features import Featuriser
from harl.kernels.expr import nodes
from harl.kernels.program import loads_in
from harl.kernels.rewrites import rewritten
from harl.kernels.work import elements, outermost, work
from harl.search_policies.engine.space import Space
from harl.search_policies.sketches.generated import replay
from harl.search_policies.sketches.plans.schedules import kernel_of, space_of, why_not_planned
from harl.search_policies.sketches.plans.stored import StoredPlan
from harl.search_policies.sketches.plans.structures import structures_of
from harl.search_policies.sketches.settings import QUICK
from harl.tir import traces
from harl.tir.operator import operator_of
from harl.tir.reader.functions import program_of
from tests.printing import HOST

HARDWARE = Hardware(2, vector_bytes=32)
FIXTURE = Path(__file__).parents[2] / "fixtures" / "generated_v2.json"


def module(tensors):
    return operator_of(list(tensors), None, "llvm").mod


def output_of(mod, inputs):
    result = mod["main"].params[-1]
    output = tvm.runtime.tensor(np.full([int(n) for n in result.shape], 7, str(result.dtype)))
    tvm.tirx.build(mod, tvm.target.Target(HOST))(*map(tvm.runtime.tensor, inputs), output)
    return output.numpy()


def inputs_of(mod):
    rng, shapes = np.random.default_rng(0), (x.shape for x in mod["main"].params[:-1])
    return [rng.integers(-3, 4, [int(n) for n in each]).astype("float32") for each in shapes]


def product_and_softmax():
    a, b = te.placeholder((37, 19), name="a"), te.placeholder((41, 19), name="b")
    return a, b, topi.nn.softmax(topi.nn.dense(a, b) * 0.125)


def transposed_convolution():
    x, w = te.placeholder((1, 3, 9, 10), name="x"), te.placeholder((3, 5, 3, 3), name="w")
    return x, w, topi.nn.conv2d_transpose_nchw(x, w, (2, 2), 1, "float32", (0, 0))


def resize():
    x = te.placeholder((1, 2, 13, 29), name="x")
    return x, topi.image.resize2d(x, [0.0] * 4, (26, 58), "NCHW", "linear", "half_pixel")


def periodic_colours():
    x = te.placeholder((50, 51, 3), name="x")
    return x, te.compute(x.shape, lambda i, j, c: x[(i + 1) % 50, j, c] - x[i, (j + 49) % 51, c])


def box_filter():
    x, i, j = te.placeholder((21, 40), name="x"), te.reduce_axis((0, 5)), te.reduce_axis((0, 5))
    return x, te.compute((17, 36), lambda y, z: te.sum(x[y + i, z + j], [i, j]))


def three_operands():
    x, w, y = (te.placeholder(shape) for shape in ((17, 8), (5, 8, 9), (17, 9)))
    i, j = te.reduce_axis((0, 8)), te.reduce_axis((0, 9))
    return x, w, y, te.compute((17, 5), lambda b, o: te.sum(x[b, i] * w[o, i, j] * y[b, j], [i, j]))


def steps_of(tensors, *rewrites):
    program = rewritten(program_of(module(tensors)["main"]), rewrites, 2, 32)
    return sum(work(program, each) * elements(program, each) for each in program.stages)


@pytest.mark.parametrize(
    "program", [product_and_softmax, transposed_convolution, resize, periodic_colours, box_filter]
)
def test_the_first_choice_and_a_random_plan_give_the_plain_programs_output(program):
    mod = module(program())
    sketches, inputs = space_of(mod, HARDWARE).sketches(), inputs_of(mod)
    wanted, last = output_of(mod, inputs), sketches[-1].description
    drawn = Space(last).sample(1, np.random.default_rng(0))
    assert np.isfinite(Featuriser(last, HARDWARE)(drawn).prior).all()
    for sketch, row in ((sketches[0], sketches[0].description.starts[0]), (sketches[-1], drawn[0])):
        realised = sketch.realise(np.array(row))
        np.testing.assert_allclose(output_of(realised.candidate.mod, inputs), wanted, 1e-5, 1e-7)
        trace = traces.to_json(realised.candidate.trace)
        assert sketch.recover(trace).tolist() == realised.decisions.tolist()
        assert sketch.realise(realised.decisions).program == realised.program
        assert traces.program_key(replay(mod, trace).mod) == traces.program_key(
            realised.candidate.mod
        )


def test_rewrites_take_fewer_steps():
    assert steps_of(box_filter(), "factor") < 0.55 * steps_of(box_filter())
    assert steps_of(three_operands(), "factor") < 0.75 * steps_of(three_operands())
    dense = 3.7 * 5 * 17 * 19 * 3 * 9  # Each step has two loads, a product and a sum.
    assert steps_of(transposed_convolution()) < 0.65 * dense


def test_a_resize_has_plain_indices_and_a_colour_image_has_two_axes():
    (stage,) = rewritten(program_of(module(resize())["main"]), (), 2, 32).stages
    assert not any(x.op == "cast" for each in stage.loads for x in nodes(each.args[1:]))
    (stage,) = rewritten(program_of(module(periodic_colours())["main"]), (), 2, 32).stages
    assert [each.extent.value for each in stage.axes] == [50, 153]


def test_a_factored_sum_has_the_plain_sums_nans_and_infinities():
    mod = module(three_operands())
    inputs = inputs_of(mod)
    inputs[2][3, 4], inputs[0][5, 1], inputs[0][7] = np.inf, np.nan, 1
    sketch = next(x for x in space_of(mod, HARDWARE).sketches() if "factor" in x.description.name)
    assert len(outermost(sketch.description.problem.structure.program.stages[-1].values)) == 2
    kernel = sketch.realise(np.array(sketch.description.starts[0])).candidate.mod
    np.testing.assert_array_equal(output_of(kernel, inputs), output_of(mod, inputs))


def variance(shape, normalised):
    x, count = te.placeholder(shape, name="x"), int(np.prod(shape[1:]))

    def total(term):
        steps = [te.reduce_axis((0, size)) for size in shape[1:]]
        return te.compute(shape[:1], lambda i: te.sum(term(i, x(i, *steps)), steps))

    mean = total(lambda _, value: value) / count
    squares = total(lambda i, value: (value - mean[i]) * (value - mean[i]))
    if not normalised:
        return x, squares
    return x, te.compute(shape, lambda i, *j: (x(i, *j) - mean[i]) * te.rsqrt(squares[i] / count))


@pytest.mark.parametrize(
    ("shape", "normalised"), [((4, 9001), False), ((4, 3, 50, 61), False), ((4, 2, 5000), True)]
)
def test_a_long_variance_reads_its_row_once_and_is_right_beside_a_large_mean(shape, normalised):
    mod = module(variance(shape, normalised))
    (found, *_) = structures_of(program_of(mod["main"]), HARDWARE, QUICK, [("variance",)])
    readers = [x for x in found.structure.program.stages if outermost(x.values)]
    in_loops = (
        {y.value.name for r in outermost(x.values) for y in loads_in(r.updates)} for x in readers
    )
    assert sum("x" in each for each in in_loops) == 1
    x = np.random.default_rng(0).standard_normal(shape).astype("float32")
    x[1] += 1000
    x[2].flat[7] = np.inf
    actual = output_of(kernel_of(mod, StoredPlan.of(found, HARDWARE)).mod, [x]).reshape(4, -1)
    rows = x.reshape(4, -1).astype("float64")[[0, 1, 3]]
    rows -= rows.mean(1, keepdims=True)
    squares = (rows**2).sum(1, keepdims=True)
    wanted = rows / np.sqrt(squares / rows.shape[1]) if normalised else squares
    np.testing.assert_allclose(actual[[0, 1, 3]], wanted, 1e-5, 1e-3)
    assert np.isnan(actual[2]).all()


def test_a_convolution_as_tvm_spells_it_gets_winograds_form():
    mod = module(te_workload.conv2d_nhwc(1, 14, 14, 32, 32, 3, 1, 1))
    assert any("winograd" in each.description.name for each in space_of(mod, HARDWARE).sketches())


def test_attention_as_a_user_spells_it_gets_the_online_softmax():
    q, k, v = (te.placeholder(shape) for shape in ((20, 8), (300, 8), (5, 300)))
    mod = module([q, k, v, topi.nn.dense(topi.nn.softmax(topi.nn.dense(q, k)), v)])
    stages = rewritten(program_of(mod["main"]), ["online"], 2, 32).stages
    assert sum(each.scan is not None for each in stages) == 1


def test_a_stored_plan_still_gives_a_right_kernel_and_a_damaged_one_is_refused():
    mod, trace = module(product_and_softmax()), json.loads(FIXTURE.read_text())
    inputs, stored = inputs_of(mod), json.loads(generated_text(trace))
    np.testing.assert_allclose(
        output_of(replay(mod, trace).mod, inputs), output_of(mod, inputs), 1e-5
    )
    huge = dict.fromkeys(stored["knobs"], 10**6)
    damages = {"knobs": huge}, {"knobs": {}}, {"styles": [{"vector": 9}] * len(stored["styles"])}
    for damage in (*damages, {"styles": []}, {"rewrites": ["none"]}):
        trace[0][1][1][1] = f'"{json.dumps(stored | damage)}"'
        with pytest.raises(traces.TraceError):
            replay(mod, trace)


def test_a_program_that_the_generator_cannot_say_has_a_reason():
    x = te.placeholder((8, 8), name="x")
    rows = te.placeholder((4,), "int32", "rows")
    picks = te.compute((4,), lambda i: te.sum(rows[i], te.reduce_axis((0, 2))), "picks")
    assert "index" in why_not_planned(module([x, rows, te.compute((4,), lambda i: x[picks[i], 0])]))
    assert why_not_planned(module(box_filter())) is None
