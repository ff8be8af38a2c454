"""A graph as calls of its distinct kernels, and those as a Relax module that can be compiled."""

import re
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import tvm
import tvm_ffi
from tvm import relax, tirx

from harl.core.dtypes import bits
from harl.core.hardware import Hardware
from harl.core.task_weights import TaskWeights
from harl.graph.graph import Graph, without_repeats
from harl.graph.kernels import serial
from harl.graph.kernels.fused import fused
from harl.graph.kernels.recipe import Recipe
from harl.graph.kernels.winograd import winograd
from harl.graph.ops import indexing
from harl.graph.ops.primitives import Argsort, Contract, Opaque, Reshape, Scan, Scatter, Shape
from harl.graph.ops.tensor import Origin, Tensor, made_for, node
from harl.graph.passes import layout, weights
from harl.graph.passes.fusion import Kernel, kernels_of
from harl.graph.scratch import with_scratch_as_outputs
from harl.runtime.gpu_call import CHECK_FUNCTION

MAX_NAME = 48
_NOISE = re.compile(r".*[.:]|^_|native_|scaled_dot_product_|_legit.*|_with_indices|constant_|_nd$")


@dataclass(frozen=True)
class Subgraph:
    name: str
    func: tirx.PrimFunc
    weights: frozenset[int]
    """The parameters that are given constants."""


@dataclass(frozen=True)
class Call:
    subgraph: int
    arguments: Sequence[Tensor]
    results: Sequence[Tensor]


@dataclass(frozen=True)
class Step:
    """One kernel of the graph. Where it can be computed in several ways, all are tuned."""

    kernel: Kernel
    ways: Sequence[Sequence[Call]]


@dataclass(frozen=True)
class Program:
    graph: Graph
    """With no checks: its last output holds their flags, if it has `messages`."""
    messages: Sequence[str]
    steps: Sequence[Step]
    subgraphs: Sequence[Subgraph]
    on_gpu: bool
    _constants: dict[Tensor, relax.Expr] = field(default_factory=dict)

    @property
    def weights(self) -> TaskWeights:
        ways = [[[call.subgraph for call in way] for way in step.ways] for step in self.steps]
        calls = Counter(subgraph for each in ways if len(each) == 1 for subgraph in each[0])
        return TaskWeights(len(self.subgraphs), calls, [each for each in ways if len(each) > 1])

    @property
    def weight_bytes(self) -> int:
        read = {t for step in self.steps for t in step.kernel.parameters if t.value is not None}
        return sum(t.size * bits(t.dtype) // 8 for t in read)

    def assemble(
        self,
        picks: Sequence[int],
        scheduled: Mapping[int, tvm.IRModule],
        outputs: Sequence[Tensor] | None = None,
    ) -> tvm.IRModule:
        """With one way at each choice, and these subgraphs' scheduled forms.

        In place of the graph's, `outputs` may be the results of any steps.
        """
        main, left = _Main(self, scheduled), iter(picks)
        with main.builder.function("main", [main.value(each) for each in self.graph.inputs]):
            for step in self.steps:
                for call in step.ways[next(left) if len(step.ways) > 1 else 0]:
                    main.emit(call)
            results = [main.value(each) for each in outputs or self.graph.outputs]
            if self.messages and outputs is None:
                main.check(results.pop())
            main.builder.emit_func_output(results[0] if len(results) == 1 else relax.Tuple(results))
        return main.builder.get()


def lower(graph: Graph, hardware: Hardware) -> Program:
    """Choose layouts, fold, pack weights and fuse."""
    graph, messages = _with_flags(without_repeats(graph))
    graph = without_repeats(layout.in_memory_order(graph))
    graph = weights.packed(weights.folded(graph), hardware)
    catalogue, steps = _Catalogue(), []
    for kernel in kernels_of(graph):
        ways = filter(None, [[_recipe(kernel, hardware)], winograd(kernel, hardware)])
        steps.append(Step(kernel, [[catalogue.call(each) for each in way] for way in ways]))
    return Program(graph, messages, steps, catalogue.subgraphs, hardware.gpu is not None)


def _with_flags(graph: Graph) -> tuple[Graph, list[str]]:
    """The checks become one more output, with a flag for each."""
    flags = {check.failed: check.message for check in reversed(graph.checks)}
    if not flags:
        return graph, []
    with made_for(Origin("check")):
        joined = indexing.concat(list(flags)[::-1], 0)
    return Graph(graph.inputs, [*graph.outputs, joined]), list(flags.values())[::-1]


def _recipe(kernel: Kernel, hardware: Hardware) -> Recipe:
    t = kernel.result
    if isinstance(t.op, Opaque):
        foreign = t.op.kernel
        results = [
            t if number == t.op.result else node(Opaque(foreign, number), t.operands, *kind)
            for number, kind in enumerate(foreign.results)
        ]
        return Recipe(foreign.name, foreign, lambda: foreign.func, t.operands, results)
    write = partial(fused, kernel, on_gpu=hardware.gpu is not None)
    if isinstance(t.op, Scan | Scatter | Argsort):
        write = partial(serial.serial, kernel, on_gpu=hardware.gpu is not None)
    return Recipe(_name(kernel), kernel.key(), write, kernel.parameters, [t, *serial.scratch_of(t)])


def _name(kernel: Kernel) -> str:
    """Its operators, such as `linear_gelu`, with that of its product first."""
    members = sorted(kernel.members, key=lambda t: not isinstance(t.op, Contract))
    words = dict.fromkeys(_NOISE.sub("", t.origin.operator) for t in members)
    return re.sub(r"\W+", "_", "_".join(words), flags=re.ASCII)[:MAX_NAME]


class _Catalogue:
    def __init__(self) -> None:
        self.subgraphs: list[Subgraph] = []
        self._by_key: dict[Hashable, int] = {}
        self._by_hash: dict[int, int] = {}

    def call(self, recipe: Recipe) -> Call:
        if recipe.key not in self._by_key:
            self._by_key[recipe.key] = self._enrol(recipe)
        return Call(self._by_key[recipe.key], recipe.arguments, recipe.results)

    def _enrol(self, recipe: Recipe) -> int:
        func = recipe.write().without_attr("global_symbol")
        known = self._by_hash.setdefault(tvm_ffi.structural_hash(func), len(self.subgraphs))
        if known < len(self.subgraphs) and tvm_ffi.structural_equal(
            self.subgraphs[known].func, func
        ):
            return known
        constants = frozenset(i for i, t in enumerate(recipe.arguments) if t.value is not None)
        data = [t for t in recipe.arguments if t.value is None][:1]
        shapes = ">".join("x".join(map(str, t.shape)) for t in (*data, recipe.results[0]))
        self.subgraphs.append(Subgraph(f"{recipe.name} {shapes}".strip(), func, constants))
        return len(self.subgraphs) - 1


class _Main:
    """Writes the Relax function. Reshapes are views."""

    def __init__(self, program: Program, scheduled: Mapping[int, tvm.IRModule]) -> None:
        self.builder, self._program, self._scheduled = relax.BlockBuilder(), program, scheduled
        self._kernels: dict[int, tuple[tvm.ir.GlobalVar, tirx.PrimFunc]] = {}
        self._values: dict[Tensor, relax.Expr] = {
            t: relax.Var(f"input{number}", relax.TensorType(t.shape, t.dtype))
            for number, t in enumerate(program.graph.inputs)
        }

    def value(self, t: Tensor, shape: Shape | None = None) -> relax.Expr:
        shape = t.shape if shape is None else shape
        source = t.operands[0] if isinstance(t.op, Reshape) else t
        if source.value is not None:
            constants = self._program._constants
            if source not in constants:
                # `relax.const` of an array would narrow 64-bit types.
                array = np.asarray(source.value, order="C").reshape(shape)
                constants[source] = relax.const(tvm.runtime.tensor(array))
            self._values[source] = constants[source]
        value = self._values[source]
        if tuple(map(int, value.ty.shape.values)) == shape:
            return value
        return self.builder.emit(relax.op.reshape(value, list(shape)))

    def emit(self, call: Call) -> None:
        subgraph = self._program.subgraphs[call.subgraph]
        if call.subgraph not in self._kernels:
            func = subgraph.func
            if call.subgraph in self._scheduled:
                func = self._scheduled[call.subgraph]["main"].without_attr("global_symbol")
                func = func.with_attr("tirx.is_scheduled", True)
            name = f"kernel{call.subgraph}_{subgraph.name.partition(' ')[0]}"
            func = with_scratch_as_outputs(func) if self._program.on_gpu else func
            self._kernels[call.subgraph] = self.builder.add_func(func, name), func
        symbol, func = self._kernels[call.subgraph]
        shapes = [tuple(map(int, each.shape)) for each in func.params]
        arguments = list(map(self.value, call.arguments, shapes))
        dtypes = [t.dtype for t in call.results]
        dtypes += [str(each.dtype) for each in func.params[len(subgraph.func.params) :]]
        kinds = [relax.TensorType(*k) for k in zip(shapes[len(arguments) :], dtypes, strict=True)]
        several = len(kinds) > 1
        made = self.builder.emit(relax.call_tir(symbol, arguments, kinds if several else kinds[0]))
        for number, t in enumerate(call.results):
            self._values[t] = self.builder.emit(made[number]) if several else made

    def check(self, flags: relax.Expr) -> None:
        if self._program.on_gpu:
            host = tvm.cpu()
            where = [tirx.const(each, "int64") for each in (host.dlpack_device_type(), host.index)]
            moved = relax.call_pure_packed("vm.builtin.to_device", flags, *where, ty_args=flags.ty)
            flags = self.builder.emit(moved)
        symbol = self.builder.add_func(serial.assertions(self._program.messages), CHECK_FUNCTION)
        self.builder.emit(relax.Call(symbol, [flags]))
