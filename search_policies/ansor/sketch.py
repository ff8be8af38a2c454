"""One of Ansor's sketches, as a sketch that the engine can search."""

import hashlib
import math
from dataclasses import dataclass

import numpy as np
import tvm
from tvm import auto_scheduler
from tvm.auto_scheduler.loop_state import StateObject

from harl.core.hardware import Hardware
from harl.core.sketch import INLINE, ROOT, Choice, Head, Ints, Realised, Sketch, Tiling
from harl.search_policies.ansor.annotations import Annotator
from harl.search_policies.ansor.statements import Program, StageStatement, loops_around
from harl.search_policies.ansor.steps import UNROLL_PRAGMA, Annotation, Step, Steps, state_of
from harl.search_policies.ansor.templates import Template
from harl.search_policies.describe.assemble import assemble
from harl.search_policies.describe.parallel import ParallelKnob
from harl.search_policies.describe.stages import find_stages, location_choice

CPU_UNROLL = (0, 16, 64, 512)
GPU_UNROLL = (0, 16, 64, 512, 1024)
FETCH_WIDTHS = (1, 2, 4)
_STRUCTURE = {
    "RF": "rfactor",
    "RE": "tiled",
    "CHW": "cache_write",
    "CHR": "cache_read",
    "CA": "fused",
}


@dataclass(frozen=True)
class Options:
    """Whether plans are searched, and what `SketchPolicy`'s `params` say about a sketch."""

    max_innermost: int = 64
    max_vector: int = 64
    moves_stages: bool = True
    plans: bool = True


@dataclass(frozen=True)
class _Movable:
    """A stage whose place is a decision."""

    stage: int
    slot: int
    consumers: list[int]
    loops: list[tuple[int, int]]
    """The stage and the iterator that each depth stands for."""


class StateSketch:
    """Implements `HostSketch`. Its candidates are states with their bounds inferred."""

    def __init__(
        self,
        number: int,
        task: auto_scheduler.SearchTask,
        template: Template,
        options: Options,
        hardware: Hardware,
    ) -> None:
        """Raises `TVMError` if the sketch doesn't apply with nothing tiled."""
        self._task, self.template = task, template
        self._options, self._hardware = options, hardware
        self._tilings: dict[int, Tiling] = {}
        width = 0
        for index in template.open_splits:
            extent, lengths = template.steps[index][3:5]
            slots = tuple(range(width, width := width + len(lengths) + 1))
            self._tilings[index] = Tiling(slots, extent, options.max_innermost)
        self._unroll_slot, self._fetch_slot = width, width + 1
        self._movables: list[_Movable] = []
        self._parallel: ParallelKnob | None = None
        parts = dict.fromkeys(_STRUCTURE[s[0]] for s in template.steps if s[0] in _STRUCTURE)
        self.description = self._describe(f"{number}:{'+'.join(parts) or 'plain'}")

    def realise(self, decisions: Ints) -> Realised[StateObject] | None:
        applied = decisions.copy()
        if any(applied[list(t.slots)].prod() != t.extent for t in self._tilings.values()):
            return None
        steps = self._tiled(applied)
        for movable in reversed(self._movables):
            applied[movable.slot] = self._place(steps, movable, int(applied[movable.slot]))
        try:
            self._annotate(steps, applied)
            state = state_of(self._task, steps.steps)
        except tvm.TVMError:
            return None
        if self._hardware.gpu and not _fits_the_gpu(self._task, state):
            return None
        return Realised(state, applied, program_key(state))

    def recover(self, steps: list[Step]) -> Ints:
        """The decision vector nearest to a complete state of this sketch."""
        decisions = self.description.outermost()
        for index, tiling in self._tilings.items():
            lengths = steps[index][4]
            decisions[list(tiling.slots)] = [max(tiling.extent // math.prod(lengths), 1), *lengths]
        movables = {movable.stage: movable for movable in self._movables}
        decisions[[movable.slot for movable in self._movables]] = ROOT
        fused: dict[int, int] = {}
        parallel: dict[int, int] = {}
        for kind, stage, *rest in steps[len(self.template.steps) :]:
            if kind == "PR" and rest[1].startswith(UNROLL_PRAGMA):
                asked = int(rest[1].removeprefix(UNROLL_PRAGMA))
                if stage == self._heaviest:
                    decisions[self._unroll_slot] = max(
                        v for v in self._unrolls if v <= max(asked, 0)
                    )
            elif kind == "FU":
                fused.setdefault(stage, len(rest[0]))
            elif kind == "AN" and rest[1] == Annotation.PARALLEL:
                parallel[stage] = fused.get(stage, 1)
            elif kind == "SP" and rest[2][0] in FETCH_WIDTHS:
                decisions[self._fetch_slot] = rest[2][0]
            elif kind in ("CA", "CI") and stage in movables:
                loops = movables[stage].loops
                depth = loops.index(tuple(rest)) if tuple(rest) in loops else ROOT
                decisions[movables[stage].slot] = INLINE if kind == "CI" else depth
        if self._parallel and parallel:
            decisions[self._parallel.slot] = parallel.get(self._anchor_root, max(parallel.values()))
        return decisions

    def _tiled(self, decisions: Ints) -> Steps:
        steps = [list(step) for step in self.template.steps]
        for index, tiling in self._tilings.items():
            steps[index][4] = [int(decisions[slot]) for slot in tiling.slots[1:]]
        return Steps(len(self._task.compute_dag.ops), steps)

    def _place(self, steps: Steps, movable: _Movable, depth: int) -> int:
        """Move a stage to the deepest loop, down to `depth`, that holds all its consumers."""
        if depth == INLINE:
            steps.add("CI", movable.stage)
            return INLINE
        inlined = {step[1] for step in steps.steps if step[0] == "CI"}
        if inlined.intersection(movable.consumers):
            return ROOT
        for candidate in reversed(range(min(depth + 1, len(movable.loops)))):
            loop = movable.loops[candidate]
            if all(c == loop[0] or loop in loops_around(steps, c) for c in movable.consumers):
                steps.add("CA", movable.stage, *loop)
                return candidate
        return ROOT

    def _annotate(self, steps: Steps, decisions: Ints) -> None:
        annotator = Annotator(state_of(self._task, steps.steps), steps)
        if gpu := self._hardware.gpu:
            annotator.bind_threads(gpu.warp, int(decisions[self._fetch_slot]))
        else:
            if self._parallel:
                threshold = self._parallel.threshold(decisions)
                decisions[self._parallel.slot] = self._parallel.count(decisions, threshold)
                if threshold is not None:
                    annotator.parallelise(threshold)
            annotator.vectorise(self._options.max_vector)
        annotator.unroll(int(decisions[self._unroll_slot]))

    def _program(self, tiling: Tiling | None = None, slot: int = 0) -> Program:
        """The sketch with nothing tiled, but for one tiling whose whole extent is in one slot."""
        decisions = Sketch("", tuple(self._tilings.values()), (), ()).outermost()
        if tiling is not None:
            decisions[[tiling.slots[0], slot]] = 1, tiling.extent
        steps = self._tiled(decisions)
        state = state_of(self._task, steps.steps)
        if len(state.stages) != len(steps.stages):
            raise tvm.TVMError("a step of the sketch adds more than one stage")
        if gpu := self._hardware.gpu:
            Annotator(state, steps).bind_threads(gpu.warp)
            state = state_of(self._task, steps.steps)
        return Program(state, steps, packs=bool(self._task.layout_rewrite_option))

    def _describe(self, name: str) -> Sketch:
        def probe(tiling: Tiling, slot: int) -> list[StageStatement] | None:
            try:
                return self._program(tiling, slot).statements
            except tvm.TVMError:
                return None

        program, tilings = self._program(), tuple(self._tilings.values())
        statements = program.statements
        movable = self._movable(program)
        slots = {each.name: self._fetch_slot + 1 + i for i, each in enumerate(movable)}
        stages = find_stages(statements, tilings, probe, slots)

        reduces = any(any(statement.reductions) for statement in statements)
        self._unrolls = (GPU_UNROLL if self._hardware.gpu else CPU_UNROLL) if reduces else (0,)
        choices = [Choice(self._unroll_slot, self._unrolls, Head.UNROLL)]
        fetches = any(outline.scope.startswith("shared") for outline in program.steps.stages)
        choices.append(Choice(self._fetch_slot, FETCH_WIDTHS if fetches else (1,)))
        for statement, consumers in movable.items():
            slot, attach = slots[statement.name], stages[statements.index(statement)].attach
            loops = statements[attach.host].loop_keys if attach else []
            self._movables.append(_Movable(statement.stage, slot, consumers, loops))
            choices.append(location_choice(slot, stages, inlines=not any(statement.reductions)))
        sketch = Sketch(name, tilings, tuple(choices), tuple(stages))

        work = [
            sketch.work(stage) * any(s.reductions)
            for stage, s in zip(stages, statements, strict=True)
        ]
        self._heaviest = statements[int(np.argmax(work))].stage if statements else None
        if not self._hardware.gpu and (parallel := ParallelKnob.for_sketch(sketch)):
            self._parallel, self._anchor_root = (
                parallel,
                statements[parallel.anchor].loop_keys[0][0],
            )
        max_vector = 0 if self._hardware.gpu else self._options.max_vector
        shared = [s.name for s in stages if s.accesses[0].scope.startswith("shared")]
        fetch_slots = dict.fromkeys(shared, self._fetch_slot)
        return assemble(sketch, self._parallel, max_vector, fetch_slots, self._hardware)

    def _movable(self, program: Program) -> dict[StageStatement, list[int]]:
        """The stages, but for outputs, that the sketch has left alone, with their consumers."""
        if self._hardware.gpu or not self._options.moves_stages:
            return {}
        outputs = {tensor.op.name for tensor in self._task.compute_dag.tensors}
        movable = {}
        for statement in program.statements:
            stage = statement.stage
            consumers = [
                s.stage for s in program.statements if any(x.stage == stage for x in s.loads)
            ]
            alone = program.steps.attachment(stage) is None and not program.steps.guests(stage)
            untiled = len(statement.extents) == len(statement.domain)
            if consumers and alone and untiled and program.stages[stage].op.name not in outputs:
                movable[statement] = consumers
        return movable


def program_key(state: StateObject) -> str:
    """A state prints no loop of one iteration, so those don't tell programs apart."""
    return hashlib.sha256(str(state).encode()).hexdigest()[:16]


def _fits_the_gpu(task: auto_scheduler.SearchTask, state: StateObject) -> bool:
    """Ansor lowers a state to get its features, and gives zeros where its GPU check fails."""
    try:
        (features,) = auto_scheduler.feature.get_per_store_features_from_states([state], task)
    except tvm.TVMError:
        return False
    return bool(np.any(features))
