"""Ansor's sketches as steps, with the places of the tile sizes that they leave open.

Python can't read a step, and TVM refuses to serialise an open one. So each sketch is filled in once
by Ansor itself; the steps that this replaces are the open ones.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import tvm
from tvm import auto_scheduler, te
from tvm.auto_scheduler.cost_model.cost_model import PythonBasedModel
from tvm.auto_scheduler.loop_state import StateObject

from harl.search_policies.ansor.layouts import rewritten
from harl.search_policies.ansor.statements import computes
from harl.search_policies.ansor.steps import Step, Steps, state_of, steps_of

_FILL_ONLY = {
    "sample_init_min_population": 1,
    "evolutionary_search_population": 4,
    "disable_change_compute_location": 1,
}


@dataclass(frozen=True)
class Template:
    steps: list[Step]
    open_splits: list[int]

    def matches(self, steps: list[Step]) -> bool:
        """Whether a complete state's steps begin with this sketch's."""

        def shape(index: int, step: Step) -> Step:
            if step[0] != "SP":
                return step
            return [*step[:3], len(step[4]) if index in self.open_splits else step[4]]

        return len(steps) >= len(self.steps) and all(
            shape(index, ours) == shape(index, theirs)
            for index, (ours, theirs) in enumerate(zip(self.steps, steps, strict=False))
        )


class _Indifferent(PythonBasedModel):
    """`RandomModel` would draw from NumPy's global generator, which is the user's."""

    def predict(
        self, task: auto_scheduler.SearchTask, states: Sequence[StateObject]
    ) -> list[float]:
        return [0.0] * len(states)


def templates_of(policy: auto_scheduler.SketchPolicy) -> list[Template]:
    """One for each of a policy's sketches that TVM can fill in."""
    task = policy.search_task
    # A CPU's rules fill a GPU's sketch too, and never reject a draw and try again for ever.
    filler = auto_scheduler.SearchTask(
        compute_dag=task.compute_dag, workload_key=task.workload_key, target="llvm"
    )
    templates = []
    for sketch in policy.generate_sketches():
        try:
            filled = _fill(filler, sketch)
        except tvm.TVMError:
            continue
        pairs = enumerate(zip(sketch.transform_steps, filled.transform_steps, strict=True))
        changed = [index for index, (before, after) in pairs if not before.same_as(after)]
        templates.append(Template(steps_of(task, filled), changed))
    return templates


def searched(
    task: auto_scheduler.SearchTask, templates: Sequence[Template], *, copies: bool
) -> list[Template]:
    """With `copies`, each of Ansor's sketches may also come `_with_packs`.

    TVM's layout rewrite passes over a weight that is copied. So where it would fail, as on Relay's
    `dense`, only that form is searched, which stock TVM can build under any option.
    """
    found, packed = list[Template](), list[Template]()
    for each in templates:
        state = state_of(task, each.steps)
        new = rewritten(task.compute_dag, state) if task.layout_rewrite_option else task.compute_dag
        found += [] if new is None else [each]
        is_kept = new is not None and new.workload_key() == task.compute_dag.workload_key()
        if new is None or (copies and is_kept):
            packed += filter(None, [_with_packs(task, each)])
    return found + packed or list(templates)


def _with_packs(task: auto_scheduler.SearchTask, template: Template) -> Template | None:
    """The sketch with a copy of each input of its tiled products. None if it has no such input.

    Inside a product's loops, TVM shrinks the copy to the tile that they read, so a panel whose rows
    lay far apart becomes contiguous. Ansor does so only for a GPU, but its logs can hold the step.
    """
    stages = list(state_of(task, template.steps).stages)
    outlines = Steps(len(task.compute_dag.ops), template.steps).stages
    readers: dict[int, list[int]] = {}
    for index, (stage, outline) in enumerate(zip(stages, outlines, strict=True)):
        if not (computes(stage) and stage.op.reduce_axis and len(outline.splits) > 2):
            continue
        read = {tensor.op.name for tensor in stage.op.input_tensors}
        for source, each in enumerate(stages):
            if isinstance(each.op, te.PlaceholderOp) and each.op.name in read:
                readers.setdefault(source, []).append(index)
    # A copy goes right after its input, so the last comes first, and each moves the products on.
    copies = [
        ["CHR", source, "local", [index + earlier for index in readers[source]]]
        for earlier, source in enumerate(sorted(readers, reverse=True))
    ]
    return Template([*template.steps, *copies], template.open_splits) if copies else None


def _fill(task: auto_scheduler.SearchTask, sketch: StateObject) -> StateObject:
    """With its stages left out, a state gives Ansor's other rules nothing to annotate."""
    bare = tvm.ir.make_node(
        "auto_scheduler.State", stages=[], transform_steps=sketch.transform_steps, concrete=False
    )
    rule = auto_scheduler.PreloadCustomSketchRule
    only = rule(lambda *_: rule.APPLY_AND_SKIP_REST, lambda *_: [[bare, -1]])
    policy = auto_scheduler.SketchPolicy(task, _Indifferent(), dict(_FILL_ONLY), 1, 0, [only])
    return policy.sample_initial_population()[0]
