"""Writing what was tuned to files that need no HARL."""

from __future__ import annotations

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tvm
from tvm import s_tir

from harl.core.errors import HarlError, brief
from harl.measure.cubin import CubinError, device_code, holds_source
from harl.measure.site import Site
from harl.store.folder import replacing

_SCRIPT = '''"""A kernel that HARL has tuned. It needs only TVM.

    kernel = build()["main"]  # Its arguments are tvm.runtime.tensor(...)s: inputs, then outputs.

{threads}"""

import json

import tvm
from tvm import s_tir
{intrinsics}
TARGET = {target!r}

{program}
PROGRAM = {module!r}

{steps}
TRACE = {trace!r}


def schedule():
    program = tvm.ir.load_json(PROGRAM)
    scheduled = s_tir.Schedule(program)
    s_tir.Trace.apply_json_to_schedule(json.loads(TRACE), scheduled)
    return scheduled


def build():
    return tvm.tirx.build(schedule().mod, target=tvm.target.Target(TARGET))
'''


def destination(path: object, suffixes: tuple[str, ...]) -> Path:
    """Checked before a run, so that no run ends in a path that can't be written."""
    if not isinstance(path, str | os.PathLike) or Path(path).suffix not in suffixes:
        raise HarlError(f"Can't export to {path!r}. Name a {' or '.join(suffixes)} file.")
    file = Path(path).expanduser().absolute()
    if not file.parent.is_dir() or file.is_dir() or not os.access(file.parent, os.W_OK):
        raise HarlError(f"Can't export to {path}: it is not in a folder that can be written.")
    return file


def export_library(module: tvm.runtime.Module, path: object, site: Site) -> Path:
    def with_cubin(root: Any, _is_system: bool, _prefix: str, folder: str) -> str:
        device_code(root, site.target, may_spill=True).write_to_file(code := f"{folder}/cubin.o")
        return code

    file = destination(path, (".so",))
    options: dict[str, Any] = {"cc": site.linker} if site.linker else {}
    try:
        with replacing(file) as draft, tempfile.TemporaryDirectory() as folder:
            pack = with_cubin if holds_source(module) else None
            module.export_library(draft, fpack_imports=pack, workspace_dir=folder, **options)
    except (RuntimeError, CubinError) as error:
        raise HarlError(f"Can't export to {path}: {brief(error)}") from None
    return file


def export_script(
    mod: tvm.IRModule, schedule: s_tir.Schedule, trace: str, path: object, target: dict[str, Any]
) -> Path:
    """The program and its trace are data. Their readable forms stand above them, as comments."""

    def commented(text: str) -> str:
        return "\n".join(f"# {line}".rstrip() for line in text.replace("\0", "").splitlines())

    threads = target.get("num-cores")
    text = _SCRIPT.format(
        threads=f"Run it with TVM_NUM_THREADS={threads}.\n" if threads else "",
        intrinsics="from tvm.s_tir import tensor_intrin\n" if '"Tensorize"' in trace else "",
        target=target,
        program=commented(mod.script()),
        module=tvm.ir.save_json(mod),
        steps=commented(str(schedule.trace)),
        trace=trace,
    )
    with replacing(file := destination(path, (".py",))) as draft:
        draft.write_text(text, encoding="utf-8")
    return file


@contextlib.contextmanager
def private_copy(library: Path) -> Iterator[Path]:
    """The loader knows a library by its path, and would give the one that was there before."""
    with tempfile.TemporaryDirectory(prefix="harl-") as folder:
        copy = Path(folder, "library.so")
        try:
            copy.symlink_to(library.absolute())
        except OSError:
            shutil.copy(library, copy)
        yield copy
