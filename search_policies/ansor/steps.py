"""Ansor's transform steps as the JSON of its logs, and what they do to each stage's iterators.

A step is `[kind, stage, ...]`, and names iterators by position. Positions shift with each split and
fusion, and Python can't see where a stage is attached, so both are followed here.
"""

from __future__ import annotations

import enum
import json
from collections.abc import Iterable
from dataclasses import dataclass, field

import tvm
from tvm import auto_scheduler
from tvm.auto_scheduler import _ffi_api
from tvm.auto_scheduler.loop_state import StateObject

from harl.core.json_lines import Json

Step = list[Json]
MAX_AXES = 64
UNROLL_PRAGMA = "auto_unroll_max_step$"


class Annotation(enum.IntEnum):
    """Ansor's `IteratorAnnotation`."""

    NONE = 0
    UNROLL = 1
    VECTORIZE = 2
    PARALLEL = 3
    VIRTUAL_THREAD = 4
    BLOCK_X = 5
    THREAD_X = 6


def steps_of(task: auto_scheduler.SearchTask, state: StateObject) -> list[Step]:
    record = _ffi_api.SerializeMeasureInput(auto_scheduler.MeasureInput(task, state))
    steps: list[Step] = json.loads(record)[1][1]
    return steps


def bare_task(dag: auto_scheduler.ComputeDAG) -> auto_scheduler.SearchTask:
    """One that only serves to read and write the steps of that DAG's states."""
    params = auto_scheduler.HardwareParams(1, 16, 64, 0, 0, 0, 0, 0)
    return _ffi_api.SearchTask(dag, "", tvm.target.Target("llvm"), None, params, 0, [], "")


def state_of(task: auto_scheduler.SearchTask, steps: list[Step]) -> StateObject:
    """The state that steps make, with its bounds inferred. `TVMError` if they don't apply."""
    record = f"[{_ffi_api.SerializeSearchTask(task)},[[],{json.dumps(steps, ensure_ascii=False)}]]"
    state = _ffi_api.DeserializeMeasureInput(record).state
    return _ffi_api.ComputeDAGInferBoundFromState(task.compute_dag, state)


@dataclass(eq=False)
class Outline:
    """What the steps so far have made of one stage."""

    axes: list[int] = field(default_factory=lambda: list(range(MAX_AXES)))
    """For each iterator, the operator's axis that it runs along; fused, the innermost. The list
    goes on past the stage's last iterator."""
    host: Outline | None = None
    host_iterator: int = 0
    splits: list[tuple[int, int]] = field(default_factory=list)
    """The index of each of its split steps, and the axis that it split."""
    scope: str = "global"


class Steps:
    """A growing list of steps, and the outline of each stage after them."""

    def __init__(self, stage_count: int, steps: Iterable[Step] = ()) -> None:
        self.steps: list[Step] = []
        self.stages = [Outline() for _ in range(stage_count)]
        for step in steps:
            self.add(*step)

    def attachment(self, stage: int) -> tuple[int, int] | None:
        outline = self.stages[stage]
        if outline.host is None:
            return None
        return self.stages.index(outline.host), outline.host_iterator

    def guests(self, stage: int) -> dict[int, int]:
        """The stages that are attached to one, each with the iterator that holds it."""
        host = self.stages[stage]
        return {i: each.host_iterator for i, each in enumerate(self.stages) if each.host is host}

    def add(self, kind: str, stage: int, *rest: Json) -> None:
        outline = self.stages[stage]
        if kind in ("SP", "FSP", "FFSP"):
            added = len(rest[2]) if kind == "SP" else rest[2] if kind == "FSP" else 1
            if kind == "SP":
                outline.splits.append((len(self.steps), outline.axes[rest[0]]))
            self._replace(outline, rest[0], rest[0], added + 1)
        elif kind == "FU" and rest[0]:
            self._replace(outline, rest[0][0], rest[0][-1], 1)
        elif kind == "RE":
            outline.axes[: len(rest[0])] = [outline.axes[i] for i in rest[0]]
        elif kind == "CA":
            outline.host, outline.host_iterator = self.stages[rest[0]], rest[1]
        elif kind in ("CI", "CR"):
            outline.host = None
        elif kind == "CHR":
            self.stages.insert(stage + 1, Outline(scope=rest[0]))
        elif kind in ("CHW", "RF"):
            outline.axes, outline.splits = list(range(MAX_AXES)), []
            self.stages.insert(stage, Outline(scope=rest[0] if kind == "CHW" else "global"))
        self.steps.append([kind, stage, *rest])

    def _replace(self, outline: Outline, first: int, last: int, count: int) -> None:
        """Put `count` iterators in the place of those from `first` to `last`."""
        outline.axes[first : last + 1] = [outline.axes[last]] * count
        for guest in self.stages:
            if guest.host is outline and guest.host_iterator >= first:
                guest.host_iterator = max(guest.host_iterator - last, 0) + first + count - 1
