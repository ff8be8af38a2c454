"""What a build worker does: a module to a file that can be loaded."""

from __future__ import annotations

import os
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import tvm
from tvm.support import cc, tar

from harl.build.cuda import device_code
from harl.build.pass_context import Passes
from harl.build.workspace import Meter
from harl.tir.maths import with_vector_maths


class Compiler:
    def build(
        self,
        module_json: str,
        target_json: str,
        path: Path,
        linker: str | None,
        vector_maths: bool,
        passes: Passes,
    ) -> tuple[float, int]:
        """Write a `.so`, or a `.tar` as the stock builder does. Gives seconds and workspace."""
        began = time.perf_counter()
        target, archive = tvm.target.Target(target_json), path.suffix == ".tar"
        # With a driver, TVM would compile CUDA itself, and say nothing of spills.
        os.environ["TVM_COMPILE_FORCE_FALLBACK"] = "0" if archive else "1"
        mod, meter = tvm.ir.load_json(module_json), Meter(target)
        with passes.context([meter]):
            built = tvm.tirx.build(with_vector_maths(mod) if vector_maths else mod, target=target)
        if archive:
            built.export_library(str(path), fcompile=tar.tar)
        else:
            parts = [built, device_code(built, target)] if built.imports else [built]
            objects = [path.with_suffix(f".{i}.o") for i in range(len(parts))]
            for part, code in zip(parts, objects, strict=True):
                part.write_to_file(str(code))
            link(objects, path, linker)
            for code in objects:
                code.unlink()
        return time.perf_counter() - began, max(meter.found, default=0)


def link(objects: Sequence[Path], library: Path, linker: str | None = None) -> None:
    """TVM's own link reads the C++ runtime each time, which takes as long as a small build."""
    if linker is None and (sys.platform != "linux" or any(o.suffix != ".o" for o in objects)):
        cc.create_shared(str(library), [str(path) for path in objects])
        return
    run_compiler(linker, "-nostdlib", "-o", library, *objects, "-lm", "-lgcc")


def run_compiler(linker: str | None, *arguments: str | Path) -> None:
    """Make a shared library."""
    command = [linker or cc.get_cc(), "-shared", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if done.returncode:
        raise RuntimeError(f"linking failed: {done.stderr}")
