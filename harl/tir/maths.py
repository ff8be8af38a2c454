"""The vector forms of `kernels.maths` as TIR expressions, for kernels that TVM schedules."""

import functools
from collections import Counter
from collections.abc import Callable

import tvm
import tvm_ffi
from tvm import tirx
from tvm.ir import Expr

from harl.kernels import expr, maths
from harl.kernels.nest import Value
from harl.tir.blocks import find
from harl.tir.operations import Node, Operations
from harl.tir.printer import is_printed
from harl.tir.seals import sealed, sealed_test

_LARGEST_TREE = 300_000
"""TVM's code generator substitutes each `Let` into its uses, so the time to build nested functions
grows exponentially. One that would have more nodes than this stays a call of the C library."""


def with_vector_maths(mod: tvm.IRModule) -> tvm.IRModule:
    """Schedule first: TVM's rules would take a polynomial for cheap, and compute it twice."""
    mod = mod.clone()
    for name, func in list(mod.functions_items()):
        if isinstance(func, tirx.PrimFunc) and not is_printed(func) and not _is_emulated(func):
            replace = functools.partial(_replaced, {})
            mod[name] = func.with_body(tvm_ffi.structural_map(func.body, (tvm.ir.Call, replace)))
    return mod


def _is_emulated(func: tirx.PrimFunc) -> bool:
    """TVM's emulation of these types passes over the value of a `Let`, and miscompiles it."""
    loaded = {str(load.ty.dtype) for load in find(func.body, tvm.ir.TensorLoad)}
    return any(dtype.startswith(("bfloat", "float8")) for dtype in loaded)


def _replaced(sizes: dict[Expr, int], call: Expr) -> Expr:
    """`sizes` has the nodes of each earlier replacement, written out as a tree."""
    name = str(getattr(call.op, "name", "")).rpartition(".")[2]
    operands = list(call.args)
    if name == "call_pure_extern":
        name = str(operands.pop(0).value).removesuffix("f")
    if name not in maths.FORMS or str(call.ty.dtype) != "float32":
        return call
    inner = (sum(sizes.get(let.var, 0) for let in find(x, tirx.Let)) for x in operands)
    size: dict[expr.Expr, int] = {expr.Var("x", "float32"): n + 1 for n in inner}
    for node in expr.nodes([maths.FORMS[name](*size)]):
        size.setdefault(node, 1 + sum(size[each] for each in node.args))
    if size[node] > _LARGEST_TREE:
        return call
    result = _Lets().converted(maths.FORMS[name], *operands)
    sizes[result.var] = size[node]
    return result


class _Lets(Operations):
    """Each value is sealed, so that TVM's simplifier sees one operation at a time.

    Only those that are used twice get a `Let`: TVM's passes analyse the whole tree behind each
    bound variable, and fail on one that is a vector of `bool`.
    """

    tir = tirx

    def __init__(self) -> None:
        self._values: dict[Value, Expr] = {}

    def converted(self, form: Callable[..., expr.Expr], *operands: Expr) -> Expr:
        given: dict[expr.Expr, Expr] = {expr.Var("x", "float32"): each for each in operands}
        nodes = list(expr.nodes([form(*given)]))
        uses, lets = Counter(each for node in nodes for each in node.args), []
        values = {x: Value(x.dtype, 1, x.value if x.op == "const" else None) for x in nodes}
        for node, value in values.items():
            if node.op != "const":
                args = [values[each] for each in node.args]
                self.define(value, self.expression(node.op, value, args) if args else given[node])
                if (uses[node] > 1 or not args) and node.dtype != "bool":
                    lets.append((variable := tirx.Var("x", node.dtype), self._values[value]))
                    self._values[value] = variable
        return functools.reduce(lambda x, let: tirx.Let(*let, x), lets[::-1], self.read(value))

    def intrinsic(self, dtype: str, name: str, *operands: Node) -> Node:
        """TVM can vectorise only its own intrinsics."""
        if name == "fmuladd":
            return operands[0] * operands[1] + operands[2]
        return getattr(tirx, {"fabs": "abs", "rint": "nearbyint"}.get(name, name))(*operands)

    def read(self, value: Value, lanes: int = 1) -> Node:
        if value.constant is None:
            return self._values[value]
        return self.literal(value.constant, value.dtype)

    def define(self, value: Value, node: Node) -> Value:
        is_test = value.dtype == "bool"
        self._values[value] = sealed_test(node) if is_test else sealed(node, always=True)
        return value
