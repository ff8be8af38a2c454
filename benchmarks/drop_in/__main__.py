"""The drop-ins with their hosts' stock builders and runners: `python -m benchmarks.drop_in`."""

import json
import statistics
import subprocess
import sys
from pathlib import Path
from typing import Any

import click

from benchmarks.drop_in.heat import TUNE_S
from benchmarks.drop_in.subjects import SUBJECTS
from benchmarks.peers import ROOT, machine_name
from benchmarks.race import this_cpu
from benchmarks.resuming import race_folder, result_path
from benchmarks.turns import paired, table
from harl.core.installed_tvm import Host

RATIOS = {
    f"Over `harl.tune`'s {TUNE_S:g} s": ("drop-in", "harl.tune"),
    "Over the host's search": ("drop-in", "host"),
    "With no `harl`, over it": ("no harl", "host"),
    "Over its 1,000 trials": ("drop-in", "long"),
}


@click.command()
@click.argument("names", nargs=-1)
@click.option("--ansor", "python", help="The Python that has an old TVM. Race `HarlPolicy` there.")
@click.option("--long", is_flag=True, help="Also give Ansor 1,000 trials on three of the shapes.")
@click.option("--folder", type=Path, help="Where results are kept. Name it again to continue.")
def main(names: tuple[str, ...], python: str | None, long: bool, folder: Path | None) -> None:
    """Give a drop-in and its host's own search 64 trials each, on NAMES or on all subjects."""
    folder, figures = race_folder(folder).absolute(), {}
    host = Host.ANSOR if python else Host.META_SCHEDULE
    options = [f"--ansor={python}", *["--long"] * long] if python else []
    for name in names or SUBJECTS[host]:
        if not (path := result_path(folder, name, host.name, *["long"] * long)).exists():
            command = [
                sys.executable,
                "-m",
                "benchmarks.drop_in.heat",
                name,
                str(folder),
                str(path),
            ]
            subprocess.run([*command, *options], cwd=ROOT, check=True)
        figures[f"`{name}`"] = _figures(json.loads(path.read_text()))
        click.echo(" ".join([name, *_cells(figures[f"`{name}`"])]), err=True)
    columns = ([x for x in each if x] for each in zip(*figures.values(), strict=True))
    figures["Geometric mean"] = [statistics.geometric_mean(x) if x else None for x in columns]
    rows = [[name, *_cells(each)] for name, each in figures.items()]
    click.echo(f"{machine_name(this_cpu())}\n\n{table(['', 'Its time, in s', *RATIOS], rows)}")


def _figures(heat: dict[str, Any]) -> list[float | None]:
    """None where the host's own search gave no kernel."""
    seconds = heat["seconds"]
    ratios = [paired(seconds[b], seconds[a]) if b in seconds else None for a, b in RATIOS.values()]
    return [heat["wall_s"], *ratios]


def _cells(figures: list[float | None]) -> list[str]:
    return [f"{figures[0]:.0f}", *(f"{x:.2f}" if x else "" for x in figures[1:])]


if __name__ == "__main__":
    main()
