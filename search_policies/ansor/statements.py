"""The stages of a state, as `Statement`s."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import tvm
from tvm import te, tir
from tvm.auto_scheduler.loop_state import Stage as AnsorStage
from tvm.auto_scheduler.loop_state import StateObject
from tvm.runtime import Object

from harl.search_policies.ansor.steps import Annotation, Steps
from harl.search_policies.describe.slopes import Position, position, slope
from harl.search_policies.describe.statement import Operand, Slopes, operation_kind

_INLINED = 1
_THREAD_AXES = {4: "vthread", 5: "blockIdx", 7: "blockIdx", 9: "blockIdx"} | dict.fromkeys(
    (6, 8, 10), "threadIdx"
)


@dataclass(frozen=True)
class Iter:
    extent: int | None
    """None where it isn't a constant."""
    reduction: bool
    annotation: int

    @property
    def free(self) -> bool:
        """Whether it may be made parallel or vectorised."""
        return not self.reduction and self.annotation == Annotation.NONE


def iterators_of(stage: AnsorStage) -> list[Iter]:
    iterators = []
    for each in stage.iters:
        extent = None if each.range is None else each.range.extent
        constant = int(extent) if isinstance(extent, tir.IntImm) else None
        # A fusion of both kinds is neither, and no more parallel than a reduction is.
        iterators.append(Iter(constant, int(each.iter_kind) != 0, int(each.annotation)))
    return iterators


def computes(stage: AnsorStage) -> bool:
    """Whether a stage has loops of its own."""
    return isinstance(stage.op, te.ComputeOp) and int(stage.compute_at) != _INLINED


@dataclass(frozen=True)
class _Load:
    stage: int
    path: tuple[Object, ...]
    """The loads that lead to it, through stages that are inlined."""


class Program:
    """A state whose bounds are inferred. `packs` says that layout-free weights are rewritten."""

    def __init__(self, state: StateObject, steps: Steps, *, packs: bool) -> None:
        self.stages, self.steps, self.packs = list(state.stages), steps, packs
        self.iterators = [iterators_of(stage) for stage in self.stages]
        self.statements = [
            StageStatement(self, i) for i, s in enumerate(self.stages) if computes(s)
        ]

    def name(self, stage: int) -> str:
        return f"{self.stages[stage].op.name}#{stage}"

    def stage_of(self, tensor: te.Tensor) -> int:
        ops = [stage.op for stage in self.stages]
        same = [i for i, op in enumerate(ops) if op.same_as(tensor.op)]
        return (same or [i for i, op in enumerate(ops) if op.name == tensor.op.name])[0]


class StageStatement:
    """Its loops are those of the stages that it is attached to, then its own."""

    def __init__(self, program: Program, stage: int) -> None:
        self._program, self.stage = program, stage
        self._op = program.stages[stage].op
        self._axes = [*self._op.axis, *self._op.reduce_axis]
        self.name = program.name(stage)
        self.loop_keys = loops_around(program.steps, stage)
        self.loop_keys += [(stage, i) for i in range(len(program.iterators[stage]))]
        loops = [program.iterators[s][i] for s, i in self.loop_keys]
        self.extents = [loop.extent or 1 for loop in loops]
        self.reductions = [loop.reduction for loop in loops]
        self.thread_axes = [_THREAD_AXES.get(loop.annotation, "") for loop in loops]

    @cached_property
    def domain(self) -> list[tuple[int, bool]]:
        spatial = len(self._op.axis)
        return [(_size(axis.dom.extent), i >= spatial) for i, axis in enumerate(self._axes)]

    @cached_property
    def loads(self) -> list[_Load]:
        return list(self._loads_of(self._op, ()))

    @cached_property
    def operands(self) -> list[Operand]:
        free = self._op.attrs.get("layout_free_placeholders", []) if self._program.packs else []
        packed = {tensor.op.name for tensor in free}
        operands = []
        for i, stage in enumerate([self.stage, *(load.stage for load in self.loads)]):
            op = self._program.stages[stage].op
            operands.append(
                Operand(
                    buffer=self._program.name(stage),
                    shape=tuple(map(_size, op.output(0).shape)),
                    item_bytes=max(tvm.DataType(op.output(0).dtype).bits // 8, 1),
                    write=i == 0,
                    scope=self._program.steps.stages[stage].scope,
                    packed=op.name in packed,
                )
            )
        return operands

    def operations(self) -> Counter[str]:
        inlined = {step.producer.op for load in self.loads for step in load.path[:-1]}
        counts = Counter(arithmetic=int(bool(self._op.reduce_axis)))
        for op in (self._op, *inlined):
            counts.update(operation_kind(node) for node in _nodes(op.body[0]))
            for load in _loads_in(op):
                counts.subtract(operation_kind(n) for index in load.indices for n in _nodes(index))
        return +counts

    def loop_slopes(self, depth: int, extent: int) -> Slopes:
        """A borrowed loop is taken to run along our axis of the same place, as a fused one does."""
        stage, iterator = self.loop_keys[depth]
        return self._slopes(self._program.steps.stages[stage].axes[iterator], extent)

    def axis_slopes(self, axis: int) -> Slopes:
        return self._slopes(axis, self.domain[axis][0])

    def _slopes(self, axis: int, extent: int) -> Slopes:
        points = [self._indices_at(axis, step) for step in (0, 1, extent - 1)]
        return [
            tuple(
                slope([point[i][d] for point in points], extent, size)
                for d, size in enumerate(operand.shape)
            )
            for i, operand in enumerate(self.operands)
        ]

    def _indices_at(self, axis: int, step: int) -> list[Sequence[Position]]:
        start = [step * (i == axis) for i in range(len(self._axes))]
        indices: list[Sequence[Position]] = [start[: len(self._op.axis)]]
        for load in self.loads:
            axes, values = self._axes, list[Position](start)
            for each in load.path:
                known = {a.var: value for a, value in zip(axes, values, strict=False)}
                values = [position(index, known.get) for index in each.indices]
                axes = getattr(each.producer.op, "axis", [])
            indices.append(values)
        return indices

    def _loads_of(self, op: te.tensor.Operation, path: tuple[Object, ...]) -> Iterator[_Load]:
        for load in _loads_in(op):
            stage = self._program.stage_of(load.producer)
            if int(self._program.stages[stage].compute_at) == _INLINED:
                yield from self._loads_of(load.producer.op, (*path, load))
            else:
                yield _Load(stage, (*path, load))


def loops_around(steps: Steps, stage: int) -> list[tuple[int, int]]:
    """The loops of other stages that hold one, outermost first, as (stage, iterator)."""
    if (attachment := steps.attachment(stage)) is None:
        return []
    host, iterator = attachment
    return loops_around(steps, host) + [(host, i) for i in range(iterator + 1)]


def _nodes(expression: tvm.ir.PrimExpr) -> list[Object]:
    nodes: list[Object] = []
    tir.stmt_functor.post_order_visit(expression, nodes.append)
    return nodes


def _loads_in(op: te.tensor.Operation) -> list[Object]:
    return [node for node in _nodes(op.body[0]) if isinstance(node, tir.ProducerLoad)]


def _size(extent: tvm.ir.PrimExpr) -> int:
    return int(extent) if isinstance(extent, tir.IntImm) else 1
