"""A `te.scan` as a `te.extern` with a serial loop, since `te.create_prim_func` takes no scan."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import tvm
import tvm_ffi
from tvm import te, tirx

from harl.core.errors import HarlError
from harl.tir.blocks import find, substituted
from harl.tir.hazards import branches_of, key_of, load_of
from harl.tir.seals import Expr


def as_extern(
    scan: te.ScanOp, moved: Callable[[Any], Sequence[te.Tensor]], stages: Sequence[te.Operation]
) -> te.ExternOp:
    """`moved` gives the tensors that replace the scan's, and `stages` compute its updates.

    The outputs are the states, and then the other tensors that a step computes.
    """
    starts, updates, states = map(moved, (scan.init, scan.update, scan.state_placeholder))
    inner, steps = set(map(key_of, states)), list[te.ComputeOp]()
    for op in stages:
        if any(each.op.same_as(op) for each in updates) or inner & set(
            map(key_of, op.input_tensors)
        ):
            steps.append(op)
            inner |= {key_of(op.output(n)) for n in range(op.num_outputs)}
    for op in steps:
        _require_step(scan, op, set(map(key_of, states)), inner)
    if len(set(map(key_of, updates))) < len(updates):
        raise HarlError(f"Two states of {scan.name} have one update. Give each a te.compute.")

    computed = [op.output(n) for op in steps for n in range(op.num_outputs)]
    outputs = {key_of(each): each for each in (*updates, *computed)}
    read = (*starts, *(each for op in steps for each in op.input_tensors))
    inputs = {key_of(each): each for each in read if key_of(each) not in inner}
    names = {key_of(each): scan.name for each in updates}
    buffers = {
        key: tirx.decl_buffer(each.shape, each.dtype, names.get(key, each.op.name))
        for key, each in (inputs | outputs).items()
    }
    buffers |= {key_of(a): buffers[key_of(b)] for a, b in zip(states, updates, strict=True)}

    body = []
    for start, state in zip(starts, states, strict=True):
        axes = [te.reduce_axis((0, each), f"i{n}") for n, each in enumerate(start.shape)]
        at = tuple(each.var for each in axes)
        body.append(_loops(axes, tirx.BufferStore(buffers[key_of(state)], start(*at), at)))
    time = scan.scan_axis
    body.append(_loops([time], tirx.stmt_seq(*(_step(op, time.var, buffers) for op in steps))))

    def loaded(x: Expr) -> Expr:
        return buffers[found[0]][tuple(found[1])] if (found := load_of(x)) else x

    statement = tvm_ffi.structural_map(tirx.stmt_seq(*body), (tvm.ir.Call, loaded))
    ends = ([buffers[key] for key in each] for each in (inputs, outputs))
    return te._ffi_api.ExternOp(scan.name, scan.tag, {}, list(inputs.values()), *ends, statement)


def _require_step(
    scan: te.ScanOp, op: te.Operation, states: set[Hashable], inner: set[Hashable]
) -> None:
    """A stage of the step reads the states at earlier steps, and other stages at its own."""
    analyzer, first = tvm.sym.Analyzer(), scan.scan_axis.dom.min
    if not (isinstance(op, te.ComputeOp) and op.axis) or not analyzer.can_prove_equal(
        op.axis[0].dom.extent, first + scan.scan_axis.dom.extent
    ):
        raise HarlError(
            f"{op.name} is in the step of {scan.name}, so it must be a te.compute whose first axis "
            "is the scan's."
        )
    time = op.axis[0].var
    analyzer.bind(time, tvm.ir.Range(first, op.axis[0].dom.extent))
    for axis in (*op.axis[1:], *op.reduce_axis):
        analyzer.bind(axis.var, axis.dom)
    parts = find(op.body, Expr)
    has_tests = any(map(branches_of, parts))
    for key, indices in (found for each in parts if (found := load_of(each)) and found[0] in inner):
        if key not in states and not analyzer.can_prove_equal(indices[0], time):
            raise HarlError(
                f"{op.name} reads another stage of {scan.name} at the step {indices[0]}. Only a "
                "state can be read at an earlier step: make that stage one."
            )
        is_earlier = analyzer.can_prove(indices[0] < time)
        if key in states and not (
            is_earlier and (has_tests or analyzer.can_prove(indices[0] >= 0))
        ):
            raise HarlError(
                f"{op.name} reads the state of {scan.name} at {indices[0]}. It must be a step "
                f"before {time.name}, and the init must have as many rows as it looks back."
            )


def _step(op: te.ComputeOp, time: tirx.Var, buffers: dict[Hashable, tirx.Buffer]) -> tirx.Stmt:
    """One row of a stage. A reduction's start and condition are already in its reducer."""
    at = tuple(axis.var for axis in op.axis)
    targets = [buffers[key_of(op.output(n))] for n in range(op.num_outputs)]

    def stores(values: Sequence[Expr]) -> tirx.Stmt:
        names = [tirx.Var("next", each.ty) for each in values] if values[1:] else []
        pairs = zip(targets, names or values, strict=True)
        stored = (tirx.BufferStore(target, value, at) for target, value in pairs)
        return tirx.stmt_seq(*map(tirx.Bind, names, values), *stored)

    if isinstance(r := op.body[0], tirx.Reduce):
        operands = *(each[at] for each in targets), *r.source
        results = substituted(r.combiner.result, [*r.combiner.lhs, *r.combiner.rhs], operands)
        update = _loops(r.axis, stores(list(results)))
        body = tirx.stmt_seq(stores(list(r.combiner.identity_element)), update)
    else:
        body = stores(list(op.body))
    return substituted(_loops(op.axis[1:], body), at[:1], [time])


def _loops(axes: Sequence[tirx.IterVar], body: tirx.Stmt) -> tirx.Stmt:
    """Each loop has a variable of its own, since stages may share an axis."""
    for axis in reversed(list(axes)):
        var = tirx.Var(str(axis.var.name), axis.var.ty)
        body = substituted(body, [axis.var], [var])
        body = tirx.For(var, axis.dom.min, axis.dom.extent, tirx.ForKind.SERIAL, body)
    return body
