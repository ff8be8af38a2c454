"""A report for the terminal, and its trials as CSV. Nobody's text becomes a command in either."""

import csv
import io

from harl.report import findings
from harl.report.reading import FolderView
from harl.report.tables import aligned, printable

COLUMNS = (
    *("latency_s", "predicted_s", "workspace_bytes", "traffic_bytes"),
    *("sketch", "check", "error", "device", "run", "finished_at_s"),
)
PHASES = ("search", "build", "timing")


def terminal(view: FolderView) -> str:
    lines = [str(view.path), *(f"  {name:<11}{value}" for name, value in findings.facts(view))]
    for table in findings.tables(view):
        lines += ["", table.title, *aligned(table)]
    return "\n".join(map(printable, lines))


def trials_csv(*views: FolderView) -> str:
    text = io.StringIO()
    writer = csv.writer(text)
    header = ["trial", "workload", *COLUMNS, *(f"{phase}_s" for phase in PHASES)]
    writer.writerow([name.replace("traffic", "estimated_traffic") for name in header])
    for number, (task, trial) in enumerate((t for view in views for t in view.trials), 1):
        fields = [getattr(trial, name) for name in COLUMNS]
        cells = [task.name, *fields, *map(trial.seconds.get, PHASES)]
        writer.writerow([number, *map(_cell, cells)])
    return text.getvalue()


def _cell(value: object) -> object:
    """A spreadsheet would take such text for a formula."""
    if value is None or isinstance(value, int | float):
        return value
    text = printable(str(value))
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
