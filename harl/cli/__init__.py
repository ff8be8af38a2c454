"""The `harl` command. It imports no TVM until there is something to tune."""

import contextlib
import json
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import click

from harl import __version__
from harl.api import goals, tuning
from harl.build.workers import ForkServer
from harl.cli import cache, explain
from harl.cli.backtraces import read_symbols_early
from harl.cli.messages import INTERRUPTED, plainly
from harl.core.collector import collector_paused
from harl.core.errors import HarlError
from harl.core.files import destination, replacing, typed_path
from harl.core.limits import Limits, parse_duration
from harl.core.scratch import scratch_folder
from harl.driver.request import Request
from harl.graph.importers.input_shapes import InputShapes
from harl.measure.rpc import server as board_server
from harl.report import compare as comparison
from harl.report import summary
from harl.results import Interrupted
from harl.sizes.ranges import parse_ranges
from harl.store import log, stock_files
from harl.targets.rpc import parse_rpc
from harl.targets.text import target_config
from harl.workloads import catalogue, models, names

Command = Callable[..., None]


def _workloads_help() -> str:
    paragraphs = ["WORKLOAD is one of these, where options in brackets show their defaults:"]
    paragraphs += [
        f"\b\n{names.spelling(name)}\n    {family.summary}, as in {name}:{family.example}"
        for name, family in catalogue.FAMILIES.items()
    ]
    paragraphs += [
        "\b\n"
        + "\n".join(str(models.parse(name)) for name in models.MODELS)
        + "\n    whole networks",
        "\b\nmodel.onnx\n    your own network",
        "\b\nfile.py:function\n    your own: it returns TE tensors, a PrimFunc or an IRModule",
        f"Each operator also takes dtype= ({', '.join(catalogue.DTYPES)}; by default the first), "
        "as in gemm:512x512x512,dtype=float16. "
        "A size or the batch may be a range, as in gemm:1..512x768x768. "
        f"The activations are {', '.join(catalogue.ACTIVATIONS)}.",
    ]
    return "\n\n".join(paragraphs)


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="harl")
def main() -> None:
    """HARL: a tensor-program auto-tuner for Apache TVM."""


main.add_command(cache.commands)
main.add_command(explain.command)


def _device_options(command: Command) -> Command:
    targets = "native (the default), 'llvm -mcpu=NAME', cuda, cuda:1, JSON or a TVM tag."
    options = [
        click.option("--target", help=targets),
        click.option("--rpc", metavar="HOST:PORT", help="A TVM RPC tracker, to measure on boards."),
        click.option(
            "--key", "keys", multiple=True, help="The boards' key. Repeat it for several."
        ),
    ]
    for option in reversed(options):
        command = option(command)
    return command


@main.command(epilog=_workloads_help())
@click.argument("workload")
@_device_options
@click.option("--time", "duration", help="For the whole run: 90, 90s, 1.5m or 2h.")
@click.option("--max-trials", type=int, help="The total in the work folder; a rerun resumes.")
@click.option("--work-dir", metavar="FOLDER", help="Default: a fresh folder under harl-runs.")
@click.option("--seed", type=int, help="Seeds the search.")
@click.option("--max-workers", type=int, help="Builds at once. Default: as cores and memory allow.")
@click.option("--warm-start", metavar="FOLDER", help="Start from another run's model and agent.")
@click.option("--objectives", metavar="WEIGHTS", help="Such as latency=1,workspace=0.2,traffic=0.")
@click.option("--max-workspace", metavar="SIZE", help="A cap on scratch memory, such as 256KiB.")
@click.option("--shape", "shapes", multiple=True, metavar="INPUT=1x128", help="Of an ONNX input.")
@click.option("--range", "ranges", multiple=True, metavar="NAME=1..512", help="A size that varies.")
@click.option("--tolerance", type=float, help="Of a network's check. Default: 0.001.")
@click.option("--export", metavar="FILE", help="Write a .so; or for an operator, a .py for TVM.")
@click.option("--standalone", is_flag=True, help="Export a .so and a C header that need no TVM.")
@click.option("--fallback", "fallbacks", multiple=True, metavar="TARGET", help="Export for it too.")
@click.option("--cache/--no-cache", default=None, help="Default: on, unless there is a seed.")
@click.option("--compare", is_flag=True, help="Time a named operator beside the libraries.")
@click.option("--json", "as_json", is_flag=True, help="Print the result as one JSON object.")
def tune(
    *,
    workload: str,
    export: str | None,
    standalone: bool,
    fallbacks: tuple[str, ...],
    compare: bool,
    as_json: bool,
    **typed: Any,
) -> None:
    """Tune an operator or a network. With no limit, stop when the search has converged."""
    status, is_network = 0, tuning.is_network(workload)
    # The user's own file may print, and standard output is for the result.
    with plainly(), contextlib.redirect_stdout(sys.stderr):
        request = _request(workload, is_network, **typed)
        if export is not None:
            destination(export, (".so",) if is_network or standalone else (".so", ".py"))
        if standalone and (export is None or target_config(request.target).get("kind") == "cuda"):
            raise HarlError("--standalone goes with --export FILE.so, and is for a CPU.")
        others = [_fallback_request(request, each) for each in fallbacks]
        if others and (export is None or not (is_network or standalone)):
            raise HarlError("--fallback goes with --export, and for an operator with --standalone.")
        if compare and is_network:
            raise HarlError("--compare is for a named operator, not for a network.")
        read_symbols_early()
        if compare:
            comparison.require_comparable(request)
        run: Callable[[Request], Any] = tuning.run_network if is_network else tuning.run_operator
        spares = []
        for other in others:  # They come first, so that a wrong one costs no trial.
            with scratch_folder() as folder:
                spares.append(run(replace(other, work_dir=folder)))
            request = replace(request, began=time.monotonic())
        try:
            result = run(request)
        except Interrupted as interrupted:
            result, status = interrupted.result, INTERRUPTED
        text = (summary.network_summary if is_network else summary.summary)(result)
        fields = (summary.network_as_json if is_network else summary.as_json)(result)
        if export is not None:
            fields["exported"] = str(result.export(export, standalone=standalone, fallbacks=spares))
            text += f"\nExported to {fields['exported']}"
        if compare and not status:
            said, fields["library"] = summary.compared(comparison.compare(workload, result))
            text += f"\n{said}"
    click.echo(json.dumps(fields) if as_json else text)
    sys.exit(status)


def _fallback_request(request: Request, target: str) -> Request:
    """It gets what the tuning cache has for that CPU, or else the cost model's first choices."""
    if target_config(target).get("kind") == "cuda":
        raise HarlError(f"--fallback is for a CPU, such as 'llvm -mcpu=x86-64-v3', not {target}.")
    return replace(request, target=target, limits=Limits(None, 0), rpc=None, verbose=False)


def _request(
    workload: str,
    is_network: bool,
    *,
    rpc: str | None,
    keys: tuple[str, ...],
    duration: str | None,
    max_trials: int | None,
    objectives: str | None,
    max_workspace: str | None,
    shapes: tuple[str, ...],
    ranges: tuple[str, ...],
    **options: Any,
) -> Request:
    began = time.monotonic()
    if is_network and (objectives is not None or max_workspace is not None):
        raise HarlError("--objectives and --max-workspace are for an operator, not for a network.")
    if not is_network and options["tolerance"] is not None:
        raise HarlError("--tolerance is for a network. An operator's follows from its sums.")
    inputs = InputShapes.typed_for(workload, shapes)
    weights = None if objectives is None else goals.parse_objectives(objectives)
    return Request(
        workload=workload.strip(),
        inputs=inputs,
        limits=Limits(None if duration is None else parse_duration(duration), max_trials),
        rpc=parse_rpc(rpc, keys),
        goal=goals.goal_of(
            weights, None if max_workspace is None else goals.parse_size(max_workspace)
        ),
        ranges=parse_ranges(ranges),
        began=began,
        **options,
    )


@main.command()
@click.argument("runs", metavar="RUN...", nargs=-1, required=True)
@click.option("--html", metavar="FILE", help="Write one self-contained page, with plots.")
@click.option("--csv", metavar="FILE", help="Write a header, and a row for each trial.")
def report(*, runs: tuple[str, ...], html: str | None, csv: str | None) -> None:
    """Say what each run found and where its time went, and compare several.

    A RUN is a work folder, of HARL or of MetaSchedule, or a log of Ansor's. It may be under way.
    """
    from harl.report import page, reading, text

    with plainly(), contextlib.ExitStack() as stack:
        files = {
            kind: destination(file)
            for kind, file in (("html", html), ("csv", csv))
            if file is not None
        }
        logs = {typed_path(run).resolve() for run in runs}
        names = log.FILE_NAME, stock_files.RECORDS, stock_files.WORKLOADS
        if any(file.name in names or file.resolve() in logs for file in files.values()):
            raise HarlError("That is the name of a file that holds trials. Name another.")
        server = stack.enter_context(contextlib.closing(ForkServer())) if html else None
        stack.enter_context(collector_paused())
        views, compared = [view for run in runs for view in reading.read_runs(run)], len(runs) > 1
        click.echo("\n\n".join(map(text.terminal, views)))
        if compared:
            click.echo(f"\n{text.comparison(views)}")
        for kind, file in files.items():
            content = (
                page.page(views, server, compared=compared)
                if server and kind == "html"
                else text.trials_csv(*views)
            )
            with replacing(file) as draft:
                draft.write_text(content, encoding="utf-8", errors="replace", newline="")


@main.command(
    help=board_server.SUMMARY,
    add_help_option=False,
    context_settings={"ignore_unknown_options": True},
)
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def serve(*, arguments: tuple[str, ...]) -> None:
    board_server.main(arguments)


@main.command("doctor")
@_device_options
def _doctor(*, target: str | None, rpc: str | None, keys: tuple[str, ...]) -> None:
    """Check what a run needs, and say how to mend what fails."""
    from harl.cli.doctor import examine

    with plainly():
        boards = parse_rpc(rpc, keys)
    healthy = True
    for finding in examine(target, boards):
        click.echo(f"{finding.verdict:<8}{finding.subject:<12}{finding.text}")
        healthy &= finding.verdict != "FAILED"
    sys.exit(0 if healthy else 1)
