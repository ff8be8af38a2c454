"""Calls of kernels as a Relax module that can be compiled. Reshapes are views."""

import hashlib
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import tvm
from tvm import relax, tirx

from harl.core.dtypes import Array
from harl.core.shapes import ranges_of, sources_of
from harl.core.sizes import UNBOUNDED, highest, varies
from harl.graph.catalogue import Call, Routine, Subgraph
from harl.graph.kernels import serial
from harl.graph.ops.primitives import Reshape, Shape
from harl.graph.ops.tensor import Tensor
from harl.graph.scratch import with_scratch_as_outputs
from harl.graph.settings import GRAPH
from harl.runtime.gpu_call import CHECK_FUNCTION
from harl.tir.dispatch import dispatching
from harl.tir.variables import CELL_KEY, Variables, expression, variables_in

UPPER_BOUNDS = "tir_var_upper_bound"


@dataclass(frozen=True)
class Weight:
    """While one is held, every network of the process that has the same values shares them."""

    constant: relax.Expr


_WEIGHTS = weakref.WeakValueDictionary[object, Weight]()


def weight_of(array: Array) -> Weight:
    """`relax.const` of an array would narrow 64-bit types."""
    if array.nbytes < GRAPH.shared_from_bytes:
        return Weight(relax.const(tvm.runtime.tensor(array)))
    key = array.shape, array.dtype.name, hashlib.sha256(array.view(np.uint8).data).digest()
    if (weight := _WEIGHTS.get(key)) is None:
        weight = _WEIGHTS[key] = Weight(relax.const(tvm.runtime.tensor(array)))
    return weight


class Main:
    """Writes the function `main`, inside `with main.function():`."""

    def __init__(
        self,
        inputs: Sequence[Tensor],
        subgraphs: Sequence[Subgraph],
        scheduled: Mapping[int, tvm.IRModule],
        weights: dict[Tensor, Weight],
        *,
        on_gpu: bool,
    ) -> None:
        self.builder, self._subgraphs, self._scheduled = relax.BlockBuilder(), subgraphs, scheduled
        self._weights, self._on_gpu = weights, on_gpu
        self._kernels: dict[range, tuple[tvm.ir.GlobalVar, tirx.PrimFunc]] = {}
        shapes = [t.shape for t in inputs]
        sources = sources_of(shapes)
        axes = {(s.number, s.axis): tirx.Var(name, "int64") for name, s in sources.items()}
        self._symbols = {name: s.solved(axes[s.number, s.axis]) for name, s in sources.items()}
        self._values: dict[Tensor, tuple[relax.Expr, Shape]] = {}
        for number, t in enumerate(inputs):
            shape = [axes.get((number, a), size) for a, size in enumerate(self._shape(t.shape))]
            self._values[t] = relax.Var(f"input{number}", relax.TensorType(shape, t.dtype)), t.shape
        self.parameters = [self._values[t][0] for t in inputs]
        self.attributes: dict[str, object] = {}
        if sources and all(high < UNBOUNDED for _, high in ranges_of(shapes).values()):
            bounds = {name: highest(shapes[s.number][s.axis]) for name, s in sources.items()}
            # Else TVM's pool would keep an output of each size that there has been.
            self.attributes = {UPPER_BOUNDS: bounds, "relax.memory_plan_dynamic_func_output": True}

    def value(self, t: Tensor, shape: Shape | None = None) -> relax.Expr:
        shape = t.shape if shape is None else shape
        source = t.operands[0] if isinstance(t.op, Reshape) else t
        if source.value is not None:
            if source not in self._weights:
                self._weights[source] = weight_of(
                    np.asarray(source.value, order="C").reshape(shape)
                )
            constant = self._weights[source].constant
            self._values[source] = constant, tuple(map(int, constant.ty.shape.values))
        value, stored = self._values[source]
        if stored == shape:
            return value
        # `reshape` would refuse sizes that TVM's simplifier doesn't see to be equal.
        view = relax.op.memory.view if varies(*shape) else relax.op.reshape
        return self.builder.emit(view(value, relax.ShapeExpr(self._shape(shape))))

    def emit(self, call: Call) -> None:
        symbol, func = self._kernel(call.routine)
        variables = Variables({str(var.name): var for var in variables_in(func)})
        shapes = [
            tuple(variables.value(extent, call.routine.meanings) for extent in each.shape)
            for each in func.params
        ]
        arguments = list(map(self.value, call.arguments, shapes))
        made_here = zip(shapes, func.params, strict=True)
        kinds = [relax.TensorType(self._shape(s), str(each.dtype)) for s, each in made_here]
        kinds = kinds[len(arguments) :]
        several = len(kinds) > 1
        made = self.builder.emit(relax.call_tir(symbol, arguments, kinds if several else kinds[0]))
        for number, t in enumerate(call.results):
            value = self.builder.emit(made[number]) if several else made
            self._values[t] = value, shapes[len(arguments) + number]

    def check(self, flags: relax.Expr, messages: Sequence[str]) -> None:
        if self._on_gpu:
            host = tvm.cpu()
            where = [tirx.const(each, "int64") for each in (host.dlpack_device_type(), host.index)]
            moved = relax.call_pure_packed("vm.builtin.to_device", flags, *where, ty_args=flags.ty)
            flags = self.builder.emit(moved)
        symbol = self.builder.add_func(serial.assertions(messages), CHECK_FUNCTION)
        self.builder.emit(relax.Call(symbol, [flags]))

    def _shape(self, shape: Shape) -> list[tvm.ir.Expr]:
        return [expression(size, self._symbols, "int64") for size in shape]

    def _kernel(self, routine: Routine) -> tuple[tvm.ir.GlobalVar, tirx.PrimFunc]:
        if (indices := routine.subgraphs) not in self._kernels:
            funcs = list(map(self._variant, indices))
            func = funcs[0]
            if routine.ranges and any(index in self._scheduled for index in indices):
                func = dispatching(funcs, routine.ranges).with_attr("tirx.is_scheduled", True)
            func = func.without_attr(CELL_KEY)
            func = with_scratch_as_outputs(func) if self._on_gpu and not routine.ranges else func
            self._kernels[indices] = self.builder.add_func(func, routine.symbol), func
        return self._kernels[indices]

    def _variant(self, index: int) -> tirx.PrimFunc:
        if index not in self._scheduled:
            return self._subgraphs[index].func
        func = self._scheduled[index]["main"].without_attr("global_symbol")
        return func.with_attr("tirx.is_scheduled", True)
