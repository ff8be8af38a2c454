"""Ansor's logs. TVM's own reader stops at the first line that it can't parse."""

import os
import platform
import warnings
from dataclasses import dataclass

import tvm

from harl.core.errors import HarlError
from harl.core.files import typed_path
from harl.core.json_lines import json_lines
from harl.core.trial import recorded_latency_s
from harl.search_policies.ansor.steps import Step


@dataclass(frozen=True)
class Record:
    workload_key: str
    target: str
    steps: list[Step]
    latency_s: float | None


def read_log(log_file: str | os.PathLike[str]) -> list[Record]:
    """A log that doesn't exist yet is empty, so that one script can both start and resume."""
    path, records = typed_path(log_file), []
    try:
        lines = list(json_lines(path))
    except FileNotFoundError:
        warnings.warn(f"There is no log {path} yet, so the search starts afresh.", stacklevel=2)
        return []
    except OSError as error:
        raise HarlError(f"Can't read the log {path}: {error.strerror}.") from None
    for number, text, value in lines:
        match value:
            # Later versions only add fields to the task.
            case {
                "i": [[str(key), str(target), *_], [_, list(steps)]],
                "r": [list(costs), int(failure), *_],
            } if all(isinstance(cost, int | float) for cost in costs):
                records.append(
                    Record(key, target, steps, None if failure else recorded_latency_s(costs))
                )
            case _ if not text.startswith("#"):
                warnings.warn(f"{path}, line {number}, is damaged and was skipped.", stacklevel=2)
    return records


def same_device(recorded: str, target: tvm.target.Target) -> bool:
    """Whether a record's target generates code for the same kind of device.

    The text is compared by option, since TVM's versions print other defaults, in another order.
    """
    theirs, ours = _options(recorded), _options(str(target))
    # Old versions don't print a GPU's architecture.
    keys = ["kind", "machine", "mcpu", "mattr", *({"arch"} & theirs.keys() & ours.keys())]
    return all(theirs.get(key) == ours.get(key) for key in keys)


def _options(target: str) -> dict[str, str]:
    kind, *words = target.split() or [""]
    options = {key.lstrip("-"): value for key, _, value in (word.partition("=") for word in words)}
    machine = options.get("mtriple", platform.machine()).partition("-")[0]
    return {**options, "kind": kind, "machine": machine}
