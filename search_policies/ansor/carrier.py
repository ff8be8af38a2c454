"""A plan that an Ansor record carries, beside a stock state, and the calls that expand it.

The record's last step is an unroll pragma for an iterator that doesn't exist. Stock TVM reads only
the number at the start of its text, and then skips it. The rest of the text holds the plan.
"""

import contextlib
import functools
import warnings
from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import Any

import tvm
from tvm import auto_scheduler
from tvm.auto_scheduler.loop_state import StateObject

from harl.core import PLAN_KEY
from harl.search_policies.ansor.steps import (
    MAX_AXES,
    UNROLL_PRAGMA,
    Step,
    Steps,
    bare_task,
    steps_of,
)

_PREFIX = f"{UNROLL_PRAGMA}0${PLAN_KEY}="


def with_text(dag: auto_scheduler.ComputeDAG, steps: Sequence[Step], text: str) -> list[Step]:
    last = len(Steps(len(dag.ops), steps).stages) - 1
    return [*steps, ["PR", last, MAX_AXES, _PREFIX + text]]


def without_text(steps: Sequence[Step]) -> tuple[list[Step], str | None]:
    """The stock steps, and the text that they carried, if any."""
    match steps:
        case [*stock, ["PR", _, _, str(text)]] if text.startswith(_PREFIX):
            return stock, text.removeprefix(_PREFIX)
    return list(steps), None


def install() -> None:
    """A state that carries no plan passes through, and is spared the import of the generator."""
    dag_type, task_type = auto_scheduler.ComputeDAG, auto_scheduler.SearchTask
    apply, rewrite = dag_type.apply_steps_from_state, dag_type.rewrite_layout_from_state
    apply_best = task_type.apply_best

    @functools.wraps(apply)
    def apply_steps(dag: Any, state: Any, layout_rewrite: int = 0) -> Any:
        if steps := _carrying(dag, state):
            with _falling_back() as expansion:
                return expansion.expanded(dag, steps, layout_rewrite)
        return apply(dag, state, layout_rewrite)

    @functools.wraps(rewrite)
    def rewrite_layout(dag: Any, state: Any) -> Any:
        if steps := _carrying(dag, state):
            with _falling_back() as expansion:
                return expansion.laid_out(dag, steps)
        return rewrite(dag, state)

    @functools.wraps(apply_best)
    def apply_best_for_target(task: Any, *arguments: object, **named: object) -> Any:
        """TVM takes the best record of any target, and a plan must suit the task's."""
        with task.target:
            return apply_best(task, *arguments, **named)

    dag_type.apply_steps_from_state, dag_type.rewrite_layout_from_state = (
        apply_steps,
        rewrite_layout,
    )
    task_type.apply_best = apply_best_for_target


@contextlib.contextmanager
def _falling_back() -> Iterator[ModuleType]:
    from harl.search_policies.ansor import expansion

    try:
        yield expansion
    except expansion.UnusablePlanError as error:
        if reason := str(error):
            warnings.warn(
                f"HARL's plan is not used, since {reason}. The record's stock schedule is built, "
                "which is slower.",
                stacklevel=1,
            )


def _carrying(dag: auto_scheduler.ComputeDAG, state: Any) -> list[Step] | None:
    """The state's steps, if they carry a plan."""
    try:
        steps = steps_of(
            bare_task(dag), state if isinstance(state, StateObject) else state.state_object
        )
    except (tvm.TVMError, ValueError):  # TVM can't write a sketch whose tiles are still open.
        return None
    return None if without_text(steps)[1] is None else steps
