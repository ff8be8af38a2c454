"""The errors that HARL raises on purpose."""

from __future__ import annotations

import difflib
import importlib
from collections.abc import Iterable
from typing import Any


class HarlError(Exception):
    """The base of every error that HARL raises on purpose."""


def suggestion(typed: str, known: Iterable[str]) -> str:
    """A sentence, with a leading space, that names the nearest known word; empty if none is."""
    near = difflib.get_close_matches(typed, sorted(known), n=1)
    return f" Did you mean {near[0]!r}?" if near else ""


def extra(module: str, name: str, user: str) -> Any:
    """Import a module that the extra of that `name` installs."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise HarlError(
            f"{user} needs {module} ({error}). From HARL's folder, run: pip install '.[{name}]'"
        ) from None


def brief(error: BaseException) -> str:
    """An exception in one line. TVM's messages can hold a whole module, with the cause last."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    text = lines[0] if len(lines) == 1 else " ... ".join(lines[:1] + lines[-1:])
    return f"{type(error).__name__}: {text[:500]}"
