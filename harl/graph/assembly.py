"""Calls of kernels as a Relax module that can be compiled. Reshapes are views."""

import hashlib
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import tvm
import tvm_ffi
from tvm import relax, tirx

from harl.build.plan import Plan, Step, View
from harl.core.dtypes import Array, bits
from harl.graph.catalogue import BACKWARDS, Call, Routine, Subgraph
from harl.graph.graph import is_weight
from harl.graph.kernels import serial
from harl.graph.ops.primitives import Reshape, Shape, Words
from harl.graph.ops.tensor import Tensor
from harl.graph.scratch import with_scratch_as_outputs
from harl.graph.settings import GRAPH
from harl.runtime.gpu_call import CHECK_FUNCTION
from harl.search_policies.sketches.plans.schedules import mirrored
from harl.sizes.shapes import ranges_of, sources_of
from harl.sizes.symbolic import UNBOUNDED, highest, varies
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
    """Writes the function `main`, inside `with main.function():`, and the same as a `plan`."""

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
        self._any_alignment = not on_gpu and any(map(is_weight, inputs))
        self._kernels: dict[tuple[range, bool], tuple[tvm.ir.GlobalVar, tirx.PrimFunc]] = {}
        shapes = [t.shape for t in inputs]
        sources = sources_of(shapes)
        axes = {(s.number, s.axis): tirx.Var(name, "int64") for name, s in sources.items()}
        self._symbols = {name: s.solved(axes[s.number, s.axis]) for name, s in sources.items()}
        self._values: dict[Tensor, tuple[relax.Expr, Shape]] = {}
        for number, t in enumerate(inputs):
            shape = [axes.get((number, a), size) for a, size in enumerate(self._shape(t.shape))]
            self._values[t] = relax.Var(f"input{number}", relax.TensorType(shape, t.dtype)), t.shape
        self.parameters = [self._values[t][0] for t in inputs]
        self.plan = Plan([View.new(t.shape, t.dtype) for t in inputs])
        if self._any_alignment:
            self.plan.input_alignment = 1
        self._storages = {t: v.storage for t, v in zip(inputs, self.plan.inputs, strict=True)}
        self.attributes: dict[str, object] = {}
        if sources and all(high < UNBOUNDED for _, high in ranges_of(shapes).values()):
            bounds = {name: highest(shapes[s.number][s.axis]) for name, s in sources.items()}
            # Else TVM's pool would keep an output of each size that there has been.
            self.attributes = {UPPER_BOUNDS: bounds, "relax.memory_plan_dynamic_func_output": True}

    def value(self, t: Tensor, shape: Shape | None = None) -> relax.Expr:
        shape, source = t.shape if shape is None else shape, _source(t)
        if source.value is not None:
            if source not in self._weights:
                self._weights[source] = weight_of(
                    np.asarray(source.value, order="C").reshape(shape)
                )
            constant = self._weights[source].constant
            self._values[source] = constant, tuple(map(int, constant.ty.shape.values))
        value, stored = self._values[source]
        if source.dtype != t.dtype:
            sizes = relax.ShapeExpr(self._shape(shape))
            return self.builder.emit(relax.op.memory.view(value, sizes, t.dtype))
        if stored == shape:
            return value
        # `reshape` would refuse sizes that TVM's simplifier doesn't see to be equal.
        view = relax.op.memory.view if varies(*shape) else relax.op.reshape
        return self.builder.emit(view(value, relax.ShapeExpr(self._shape(shape))))

    def view(self, t: Tensor, shape: Shape | None = None) -> View:
        """Once it has a `value`."""
        if (source := _source(t)) not in self._storages:
            weight = self._weights[source].constant.value
            self._storages[source] = View.new(source.shape, source.dtype, weight).storage
        return View(self._storages[source], t.shape if shape is None else shape, t.dtype)

    def emit(self, call: Call) -> None:
        symbol, func = self._kernel(call.routine, backwards=call.backwards)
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
        views = list(map(self.view, call.arguments, shapes))
        results = list(map(View.new, shapes, (str(each.dtype) for each in func.params)))[
            len(views) :
        ]
        self._storages |= {t: each.storage for t, each in zip(call.results, results, strict=False)}
        in_place = bool(func.attrs.get(serial.IN_PLACE_KEY))
        self.plan.steps.append(Step(symbol.name_hint, views + results, in_place))

    def alias(self, t: Tensor, same: Tensor) -> None:
        """`t` has the same bytes, so no kernel computes it."""
        self._values[t] = self._values[_source(same)]
        self._storages[t] = self._storages[_source(same)]

    def check(self, t: Tensor, messages: Sequence[str]) -> None:
        flags = self.value(t)
        if self._on_gpu:
            host = tvm.cpu()
            where = [tirx.const(each, "int64") for each in (host.dlpack_device_type(), host.index)]
            moved = relax.call_pure_packed("vm.builtin.to_device", flags, *where, ty_args=flags.ty)
            flags = self.builder.emit(moved)
        symbol = self.builder.add_func(serial.assertions(messages), CHECK_FUNCTION)
        self.builder.emit(relax.Call(symbol, [flags]))
        self.plan.steps.append(Step(symbol.name_hint, [self.view(t)]))

    def _shape(self, shape: Shape) -> list[tvm.ir.Expr]:
        return [expression(size, self._symbols, "int64") for size in shape]

    def _kernel(
        self, routine: Routine, *, backwards: bool
    ) -> tuple[tvm.ir.GlobalVar, tirx.PrimFunc]:
        if (key := (indices := routine.subgraphs, backwards)) not in self._kernels:
            funcs = [self._variant(index, backwards=backwards) for index in indices]
            func = funcs[0]
            if routine.ranges and any(index in self._scheduled for index in indices):
                func = dispatching(funcs, routine.ranges).with_attr("tirx.is_scheduled", True)
            func = func.without_attr(CELL_KEY)
            func = with_scratch_as_outputs(func) if self._on_gpu and not routine.ranges else func
            func = _at_any_alignment(func) if self._any_alignment else func
            self._kernels[key] = (
                self.builder.add_func(func, routine.symbol + BACKWARDS * backwards),
                func,
            )
        return self._kernels[key]

    def _variant(self, index: int, *, backwards: bool) -> tirx.PrimFunc:
        if index not in self._scheduled:
            return self._subgraphs[index].untuned
        mod = self._scheduled[index]
        mod = mirrored(self._subgraphs[index].func, mod) if backwards else mod
        func = mod["main"].without_attr("global_symbol")
        return func.with_attr("tirx.is_scheduled", True)


def _at_any_alignment(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """Weights that are mapped from a file, as `safetensors` does, lie at any element's address."""
    loose = {}
    for each in func.params:
        size = max(bits(str(each.dtype)) // 8, 1)
        loose[each] = tirx.decl_buffer(each.shape, each.dtype, str(each.name), data_alignment=size)
    return tvm_ffi.structural_map(func, (tvm.ir.Var, lambda var: loose.get(var, var)))


def _source(t: Tensor) -> Tensor:
    """Whose memory it is."""
    return _source(t.operands[0]) if isinstance(t.op, Reshape | Words) else t
