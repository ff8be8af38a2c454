"""Files of one JSON value a line, as they really arrive."""

from __future__ import annotations

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any


def json_lines(path: Path) -> Iterator[tuple[int, str, Any]]:
    """Each line that isn't blank: its number, its text, and its value, or None if it isn't JSON."""
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        for number, line in enumerate(file, 1):
            if text := line.strip().lstrip("\ufeff"):
                try:
                    yield number, text, json.loads(text)
                except (ValueError, RecursionError):
                    yield number, text, None
