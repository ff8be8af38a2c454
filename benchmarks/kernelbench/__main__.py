"""HARL beside the engines on KernelBench: `python -m benchmarks.kernelbench CLONE`."""

from pathlib import Path
from typing import Any

import click

from benchmarks import heats
from benchmarks.kernelbench.heat import ENGINES
from benchmarks.kernelbench.problems import problem_files
from benchmarks.peers import machine_name
from benchmarks.race import this_cpu
from benchmarks.resuming import race_folder, result_path
from benchmarks.turns import table

SIDES = ("HARL", *ENGINES)


@click.command()
@click.argument("clone", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.argument("numbers", nargs=-1, type=int)
@click.option("--seconds", default=30.0, show_default=True, help="For each. 0 is no trial.")
@click.option("--folder", type=Path, help="Where results are kept. Name it again to continue.")
def main(clone: Path, numbers: tuple[int, ...], seconds: float, folder: Path | None) -> None:
    """Race on the level-2 problems with these NUMBERS, or else on the multiples of 6.

    CLONE is a checkout of ScalingIntelligence/KernelBench. The sizes of commit 7dd9cfa suit a CPU.
    """
    if not (files := problem_files(clone)):
        raise click.UsageError(f"{clone} has no KernelBench/level2. Name the root of a clone.")
    if unknown := sorted({*numbers} - {*files}):
        raise click.UsageError(f"No problem {unknown[0]}: they are {min(files)} to {max(files)}.")
    target, folder, rows, ratios = this_cpu(), race_folder(folder), [], []
    results: dict[str, Any] = {}
    for number in dict.fromkeys(numbers) or [each for each in files if each % 6 == 0]:
        name = files[number].stem
        path = result_path(folder, name, seconds)
        results[name] = heats.heat_result(
            "benchmarks.kernelbench.heat", files[number], seconds=seconds, path=path
        )
        ratios.append(heats.speed_over(results[name].get("seconds", {}), list(ENGINES)))
        rows.append([name, heats.ratio_cell(ratios[-1]), *_cells(results[name])])
        click.echo(" ".join(filter(None, rows[-1])), err=True)
    header = ["Problem", "Over the fastest", *SIDES, "Ready in", "Trials", "Kernels"]
    click.echo(f"{machine_name(target)}\n\n{table(header, rows)}\n")
    click.echo(f"Geometric mean: {heats.mean_cell(ratios)}")
    heats.report_failures(results)


def _cells(result: Any) -> list[str]:
    times = [heats.time_cell(result.get("seconds", {}), side) for side in SIDES]
    if "failure" in result:
        return [*times, "", "", result["failure"]]
    return [
        *times,
        f"{result['ready_s']:.0f} s",
        str(result["trials"]),
        ", ".join(result["kernels"]),
    ]


if __name__ == "__main__":
    main()
