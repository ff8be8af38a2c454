"""Kernels with a GEMM's signature that are no GEMM."""

import tvm
from tvm import te

from harl.tir.operator import operator_of

SLEEP_S = 0.005
SHAPE = (16, 16)
WORKLOAD = "gemm:16x16x16"


def _module(output):
    a, b = te.placeholder(SHAPE, name="A"), te.placeholder(SHAPE, name="B")
    return tvm.IRModule({"main": te.create_prim_func([a, b, output(a, b)])})


def _calling(name):
    return _module(
        lambda a, b: te.compute(
            SHAPE, lambda i, j: tvm.tirx.call_extern("int32", name).astype("float32")
        )
    )


def wrong():
    return _module(lambda a, b: te.compute(SHAPE, lambda i, j: a[i, j] + b[i, j]))


def one_term_short():
    k = te.reduce_axis((0, 15), "k")
    return _module(lambda a, b: te.compute(SHAPE, lambda i, j: te.sum(a[i, k] * b[k, j], axis=k)))


def crashing():
    return _calling("abort")


def hanging():
    return _calling("pause")


def unbuildable():
    return _module(
        lambda a, b: te.compute(
            SHAPE, lambda i, j: tvm.tirx.call_intrin("float32", "tirx.tvm_warp_activemask")
        )
    )


def _gemm_that_first(statement):
    func = operator_of(WORKLOAD).mod["main"]
    return tvm.IRModule({"main": func.with_body(tvm.tirx.SeqStmt([statement, func.body]))})


def slow():
    sleep = tvm.tirx.call_extern("int32", "usleep", int(SLEEP_S * 1e6))
    return _gemm_that_first(tvm.tirx.Evaluate(sleep))


def crashing_once_there_is(path):
    exists = tvm.tirx.call_extern("int32", "access", str(path), 0) == 0
    abort = tvm.tirx.Evaluate(tvm.tirx.call_extern("int32", "abort"))
    return _gemm_that_first(tvm.tirx.IfThenElse(exists, abort, None))
