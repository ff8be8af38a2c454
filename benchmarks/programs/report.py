"""The race's tables: a row for each program, and the geometric means of each family."""

from collections.abc import Mapping
from typing import Any

from benchmarks.heats import mean_cell, ratio_cell, speed_over, time_cell
from benchmarks.programs.heat import HALIDE, METASCHEDULE, PYTORCH
from benchmarks.programs.suite import FAMILIES
from benchmarks.turns import table

RATIOS = {"Over PyTorch": PYTORCH, "Over Halide": HALIDE, "Over MetaSchedule": (METASCHEDULE,)}
"""Each is HARL's speed over that of the fastest of these sides."""
SIDES = ("HARL", *PYTORCH, *HALIDE, METASCHEDULE)


def row(name: str, result: Any) -> list[str]:
    times = result.get("seconds", {})
    return [
        name,
        *(ratio_cell(speed_over(times, peers)) for peers in RATIOS.values()),
        *(time_cell(times, side) for side in SIDES),
        str(result.get("trials", "")),
        result.get("failure") or result["sketch"],
    ]


def report(results: Mapping[str, Any]) -> str:
    rows = [row(name, result) for name, result in results.items()]
    means = []
    for family, members in {**FAMILIES, "All": results}.items():
        if times := [results[name].get("seconds", {}) for name in members if name in results]:
            ratios = ([speed_over(each, peers) for each in times] for peers in RATIOS.values())
            means.append([family, *map(mean_cell, ratios)])
    programs = _without_empty_columns(["Program", *RATIOS, *SIDES, "Trials", "Sketch"], rows)
    return f"{programs}\n\n{_without_empty_columns(['Geometric mean', *RATIOS], means)}"


def _without_empty_columns(header: list[str], rows: list[list[str]]) -> str:
    kept = [number for number in range(len(header)) if any(each[number] for each in rows)]
    header, *rows = ([each[number] for number in kept] for each in (header, *rows))
    return table(header, rows)
