"""Rewriting a Relax graph by rules, from its inputs to its outputs."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tvm
from tvm import relax

from harl.measure.arguments import Array
from harl.search_policies.meta_schedule.blocks import identity

Rule = Callable[["Graph", Any], Any]
"""Given an operation on rewritten operands, it gives what replaces that, or None."""
OUTPUT_FUSABLE, OPAQUE = 4, 8
"""TVM's `op_pattern` of a kernel that takes in element-wise consumers, and of one that doesn't."""


class Graph:
    """The graph that is being built. Whatever a rule emits meets the rules in its turn."""

    def __init__(self, builder: relax.BlockBuilder, rules: Mapping[str, Rule]) -> None:
        self.builder, self._rules = builder, rules
        self._made: dict[int, tuple[int, Any]] = {}
        self._shared: set[int] = set()

    def emit(self, expr: Any) -> Any:
        expr = self.builder.normalize(expr)
        if isinstance(expr, tvm.ir.Var) or is_constant(expr):
            return expr
        rule = self._rules.get(name_of(expr))
        if rule is not None and (replaced := rule(self, expr)) is not None:
            return replaced
        var = self.builder.emit(expr)
        self._made[identity(var)] = len(self._made), expr
        return var

    def kernel(self, compute: Callable[..., Any], *operands: Any, name: str, pattern: int) -> Any:
        """Emit a tensor expression."""
        attributes = {"op_pattern": pattern}
        return self.emit(
            self.builder.call_te(
                compute, *operands, primfunc_name_hint=name, primfunc_attrs=attributes
            )
        )

    def reshape(self, value: Any, shape: Sequence[int]) -> Any:
        return self.emit(relax.op.reshape(value, list(shape)))

    def producer(self, value: Any, name: str, *, alone: bool = False) -> Any:
        """The operation of that name which made a value. `alone`: only if it has one use."""
        _, expr = self._made.get(identity(value), (0, None))
        fits = expr is not None and name_of(expr) == name
        return expr if fits and not (alone and identity(value) in self._shared) else None

    def age(self, value: Any) -> int:
        """A later value's is higher. Inputs and constants come first, and a view is its source."""
        if (view := self.producer(value, "reshape")) is not None:
            return self.age(view.args[0])
        return self._made.get(identity(value), (-1,))[0]

    def share(self, value: Any) -> None:
        self._shared.add(identity(value))


def rewrite(mod: tvm.IRModule, rules: Mapping[str, Rule]) -> tvm.IRModule:
    """`rules` are by `name_of`. What they leave unused is removed."""
    main, builder = mod["main"], relax.BlockBuilder(mod)
    graph, uses = Graph(builder, rules), uses_in(main)
    new: dict[int, Any] = {}
    builder.begin_scope(list(main.params))
    builder._begin_dataflow_block()
    try:
        for binding in bindings_of(main):
            value = new[identity(binding.var)] = graph.emit(_substitute(binding.value, new))
            if uses[identity(binding.var)] > 1:
                graph.share(value)
        output = builder.emit_output(_substitute(main.body.body, new))
    finally:
        block = builder._end_block()
    body = builder.normalize(relax.SeqExpr([block], output))
    builder.end_scope()
    rewritten = relax.Function(list(main.params), body, attrs=main.attrs)
    builder.update_func(mod.get_global_var("main"), rewritten)
    return relax.transform.DeadCodeElimination()(builder.get())


def bindings_of(main: relax.Function) -> list[Any]:
    return [binding for block in main.body.blocks for binding in block.bindings]


def uses_in(main: relax.Function) -> Counter[int]:
    values = [binding.value for binding in bindings_of(main)] + [main.body.body]
    return Counter(identity(operand) for value in values for operand in operands_of(value))


def operands_of(expr: Any) -> Iterator[Any]:
    """The variables and constants that an expression uses, out of their tuples."""
    if isinstance(expr, relax.Call | relax.Tuple):
        for part in expr.args if isinstance(expr, relax.Call) else expr.fields:
            yield from operands_of(part)
    elif isinstance(expr, relax.TupleGetItem):
        yield from operands_of(expr.tuple_value)
    elif isinstance(expr, tvm.ir.Var) or is_constant(expr):
        yield expr


def name_of(expr: Any) -> str:
    """Such as `nn.conv2d`; `item` for a part of a tuple."""
    if isinstance(expr, relax.Call) and isinstance(expr.op, tvm.ir.Op):
        return str(expr.op.name).removeprefix("relax.")
    return "item" if isinstance(expr, relax.TupleGetItem) else ""


def with_operands(call: Any, operands: Sequence[Any]) -> Any:
    return relax.Call(call.op, list(operands), call.attrs, call.ty_args)


def shape_of(value: Any) -> tuple[int, ...]:
    return tuple(int(size) for size in value.ty.shape.values)


def dtype_of(value: Any) -> str:
    return str(value.ty.dtype.dtype)


def is_constant(value: Any) -> bool:
    return isinstance(value, tvm.ir.GenericConst) and isinstance(value.ty, relax.TensorType)


def array_of(value: Any) -> Array:
    array: Array = value.value.numpy()
    return array


def constant(array: Any, dtype: Any = None) -> Any:
    """`relax.const` would narrow 64-bit types."""
    return relax.const(tvm.runtime.tensor(np.asarray(array, dtype, order="C")))


def _substitute(expr: Any, new: Mapping[int, Any]) -> Any:
    if isinstance(expr, relax.Call):
        return with_operands(expr, [_substitute(each, new) for each in expr.args])
    if isinstance(expr, relax.Tuple):
        return relax.Tuple([_substitute(each, new) for each in expr.fields])
    if isinstance(expr, relax.TupleGetItem):
        return relax.TupleGetItem(_substitute(expr.tuple_value, new), expr.index)
    return new.get(identity(expr), expr) if isinstance(expr, tvm.ir.Var) else expr
