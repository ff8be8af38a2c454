"""Building and calling a loop nest, under TVM 0.27."""

import numpy as np
import tvm
from tvm import tirx

from harl.core.dtypes import numpy_dtype
from harl.kernels.expr import index, substituted
from harl.tir.printer import printed

HOST = {"kind": "llvm", "mcpu": tvm.target.codegen.llvm_get_system_cpu()}


def signature_of(program):
    """A function with the program's arguments, and an empty body."""
    variables = {size: tirx.Var(size.value, "int64") for size in program.sizes}

    def extent(x):
        args = [extent(each) for each in x.args]
        if x.op == "linear":
            return sum((n * a for a, n in zip(args, x.value[0], strict=True)), x.value[1])
        if x.op in ("const", "var"):
            return variables[x] if x.op == "var" else tirx.IntImm("int64", x.value)
        return args[0] * args[1] if x.op == "mul" else getattr(tirx, x.op)(*args)

    params = [
        tirx.decl_buffer(list(map(extent, each.shape)), each.dtype, each.name)
        for each in program.arguments
    ]
    return _empty(params)


def _empty(params):
    return tirx.PrimFunc(params, tirx.Evaluate(0)).with_attr(
        {"global_symbol": "main", "s_tir": True}
    )


def run(nest, program, inputs, sizes=None, target=HOST):
    kernel = tvm.tirx.build(printed(nest, signature_of(program)), tvm.target.Target(target))
    return called(kernel, program, inputs, sizes, tvm.cpu())


def called(kernel, program, inputs, sizes, device):
    """Every argument's array after the call, by name.

    `inputs` are arrays by name, and any other argument starts as bytes of 0x7F. `sizes` are by name
    or by variable, and are the typical ones unless given.
    """
    given = {getattr(size, "value", size): n for size, n in (sizes or {}).items()}
    values = {size: index(given.get(size.value, n)) for size, n in program.sizes.items()}
    tensors = {}
    for each in program.arguments:
        if (array := inputs.get(each.name)) is None:
            shape = [n.value for n in substituted(each.shape, values)]
            array = np.empty(shape, numpy_dtype(each.dtype))
            array.reshape(-1).view(np.uint8)[:] = 1 if each.dtype == "bool" else 0x7F
        tensors[each.name] = tvm.runtime.tensor(np.asarray(array), device)
    kernel(*tensors.values())
    return {name: tensor.numpy() for name, tensor in tensors.items()}


def function_of(nest, arrays):
    """A function with an empty body, and with arguments of these arrays' shapes."""
    pairs = zip(nest.arguments, arrays, strict=True)
    params = [tirx.decl_buffer(array.shape, each.dtype, each.name) for each, array in pairs]
    return _empty(params)


def call(nest, arrays, build=lambda mod: tirx.build(mod, tvm.target.Target(HOST))):
    """The arrays after the call. Those of `bfloat16` are given and returned as their bits."""
    kernel = build(printed(nest, function_of(nest, arrays)))
    pairs = zip(nest.arguments, arrays, strict=True)
    tensors = [tvm.runtime.tensor(array.view(numpy_dtype(each.dtype))) for each, array in pairs]
    kernel(*tensors)
    return [x.numpy().view(array.dtype) for x, array in zip(tensors, arrays, strict=True)]
