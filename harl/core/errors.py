"""The errors that HARL raises on purpose."""

from __future__ import annotations

import difflib
from collections.abc import Iterable


class HarlError(Exception):
    """The base of every error that HARL raises on purpose."""


def suggestion(typed: str, known: Iterable[str]) -> str:
    """A sentence, with a leading space, that names the nearest known word; empty if none is."""
    near = difflib.get_close_matches(typed, sorted(known), n=1)
    return f" Did you mean {near[0]!r}?" if near else ""


def brief(error: BaseException) -> str:
    """An exception in one line. TVM's messages can hold a whole module, with the cause last."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    text = lines[0] if len(lines) == 1 else " ... ".join(lines[:1] + lines[-1:])
    return f"{type(error).__name__}: {text[:500]}"
