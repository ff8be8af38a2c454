"""A graph as calls of its distinct kernels."""

import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import tvm
from tvm import relax

from harl.build.plan import Plan
from harl.core.dtypes import bits
from harl.core.hardware import Hardware
from harl.core.room import shortage
from harl.core.task_weights import TaskWeights
from harl.cost_models.nest import LINE_BYTES
from harl.cost_models.settings import CPU, PLAN
from harl.graph.assembly import Main, Weight
from harl.graph.catalogue import Call, Catalogue, Subgraph
from harl.graph.graph import Graph, is_weight, without_repeats
from harl.graph.kernels import serial
from harl.graph.kernels.extents import Extents
from harl.graph.kernels.fused import fused
from harl.graph.kernels.inner_products import inner_products
from harl.graph.kernels.recipe import Recipe
from harl.graph.kernels.recurrence import scan_of
from harl.graph.kernels.winograd import is_favoured, winograd
from harl.graph.ops import indexing
from harl.graph.ops.primitives import Argsort, Contract, Opaque, Scan, Scatter
from harl.graph.ops.recurrent import Recurrence
from harl.graph.ops.tensor import Origin, Tensor, made_for, node
from harl.graph.passes import layout, weights
from harl.graph.passes.attention import fused_attention
from harl.graph.passes.fusion import Kernel, kernels_of
from harl.graph.passes.planes import Cluster, planar_clusters
from harl.graph.passes.regions import in_regions, with_forms_chosen
from harl.graph.passes.requantisation import requantised
from harl.graph.passes.sums import summed_first
from harl.graph.passes.words import in_words
from harl.graph.settings import GRAPH, INNER_PRODUCTS
from harl.graph.work import Work, work_of
from harl.sizes.ranges import Coverage, Ranges, Sizes
from harl.sizes.shapes import ranges_of

MAX_NAME = 48
_NOISE = re.compile(r".*[.:]|^_|native_|scaled_dot_product_|_legit.*|_with_indices|constant_|_nd$")


@dataclass(frozen=True, eq=False)
class Choice:
    """Among the ways of a step, or of several steps that must all take the same."""

    favourite: int | None = 0
    """The way to take while they have not all been timed. With None, the cost model decides."""
    handovers_s: Sequence[float] = ()
    is_winograd: bool = False
    """Whether the second way is by one of Winograd's algorithms, which round more."""
    planar: int | None = None
    """The way whose tensors lie in planes. There, a copy may need no call."""


@dataclass(frozen=True)
class Step:
    """One kernel of the graph. Where it can be computed in several ways, all are tuned."""

    kernel: Kernel
    ways: Sequence[Sequence[Call]]
    choice: Choice | None = None


@dataclass(frozen=True)
class Program:
    graph: Graph
    """With no checks: its last output holds their flags, if it has `messages`."""
    messages: Sequence[str]
    steps: Sequence[Step]
    subgraphs: Sequence[Subgraph]
    on_gpu: bool
    covering_sizes: Sequence[Sizes]
    """Among these, each subgraph runs."""
    constants: dict[Tensor, Weight] = field(default_factory=dict)

    @cached_property
    def choices(self) -> list[Choice]:
        """In the order of the picks."""
        return list(dict.fromkeys(step.choice for step in self.steps if step.choice))

    @property
    def weights(self) -> TaskWeights:
        calls, choices = defaultdict[int, float](int), dict[Choice, list[list[int]]]()
        for step in self.steps:
            ways = [[i for call in way for i in call.routine.subgraphs] for way in step.ways]
            if step.choice:
                earlier = choices.get(step.choice, [[]] * len(ways))
                choices[step.choice] = [a + b for a, b in zip(earlier, ways, strict=True)]
                continue
            for index in ways[0]:
                calls[index] += self.subgraphs[index].share
        known = [x.favourite for x in choices], [x.handovers_s for x in choices]
        return TaskWeights(len(self.subgraphs), dict(calls), list(choices.values()), *known)

    @property
    def weight_bytes(self) -> int:
        read = {t for step in self.steps for t in step.kernel.parameters if is_weight(t)}
        return sum(t.size * bits(t.dtype) // 8 for t in read)

    def uses_winograd(self, picks: Sequence[int]) -> bool:
        return any(x.is_winograd and pick for x, pick in zip(self.choices, picks, strict=True))

    def stored(self, picks: Sequence[int]) -> list[Tensor]:
        """The steps' results that are sure to lie in memory as the graph has them."""
        moved = {x for x, pick in zip(self.choices, picks, strict=True) if pick == x.planar}
        return [step.kernel.result for step in self.steps if step.choice not in moved]

    def work(self, picks: Sequence[int]) -> dict[str, Work]:
        """By each kernel's symbol."""
        uses = defaultdict[str, list[tuple[Kernel, Call]]](list)
        for kernel, calls in self._taken(picks):
            for call in calls:
                uses[call.routine.symbol].append((kernel, call))
        return {symbol: work_of(each[0][1].routine.name, each) for symbol, each in uses.items()}

    def _taken(self, picks: Sequence[int]) -> Iterator[tuple[Kernel, Sequence[Call]]]:
        """Of each step. Where several steps' ways start with the same call, it is made once."""
        picked, done = dict(zip(self.choices, picks, strict=True)), set[Tensor]()
        for step in self.steps:
            calls = step.ways[picked[step.choice] if step.choice else 0]
            yield step.kernel, [each for each in calls if each.results[0] not in done]
            done.update(each.results[0] for each in calls[:-1])

    def assemble(
        self,
        picks: Sequence[int],
        scheduled: Mapping[int, tvm.IRModule],
        outputs: Sequence[Tensor] | None = None,
    ) -> tuple[tvm.IRModule, Plan]:
        """With one way at each choice, and these subgraphs' scheduled forms.

        In place of the graph's, `outputs` may be the results of any steps.
        """
        known = self.graph.inputs, self.subgraphs, scheduled, self.constants
        main = Main(*known, on_gpu=self.on_gpu)
        with main.builder.function("main", main.parameters, main.attributes):
            for kernel, calls in self._taken(picks):
                for call in calls:
                    main.emit(call)
                if not calls:
                    main.alias(kernel.result, kernel.parameters[0])
            returned = list(outputs or self.graph.outputs)
            if self.messages and outputs is None:
                main.check(returned.pop(), self.messages)
            results = list(map(main.value, returned))
            main.plan.outputs = list(map(main.view, returned))
            main.builder.emit_func_output(results[0] if len(results) == 1 else relax.Tuple(results))
        return main.builder.get(), main.plan


def lower(
    graph: Graph, hardware: Hardware, coverage: Coverage | None = None, *, is_function: bool = False
) -> Program:
    """Choose layouts, fold, pack weights and fuse. A function is fused more than a network."""
    coverage = coverage or Coverage.of(ranges_of([each.shape for each in graph.inputs]))
    graph, messages = _with_flags(without_repeats(with_forms_chosen(graph, hardware)))
    graph = without_repeats(layout.in_memory_order(graph))
    graph = without_repeats(requantised(in_words(graph, hardware)))
    graph = summed_first(weights.folded(graph))
    graph = fused_attention(weights.packed(graph, hardware), hardware)
    constants = sum(t.value.nbytes for t in graph.tensors() if t.value is not None)
    has_room, scaled = not shortage(INNER_PRODUCTS.copies * constants), dict[Hashable, Tensor]()
    catalogue = Catalogue(coverage)

    def step_of(kernel: Kernel, parts: Sequence[Kernel]) -> Step:
        recipe = _recipe(kernel, hardware, coverage.tuned)
        plain = [catalogue.call(recipe)]

        def choice(way: Sequence[Recipe], favourite: int, handover_s: float = 0) -> Step:
            ways = plain, list(map(catalogue.call, way))
            return Step(kernel, ways, Choice(favourite, (0, handover_s), is_winograd=not parts))

        if parts:
            return choice([_recipe(each, hardware, coverage.tuned) for each in parts], 0)
        if recipe.extents or kernel.stages:
            return Step(kernel, [plain])
        if way := winograd(kernel, hardware):
            return choice(way, int(is_favoured(way)), _handover_s(way, hardware.cores))
        way = inner_products(kernel, recipe.name, hardware, scaled) if has_room else None
        return choice(way, 1) if way else Step(kernel, [plain])

    kernels = kernels_of(graph, recomputes=is_function)
    regions = in_regions(kernels, graph, hardware, is_function=is_function)
    steps = [step_of(*each) for each in regions]
    fixed = {step.kernel.result for step in steps if step.choice and step.choice.is_winograd}
    for cluster in planar_clusters([step.kernel for step in steps], graph, hardware, fixed):
        steps = _with_planes(steps, cluster, catalogue, hardware)
    on_gpu, steps = hardware.gpu is not None, _alternating(steps)
    return Program(graph, messages, steps, catalogue.subgraphs, on_gpu, catalogue.covering_sizes())


def _with_planes(
    steps: Sequence[Step], cluster: Cluster, catalogue: Catalogue, hardware: Hardware
) -> list[Step]:
    """The cluster's steps get one more way, and one choice. Its regions are parted all or none."""
    count = max(len(step.ways) for step in steps if step.kernel.result in cluster)
    choice = Choice(None, planar=count)

    def changed(step: Step) -> Step:
        if (kernel := step.kernel).result not in cluster:
            return step
        ways, calls = [*step.ways, *[step.ways[0]] * (count - len(step.ways))], []
        if planar := cluster[kernel.result]:
            recipe = replace(_recipe(planar, hardware, {}), name=f"planar_{_name(kernel)}")
            recipe = replace(recipe, arguments=kernel.parameters, results=[kernel.result])
            calls = [catalogue.call(recipe)]
        return Step(kernel, [*ways, calls], choice)

    return list(map(changed, steps))


def _handover_s(way: Sequence[Recipe], cores: int) -> float:
    """Kernels share a tensor out in different ways, so its lines pass from core to core."""
    between = [t for recipe in way[:-1] for t in recipe.results]
    lines = sum(int(t.size) * bits(t.dtype) / 8 / LINE_BYTES for t in between)
    return lines * (1 - 1 / cores) / cores * PLAN.crossed_line / CPU.clock_hz


def _alternating(steps: Sequence[Step]) -> list[Step]:
    """An unrolled layer's weights are read back and forth: the last that were read are cached."""

    def matrices(step: Step) -> tuple[Tensor, ...]:
        products = [t for t in step.kernel.members if isinstance(t.op, Contract) and t.op.panel]
        return tuple(t.operands[1] for t in products if len(step.ways) == 1)

    totals, seen, result = Counter(map(matrices, steps)), Counter[object](), []
    for step in steps:
        seen[key := matrices(step)] += 1
        backwards = bool(key) and totals[key] >= GRAPH.recurring_from and seen[key] % 2 == 0
        calls = [replace(call, backwards=True) for call in step.ways[0]]
        result.append(replace(step, ways=[calls]) if backwards else step)
    return result


def _with_flags(graph: Graph) -> tuple[Graph, list[str]]:
    """The checks become one more output, with a flag for each."""
    flags = {check.failed: check.message for check in reversed(graph.checks)}
    if not flags:
        return graph, []
    with made_for(Origin("check")):
        joined = indexing.concat(list(flags)[::-1], 0)
    return Graph(graph.inputs, [*graph.outputs, joined]), list(flags.values())[::-1]


def _recipe(kernel: Kernel, hardware: Hardware, tuned: Ranges) -> Recipe:
    t = kernel.result
    if isinstance(t.op, Opaque):
        foreign = t.op.kernel
        results = [
            t if number == t.op.result else node(Opaque(foreign, number), t.operands, *kind)
            for number, kind in enumerate(foreign.results)
        ]
        return Recipe(foreign.name, foreign, lambda: foreign.func, t.operands, results)
    in_order = isinstance(t.op, Scan | Scatter | Argsort)
    extents = Extents(kernel, tuned, "int64" if in_order else None)
    on_gpu = hardware.gpu is not None
    if isinstance(t.op, Recurrence):
        write = partial(scan_of, kernel, extents)
    elif in_order and (on_gpu or not serial.is_stage(t)):
        write = partial(serial.serial, kernel, extents, on_gpu=on_gpu)
    else:
        write = partial(fused, kernel, extents, on_gpu=on_gpu)
    results = [t, *kernel.others, *serial.scratch_of(t), *extents.carriers]
    recipe = Recipe(_name(kernel), kernel.key(), write, kernel.parameters, results)
    multiplies = any(isinstance(each.op, Contract | Recurrence) for each in kernel.members)
    return replace(recipe, extents=extents, multiplies=multiplies) if extents.meanings else recipe


def _name(kernel: Kernel) -> str:
    """Its operators, such as `linear_gelu`, with that of its product first."""
    members = sorted(kernel.members, key=lambda t: not isinstance(t.op, Contract))
    words = dict.fromkeys(_NOISE.sub("", t.origin.operator) for t in members)
    return re.sub(r"\W+", "_", "_".join(words), flags=re.ASCII)[:MAX_NAME] or "copy"
