"""What a build worker does: a module to a file that can be loaded."""

from __future__ import annotations

import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import tvm
from tvm.support import cc, tar


class Compiler:
    def build(self, module_json: str, target: str, path: Path) -> float:
        """Write a `.so` for this machine, or a `.tar` for any, and give the seconds that took."""
        began = time.perf_counter()
        built = tvm.tirx.build(tvm.ir.load_json(module_json), target=tvm.target.Target(target))
        if path.suffix == ".tar":
            built.export_library(str(path), fcompile=tar.tar)
        else:
            code = path.with_suffix(".o")
            built.write_to_file(str(code))
            link([code], path)
            code.unlink()
        return time.perf_counter() - began


def link(objects: Sequence[Path], library: Path) -> None:
    """TVM's own link reads the C++ runtime each time, which takes as long as a small build."""
    if sys.platform != "linux" or any(path.suffix != ".o" for path in objects):
        cc.create_shared(str(library), [str(path) for path in objects])
        return
    command = [cc.get_cc(), "-shared", "-nostdlib", "-o", library, *objects, "-lm", "-lgcc"]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if done.returncode:
        raise RuntimeError(f"linking failed: {done.stderr}")
