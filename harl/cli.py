"""The `harl` command. It imports no TVM until there is something to tune."""

from __future__ import annotations

import contextlib
import gc
import json
import sys
import time
import warnings
from collections.abc import Callable

import click

from harl import __version__, tuning
from harl.core.errors import HarlError
from harl.frontend.limits import Limits, parse_duration
from harl.frontend.rpc import parse_rpc
from harl.report import summary
from harl.workloads import catalogue, names

INTERRUPTED = 130
Command = Callable[..., None]


def _workloads_help() -> str:
    paragraphs = ["WORKLOAD is one of these, where options in brackets show their defaults:"]
    paragraphs += [
        f"\b\n{names.spelling(name)}\n    {family.summary}, as in {name}:{family.example}"
        for name, family in catalogue.FAMILIES.items()
    ]
    paragraphs += [
        "\b\nfile.py:function\n    your own: it returns TE tensors, a PrimFunc or an IRModule",
        f"Each name also takes dtype= ({', '.join(catalogue.DTYPES)}; the first is the default), "
        "as in gemm:512x512x512,dtype=float16. "
        f"The activations are {', '.join(catalogue.ACTIVATIONS)}.",
    ]
    return "\n\n".join(paragraphs)


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="harl")
def main() -> None:
    """HARL: a tensor-program auto-tuner for Apache TVM."""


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
@click.option("--json", "as_json", is_flag=True, help="Print the result as one JSON object.")
def tune(
    *,
    workload: str,
    target: str | None,
    rpc: str | None,
    keys: tuple[str, ...],
    duration: str | None,
    max_trials: int | None,
    work_dir: str | None,
    seed: int | None,
    as_json: bool,
) -> None:
    """Tune an operator. With no limit, stop when the search has converged."""
    began, status = time.monotonic(), 0
    warnings.formatwarning = lambda message, *_, **__: f"Warning: {message}\n"
    try:
        limits = Limits(None if duration is None else parse_duration(duration), max_trials)
        boards = parse_rpc(rpc, keys)
        # The user's own file may print, and standard output is for the result.
        with contextlib.redirect_stdout(sys.stderr):
            result = tuning.run(
                tuning.Request(workload, target, limits, work_dir, seed, boards, None, True, began)
            )
    except HarlError as error:
        raise click.ClickException(str(error)) from None
    except tuning.Interrupted as interrupted:
        result, status = interrupted.result, INTERRUPTED
    except KeyboardInterrupt:
        click.echo("Stopped by Ctrl-C before there was a kernel.", err=True)
        sys.exit(INTERRUPTED)
    finally:
        gc.freeze()  # Collecting TVM's and torch's objects at exit would take a second.
    click.echo(json.dumps(summary.as_json(result)) if as_json else summary.summary(result))
    sys.exit(status)


@main.command()
@_device_options
def doctor(*, target: str | None, rpc: str | None, keys: tuple[str, ...]) -> None:
    """Check what a run needs, and say how to mend what fails."""
    from harl.doctor import examine

    try:
        boards = parse_rpc(rpc, keys)
    except HarlError as error:
        raise click.ClickException(str(error)) from None
    healthy = True
    for finding in examine(target, boards):
        click.echo(f"{finding.verdict:<8}{finding.subject:<12}{finding.text}")
        healthy &= finding.verdict != "FAILED"
    sys.exit(0 if healthy else 1)
