"""Operators and networks that are tuned once for ranges of sizes."""

import json
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
import tvm
from onnx import TensorProto, helper
from torch import nn
from torch.export import Dim
from torch.nn import functional as F
from tvm import te

import harl
from harl.report.settings import REPORT
from harl.sizes.settings import RANGES
from tests import helpers
from tests.graph.support import floats, node, onnx_model
from tests.helpers import FIXTURES, log_entries
from tests.models import Function, assert_same

pytestmark = pytest.mark.usefixtures("shared_server")


@pytest.fixture(autouse=True)
def _briefly(override):
    override(RANGES, operator_cells=2, product_cells=2)
    override(REPORT, sweep_sizes=2, sweep_rounds=1, turn_s=0, pause_s=0)


def multiplied(kernel, rows):
    a, b = floats(rows, 8), floats(8, 16)
    tensors = [tvm.runtime.tensor(each) for each in (a, b, floats(rows, 16))]
    kernel(*tensors)
    np.testing.assert_allclose(tensors[-1].numpy(), a @ b, atol=1e-5)


@pytest.mark.slow
def test_the_command_tunes_a_range_into_one_file_and_plots_it_beside_the_library(command):
    tuning = "tune", "gemm:1x16x8", "--range", "m=1..20", "--work-dir", "work"
    fields = json.loads(
        command(*tuning, "--max-trials", "2", "--export", "k.so", "--compare", "--json")
    )
    assert [each["ranges"] for each in fields["variants"]] == [{"m": [1, 4]}, {"m": [5, 20]}]
    assert [each["sizes"] for each in fields["library"]["sizes"]] == [{"m": 1}, {"m": 20}]
    kernel = tvm.runtime.load_module("k.so")["main"]
    for rows in range(1, 21):
        multiplied(kernel, rows)
    with pytest.raises(ValueError, match=r"takes only m=1\.\.20"):
        multiplied(kernel, 21)
    command("report", "work", "--html", "page.html")
    assert "Speed against size" in Path("page.html").read_text()
    again = harl.tune("gemm:1..20x16x8", max_trials=0, work_dir="work", verbose=False)
    assert (len(again.trials), again.latency_s) == (2, fields["latency_s"])


def doubled(*shape):
    x = te.placeholder(shape, name="x")
    return [x, te.compute(shape, lambda *i: x[i] * 2, "y")]


def test_a_function_with_symbolic_extents_is_tuned_on_a_board(rack):
    board = rack.add()
    result = helpers.tune(doubled(te.var("n"), 3), ranges={"n": (1, 9)}, rpc=rack.rpc)
    assert [trial.device for trial in result.trials] == [board.name] * 2
    tensors = [tvm.runtime.tensor(floats(7, 3)) for _ in range(2)]
    result.build()["main"](*tensors)
    assert (tensors[1].numpy() == 2 * floats(7, 3)).all()


@pytest.mark.parametrize(
    ("ranges", "message"),
    [
        (None, r"symbolic extent n.*ranges=\{'n': \(1, 512\)\}"),
        ({"m": (1, 4)}, "no dimension 'm'.*can vary are n"),
        ({"n": (4, 1)}, r"n, 4\.\.1, is empty"),
        ({"n": range(3, 3)}, "is empty"),
        ((1, 4), "must be a dict"),
    ],
)
def test_a_bad_range_is_named(ranges, message):
    with pytest.raises(harl.HarlError, match=message):
        helpers.tune(doubled(te.var("n")), ranges=ranges)


def attention(x, mask, project):
    keys = project(x) + torch.arange(x.shape[1])[:, None] / x.shape[1]
    return F.scaled_dot_product_attention(x, keys, x, mask[:, None])[:, -1]


@pytest.mark.slow
def test_a_network_takes_any_batch_and_length_from_an_example_of_batch_one(tune, command):
    model, axes = (
        Function(attention, nn.Linear(8, 8)),
        {0: Dim("batch", max=4), 1: Dim("n", max=50)},
    )

    def inputs(batch, length, masked=None):
        return torch.randn(batch, length, 8), torch.rand(batch, masked or length) < 0.8

    options = {"dynamic_shapes": ((axes, axes),), "max_trials": 1, "work_dir": "work"}
    net = harl.load(tune(model, inputs(1, 5), **options).export("net.so"))
    for sizes in [(1, 1), (3, 17), (4, 50), (1, 2)]:
        assert_same(net(*(given := inputs(*sizes))), model, given)
    for sizes, message in [
        ((1, 51), r"has n=51, outside of the network's range, n=1\.\.50"),
        ((2, 6, 7), "disagree on n: inputs_1 has 7, and inputs_0 has 6"),
    ]:
        with pytest.raises(harl.HarlError, match=message):
            net(*inputs(*sizes))
    (sweep,) = log_entries("work", "sweep")
    assert (sweep["library"], len(sweep["library_s"])) == ("PyTorch", len(sweep["latencies_s"]))
    command("report", "work", "--html", "page.html")
    assert "Speed against size" in Path("page.html").read_text()


@pytest.mark.filterwarnings("ignore:The tensor attributes")
@pytest.mark.slow
def test_a_recurrent_layer_takes_any_length_and_its_trials_pass_their_check(tune):
    model = Function(lambda x, layer: layer(x), nn.LSTM(4, 40, bidirectional=True))
    shapes = (({0: Dim("n", max=60)},),)
    net = tune(model, torch.randn(5, 2, 4), dynamic_shapes=shapes, max_trials=3, work_dir="work")
    assert [trial.error for trial in net.trials] == [None] * 3
    for length in (1, 2, 37, 60):
        assert_same(net(x := torch.randn(length, 2, 4)), model, [x])
    with pytest.raises(harl.HarlError, match="a count of steps that varies, which needs a CPU"):
        tune(model.half(), torch.randn(5, 2, 4).half(), dynamic_shapes=shapes)


def test_cumulative_sums_take_any_length(tune):
    model = Function(lambda x: (x.cumsum(1), (x > 0).int().cumsum(1), x.cummax(0)[0]))
    net = tune(model, torch.randn(3, 5), dynamic_shapes=(({1: Dim("n", max=90)},),))
    for length in (1, 2, 37, 90):
        assert_same(net(x := torch.randn(3, length)), model, [x])


def test_a_scatter_takes_any_count_of_updates_and_is_tuned(tune):
    model, count = Function(lambda x, i, u: x.index_add(0, i, u)), {0: Dim("n", max=9000)}

    def inputs(size):
        return torch.randn(50, 16), torch.randint(50, (size,)), torch.randn(size, 16)

    net = tune(model, inputs(4000), dynamic_shapes=((None, count, count),), max_trials=6)
    assert any(trial.latency_s for trial in net.trials)
    for size in (1, 37, 9000):
        assert_same(net(*(given := inputs(size))), model, given)


def test_a_model_that_is_another_at_the_end_of_its_range_is_refused(tune):
    model = Function(lambda x: x + 1 if x.shape[0] > 1 else x - 1)
    with pytest.raises(harl.HarlError, match="differs from the original on the example at n=1"):
        tune(model, torch.ones(3), dynamic_shapes=(({0: Dim("n", max=4)},),))


def test_an_exported_program_brings_its_ranges_and_one_without_an_end_gets_advice(tune):
    def exported(dim):
        return torch.export.export(nn.ReLU(), (torch.ones(6),), dynamic_shapes=({0: dim},))

    net = tune(exported(2 * Dim("half", min=3, max=9)))
    assert net(-torch.ones(18)).tolist() == [0] * 18
    with pytest.raises(harl.HarlError, match=r"=10, outside of the network's range, .*=3\.\.9"):
        net(torch.ones(20))
    with pytest.raises(harl.HarlError, match=r"no upper bound.*ranges=\{'input_dim0': \(1, 512\)"):
        tune(exported(Dim.DYNAMIC))


def test_an_onnx_files_shape_arithmetic_follows_its_named_dimensions(tune):
    nodes = [
        node("Shape", "x", "shape"),
        node("Gather", "shape one", "length"),
        node("ReduceProd", "shape", "count"),
        node("Div", "count two", "half"),
        node("Concat", "minus half", "halves", axis=0),
        node("Reshape", "x halves", "pairs"),
        node("Range", "one length one", "places"),
        node("Cast", "places", "weights", to=TensorProto.FLOAT),
        node("ReduceSum", "weights", "total"),
        node("Mul", "pairs total"),
    ]
    model = onnx_model(nodes, {"x": floats(1, 1, 2)}, {"one": 1, "two": 2, "minus": [-1]})
    model.graph.input[0].CopyFrom(helper.make_tensor_value_info("x", 1, ["batch size", "n", 2]))
    net = tune(model, ranges={"batch size": (1, 3), "n": (1, 20)})
    session = onnxruntime.InferenceSession(model.SerializeToString())
    for x in (floats(1, 1, 2), floats(3, 19, 2)):
        np.testing.assert_allclose(net(x), session.run(None, {"x": x})[0], 1e-5, strict=True)
    for ranges, message in [
        ({"n": (1, 9)}, "--range batch size=1"),
        ({"m": 4}, "no dimension 'm'"),
    ]:
        with pytest.raises(harl.HarlError, match=message):
            tune(model, ranges=ranges)


@pytest.mark.skipif("x86" not in tvm.target.codegen.llvm_get_system_triple(), reason="x86 code")
@pytest.mark.filterwarnings("ignore:This network was tuned")
def test_an_export_of_version_3_runs():
    """It takes n=1..9 numbers and one more than that, and joins them."""
    net = harl.load(FIXTURES / "network_v3.so")
    assert net(np.ones(2, "f"), np.zeros(3, "f")).tolist() == [1, 1, 0, 0, 0]
    with pytest.raises(harl.HarlError, match=r"disagree on n \+ 1"):
        net(np.ones(2, "f"), np.zeros(2, "f"))
