"""A GPU's kernels as a function of TVM 0.27. Each launch calls one function in CUDA's C++."""

import functools
from collections.abc import Mapping

import tvm
from tvm import s_tir, tirx
from tvm.backend.cuda.op import cuda_func_call

from harl.kernels.expr import Expr, terms_of
from harl.kernels.gpu.launches import Kernel, Launches
from harl.kernels.gpu.source import source_of
from harl.tir.operations import NODES, Node
from harl.tir.variables import variables_in


def launching(launches: Launches, func: tirx.PrimFunc) -> tvm.IRModule:
    """`func` with the launches for its body, under a root block."""
    sizes = {str(var.name): var.astype("int32") for var in variables_in(func)}
    buffers = {x.name: each for x, each in zip(launches.arguments, func.params, strict=True)}
    lines: list[tirx.Stmt] = []
    for memory, size in launches.scratch.items():
        buffers[memory.name] = _allocated(_size(size, sizes), memory.storage_dtype, "global", lines)
    lines += [_launch(each, buffers, sizes) for each in launches.kernels]
    # TVM would let a buffer overwrite the one that it is made from, if that had no later use.
    lines += [tirx.Evaluate(buffers[each.name].data) for each in launches.scratch]
    root = s_tir.SBlock([], [], [], "root", _sequence(lines))
    func = func.with_body(s_tir.SBlockRealize([], True, root))
    return tvm.IRModule({"main": func.with_attr("tirx.noalias", True)})


def _launch(kernel: Kernel, buffers: Mapping[str, Node], sizes: Mapping[str, Node]) -> tirx.Stmt:
    source, lines = source_of(kernel), list[tirx.Stmt]()
    block, thread, step = (tirx.Var(name, "int32") for name in ("block", "thread", "step"))
    shared = _allocated(max(sum(kernel.shared.values()), 1), "uint8", "shared.dyn", lines)
    arguments = [_start(each) for each in (*map(buffers.__getitem__, source.buffers), shared)]
    arguments += [sizes[each.value] for each in kernel.sizes]
    arguments += [block, thread, 0 if kernel.steps is None else step]
    lines.append(tirx.Evaluate(cuda_func_call(source.name, *arguments, source_code=source.text)))
    # With no least count of blocks, nvcc at times spills to make room for one more.
    resident = tirx.const(kernel.resident)
    body = tirx.AttrStmt(0, "tirx.launch_bounds_min_blocks_per_sm", resident, _sequence(lines))
    blocks, zero = _size(kernel.blocks, sizes), tirx.const(0)
    for var, count, tag in (
        (thread, tirx.const(kernel.threads), "threadIdx.x"),
        (block, blocks, "blockIdx.x"),
    ):
        axis = tirx.IterVar(None, tirx.Var(tag, "int32"), tirx.IterVar.ThreadIndex, tag)
        body = tirx.For(var, zero, count, tirx.ForKind.THREAD_BINDING, body, axis)
    if kernel.blocks.low <= 0:  # In place of no block, TVM would launch one.
        body = tirx.IfThenElse(blocks > 0, body, None)
    if kernel.steps is not None:
        body = tirx.For(step, zero, _size(kernel.steps, sizes), tirx.ForKind.SERIAL, body)
    return body


def _allocated(size: Node, dtype: str, scope: str, lines: list[tirx.Stmt]) -> tirx.Buffer:
    """As a view of other memory, or TVM would shrink it to the one element that is named."""
    memory, view = (tirx.decl_buffer([size], dtype, x, scope=scope) for x in ("memory", "scratch"))
    lines += [tirx.AllocBuffer(memory), tirx.DeclBuffer(view, data=memory.data)]
    return view


def _start(buffer: tirx.Buffer) -> Node:
    return tirx.address_of(tirx.BufferLoad(buffer, [0] * len(buffer.shape)))


def _sequence(lines: list[tirx.Stmt]) -> tirx.Stmt:
    return tirx.SeqStmt(lines) if lines[1:] else lines[0]


def _size(x: Expr, sizes: Mapping[str, Node]) -> Node:
    """An expression of the symbolic sizes."""
    if x.op in ("const", "var"):
        return sizes[x.value] if x.op == "var" else tirx.const(x.value, "int32")
    if x.op == "linear":
        terms, constant = terms_of(x)
        parts = [_size(atom, sizes) * factor for atom, factor in terms.items()]
        return functools.reduce(tirx.Add, parts) + constant
    return getattr(tirx, NODES[x.op])(*(_size(each, sizes) for each in x.args))
