import tvm
from tvm import topi

from harl.search_policies.ansor.printer import scheduled
from tests import nests


def call(nest, arrays):
    """Every argument is an output of the schedule, since a nest may write any."""
    pairs = list(zip(nest.arguments, arrays, strict=True))
    outputs = [topi.full(array.shape, each.dtype, 0) for each, array in pairs]
    kernel = tvm.build(scheduled(nest, outputs), outputs, "llvm")
    tensors = [tvm.nd.empty(array.shape, each.dtype).copyfrom(array) for each, array in pairs]
    kernel(*tensors)
    return [each.numpy() for each in tensors]


def test_each_operation_keeps_its_meaning():
    nests.suite().check(call)
