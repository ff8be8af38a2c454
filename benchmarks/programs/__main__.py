"""HARL beside PyTorch, Halide and MetaSchedule on them: `python -m benchmarks.programs`."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any

import click

from benchmarks.heats import heat_result, report_failures
from benchmarks.peers import machine_name
from benchmarks.programs.metaschedule import metaschedule_run
from benchmarks.programs.report import report, row
from benchmarks.programs.suite import FAMILIES, PROGRAMS, chosen
from benchmarks.race import this_cpu
from benchmarks.resuming import race_folder, result_path


@click.command()
@click.argument("names", nargs=-1, type=click.Choice([*FAMILIES, *PROGRAMS]), metavar="[NAMES]...")
@click.option("--seconds", default=30.0, show_default=True, help="For each. 0 is no trial.")
@click.option("--halide/--no-halide", default=True, help="It is a peer on the stencils.")
@click.option("--metaschedule", is_flag=True, help="Add it as a peer, with ten times the seconds.")
@click.option("--collect", is_flag=True, help="Only make and store MetaSchedule's runs.")
@click.option("--folder", type=Path, help="Where results are kept. Name it again to continue.")
def main(
    names: tuple[str, ...],
    seconds: float,
    halide: bool,
    metaschedule: bool,
    collect: bool,
    folder: Path | None,
) -> None:
    """Race on the programs or the families with these NAMES, or else on all but `held_out`.

    MetaSchedule's runs take hours on a new CPU. Each is stored in benchmarks/peer_runs as it ends.
    """
    target, programs = this_cpu(), chosen(names)
    pipelines = {*programs} & {*FAMILIES["stencils"]} if halide and not collect else set()
    if pipelines and not find_spec("halide"):
        raise click.UsageError("Halide is missing. Run `pip install halide`, or add --no-halide.")
    for name in programs if metaschedule or collect else []:
        run = metaschedule_run(name, target, seconds)
        outcome = run.failure or f"{run.trials} trials in {run.wall_s:.0f} s"
        click.echo(f"MetaSchedule on {name}: {outcome}", err=True)
    if collect:
        return
    folder, results = race_folder(folder), dict[str, Any]()
    for name in programs:
        peers = ["--halide"] * (name in pipelines) + ["--metaschedule"] * metaschedule
        path = result_path(folder, name, seconds, *peers)
        results[name] = heat_result(
            "benchmarks.programs.heat", *peers, name, seconds=seconds, path=path
        )
        click.echo(" ".join(filter(None, row(name, results[name]))), err=True)
    click.echo(f"{machine_name(target)}\n\n{report(results)}\n")
    report_failures(results)


if __name__ == "__main__":
    main()
