"""Named workloads and networks as Ansor's tasks."""

import json
import logging

import tvm
from tvm import auto_scheduler

from harl.core.errors import HarlError
from harl.workloads import names
from harl.workloads.networks import NETWORKS

_KEYS: set[str] = set()


def _is_news(record: logging.LogRecord) -> bool:
    """TVM takes a key with no arguments for an old format. Other keys would orphan stored logs."""
    text = record.getMessage()
    return "old format workload key" not in text or not any(key in text for key in _KEYS)


logging.getLogger("auto_scheduler").addFilter(_is_news)


def ansor_tasks(
    name: str,
    target: tvm.target.Target | str,
    *,
    hardware_params: auto_scheduler.HardwareParams | None = None,
) -> tuple[list[auto_scheduler.SearchTask], list[int]]:
    """The `SearchTask`s of a name, and their weights, as `auto_scheduler.extract_tasks` gives them.

    An operator, such as `"gemm:512x512x512"`, is one task. `"bert"` is the subgraphs of BERT-base
    at sequence length 128. A task's workload key is its full name, which is also its `desc`.
    """
    subgraphs = NETWORKS.get(name.strip().lower(), {name: 1})
    tasks = []
    for named in map(names.parse, subgraphs):
        if named.ranges:
            raise HarlError(f"Ansor takes no range, as in {named}. Tune it with harl.tune.")
        # Registered as tensors, so that Ansor's workers need not import this package.
        _KEYS.add(key := json.dumps([str(named)]))
        auto_scheduler.workload_registry.register_workload_tensors(key, named.tensors())
        tasks.append(
            auto_scheduler.SearchTask(
                workload_key=key, target=target, hardware_params=hardware_params, desc=str(named)
            )
        )
    return tasks, list(subgraphs.values())
