"""Reading Ansor's `ComputeDAG` as a `Program`. Each of its compute operations is one stage."""

import itertools
import math
from collections.abc import Sequence

from tvm import auto_scheduler, te, tir

from harl.kernels.expr import LARGEST, TRUE, Buffer, Expr, Reduction, Var, axis, index, select
from harl.kernels.program import Program, Stage, UnsupportedError, guarded
from harl.tir.reader.expressions import Expressions, Node, checked_type, stored
from harl.tir.reader.writes import reduced


def program_of(dag: auto_scheduler.ComputeDAG) -> Program:
    """It raises `UnsupportedError` for whatever a `Program` can't say exactly."""
    expressions = Expressions(lambda x: str(x.dtype), _identity, rounding="round")
    arguments = tuple(_declared(each, expressions) for each in dag.tensors)
    if len(set(arguments)) < len(arguments):
        raise UnsupportedError("it takes one tensor twice")
    stages = []
    for op in dag.ops:
        if isinstance(op, te.ComputeOp):
            stages.append(_stage(op, expressions))
        elif not isinstance(op, te.PlaceholderOp):
            raise UnsupportedError(f"{op.name} is not defined by te.compute")
        elif _identity(op.output(0)) not in expressions.buffers:
            raise UnsupportedError(f"it reads {op.name}, which is not among its arguments")
    return Program(arguments, tuple(stages))


def _identity(node: Node) -> int:
    """One output of an operation may be several `Tensor` objects."""
    if isinstance(node, te.Tensor):
        return _identity(node.op) + int(node.value_index)
    return int(node.handle.value)


def _declared(tensor: te.Tensor, expressions: Expressions) -> Buffer:
    if _identity(tensor) not in expressions.buffers:
        taken = {each.name for each, _ in expressions.buffers.values()}
        names = (f"{tensor.name}_{n}" if n else str(tensor.name) for n in itertools.count())
        shape = tuple(map(expressions.index, tensor.shape))
        if any(each.op != "const" for each in shape):
            raise UnsupportedError(f"the shape of {tensor.name} is not a constant")
        if math.prod(each.high for each in shape) > LARGEST:
            raise UnsupportedError(f"{tensor.name} has over {LARGEST:,} elements")
        name = next(each for each in names if each not in taken)
        buffer = Buffer(name, checked_type(str(tensor.dtype)), shape)
        expressions.buffers[_identity(tensor)] = buffer, ()
    return expressions.place(tensor)[0]


def _axis(variable: tir.IterVar, expressions: Expressions) -> Var:
    start, extent = map(expressions.index, (variable.dom.min, variable.dom.extent))
    if extent.op == "const" and extent.value > LARGEST:
        raise UnsupportedError(f"the extent of {variable.var.name} is too large")
    new = axis(str(variable.var.name), extent)
    expressions.indices.is_data[new] = expressions.indices.depends_on_data(extent)
    expressions.bind(variable.var, start if extent is index(1) else start + new)
    return new


def _stage(op: te.ComputeOp, expressions: Expressions) -> Stage:
    outputs = tuple(_declared(op.output(n), expressions) for n in range(op.num_outputs))
    axes, dtypes = tuple(_axis(each, expressions) for each in op.axis), [x.dtype for x in outputs]

    def read(nodes: Sequence[Node]) -> list[Expr]:
        return list(map(stored, map(expressions.read, nodes), dtypes))

    if not isinstance(node := op.body[0], tir.Reduce):
        return Stage(outputs, axes, tuple(read(op.body)))
    loops = [_axis(each, expressions) for each in node.axis]
    loops = [each for each in loops if each.extent is not index(1)]
    test, terms, combiner = expressions.read(node.condition), read(node.source), node.combiner
    totals = tuple(Var("total", each) for each in dtypes)
    values = *totals, *(terms if test is TRUE else guarded(terms))
    for variable, value in zip([*combiner.lhs, *combiner.rhs], values, strict=True):
        expressions.bind(variable, value)
    updates = tuple(select(test, *each) for each in zip(read(combiner.result), totals, strict=True))
    reduction = Reduction(tuple(loops), tuple(each.extent for each in loops), totals, (), updates)
    starts = read(list(node.init) or combiner.identity_element)
    return Stage(outputs, axes, tuple(reduced(reduction, starts)))
