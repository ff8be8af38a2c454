"""A report for the terminal, and its trials as CSV. Nobody's text becomes a command in either."""

import csv
import io
from collections.abc import Sequence

from harl.report import findings, overlay
from harl.report.reading import RunView
from harl.report.tables import aligned, printable

COLUMNS = (
    *("latency_s", "predicted_s", "workspace_bytes", "traffic_bytes"),
    *("sketch", "check", "error", "device", "run", "finished_at_s"),
)
PHASES = ("search", "build", "timing")


def terminal(view: RunView) -> str:
    lines = [str(view.path), *(f"  {name:<11}{value}" for name, value in findings.facts(view))]
    for table in findings.tables(view):
        lines += ["", table.title, *aligned(table)]
    return "\n".join(map(printable, lines))


def comparison(views: Sequence[RunView]) -> str:
    table = overlay.table(views)
    return "\n".join([table.title, *aligned(table)])


def trials_csv(*views: RunView) -> str:
    text = io.StringIO()
    writer = csv.writer(text)
    header = ["trial", "workload", *COLUMNS, *(f"{phase}_s" for phase in PHASES), "source"]
    writer.writerow([name.replace("traffic", "estimated_traffic") for name in header])
    trials = ((view, *pair) for view in views for pair in view.trials)
    for number, (view, task, trial) in enumerate(trials, 1):
        fields = [getattr(trial, name) for name in COLUMNS]
        cells = [task.name, *fields, *map(trial.seconds.get, PHASES), view.path]
        writer.writerow([number, *map(_cell, cells)])
    return text.getvalue()


def _cell(value: object) -> object:
    """A spreadsheet would take such text for a formula."""
    if value is None or isinstance(value, int | float):
        return value
    text = printable(str(value))
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
