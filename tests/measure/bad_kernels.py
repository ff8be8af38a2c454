"""Kernels with a GEMM's signature that are no GEMM."""

import tvm
from tvm import te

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
