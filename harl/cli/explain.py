"""`harl explain`."""

import contextlib
import sys

import click

from harl.api import tuning
from harl.cli.messages import plainly
from harl.core.errors import HarlError
from harl.core.files import typed_path
from harl.core.limits import Limits
from harl.core.scratch import scratch_folder
from harl.driver.request import Request
from harl.graph.importers.input_shapes import InputShapes
from harl.report.tables import printable
from harl.sizes.ranges import parse_ranges


@click.command("explain")
@click.argument("subject", metavar="WORKLOAD | FOLDER")
@click.option("--target", help="For a workload, as in harl tune.")
@click.option("--shape", "shapes", multiple=True, metavar="INPUT=1x128", help="Of an ONNX input.")
@click.option("--range", "ranges", multiple=True, metavar="NAME=1..512", help="A size that varies.")
def command(
    *, subject: str, target: str | None, shapes: tuple[str, ...], ranges: tuple[str, ...]
) -> None:
    """Show a winner's loop nest, its share of the roofline, and the rewrites that it lacks.

    A FOLDER is a run's. A WORKLOAD gets its winner in the tuning cache, or else the cost model's
    first choice. Of a network, the slowest kernels are shown.
    """
    # The user's own file may print, and standard output is for the result.
    with plainly(), contextlib.redirect_stdout(sys.stderr):
        if not typed_path(subject).is_dir():
            text = _of_workload(subject.strip(), target, shapes, ranges)
        elif target or shapes or ranges:
            raise HarlError(
                "--target, --shape and --range are for a workload. A folder has its own."
            )
        else:
            text = _of_folder(subject)
    click.echo("\n".join(map(printable, text.split("\n"))))


def _of_workload(
    workload: str, target: str | None, shapes: tuple[str, ...], ranges: tuple[str, ...]
) -> str:
    with scratch_folder() as folder:
        request = Request(
            workload=workload,
            inputs=InputShapes.typed_for(workload, shapes),
            target=target,
            limits=Limits(None, 0),
            ranges=parse_ranges(ranges),
            work_dir=folder,
        )
        run = tuning.run_network if tuning.is_network(workload) else tuning.run_operator
        return run(request).explain()


def _of_folder(folder: str) -> str:
    from harl.report.code import Printer, to_explain
    from harl.report.reading import read_runs

    texts = [Printer().explanation(*to_explain(view)) for view in read_runs(folder)]
    if not any(texts):
        raise HarlError(f"{folder} holds no kernel that was right. `harl report` says why.")
    return "\n\n".join(filter(None, texts))
