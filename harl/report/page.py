"""A report as one self-contained page. It has no script, and loads nothing."""

import base64
import contextlib
from collections import defaultdict
from collections.abc import Sequence
from html import escape

from harl.build.workers import ForkServer, Worker, WorkerError
from harl.core.profile import KernelTime
from harl.report import findings, overlay
from harl.report.code import Printer, Stored, to_explain
from harl.report.reading import RunView, TaskView
from harl.report.settings import REPORT
from harl.report.sweep import OperatorSweep
from harl.report.tables import Table, printable

_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; color: #1a1a1a; background: #fff;
       max-width: 72rem; margin: 0 auto; padding: 1rem; overflow-wrap: anywhere; }
h1 { font-size: 1.5rem; } h2 { font-size: 1.15rem; margin: 1.8rem 0 .4rem; }
dl { display: grid; grid-template-columns: max-content 1fr; gap: .2rem 1rem; }
dt, th, figcaption { color: #595959; font-weight: normal; } dd { margin: 0; }
.figures { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(24rem, 100%), 1fr));
           gap: 0 2rem; }
figure { margin: 0; } img { width: 100%; } figcaption { font-size: .9rem; }
.wide, pre { overflow-x: auto; } table { border-collapse: collapse; }
th, td { padding: .2rem .6rem; text-align: right; white-space: nowrap;
         border-bottom: 1px solid #e5e5e5; font-variant-numeric: tabular-nums; }
th:last-child, td:last-child { text-align: left; white-space: normal; min-width: 11rem; }
pre { background: #f6f6f6; padding: .8rem; font-size: .8rem; overflow-wrap: normal; }
summary { cursor: pointer; padding: .2rem 0; }
"""


def page(views: Sequence[RunView], server: ForkServer, *, compared: bool) -> str:
    title = "HARL report: the runs compared" if compared else _title(views[0])
    parts = [
        '<!doctype html><html lang="en"><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        '<meta http-equiv="Content-Security-Policy" '
        "content=\"default-src 'none'; img-src data:; style-src 'unsafe-inline'\">",
        f"<title>{title}</title><style>{_STYLE}</style>",
        *(_comparison(views, title) if compared else ()),
        *(part for view in views for part in _section(view, server)),
    ]
    return "\n".join([*parts, "</html>\n"])


def _title(view: RunView) -> str:
    return _text(f"HARL report: {view.path.absolute().name}")


def _comparison(views: Sequence[RunView], title: str) -> list[str]:
    from harl.report import plots  # Meanwhile the workers import TVM.

    figures = "".join(_figure(*each) for each in plots.overlaid(views))
    return [f'<h1>{title}</h1><div class="figures">{figures}</div>', _table(overlay.table(views))]


def _section(view: RunView, server: ForkServer) -> list[str]:
    from harl.report import plots  # Meanwhile the workers import TVM.

    facts = "".join(f"<dt>{name}<dd>{_text(value)}" for name, value in findings.facts(view))
    _time_ranges(view, server)
    figures = "".join(_figure(*each) for each in plots.figures(view))
    parts = [
        f'<h1>{_title(view)}</h1><dl>{facts}</dl><div class="figures">{figures}</div>',
        *map(_table, findings.tables(view)),
    ]
    winners, profile = to_explain(view)
    if winners:
        printer = Worker(server, Printer)
        parts.append(
            f"<h2>The loops, and what bounds them</h2>{_explanation(winners, profile, printer)}"
        )
        parts.append(f"<h2>The winning schedule{'s' * (len(winners) > 1)}</h2>")
        parts += [_schedule(task, printer, opened=len(winners) == 1) for task in winners]
        printer.stop()
    return parts


def _time_ranges(view: RunView, server: ForkServer) -> None:
    """An operator's variants are timed now, unless that would disturb a run."""
    variants: defaultdict[str, list[TaskView]] = defaultdict(list)
    for task in view.tasks if view.stopped and view.network is None else ():
        name, varies, _ = task.name.rpartition(" at ")
        variants[name] += [task] if varies and task.module and task.latency_s else []
    for name, tasks in variants.items():
        tasks = [t for t in tasks if t.history.task.target == tasks[-1].history.task.target]
        stored = [(t.module or "", b.trace) for t in tasks if (b := t.history.ranking.incumbent)]
        if stored:
            given = name, stored, tasks[0].history.task.target
            with contextlib.suppress(WorkerError):
                sweep = Worker(server, OperatorSweep).call(
                    REPORT.code_timeout_s, OperatorSweep.timed, *given
                )
                view.sweeps |= {name: sweep} if sweep else {}


def _figure(title: str, caption: str, svg: bytes) -> str:
    source = f"data:image/svg+xml;base64,{base64.b64encode(svg).decode()}"
    return (
        f'<figure><h2>{escape(title)}</h2><img alt="{escape(title)}" src="{source}">'
        f"<figcaption>{escape(caption)}</figcaption></figure>"
    )


def _table(table: Table) -> str:
    header = "".join(f"<th>{_text(cell)}" for cell in table.header)
    rows = "".join("<tr>" + "".join(f"<td>{_text(cell)}" for cell in row) for row in table.rows)
    return f'<h2>{table.title}</h2><div class="wide"><table><tr>{header}{rows}</table></div>'


def _explanation(
    winners: Sequence[Stored], profile: Sequence[KernelTime] | None, printer: Worker[Printer]
) -> str:
    try:
        text = printer.call(REPORT.code_timeout_s, Printer.explanation, winners, profile)
    except WorkerError as error:
        return f"<p>They can't be shown. {_text(str(error))}</p>"
    return "<pre>" + "\n".join(map(_text, text.split("\n"))) + "</pre>"


def _schedule(task: Stored, printer: Worker[Printer], *, opened: bool) -> str:
    try:
        program, steps = printer.call(REPORT.code_timeout_s, Printer.code, task)
        body = f"<pre>{escape(program)}</pre><details><summary>The steps that make it</summary>"
        body += f"<pre>{escape(steps)}</pre></details>"
    except WorkerError as error:
        body = f"<p>It can't be shown. {_text(str(error))}</p>"
    return f"<details{' open' * opened}><summary>{_text(task.name)}</summary>{body}</details>"


def _text(text: str) -> str:
    return escape(printable(text))
