"""What a build worker does: a module to a file that can be loaded."""

from __future__ import annotations

import functools
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import tvm
from tvm.support import cc, tar
from tvm_ffi.serialization import from_json_graph_str

from harl.build import lowering
from harl.build.cuda import device_code, our_compiler
from harl.build.fork_server import WorkerError
from harl.build.pass_context import Passes
from harl.build.workspace import Meter
from harl.runtime.toolchain import own_compiler
from harl.search_policies.sketches.plans.schedules import Buildable, PlanKernel
from harl.search_policies.sketches.plans.stored import StoredPlan
from harl.targets.device import DeviceSpec
from harl.tir.maths import with_vector_maths


@dataclass(frozen=True)
class BuildJob:
    module_json: str
    target_json: str
    linker: str | None
    vector_maths: bool
    own_pool: bool
    passes: Passes
    path: Path
    """A `.so`, or a `.tar` as the stock builder writes."""
    plan: StoredPlan | None = None
    """If there is one, the worker writes its kernel of the module, and builds that."""

    @classmethod
    def of(cls, kernel: Buildable, device: DeviceSpec, path: Path) -> BuildJob:
        mod, plan = (
            (kernel.source, kernel.plan) if isinstance(kernel, PlanKernel) else (kernel, None)
        )
        options = device.linker, device.vector_maths, device.own_pool, Passes.current()
        return cls(tvm.ir.save_json(mod), str(device.target), *options, path, plan)


class Compiler:
    def build(self, job: BuildJob) -> tuple[float, int]:
        """Gives its seconds, and the kernel's workspace in bytes."""
        began = time.perf_counter()
        target, archive = tvm.target.Target(job.target_json), job.path.suffix == ".tar"
        # With a driver, TVM would compile CUDA itself, and say nothing of spills.
        os.environ["TVM_COMPILE_FORCE_FALLBACK"] = "1"
        # `load_json` would first upgrade the text, which takes several times as long.
        mod = (_source_of if job.plan else from_json_graph_str)(job.module_json)
        mod = PlanKernel(mod, job.plan).mod if job.plan else mod
        func = {name.name_hint: each for name, each in mod.functions_items()}.get("main")
        meter = Meter(target, func)
        with our_compiler(target):
            mod = with_vector_maths(mod) if job.vector_maths else mod
            mod = lowering.for_our_pool(mod) if job.own_pool else mod
            built = lowering.built(mod, target, job.passes, [meter])
        if archive and target.kind.name != "cuda":
            built.export_library(str(job.path), fcompile=tar.tar)
        else:
            parts = [built, device_code(built, target)] if built.imports else [built]
            objects = [job.path.with_suffix(f".{i}.o") for i in range(len(parts))]
            for part, code in zip(parts, objects, strict=True):
                part.write_to_file(str(code))
            if archive:
                tar.tar(str(job.path), list(map(str, objects)))
            else:
                link(objects, job.path, job.linker)
            for code in objects:
                code.unlink()
        return time.perf_counter() - began, max(meter.found, default=0)


@functools.lru_cache(maxsize=16)
def _source_of(text: str) -> tvm.IRModule:
    """A task's trials get the same module, so that its program is read once."""
    return from_json_graph_str(text)


def link(objects: Sequence[Path], library: Path, linker: str | None = None) -> None:
    """TVM's own link reads the C++ runtime each time, which takes as long as a small build."""
    if linker is None and (sys.platform != "linux" or any(o.suffix != ".o" for o in objects)):
        cc.create_shared(str(library), [str(path) for path in objects])
        return
    run_compiler(linker, "-nostdlib", "-o", library, *objects, "-lm", "-lgcc")


def library_from(artifact: Path, library: Path, linker: str | None = None) -> None:
    """Make a library of what a MetaSchedule builder has written."""
    if artifact.suffix == ".so":
        shutil.copy(artifact, library)
    elif artifact.suffix == ".tar":
        with tempfile.TemporaryDirectory() as folder:
            tar.untar(str(artifact), folder)
            link(
                sorted(each for each in Path(folder).rglob("*") if each.is_file()), library, linker
            )
    else:
        link([artifact], library, linker)


def run_compiler(linker: str | None, *arguments: str | Path) -> None:
    """Make a shared library."""
    command = [linker or own_compiler(), "-shared", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if done.returncode:
        raise WorkerError(f"linking failed: {' '.join(done.stderr.split())[-400:]}")
