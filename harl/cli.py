"""The `harl` command. It imports no TVM until there is something to tune."""

from __future__ import annotations

import contextlib
import gc
import json
import sys
import time
import warnings

import click

from harl import __version__, tuning
from harl.core.errors import HarlError
from harl.frontend.limits import Limits, parse_duration
from harl.report import summary
from harl.workloads import catalogue, names

INTERRUPTED = 130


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


@main.command(epilog=_workloads_help())
@click.argument("workload")
@click.option("--target", help="native (the default), 'llvm -mcpu=NAME', JSON or a TVM tag.")
@click.option("--time", "duration", help="For the whole run: 90, 90s, 1.5m or 2h.")
@click.option("--max-trials", type=int, help="The total in the work folder; a rerun resumes.")
@click.option("--work-dir", metavar="FOLDER", help="Default: a fresh folder under harl-runs.")
@click.option("--seed", type=int, help="Seeds the search.")
@click.option("--json", "as_json", is_flag=True, help="Print the result as one JSON object.")
def tune(
    *,
    workload: str,
    target: str | None,
    duration: str | None,
    max_trials: int | None,
    work_dir: str | None,
    seed: int | None,
    as_json: bool,
) -> None:
    """Tune an operator on this machine. With no limit, stop when the search has converged."""
    began, status = time.monotonic(), 0
    warnings.formatwarning = lambda message, *_, **__: f"Warning: {message}\n"
    try:
        limits = Limits(None if duration is None else parse_duration(duration), max_trials)
        # The user's own file may print, and standard output is for the result.
        with contextlib.redirect_stdout(sys.stderr):
            result = tuning.run(
                tuning.Request(workload, target, limits, work_dir, seed, None, True, began)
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
