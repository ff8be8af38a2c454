"""What ONNX's node cases leave out, against ONNX Runtime."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper

import harl
from benchmarks.operators.cases import network_of
from tests.graph.support import assert_as_the_runtime, floats, graph, node, onnx_model

MS = "com.microsoft."
X, IMAGE = floats(2, 5, 16), floats(2, 4, 7, 6)
MASK = np.array([[1, 1, 1, 0, 0], [1] * 5], "i")
BYTES = (floats(2, 4, 7, 6) * 30 + 128).clip(0, 255).astype("uint8")
SCALE, ZERO = np.array(0.05, "f"), np.array(120, "uint8")


def longs(*values):
    return np.array(values, "int64")


def codes(*shape, dtype="uint8"):
    return np.random.default_rng(shape).integers(0, 256, shape).astype(dtype)


@pytest.mark.parametrize(("kind", "gates"), [("LSTM", 4), ("GRU", 3), ("RNN", 1)])
@pytest.mark.parametrize("direction", ["reverse", "bidirectional"])
def test_recurrent_layers_with_lengths(kind, gates, direction):
    ways, lstm = 1 + (direction == "bidirectional"), kind == "LSTM"
    shapes = {"w": (gates * 6, 3), "r": (gates * 6, 6), "b": (gates * 12,), "h": (4, 6), "p": (18,)}
    weights = {name: floats(ways, *shape) / 2 for name, shape in shapes.items()}
    options = {"linear_before_reset": ways - 1} if kind == "GRU" else {}
    options |= {"clip": 1.5} if ways == 1 else {}
    names = "x w r b n h" + " h p" * lstm, "y last" + " cell" * lstm
    layer = node(kind, *names, hidden_size=6, direction=direction, **options)
    inputs = {"x": floats(5, 4, 3), "n": np.array([5, 1, 3, 2], "i")}
    assert_as_the_runtime([layer], inputs, weights, others=[{"n": np.array([2, 5, 0, 4], "i")}])


GAIN, TABLE = {"g": floats(16), "b": floats(16, seed=1)}, floats(9, 16)
ANGLES = {"cos": np.cos(floats(12, 8)), "sin": np.sin(floats(12, 8))}
QKV = {"w": floats(16, 48) / 4, "b": floats(48)}
QUANTISED = {"s": SCALE, "z": ZERO, "t": SCALE * 2}
FUSED = {
    "attention": (node(MS + "Attention", "x w b m", num_heads=2), {"x": X, "m": MASK}, QKV),
    "attention with lengths": (
        node(MS + "Attention", "x w b m", num_heads=2, scale=0.2),
        {"x": X, "m": MASK.sum(1, "i")},
        QKV,
    ),
    "attention with a past": (
        node(MS + "Attention", "x w b - p", "y present", num_heads=2, unidirectional=1),
        {"x": X, "p": floats(2, 2, 2, 3, 8)},
        QKV,
    ),
    "quantised attention": (
        node(MS + "QAttention", "x w b s t m z z", num_heads=2),
        {"x": codes(2, 5, 16), "m": MASK},
        {"w": codes(16, 48), "b": floats(48), "s": SCALE / 5, "t": SCALE / 9, "z": ZERO},
    ),
    "multi-head attention": (
        node(MS + "MultiHeadAttention", "x k k b m a", num_heads=4),
        {"x": X, "k": -X, "m": MASK, "a": floats(1, 4, 5, 5)},
        {"b": floats(48)},
    ),
    "grouped attention on a prompt": (
        node(
            MS + "GroupQueryAttention",
            "x k k - - n t cos sin",
            "y pk pv",
            num_heads=2,
            kv_num_heads=1,
            do_rotary=1,
            local_window_size=3,
        ),
        {"x": floats(2, 5, 32), "k": X, "n": np.array([4, 4], "i")},
        {"t": np.array(5, "i"), **ANGLES},
    ),
    "grouped attention on a token": (
        node(
            MS + "GroupQueryAttention",
            "x k k p p n t cos sin",
            "y pk pv",
            num_heads=2,
            kv_num_heads=1,
            do_rotary=1,
            softcap=2.0,
        ),
        {
            "x": floats(2, 1, 32),
            "k": floats(2, 1, 16),
            "p": floats(2, 1, 4, 16),
            "n": np.array([4, 2], "i"),
        },
        {"t": np.array(5, "i"), **ANGLES},
    ),
    "rotary": (
        node(MS + "RotaryEmbedding", "x p cos sin", interleaved=1),
        {"x": floats(2, 5, 32), "p": longs(3)},
        ANGLES,
    ),
    "skip norm": (
        node(MS + "SkipLayerNormalization", "x k g b b", "y - - sum"),
        {"x": X, "k": X**2},
        GAIN,
    ),
    "skip RMS norm": (
        node(MS + "SkipSimplifiedLayerNormalization", "x k g b"),
        {"x": X, "k": X**2},
        GAIN,
    ),
    "RMS norm": (node("SimplifiedLayerNormalization", "x g"), {"x": X}, GAIN),
    "embedding": (
        node(MS + "EmbedLayerNormalization", "i m w p w g b m", "y lengths"),
        {"i": MASK * 7, "m": MASK},
        {"w": TABLE, "p": -(TABLE**2), **GAIN},
    ),
    **{kind: (node(MS + kind, "x b"), {"x": X}, GAIN) for kind in ("BiasGelu", "FastGelu")},
    **{kind: (node(MS + kind, "x"), {"x": X}, {}) for kind in ("Gelu", "QuickGelu")},
    "product": (node(MS + "FusedMatMul", "x x", transB=1, alpha=0.3), {"x": X}, {}),
    "gemm": (
        node(MS + "FusedGemm", "x w b", activation="LeakyRelu", activation_alpha=0.3),
        {"x": TABLE},
        QKV,
    ),
    "convolution": (
        node(
            MS + "FusedConv",
            "x w b x",
            activation="Clip",
            activation_params=[0.0, 2.0],
            pads=[1] * 4,
        ),
        {"x": IMAGE},
        {"w": floats(4, 4, 3, 3), "b": floats(4)},
    ),
    "4-bit product": (
        node(MS + "MatMulNBits", "x w s z", K=48, N=5, bits=4, block_size=16),
        {"x": floats(2, 48)},
        {"w": codes(5, 3, 8), "s": floats(5, 3) / 9, "z": codes(5, 2)},
    ),
    "4-bit embedding": (
        node(MS + "GatherBlockQuantized", "w i s", block_size=16),
        {"i": longs(3, 0)},
        {"w": codes(5, 16), "s": floats(5, 2)},
    ),
    "dynamic product": (
        node(MS + "DynamicQuantizeMatMul", "x w s z b"),
        {"x": X},
        {"w": codes(16, 48), "s": SCALE / 9, "z": ZERO, "b": floats(48)},
    ),
    "quantised gemm": (
        node(MS + "QGemm", "x s z w s z", transB=1),
        {"x": codes(3, 8)},
        {"w": codes(5, 8), **QUANTISED},
    ),
    "quantised sum": (node(MS + "QLinearAdd", "x s z x t z s z"), {"x": BYTES}, QUANTISED),
    "quantised join": (
        node(MS + "QLinearConcat", "s z x s z x t z", axis=1),
        {"x": BYTES},
        QUANTISED,
    ),
    "quantised pool": (
        node(MS + "QLinearGlobalAveragePool", "x t z s z", channels_last=0),
        {"x": BYTES[:, :, :5, :5].copy()},
        QUANTISED,
    ),
}


@pytest.mark.parametrize("name", FUSED)
def test_the_runtimes_fused_operators(name):
    fused, inputs, weights = FUSED[name]
    assert_as_the_runtime([fused], inputs, weights, opset=17)


SCALES = {"s": np.array([1, 1, 1.7, 0.6], "f")}
OLD = {
    "softmax": (9, node("Softmax", "x", axis=1), {}),
    "slice": (9, node("Slice", "x", starts=[-3], ends=[99], axes=[2]), {}),
    "pad": (9, node("Pad", "x", pads=[0, 0, 1, 2] * 2, value=3.0), {}),
    "clip": (9, node("Clip", "x", min=-0.5), {}),
    "top": (9, node("TopK", "x", "y at", k=2), {}),
    "split": (11, node("Split", "x", "y z", split=[1, 3], axis=1), {}),
    "sum": (11, node("ReduceSum", "x", axes=[-1, 1], keepdims=0), {}),
    "unsqueeze": (11, node("Unsqueeze", "x", axes=[-1, 1]), {}),
    "upsample": (9, node("Upsample", "x s", mode="linear"), {"s": np.array([1, 1, 2, 1.5], "f")}),
    "resize": (10, node("Resize", "x s"), SCALES),
    "resize by a fraction": (18, node("Resize", "x - s", mode="linear"), SCALES),
    "same padding": (
        11,
        node("ConvTranspose", "x w", strides=[2, 2], auto_pad="SAME_LOWER", group=2),
        {"w": floats(4, 2, 3, 4)},
    ),
    "pool": (
        10,
        node("AveragePool", "x", kernel_shape=[3, 3], strides=[2, 2], ceil_mode=1, pads=[1] * 4),
        {},
    ),
}


@pytest.mark.parametrize("name", OLD)
def test_older_opsets(name):
    opset, old, weights = OLD[name]
    assert_as_the_runtime([old], {"x": IMAGE}, weights, opset)


def test_norms_keep_their_digits_far_from_zero():
    x = floats(2, 4, 96) + 2000
    for norm in (
        node("LayerNormalization", "x w"),
        node("GroupNormalization", "x g z", num_groups=1),
    ):
        weights = {"w": np.ones(96, "f"), "g": np.ones(4, "f"), "z": np.zeros(4, "f")}
        actual = network_of(onnx_model([norm], {"x": x}, weights), [x])[0](x)
        axes = -1 if norm.op_type.startswith("Layer") else (1, 2)
        centred = x - x.mean(axes, "d", keepdims=True)
        np.testing.assert_allclose(actual, centred / centred.std(axes, keepdims=True), atol=5e-3)


def test_only_the_branch_that_is_taken_may_fail():
    then, otherwise = (
        graph([each], {}, "t") for each in (node("Gather", "x i", "t"), node("Neg", "x", "t"))
    )
    nodes = [node("If", "c", then_branch=then, else_branch=otherwise)]
    inputs = {"x": floats(2, 3), "i": longs(-1, 0), "c": np.array(True)}
    beyond = {"i": longs(2, 0), "c": np.array(False)}
    network = assert_as_the_runtime(nodes, inputs, others=[beyond])
    with pytest.raises(harl.HarlError, match=r"Gather .* outside of -2\.\.1"):
        network(**inputs | {"i": beyond["i"]})


def test_a_loop_stops_on_its_data_or_at_its_count():
    steps = [
        node("Add", "s s", "next"),
        node("ReduceMax", "next", "top", keepdims=0),
        node("Less", "top limit", "on"),
    ]
    state = {"step": np.array(0), "was": np.array(True), "s": floats(3)}
    loop = node("Loop", "count true x", body=graph(steps, state, ["on", "next"]))
    weights = {"count": np.array(6), "true": np.array(True), "limit": np.array(9, "f")}
    others = [{"x": np.full(3, value, "f")} for value in (1e-3, 20)]
    assert_as_the_runtime([loop], {"x": np.ones(3, "f")}, weights, others=others)
    with pytest.raises(harl.HarlError, match="Loop has no count of at most"):
        network_of(
            onnx_model([loop], {"x": floats(3)}, weights | {"count": np.array(2**62)}), [floats(3)]
        )


def test_a_scan_along_any_axis_and_in_either_direction():
    body = graph(
        [node("Sub", "row s", "next"), node("Tanh", "next", "out")],
        {"s": floats(2), "row": floats(2)},
        ["next", "out"],
    )
    ways = {"scan_input_axes": [1], "scan_input_directions": [1], "scan_output_axes": [-1]}
    scan = node("Scan", "first x", "last y", body=body, num_scan_inputs=1, **ways)
    assert_as_the_runtime([scan], {"first": floats(2), "x": floats(2, 5)})


def test_an_input_that_decides_a_shape_is_held_to_the_example():
    inputs = {"x": floats(2, 6), "shape": longs(3, 4)}
    with pytest.warns(UserWarning, match="shape decides a shape"):
        network = assert_as_the_runtime([node("Reshape", "x shape")], inputs)
    with pytest.raises(harl.HarlError, match=r"must be \[3, 4\]"):
        network(inputs["x"], longs(4, 3))


def test_all_that_cannot_be_taken_is_named_in_one_message_with_its_place():
    nodes = [
        node("RandomNormalLike", "x", "a", name="noise"),
        node("my.Own", "a", "b", name="own"),
        node("Relu", "b", "c", name="odd", slope=2.0),
        node("NonZero", "x", "d", name="places"),
        node("SequenceConstruct", "c", "e", name="list"),
        node("Cast", "x", to=onnx.TensorProto.STRING, name="text"),
    ]
    with pytest.raises(harl.HarlError) as caught:
        network_of(onnx_model(nodes, {"x": X}), [X])
    assert str(caught.value).splitlines()[1:] == [
        "  RandomNormalLike draws random numbers, which is outside our scope. It is at noise.",
        "  my.Own is not implemented. It is at own.",
        "  Relu has slope=2.0, which is not implemented. It is at odd.",
        "  NonZero gives a shape that depends on the data. It is at places.",
        "  SequenceConstruct works on sequences, which is outside our scope. It is at list.",
        "  Cast works on strings, which is outside our scope. It is at text.",
    ]


def test_a_models_own_function_is_expanded_with_its_attributes():
    leak = node("LeakyRelu", "a", "b")
    leak.attribute.append(helper.make_attribute_ref("alpha", onnx.AttributeProto.FLOAT))
    model = onnx_model([node("my.Leak", "x", alpha=0.5)], {"x": X})
    model.functions.append(
        helper.make_function("my", "Leak", "a", "b", [leak], model.opset_import, ["alpha"])
    )
    np.testing.assert_array_equal(network_of(model, [X])[0](X), np.maximum(X, X / 2))


def test_weights_in_another_file_are_read_also_through_links_and_missed_by_name(tune):
    weights, x = floats(16, 40), X[0]
    model = onnx_model([node("MatMul", "in.0 w")], {"in.0": x}, {"w": weights})
    for folder in ("blobs", "snapshot"):
        Path(folder).mkdir()
    onnx.save(model, "blobs/m.onnx", save_as_external_data=True, location="m.data")
    for name in ("m.onnx", "m.data"):  # As in the cache of a model hub.
        Path("snapshot", name).symlink_to(f"../blobs/{name}")
    network = tune("snapshot/m.onnx")
    for name in ("in.0", "in_0"):
        np.testing.assert_allclose(network(**{name: x}), x @ weights, atol=1e-5)
    Path("blobs/m.data").unlink()
    with pytest.raises(harl.HarlError, match=r"m\.data"):
        tune("blobs/m.onnx")
