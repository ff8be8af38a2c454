"""The verdicts, as the page of supported operators."""

from __future__ import annotations

import re
import textwrap
from collections import Counter, defaultdict
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

from benchmarks.operators.cases import OUTSIDE, RIGHT, VERDICTS
from benchmarks.turns import table

Entries = Sequence[dict[str, Any]]
MARK = "<!-- python -m benchmarks.operators writes the rest of this page. -->"
TITLES = {"onnx": "ONNX", "torch": "PyTorch"}
_CAUSES = {
    "differs from": "The check finds that the original gives another result",
    "can't run": "ONNX Runtime and ONNX's reference can't run it",
    "strings": "Strings",
    "sequence|optional": "Sequences and optionals",
    "random": "Random numbers",
    "training": "Training",
    "sparse|no dense tensor": "A sparse tensor, or no tensor as a result",
    "CUDA source": "CUDA source",
    "not initialised": "Memory that is not initialised",
    "depends on the data|Python number": "A shape or a Python number that depends on data",
    "can't trace|can't decompose": "`torch.export` can't trace it",
    "in place": "It changes its input",
    "": "Not implemented",
}


def totals(entries: Entries) -> str:
    rows = []
    for suite, title in TITLES.items():
        counts = Counter(each["verdict"] for each in entries if each["suite"] == suite)
        share = counts[RIGHT] / max(counts.total() - counts[OUTSIDE], 1)
        numbers = [f"{counts[verdict]:,}" for verdict in VERDICTS]
        rows.append([f"{title} {version(suite)}", *numbers, f"{share:.1%}"])
    header = [
        "Suite",
        "Right",
        "Wrong",
        "Crashed",
        "Refused",
        "Out of scope",
        "Right, of those in scope",
    ]
    return table(header, rows)


def write(entries: Entries, path: Path) -> None:
    parts = [path.read_text().partition(MARK)[0] + MARK, totals(entries)]
    for suite, title in TITLES.items():
        parts += [f"## {title}", *_sections([e for e in entries if e["suite"] == suite])]
    path.write_text("\n\n".join(parts) + "\n")


def _sections(entries: Entries) -> list[str]:
    cases = Counter(each["operator"] for each in entries)
    others: defaultdict[tuple[str, str], Counter[str]] = defaultdict(Counter)
    for each in entries:
        if each["verdict"] != RIGHT:
            cause = next(text for key, text in _CAUSES.items() if re.search(key, each["why"]))
            verdict = "Out of scope" if each["verdict"] == OUTSIDE else each["verdict"].title()
            others[verdict, cause][each["operator"]] += 1
    rows = [
        [*key, ", ".join(_named(name, found[name], cases[name]) for name in sorted(found))]
        for key, found in sorted(others.items())
    ]
    whole = sorted(cases.keys() - {name for found in others.values() for name in found})
    listed = textwrap.fill(f"Right in every case: {', '.join(f'`{name}`' for name in whole)}.", 105)
    return [table(["", "Why", "Operators"], rows), listed]


def _named(operator: str, count: int, cases: int) -> str:
    return f"`{operator}`" + (f" ({count} of {cases})" if count < cases else "")
