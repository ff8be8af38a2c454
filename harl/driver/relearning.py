"""A work folder's saved model, which is trained again from the log if its file is lost."""

import os
from pathlib import Path

import tvm

from harl.core.files import typed_path
from harl.core.goal import Goal
from harl.search_policies.engine.learners import Learners, Saved
from harl.search_policies.meta_schedule.search import TraceSearch
from harl.search_policies.meta_schedule.spaces import sketches_for
from harl.search_policies.sketches.plans.schedules import space_of
from harl.store import log, models
from harl.store.entries import TaskEntry, WorkloadEntry
from harl.store.history import History
from harl.store.tasks import load_module
from harl.targets.hardware import hardware_of
from harl.tir.operator import Operator


def warm_model(source: object, device: str) -> Saved | None:
    """Load the model that `warm_start` names, or train it again from the log beside it."""
    if isinstance(source, str | os.PathLike):
        path = typed_path(source)
        folder = path.parent if path.name == models.FILE_NAME else path
        if is_lost(folder) and (saved := relearned(log.read(folder), device)):
            return saved
    return models.load(source, device)


def is_lost(folder: Path) -> bool:
    return (folder / log.FILE_NAME).is_file() and not models.is_whole(folder / models.FILE_NAME)


def relearned(entries: log.Entries, device: str) -> Saved | None:
    """Train a cost model on the log's trials for this kind of device, if it has any."""
    modules = {each.id: each.module for each in entries.of(WorkloadEntry)}
    learners = None
    for task in entries.of(TaskEntry):
        history = History(entries, task, Goal())
        if task.target.get("kind") != device or not history.trials:
            continue
        if workload := load_module(modules.get(task.workload, "")):
            hardware = hardware_of(target := tvm.target.Target(task.target))
            sketches = sketches_for(mod := Operator("", workload, 0).mod, target, hardware)
            traces = [trace for trace, _ in history.labelled_traces()]
            sketches += space_of(mod, hardware).missing(sketches, traces)
            learners = learners or Learners(0)
            TraceSearch(sketches, hardware, learners).recall(history.labelled_traces())
    return learners.saved() if learners else None
