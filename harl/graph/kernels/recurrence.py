"""A recurrent layer as one kernel: a `te.scan`, whose step is the layer's cell."""

from tvm import te, tirx

from harl.graph.kernels.extents import Extents
from harl.graph.kernels.fused import Writer
from harl.graph.kernels.scalars import Expr
from harl.graph.ops.recurrent import Recurrence
from harl.graph.ops.tensor import in_order, placeholder
from harl.graph.passes.fusion import Kernel
from harl.tir.scans import as_extern
from harl.tir.tensors import operations_of


def scan_of(kernel: Kernel, extents: Extents) -> tirx.PrimFunc:
    """Row 0 of each state is its first value, so the step that gives row `t` reads row `t - 1`."""
    t, op, outer = kernel.result, kernel.result.op, Writer(kernel, extents)
    assert isinstance(op, Recurrence)
    arguments, steps = list(map(outer.buffer, kernel.parameters)), t.shape[0] - op.states
    shape, buffers = (steps + 1, *t.shape[1:]), list(map(outer.buffer, t.operands))
    firsts = buffers[: op.states]
    states = [te.placeholder(extents.of(shape), t.dtype, "state") for _ in firsts]
    buffers[: op.states] = states
    moves = [n < op.states or x.shape[0] != 1 for n, x in enumerate(t.operands[:-1])] + [False]
    given = [
        placeholder("operand", (shape[0], *x.shape[1:]) if is_moving else x.shape, x.dtype)
        for x, is_moving in zip(t.operands, moves, strict=True)
    ]
    new = op.stepped(given)
    writer = Writer(Kernel([each for each in in_order(new) if each.operands], given), extents)
    for each, buffer, is_moving in zip(given, buffers, moves, strict=True):
        writer.provide(each, (lambda i, *at, x=buffer: x(i - 1, *at)) if is_moving else buffer)
    updates = [writer.stage(each, t.dtype, "update") for each in new]
    scan = te.scan(firsts, updates, states, name="states")
    loop = as_extern((scan[0] if states[1:] else scan).op, list, operations_of(updates))

    def stacked(row: Expr, *at: Expr) -> Expr:
        last = extents.index(steps)
        return tirx.if_then_else(row <= last, loop.output(0)(row, *at), loop.output(1)(last, *at))

    result = te.compute(extents.of(t.shape), stacked, "result") if states[1:] else loop.output(0)
    return te.create_prim_func([*arguments, result, *map(outer.buffer, extents.carriers)])
