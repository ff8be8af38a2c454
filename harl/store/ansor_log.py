"""The lines of Ansor's log. No TVM, whose own reader stops at the first that it can't parse."""

import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from harl.core.json_lines import Json, json_lines
from harl.core.trial import recorded_latency_s


@dataclass(frozen=True)
class Record:
    workload_key: str
    target: str
    steps: list[list[Json]]
    latency_s: float | None
    error: int
    """Ansor's `MeasureErrorNo`."""
    timestamp: float | None


def records_in(path: Path) -> tuple[list[Record], list[int]]:
    """With the numbers of the damaged lines."""
    records, damaged = [], []
    for number, text, value in json_lines(path):
        match value:
            # Later versions only add fields to the task.
            case {
                "i": [[str(key), str(target), *_], [_, list(steps)]],
                "r": [list(costs), int(error), *rest],
            } if all(isinstance(cost, int | float) for cost in costs):
                latency_s = None if error else recorded_latency_s(costs)
                stamp = next((x for x in rest[1:2] if isinstance(x, int | float) and x > 0), None)
                records.append(Record(key, target, steps, latency_s, error, stamp))
            case _ if not text.startswith("#"):
                damaged.append(number)
    return records, damaged


def report_damaged(path: Path, numbers: Iterable[int]) -> None:
    for number in numbers:
        warnings.warn(f"{path}, line {number}, is damaged and was skipped.", stacklevel=2)
