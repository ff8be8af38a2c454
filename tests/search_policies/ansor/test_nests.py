import numpy as np
import tvm
from tvm import tir

from harl.search_policies.ansor.printer import printed
from tests import nests


def call(nest, arrays, shapes=None):
    pairs = list(zip(nest.arguments, arrays, strict=True))
    params = [
        tir.decl_buffer(shapes or array.shape, each.dtype, each.name) for each, array in pairs
    ]
    func = tir.PrimFunc(params, tir.Evaluate(0)).with_attr("global_symbol", "main")
    kernel = tvm.build(printed(nest, func), target="llvm")
    tensors = [tvm.nd.empty(array.shape, each.dtype).copyfrom(array) for each, array in pairs]
    kernel(*tensors)
    return [each.numpy() for each in tensors]


def test_each_operation_keeps_its_meaning():
    nests.suite().check(call)


def test_a_symbolic_size_is_bound_by_its_name():
    a, shape = np.arange(900, dtype="float32").reshape(3, 300), [tir.SizeVar("n", "int32"), 300]
    _, b = call(nests.reversed_rows(), [a, a], shape)
    assert np.array_equal(b, a[::-1])
