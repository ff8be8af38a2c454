"""The user's own operator, named as `file.py:function`."""

import importlib.util
import inspect
import re
import sys
import traceback
from pathlib import Path

from harl.core.errors import HarlError, brief, suggestion
from harl.core.files import typed_path

_MODULE = "harl_user_workload"


def split_reference(text: str) -> tuple[Path, str] | None:
    """The file and the name in it; None if the text names no Python file."""
    match = re.fullmatch(r"(.+\.py)(?::+\s*(\w*))?", text.strip(), re.DOTALL)
    if match is None:
        return None
    path = typed_path(match[1])
    if not path.is_file():
        raise HarlError(f"There is no file {path}. Type its path, as in my_ops.py:my_function.")
    if not match[2]:
        raise HarlError(f"Name the function that makes the operator, as in {path}:my_function.")
    return path, match[2]


def load(path: Path, name: str) -> object:
    """Run the file as a script's import would. A function is called; anything else is as it is."""
    spec = importlib.util.spec_from_file_location(_MODULE, path.resolve())
    assert spec is not None
    assert spec.loader is not None
    # TVMScript finds a class's source through its module.
    module = sys.modules[_MODULE] = importlib.util.module_from_spec(spec)
    sys.path.insert(0, folder := str(path.resolve().parent))
    try:
        spec.loader.exec_module(module)
        if not hasattr(module, name):
            raise HarlError(f"{path} defines no {name!r}.{suggestion(name, vars(module))}")
        value = getattr(module, name)
        if not inspect.isfunction(value):
            return value
        try:
            inspect.signature(value).bind()
        except TypeError:
            raise HarlError(
                f"{path}:{name} is called with no arguments. Give its parameters defaults."
            ) from None
        return value()
    except HarlError:
        raise
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if frame.filename == spec.origin]
        place = f"{path}, line {lines[-1]}" if lines else path
        raise HarlError(f"{place} raised {brief(error)}") from error
    finally:
        sys.path.remove(folder)
