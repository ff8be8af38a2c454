"""What a record's carrier says, and the schedule that its plan stands for."""

import contextlib
import hashlib
from collections.abc import Sequence
from typing import Annotated, Literal

import msgspec
import tvm
from tvm import auto_scheduler

from harl.core.collector import collector_paused
from harl.core.trial import decoded
from harl.kernels.program import UnsupportedError
from harl.search_policies.ansor.carrier import with_text, without_text
from harl.search_policies.ansor.layouts import PACKED_AHEAD, in_panels
from harl.search_policies.ansor.printer import scheduled
from harl.search_policies.ansor.reader import program_of
from harl.search_policies.ansor.steps import Step
from harl.search_policies.ansor.targets import PLAN_KINDS, hardware_for
from harl.search_policies.sketches.plans.stored import StoredPlan


class UnusablePlanError(Exception):
    """The message is the reason. There is none if another search has changed the stock steps."""


class Carried(msgspec.Struct, forbid_unknown_fields=True, frozen=True):
    version: Literal[1]
    plan: StoredPlan
    panel: Annotated[int, msgspec.Meta(ge=0, le=64)]
    """The width of the panels that the plan wants its layout-free weights in. 0 leaves them."""
    task: str
    """The `dag_digest` of the task's DAG."""
    program: str
    """The same of the plan's, which differs if it has panels."""
    fallback: str = ""
    """The digest of the stock steps. Another search may change those, and leave the carrier."""
    fallback_s: float = 0.0


def dag_digest(dag: auto_scheduler.ComputeDAG) -> str:
    return _digest(dag.workload_key())


def carrying(dag: auto_scheduler.ComputeDAG, steps: Sequence[Step], carried: Carried) -> list[Step]:
    signed = msgspec.structs.replace(carried, fallback=_digest(steps))
    return with_text(dag, steps, msgspec.json.encode(signed).decode())


def carried_by(steps: Sequence[Step]) -> Carried | None:
    """None unless these steps carry a plan that this HARL can read, and that is their own."""
    stock, text = without_text(steps)
    carried = decoded(text or "", Carried)
    return carried if carried and carried.fallback == _digest(stock) else None


@collector_paused()
def expanded(
    dag: auto_scheduler.ComputeDAG, steps: Sequence[Step], layout_rewrite: int
) -> list[object]:
    """What `apply_steps_from_state` is to give: a schedule, and its arguments."""
    carried = _usable(dag, steps)
    if dag_digest(dag) != carried.program:
        if layout_rewrite != PACKED_AHEAD:
            raise UnusablePlanError("it was tuned for weights that the layout rewrite has packed")
        dag = laid_out(dag, steps)
    with contextlib.suppress(UnsupportedError):
        if nest := carried.plan.nest(program_of(dag)):
            return [scheduled(nest, dag.tensors), dag.tensors]
    raise UnusablePlanError("it doesn't fit its task")


def laid_out(dag: auto_scheduler.ComputeDAG, steps: Sequence[Step]) -> auto_scheduler.ComputeDAG:
    """What `rewrite_layout_from_state` is to give."""
    return in_panels(dag, _usable(dag, steps).panel) or dag


def _usable(dag: auto_scheduler.ComputeDAG, steps: Sequence[Step]) -> Carried:
    if decoded(without_text(steps)[1] or "", Carried) is None:
        raise UnusablePlanError("it is damaged, or was written by a later HARL")
    if (carried := carried_by(steps)) is None:
        raise UnusablePlanError
    target = tvm.target.Target.current(allow_none=True)
    if target and not (target.kind.name in PLAN_KINDS and carried.plan.suits(hardware_for(target))):
        raise UnusablePlanError("it was tuned for another target")
    if dag_digest(dag) not in (carried.task, carried.program):
        raise UnusablePlanError("it was tuned for another task")
    return carried


def _digest(value: object) -> str:
    return hashlib.sha256(msgspec.json.encode(value)).hexdigest()[:16]
