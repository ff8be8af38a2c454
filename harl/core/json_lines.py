"""Files of one JSON value a line, as they really arrive."""

from __future__ import annotations

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from harl.core.errors import HarlError

_LINE_START = '{"version":'
MAX_LINE = 32 * 2**20
"""In characters. A trial has some thousands, and the largest subgraph some hundred thousand."""


def json_lines(path: Path) -> Iterator[tuple[int, str, Any]]:
    """Each line that isn't blank: its number, its text, and its value, or None if it isn't JSON."""
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_LINE + 1), ""), 1):
            if len(line) > MAX_LINE:
                raise HarlError(
                    f"{path}, line {number}, is longer than the limit of {MAX_LINE:,} characters."
                )
            text = line.strip().lstrip("\ufeff\0")
            try:
                if text:
                    yield number, text, json.loads(text)
            except (ValueError, RecursionError):
                yield from ((number, *part) for part in _run_together(text))


def _run_together(text: str) -> Iterator[tuple[str, Any]]:
    """Files that are joined without a final newline leave two values in one line."""
    decoder, start = json.JSONDecoder(), 0
    while start < len(text):
        try:
            value, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError):
            # After a torn line of ours, the next begins with its version.
            value, end = None, text.find(_LINE_START, start + 1)
            end = len(text) if end < 0 else end
        yield text[start:end], value
        start = len(text) - len(text[end:].lstrip(" \ufeff"))
