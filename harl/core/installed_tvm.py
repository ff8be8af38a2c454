"""Which TVM is installed. Its two tuners never share a release, and each of our names needs one."""

import contextlib
import enum
import importlib.metadata
import importlib.util
import re
from pathlib import Path

from harl.core.errors import HarlError

_INSTALL = "pip install 'apache-tvm>=0.27.0.post1,<0.28' 'apache-tvm-ffi>=0.1.14.post0,<0.1.15'"


class Host(enum.Enum):
    """Each value is the folder that only that kind of TVM has."""

    META_SCHEDULE = "s_tir"
    ANSOR = "auto_scheduler"


def installed_host() -> Host | None:
    """Without importing TVM, which takes seconds."""
    folder = _folder()
    return next((host for host in Host if folder and (folder / host.value).is_dir()), None)


def require(host: Host, name: str) -> None:
    """Raise, unless the TVM that `name` needs is the one that Python would import."""
    found = installed_host()
    if found is host:
        if host is Host.META_SCHEDULE:
            _require_sound_ffi()
        return
    if host is Host.ANSOR:
        need = "TVM 0.19 or older, which still has auto_scheduler"
        advice = "Put such a TVM in an environment of its own, as docs/ansor.md shows."
        other = "With this TVM, use harl.HarlSearch or harl.tune. "
    else:
        need = "TVM 0.27, with tvm.s_tir.meta_schedule"
        advice = f"Install it in an environment of its own: {_INSTALL}"
        other = "With this TVM, use harl.HarlPolicy. "
    raise HarlError(f"{name} needs {need}, and {_described()}. {other if found else ''}{advice}")


def _folder() -> Path | None:
    spec = importlib.util.find_spec("tvm")
    return Path(spec.origin).parent if spec and spec.origin else None


def _described() -> str:
    if (folder := _folder()) is None:
        return "no TVM is installed"
    return f"TVM {importlib.import_module('tvm').__version__} was found, in {folder}"


def _require_sound_ffi() -> None:
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        tvm, ffi = map(importlib.metadata.version, ("apache-tvm", "apache-tvm-ffi"))
        if tvm.startswith("0.27.0") and re.match(r"0\.1\.(1[6-9]|[2-9]\d)", ffi):
            raise HarlError(
                f"TVM {tvm} crashes with apache-tvm-ffi {ffi}, as soon as it tunes. Run: {_INSTALL}"
            )
