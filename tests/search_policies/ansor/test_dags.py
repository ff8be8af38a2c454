import numpy as np
import pytest
import tvm
from tvm import auto_scheduler, te, tir, topi

from harl.kernels.evaluator import evaluate
from harl.kernels.expr import Reduction
from harl.kernels.program import Fold, UnsupportedError
from harl.search_policies.ansor.reader import program_of


def test_a_program_computes_what_its_dag_does():
    x, w = te.placeholder((1, 5, 5, 2), name="x"), te.placeholder((3, 3, 2, 4), name="x")
    a, n = te.placeholder((4, 6), name="a"), te.placeholder((4, 6), "int32", "n")
    k, j = te.reduce_axis((1, 6), "k"), te.reduce_axis((0, 6), "j")
    outputs = [
        topi.nn.relu(topi.nn.conv2d_nhwc(x, w, 2, 1, 1)),
        topi.nn.pool2d(x, (2, 2), (1, 1), (2, 2), (1, 1, 1, 1), "max", layout="NHWC"),
        topi.nn.softmax(a),
        topi.argmax(a, 1),
        topi.sum(a),
        te.compute((4,), lambda i: te.sum(a[i, k], k, init=a[i, 0])),
        te.compute((4,), lambda i: te.sum(a[i, j + i], j, where=j + i < 6)),
        te.compute(a.shape, lambda *i: te.round(a(*i)) + te.abs(a(*i))),
        te.compute(n.shape, lambda *i: (~n(*i) << 3 ^ n(*i) >> 1 | 2) & 0xFF),
        te.compute(n.shape, lambda i, c: a[i, n[i, c] % 6] * tir.Select(n[i, c] > 0, 2.0, 3.0)),
    ]
    tensors, random = [x, w, a, n, *outputs], np.random.default_rng(0)
    arrays = [
        np.array(random.integers(-9, 9, list(map(int, t.shape))) / 2, t.dtype) for t in tensors
    ]
    program = program_of(auto_scheduler.ComputeDAG(tensors))
    names = [each.name for each in program.arguments]
    found = evaluate(program, dict(zip(names[:4], arrays, strict=False)))

    arrays = list(map(tvm.nd.array, arrays))
    tvm.build(te.create_schedule([each.op for each in outputs]), tensors, "llvm")(*arrays)
    for name, expected in zip(names[4:], arrays[4:], strict=True):
        np.testing.assert_allclose(found[name], expected.numpy(), 1e-5, err_msg=name)


def test_a_product_is_a_fold():
    a, b = te.placeholder((4, 6), name="a"), te.placeholder((6, 5), name="b")
    (stage,) = program_of(auto_scheduler.ComputeDAG([a, b, topi.matmul(a, b)])).stages
    fold = Fold.of(Reduction.of(stage.values[0].args[0]))
    assert (fold.op, fold.term.op) == ("add", "mul")


def test_an_unknown_function_is_refused_by_its_name():
    a = te.placeholder((4,), name="a")
    b = te.compute((4,), lambda i: tir.call_pure_extern("float32", "mine", a[i]))
    with pytest.raises(UnsupportedError, match="it calls mine"):
        program_of(auto_scheduler.ComputeDAG([a, b]))
