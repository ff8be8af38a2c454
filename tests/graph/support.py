"""Small models, compiled without the check that would turn a wrong result into a refusal."""

import numpy as np
import onnxruntime
import torch
from onnx import helper, numpy_helper
from torch.utils import _pytree as pytree

from benchmarks.operators.cases import network_of
from tests.models import Function


def assert_as_eager(function, example, *others, rtol=1e-4, atol=1e-5, compile=network_of):
    model = function.eval() if isinstance(function, torch.nn.Module) else Function(function)
    network = compile(model, example)[0]
    for inputs in (example, *others):
        with torch.no_grad():
            expected = pytree.tree_leaves(model(*inputs))
        actual = pytree.tree_leaves(network(*inputs))
        torch.testing.assert_close(actual, expected, rtol=rtol, atol=atol, equal_nan=True)
    return network


def node(kind, inputs, outputs="y", **attributes):
    """Names are separated by spaces, and a dash is one that is left out."""
    domain, _, kind = kind.rpartition(".")
    names = ([name.strip("-") for name in each.split()] for each in (inputs, outputs))
    return helper.make_node(kind, *names, domain=domain, **attributes)


def graph(nodes, inputs, outputs, weights=None):
    def declared(name, array):
        kind = helper.np_dtype_to_tensor_dtype(array.dtype)
        return helper.make_tensor_value_info(name, kind, array.shape)

    return helper.make_graph(
        nodes,
        "graph",
        [declared(*each) for each in inputs.items()],
        [helper.make_empty_tensor_value_info(name) for name in outputs],
        [numpy_helper.from_array(np.asarray(x), name) for name, x in (weights or {}).items()],
    )


def onnx_model(nodes, inputs, weights=None, opset=21):
    """Its outputs are those of the last node."""
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
    body = graph(nodes, inputs, list(filter(None, nodes[-1].output)), weights)
    return helper.make_model(body, opset_imports=opsets, ir_version=10)


def assert_as_the_runtime(nodes, inputs, weights=None, opset=21, others=(), atol=2e-5):
    model = onnx_model(nodes, inputs, weights, opset)
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    options.add_session_config_entry("session.x64quantprecision", "1")
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    network = network_of(model, inputs.values())[0]
    for feed in (inputs, *(inputs | each for each in others)):
        actual = pytree.tree_leaves(network(**feed))
        for ours, theirs in zip(actual, session.run(None, feed), strict=True):
            np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=atol, strict=True)
    return network


def floats(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype("f")
