"""A Relax function as a graph of ours."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import tvm
import tvm_ffi
from tvm import relax, tirx

from harl.core.dtypes import Array
from harl.graph.importers.converters import MISUSES, Argument, Refusal, RefusedError, Value
from harl.graph.importers.relax.operators import RELAX
from harl.graph.ops.primitives import Foreign, Opaque, Shape
from harl.graph.ops.tensor import (
    Origin,
    Tensor,
    UnsupportedError,
    constant,
    made_for,
    node,
    placeholder,
)
from harl.tir.blocks import identity
from harl.tir.unscheduled import reference_module


class LeftToTvmError(Exception):
    """Its argument is an operator that its converter can't take as it is used."""


def bindings_of(main: relax.Function) -> list[relax.Binding]:
    return [binding for block in main.body.blocks for binding in block.bindings]


def name_of(expr: relax.Expr) -> str:
    """Such as `nn.conv2d`. Empty for what is no call of an operator."""
    called = isinstance(expr, relax.Call) and isinstance(expr.op, tvm.ir.Op)
    return str(expr.op.name).removeprefix("relax.") if called else ""


def kind_of(kind: relax.Type) -> Any:
    """A tensor's shape and type, or a list of those."""
    if isinstance(kind, relax.TupleType):
        return list(map(kind_of, kind.fields))
    return tuple(int(size) for size in kind.shape.values), str(kind.dtype.dtype)


def translated(mod: tvm.IRModule, inputs: Sequence[Tensor]) -> list[Tensor]:
    main, refusals = mod["main"], []
    values: dict[int, Value] = dict(zip(map(identity, main.params), inputs, strict=True))
    for binding in bindings_of(main):
        name, call = name_of(binding.value), binding.value
        label = str(call.args[0].name_hint) if name == "call_tir" else name
        with made_for(origin := Origin(label, str(binding.var.name))):
            if name == "call_tir" and len(call.args) == 2:
                result = _foreign(
                    label, mod[call.args[0]], _value(call.args[1], values), binding.var.ty
                )
            elif name in RELAX:
                result = _converted(name, call, values, kind_of(binding.var.ty))
            elif isinstance(call, relax.Call):
                refusals.append(Refusal(origin, "has no kernel in TVM"))
                result = _stand_in(kind_of(binding.var.ty))
            else:
                result = _value(call, values)
        values[identity(binding.var)] = result
    if refusals:
        raise RefusedError(refusals)
    return _flat(_value(main.body.body, values))


def _stand_in(kind: Any) -> Value:
    return list(map(_stand_in, kind)) if isinstance(kind, list) else placeholder("refused", *kind)


def _flat(value: Value) -> list[Tensor]:
    return [t for each in value for t in _flat(each)] if isinstance(value, list) else [value]


def _value(expr: relax.Expr, values: dict[int, Value]) -> Value:
    """Of an operand or an attribute."""
    if isinstance(expr, tvm.ir.Var):
        return values[identity(expr)]
    if isinstance(expr, relax.TupleGetItem):
        return _value(expr.tuple_value, values)[expr.index]
    if isinstance(expr, tvm.ir.GenericConst) and isinstance(expr.ty, relax.TensorType):
        array = expr.value.numpy()
        return constant(array if array.ndim else array.item(), array.dtype.name)
    if isinstance(expr, tirx.IntImm | tirx.FloatImm):
        return expr.value
    for kind, field in ((relax.Tuple, "fields"), (relax.ShapeExpr, "values")):
        expr = getattr(expr, field) if isinstance(expr, kind) else expr
    return [_value(each, values) for each in expr] if isinstance(expr, tvm_ffi.Array) else expr


def _converted(name: str, call: relax.Expr, values: dict[int, Value], kind: Any) -> Value:
    arguments = [Argument(str(n), _value(x, values), False, True) for n, x in enumerate(call.args)]
    for field in () if call.attrs is None else type(call.attrs).__tvm_ffi_type_info__.fields:
        value = _value(getattr(call.attrs, field.name), values)
        arguments.append(Argument(field.name, value, value is None, False))
    try:
        result = RELAX[name](arguments, kind)
        return result if isinstance(kind, list) else result.astype(kind[1]).reshape(kind[0])
    except (UnsupportedError, *MISUSES):
        raise LeftToTvmError(name) from None


def _foreign(name: str, func: tirx.PrimFunc, operands: list[Tensor], kind: relax.Type) -> Value:
    several = isinstance(kinds := kind_of(kind), list)
    results: tuple[tuple[Shape, str], ...] = tuple(kinds) if several else (kinds,)

    @cache
    def built() -> tvm_ffi.Function:
        mod = tvm.IRModule({"main": func.with_attr("global_symbol", "main")})
        return tirx.build(reference_module(mod), target="llvm")["main"]

    def run(arrays: Sequence[Array]) -> list[Array]:
        outputs = [tvm.runtime.empty(*each) for each in results]
        built()(*(tvm.runtime.tensor(each.copy()) for each in arrays), *outputs)
        return [each.numpy() for each in outputs]

    kernel = Foreign(name, func, results, run)
    tensors = [node(Opaque(kernel, n), operands, *each) for n, each in enumerate(results)]
    return tensors if several else tensors[0]
