"""Quantised products, in words of four bytes and with weights of a few bits."""

from dataclasses import replace

import numpy as np
import onnxruntime
import pytest
import tvm
from onnx.reference import ReferenceEvaluator

from harl.graph.importers.dispatch import model_of
from harl.graph.ops.primitives import Contract, Unpack
from harl.graph.program import lower
from harl.search_policies.engine.space import Space
from harl.search_policies.sketches.generated import generated_sketches, replay
from harl.targets.hardware import hardware_of
from harl.tir.operator import operator_of
from harl.tir.traces import to_json
from tests.graph.support import floats, node, onnx_model
from tests.helpers import call, this_machine

RANDOM = np.random.default_rng(0)


def extreme(dtype, *shape):
    """Many are at the ends of the type, where a sum of 16 bits would saturate."""
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    return RANDOM.integers(2 * low - 99, 2 * high, shape).clip(low, high).astype(dtype)


def ops_of(model, inputs):
    program = lower(model_of(model, inputs).graph, hardware_of(this_machine()))
    return [t.op for t in program.graph.tensors()]


@pytest.mark.parametrize(
    ("kind", "dtypes", "shapes", "attributes"),
    [
        ("MatMulInteger", ("uint8", "int8"), [(2, 7, 301), (301, 21)], {}),
        ("MatMulInteger", ("int8", "uint8"), [(5, 32), (32, 40)], {}),
        ("ConvInteger", ("uint8", "uint8"), [(1, 3, 9, 8), (20, 3, 3, 3)], {"pads": [1] * 4}),
        (
            "ConvInteger",
            ("int8", "int8"),
            [(1, 16, 9, 8), (12, 8, 3, 3)],
            {"group": 2, "strides": [2, 1], "pads": [1] * 4},
        ),
    ],
)
def test_a_product_of_bytes_is_exact(kind, dtypes, shapes, attributes, tune):
    x, weights = map(lambda dtype, shape: extreme(dtype, *shape), dtypes, shapes)
    inputs = {"x": x, "zero": np.array(99, dtypes[0])}
    constants = {"w": weights, "w_zero": np.array(77 * (dtypes[1] == "uint8"), dtypes[1])}
    model = onnx_model([node(kind, "x w zero w_zero", **attributes)], inputs, constants)
    (expected,) = ReferenceEvaluator(model).run(None, inputs)
    np.testing.assert_array_equal(tune(model, inputs)(**inputs), expected, strict=True)
    assert all(op.bytes_of for op in ops_of(model, inputs) if isinstance(op, Contract))


def test_a_statically_quantised_convolution_multiplies_bytes(tune):
    nodes = [
        node("QuantizeLinear", "x step zero", "q"),
        node("DequantizeLinear", "q step zero", "real"),
        node("DequantizeLinear", "w steps", "weights", axis=0),
        node("Conv", "real weights bias", pads=[1] * 4),
    ]
    scales = {"step": np.float32(0.02), "steps": abs(floats(12)) / 99, "zero": np.uint8(120)}
    constants = {"w": extreme("int8", 12, 8, 3, 3), "bias": floats(12), **scales}
    model = onnx_model(nodes, inputs := {"x": floats(1, 8, 6, 5)}, constants)
    (expected,) = ReferenceEvaluator(model).run(None, inputs)
    np.testing.assert_allclose(tune(model, inputs)(**inputs), expected, 1e-4, 1e-4)
    assert [bool(op.bytes_of) for op in ops_of(model, inputs) if isinstance(op, Contract)] == [True]


@pytest.mark.parametrize(
    ("nodes", "weights", "rows"),
    [
        (
            [node("com.microsoft.MatMulNBits", "x w s", K=40, N=21, bits=4, block_size=16)],
            {"w": extreme("uint8", 21, 3, 8), "s": floats(63)},
            1,
        ),
        (
            [node("DequantizeLinear", "w s", "real", axis=1), node("MatMul", "x real")],
            {"w": extreme("int8", 40, 35), "s": floats(35)},
            30,
        ),
    ],
)
def test_low_bit_weights_stay_packed(nodes, weights, rows, tune):
    model = onnx_model(nodes, inputs := {"x": floats(rows, 40)}, weights)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    (expected,) = onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, inputs)
    np.testing.assert_allclose(tune(model, inputs)(**inputs), expected, 1e-4, 1e-5 * expected.std())
    assert any(isinstance(op, Unpack) for op in ops_of(model, inputs))


@pytest.mark.parametrize("instruction", [None, "pmaddwd", ""])
def test_an_operator_of_bytes_gets_generated_kernels_with_each_instruction(instruction):
    hardware, mod = (
        hardware_of(target := this_machine()),
        operator_of("gemm:9x37x44,dtype=int8").mod,
    )
    if instruction == "pmaddwd" and hardware.dot_product not in ("vnni", "pmaddwd"):
        pytest.skip("x86 code")
    hardware = hardware if instruction is None else replace(hardware, dot_product=instruction)
    a, b = extreme("int8", 9, 44), extreme("int8", 44, 37)
    sketch = generated_sketches(mod, hardware, 0)[0]
    made = sketch.realise(Space(sketch.description).sample(1, RANDOM)[0]).candidate
    built = tvm.tirx.build(replay(mod, to_json(made.trace)).mod, target=target)
    assert (call(built, mod["main"], [a, b]) == a.astype(int) @ b.astype(int)).all()


def residual_blocks():
    """Each layer has scales of its own. A block is a depthwise and a 1x1 convolution, and a sum."""
    nodes, constants = [], {}

    def quantised(name):
        constants[f"{name}s"], constants[f"{name}z"] = (
            np.float32(RANDOM.uniform(0.02, 0.04)),
            np.uint8(100 + len(nodes)),
        )
        nodes.append(node("QuantizeLinear", f"{name} {name}s {name}z", f"{name}q"))
        nodes.append(node("DequantizeLinear", f"{name}q {name}s {name}z", f"{name}r"))
        return f"{name}r"

    def convolved(x, name, shape, **attributes):
        constants[f"{name}w"], constants[f"{name}b"] = extreme("int8", *shape), floats(16)
        constants[f"{name}t"] = abs(floats(16)) / 999
        nodes.append(node("DequantizeLinear", f"{name}w {name}t", f"{name}f", axis=0))
        nodes.append(node("Conv", f"{x} {name}f {name}b", name, **attributes))
        return quantised(name)

    x = convolved(quantised("x"), "stem", (16, 16, 1, 1))
    for block in "abc":
        y = convolved(x, f"{block}1", (16, 1, 3, 3), group=16, pads=[1] * 4)
        nodes.append(node("Add", f"{convolved(y, f'{block}2', (16, 16, 1, 1))} {x}", block))
        x = quantised(block)
    nodes.append(node("MaxPool", x, kernel_shape=[2, 2]))
    return onnx_model(nodes, inputs := {"x": floats(1, 16, 9, 8)}, constants), inputs


def test_quantised_layers_share_kernels_and_pass_bytes_to_one_another(tune):
    model, inputs = residual_blocks()
    program = lower(model_of(model, inputs).graph, hardware_of(this_machine()))
    layers = [x for x in program.steps if any(isinstance(t.op, Contract) for t in x.kernel.members)]
    assert [each.kernel.result.dtype for each in layers] == [layers[0].kernel.result.dtype] * 7
    assert layers[0].kernel.result.dtype in ("uint8", "int8")
    assert len({each.ways[0][0].routine.symbol for each in layers}) == 3
    assert all(x.kernel.result.dtype != "float32" for x in program.steps[:-2])
    (expected,) = ReferenceEvaluator(model).run(None, inputs)
    assert (abs(tune(model, inputs)(**inputs) - expected) > 1e-4).mean() < 0.02
