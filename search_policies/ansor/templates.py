"""Ansor's sketches as steps, with the places of the tile sizes that they leave open.

Python can't read a step, and TVM refuses to serialise an open one. So each sketch is filled in once
by Ansor itself; the steps that this replaces are the open ones.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import tvm
from tvm import auto_scheduler
from tvm.auto_scheduler.cost_model.cost_model import PythonBasedModel
from tvm.auto_scheduler.loop_state import StateObject

from harl.search_policies.ansor.steps import Step, steps_of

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


def _fill(task: auto_scheduler.SearchTask, sketch: StateObject) -> StateObject:
    """With its stages left out, a state gives Ansor's other rules nothing to annotate."""
    bare = tvm.ir.make_node(
        "auto_scheduler.State", stages=[], transform_steps=sketch.transform_steps, concrete=False
    )
    rule = auto_scheduler.PreloadCustomSketchRule
    only = rule(lambda *_: rule.APPLY_AND_SKIP_REST, lambda *_: [[bare, -1]])
    policy = auto_scheduler.SketchPolicy(task, _Indifferent(), dict(_FILL_ONLY), 1, 0, [only])
    return policy.sample_initial_population()[0]
