"""Finding a workload and a task in the log, or adding them."""

import contextlib
import functools
import hashlib
import json
from weakref import WeakKeyDictionary

import msgspec
import tvm
import tvm_ffi

from harl.core.json_lines import Json
from harl.store.entries import Conditions, TaskEntry, WorkloadEntry
from harl.store.log import Log
from harl.targets.text import TargetConfig
from harl.tir.variables import Variables

_ADDED = WeakKeyDictionary[Log, dict[str, tvm.IRModule]]()
"""The workloads that this process has added to a log, which it need not parse again."""


def task_for(
    log: Log, name: str, mod: tvm.IRModule, target: TargetConfig, conditions: Conditions
) -> TaskEntry:
    """A task that names no conditions serves any. A GPU that isn't at hand may be any model."""
    workload = workload_id(log, mod, name)
    for task in reversed(tasks_of(log, mod)):
        stored = task.conditions or conditions
        wanted = msgspec.structs.replace(conditions, gpu=conditions.gpu or stored.gpu)
        if (task.target, stored) == (target, wanted):
            return task
    entry = TaskEntry(
        id=digest([workload, target, conditions]),
        workload=workload,
        target=target,
        threads=target.get("num-cores", 1),
        arguments=_arguments(mod["main"]),
        conditions=conditions,
    )
    return log.append(entry)


def _arguments(func: tvm.tirx.PrimFunc) -> list[Json]:
    """As MetaSchedule's `ArgInfo` writes them. Sizes that vary are the usual ones."""
    variables = Variables.of(func)
    return [
        ["TENSOR", str(each.dtype), [variables.value(e, variables.typical) for e in each.shape]]
        for each in func.params
    ]


def tasks_of(log: Log, mod: tvm.IRModule) -> list[TaskEntry]:
    workloads = _equal_workloads(log, mod)
    return [task for task in log.entries.of(TaskEntry) if task.workload in workloads]


def workload_id(log: Log, mod: tvm.IRModule, name: str | None = None) -> str:
    if known := _equal_workloads(log, mod):
        return known[0]
    module = tvm.ir.save_json(mod)
    entry = log.append(WorkloadEntry(id=digest(module), name=name, module=module))
    _ADDED.setdefault(log, {})[entry.id] = mod
    return entry.id


def _equal_workloads(log: Log, mod: tvm.IRModule) -> list[str]:
    """Modules are compared, since TVM's hashes may change."""
    stored = {entry.id: module_in(log, entry) for entry in log.entries.of(WorkloadEntry)}
    return [key for key, each in stored.items() if tvm_ffi.structural_equal(each, mod)]


def module_in(log: Log, entry: WorkloadEntry) -> tvm.IRModule | None:
    added = _ADDED.get(log, {})
    return added[entry.id] if entry.id in added else load_module(entry.module)


@functools.lru_cache(maxsize=512)
def load_module(text: str) -> tvm.IRModule | None:
    """None if this TVM can't read it."""
    with contextlib.suppress(Exception):  # On damaged text, TVM's reader raises errors of any kind.
        if isinstance(mod := tvm.ir.load_json(text), tvm.IRModule):
            return mod
    return None


def digest(value: object) -> str:
    text = json.dumps(value, sort_keys=True, default=msgspec.to_builtins)
    return hashlib.sha256(text.encode()).hexdigest()[:16]
