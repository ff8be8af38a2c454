"""Run both suites, and write docs/operators.md: python -m benchmarks.operators

Each verdict is stored at once, so a run that is stopped goes on where it was.
"""

from __future__ import annotations

import gc
import json
import multiprocessing
import os
import re
import signal
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

import click
import torch

from benchmarks.operators import onnx_nodes, opinfo, table
from benchmarks.operators.cases import CRASHED, judged

SUITES = {"onnx": onnx_nodes, "torch": opinfo}
CASE_LIMIT_S = 60
BEGUN = "the process died or hung"


def stored(path: Path) -> dict[str, dict[str, Any]]:
    """A case's last line counts. One that a death has cut off is passed over."""
    lines = path.read_text().splitlines() if path.exists() else []
    return {entry["case"]: entry for entry in (json.loads(x) for x in lines if x.endswith("}"))}


def _run(path: Path, suite: str, operator: str, samples: int | None, done: set[str]) -> None:
    """In a process of its own. A case is stored as crashed until it has ended."""
    with path.open("a", buffering=1) as file:

        def store(case: str, verdict: str | None, why: str) -> None:
            entry = {"suite": suite, "operator": operator, "case": case}
            file.write(json.dumps(entry | {"verdict": verdict, "why": why[:400]}) + "\n")

        for case in SUITES[suite].cases(operator, samples):
            if case.name not in done:
                store(case.name, None, BEGUN)
                signal.alarm(CASE_LIMIT_S)
                store(case.name, *judged(case))


def _run_all(path: Path, waiting: list[tuple[str, str]], samples: int | None) -> None:
    running: dict[Any, tuple[Any, tuple[str, str]]] = {}
    done = {name for name, entry in stored(path).items() if entry["verdict"]}
    while waiting or running:
        while waiting and len(running) < len(os.sched_getaffinity(0)):
            group = waiting.pop(0)
            process = multiprocessing.get_context("fork").Process(
                target=_run, args=(path, *group, samples, done), daemon=True
            )
            process.start()
            running[process.sentinel] = process, group
        for sentinel in wait(list(running)):
            process, group = running.pop(sentinel)
            process.join()
            if process.exitcode:
                ours = {
                    n: e for n, e in stored(path).items() if (e["suite"], e["operator"]) == group
                }
                lost = [e | {"verdict": CRASHED} for e in ours.values() if not e["verdict"]]
                with path.open("a") as file:
                    file.writelines(json.dumps(entry) + "\n" for entry in lost)
                done |= ours.keys()
                waiting[:0] = [group] * bool(lost)


@click.command(help=__doc__)
@click.option("--results", type=Path, default=Path("harl-runs/operators.jsonl"), show_default=True)
@click.option("--samples", type=int, help="Of each OpInfo entry and type. All, by default.")
@click.option("--only", default="", help="A pattern for 'suite operator'. No table is written.")
def main(results: Path, samples: int | None, only: str) -> None:
    os.environ |= {"TVM_NUM_THREADS": "1", "TVM_BIND_THREADS": "0"}
    torch.set_num_threads(1)
    results.parent.mkdir(parents=True, exist_ok=True)
    suites = [name for name in SUITES if not only.startswith(tuple(SUITES.keys() - {name}))]
    groups = [(suite, operator) for suite in suites for operator in SUITES[suite].operators()]
    for suite in suites:  # What a first case imports, each process then finds imported.
        judged(SUITES[suite].cases({"onnx": "Abs", "torch": "abs"}[suite], 1)[0])
    gc.freeze()
    _run_all(results, [each for each in groups if re.search(only, " ".join(each))], samples)
    entries = [entry for entry in stored(results).values() if entry["verdict"]]
    print(table.totals(entries))
    if not only:
        table.write(entries, Path("docs/operators.md"))


if __name__ == "__main__":
    main()
