"""The errors that HARL raises on purpose."""

import difflib
import importlib
import re
import traceback
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType


class HarlError(Exception):
    """The base of every error that HARL raises on purpose."""

    def __init__(self, *parts: object) -> None:
        super().__init__(*(shortened(each) if isinstance(each, str) else each for each in parts))


def shortened(text: str) -> str:
    """Without the middle of any word or line that is too long to be ours."""
    text = re.sub(r"\S{240,}", lambda word: f"{word[0][:70]}...{word[0][-40:]}", text)
    return re.sub(r"(?m)^.{3000,}", lambda line: f"{line[0][:300]} ... {line[0][-400:]}", text)


def suggestion(typed: str, known: Iterable[str]) -> str:
    """A sentence, with a leading space, that names the nearest known word; empty if none is."""
    near = difflib.get_close_matches(typed, sorted(known), n=1)
    return f" Did you mean {near[0]!r}?" if near else ""


def extra(module: str, name: str, user: str) -> ModuleType:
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


def raised_by_tvm(error: Exception) -> bool:
    """False if it comes from code of ours, also through TVM, or from our misuse of TVM's types."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    if hasattr(error, "__tvm_ffi_error__"):
        return not frame.f_code.co_filename.startswith(str(Path(__file__).parents[1]))
    in_tvm: bool = frame.f_globals.get("__name__", "").startswith("tvm")
    return in_tvm and not isinstance(error, TypeError)
