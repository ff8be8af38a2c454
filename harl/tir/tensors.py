"""A function from TE tensors, with all that they say.

`te.create_prim_func` drops a reduction's `init=` and `where=`, simplifies each stage's value, and
refuses a `te.scan`.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence

import tvm_ffi
from tvm import te, tirx

from harl.core.errors import HarlError, brief
from harl.core.settings import INPUT
from harl.tir.blocks import find, identity, size_of, substituted
from harl.tir.hazards import Arithmetic, Stage, key_of
from harl.tir.scans import as_extern
from harl.tir.sealing import Sealer
from harl.tir.seals import Expr, type_of
from harl.tir.traces import ignoring_schedule_errors

_NEUTRAL = {tirx.Add: 0, tirx.Mul: 1, tirx.Or: False, tirx.And: True}


def function_of(tensors: Sequence[te.Tensor]) -> tirx.PrimFunc:
    operations = operations_of(tensors)
    computed = [op for op in operations if isinstance(op, te.ComputeOp)]
    arithmetic = _arithmetic(computed, operations)
    sealing = Sealer(arithmetic) if arithmetic.has_hazard() else None
    if sealing or any(map(_is_read_wrongly, operations)):
        new: dict[Hashable, te.Tensor] = {}
        for op in operations:
            outputs = _outputs(_rebuilt(op, new, sealing))
            new |= dict(zip(map(key_of, _outputs(op)), outputs, strict=False))
        tensors = [new[key_of(each)] for each in tensors]
    try:
        return te.create_prim_func(list(tensors))
    except (RuntimeError, TypeError, ValueError) as error:
        raise HarlError(
            f"The tensors make no function ({brief(error)}). List every input, then outputs."
        ) from None


def stock_function_of(tensors: Sequence[te.Tensor]) -> tirx.PrimFunc | None:
    """What a script that uses TVM alone makes of them, unless that is another program."""
    reductions = (r for op in operations_of(tensors) for r in _reductions(op))
    if not any(r.init or _condition(r) for r in reductions):
        with ignoring_schedule_errors():  # Its simplifier fails on some unsigned arithmetic.
            return te.create_prim_func(tensors)
    return None


def operations_of(tensors: Sequence[te.Tensor]) -> list[te.Operation]:
    """Each operation comes after those that it reads."""
    done: dict[int, te.Operation] = {}
    left = [each.op for each in reversed(tensors)]
    while left:
        op = left[-1]
        if size_of(getattr(op, "body", []), INPUT.operations) > INPUT.operations:
            raise HarlError(
                f"{op.name} has an expression of over {INPUT.operations:,} operations, if each "
                "part counts as often as it is used. Give shared parts a te.compute of their own."
            )
        if waiting := [each.op for each in op.input_tensors if identity(each.op) not in done]:
            left += waiting
        else:
            done.setdefault(identity(op), left.pop())
    return list(done.values())


def _arithmetic(computed: Sequence[te.ComputeOp], every: Sequence[te.Operation]) -> Arithmetic:
    stages = []
    for op in computed:
        for r in _reductions(op):
            total = key_of(op.output(0)) if _usual_kind(r) is tirx.Add else None
            stages += [Stage(r.source, total, reduces=True), Stage([r.condition, *r.init])]
            stages.append(Stage(r.combiner.result if _usual_kind(r) is None else []))
        if not op.reduce_axis:
            pairs = zip(op.body, _outputs(op), strict=True)
            stages += [Stage([value], key_of(output)) for value, output in pairs]
    sizes = find([each.shape for op in every for each in _outputs(op)], tirx.Var)
    return Arithmetic(stages, [a for op in computed for a in (*op.axis, *op.reduce_axis)], sizes)


def _is_read_wrongly(op: te.Operation) -> bool:
    return isinstance(op, te.ScanOp) or any(
        r.init or _condition(r) or any(map(_offset, r.axis)) for r in _reductions(op)
    )


def _rebuilt(
    op: te.Operation, new: dict[Hashable, te.Tensor], sealing: Sealer | None
) -> te.Operation:
    """Reading the `new` tensors."""

    def moved(value: object) -> Expr:
        return tvm_ffi.structural_map(value, (te.Tensor, lambda t: new.get(key_of(t), t)))

    if isinstance(op, te.PlaceholderOp):
        return op
    if isinstance(op, te.ScanOp):
        return as_extern(op, moved, operations_of(list(moved(op.update))))
    name, tag, attributes = op.name, op.tag, moved(op.attrs)
    if isinstance(op, te.ExternOp):
        buffers = op.input_placeholders, op.output_placeholders
        return te._ffi_api.ExternOp(name, tag, attributes, moved(op.inputs), *buffers, op.body)
    r = next(_reductions(op), None)
    if r is None:
        body = [moved(sealing.result(each) if sealing else each) for each in op.body]
        return te._ffi_api.ComputeOp(name, tag, attributes, op.axis, body)
    # A sum that is followed by an addition keeps the fast kernels of a product.
    adds_start = _usual_kind(r) is tirx.Add and bool(r.init) and _is_neutral(r)
    combiner, sources, axes, test, start = moved(_reduction(r, not adds_start, sealing))
    # The condition and the start stay, since TE finds the tensors that a stage reads there.
    body = [tirx.Reduce(combiner, sources, axes, test, n, start) for n in range(len(sources))]
    op = te._ffi_api.ComputeOp(name, tag, attributes, op.axis, body)
    if not adds_start:
        return op
    total = tirx.Add(op.output(0)(*(axis.var for axis in op.axis)), moved(r.init[0]))
    total = sealing.result(total) if sealing else total
    return te._ffi_api.ComputeOp(f"{name}_init", tag, {}, op.axis, [total])


def _reduction(r: tirx.Reduce, with_start: bool, sealing: Sealer | None) -> list[object]:
    """Its start and its condition become parts of its reducer, and its axes count from zero."""
    combiner, test, usual = r.combiner, r.condition, _usual_kind(r)
    sources, results, start = list(r.source), list(combiner.result), list(r.init) * with_start
    if sealing:
        wraps = usual is tirx.Add and sealing.arithmetic.sum_overflows(sources[0])
        sources = [sealing.sealed(each, term=True) for each in sources]
        results = results if usual and not wraps else sealing.sealed(results)
        test, start = sealing.sealed(test), list(sealing.sealed(start))
    if _condition(r) and (_is_neutral(r) or (usual in (tirx.Max, tirx.Min) and not start)):
        sources = [tirx.if_then_else(test, sources[0], combiner.identity_element[0])]
    elif _condition(r):
        results = [
            tirx.if_then_else(test, *each) for each in zip(results, combiner.lhs, strict=True)
        ]
    axes, old, shifted = list[tirx.IterVar](), [axis.var for axis in r.axis], list[Expr]()
    for axis in r.axis:  # The range of one may depend on those before it.
        low, extent = substituted([axis.dom.min, axis.dom.extent], old[: len(shifted)], shifted)
        is_kept = not _offset(axis) and extent.same_as(axis.dom.extent)
        axes.append(axis if is_kept else te.reduce_axis((extent * 0, extent), str(axis.var.name)))
        shifted.append(axes[-1].var + low)
    sources, results, test = substituted([sources, results, test], old, shifted)
    combiner = tirx.CommReducer(
        combiner.lhs, combiner.rhs, results, start or combiner.identity_element
    )
    return [combiner, sources, axes, test, start]


def _usual_kind(r: tirx.Reduce) -> type | None:
    """The one operation by which it combines two values, if that needs no seal."""
    (result, *others), combiner = r.combiner.result, r.combiner
    if others or type(result) not in (*_NEUTRAL, tirx.Max, tirx.Min):
        return None
    plain = result.a.same_as(combiner.lhs[0]) and result.b.same_as(combiner.rhs[0])
    wraps = isinstance(result, tirx.Mul) and "int" in type_of(result)
    return type(result) if plain and not wraps else None


def _is_neutral(r: tirx.Reduce) -> bool:
    first, kind = r.combiner.identity_element[0], _usual_kind(r)
    return kind in _NEUTRAL and getattr(first, "value", None) == _NEUTRAL[kind]


def _condition(r: tirx.Reduce) -> bool:
    return not (isinstance(r.condition, tirx.IntImm) and r.condition.value)


def _offset(axis: tirx.IterVar) -> bool:
    return not (isinstance(axis.dom.min, tirx.IntImm) and axis.dom.min.value == 0)


def _reductions(op: te.Operation) -> Iterator[tirx.Reduce]:
    """One or none: those of a reducer of several values differ only in which they give."""
    if isinstance(op, te.ComputeOp) and isinstance(op.body[0], tirx.Reduce):
        yield op.body[0]


def _outputs(op: te.Operation) -> list[te.Tensor]:
    return [op.output(number) for number in range(op.num_outputs)]
