"""Linking kernels into libraries: one that needs no TVM, and one for our thread pool to serve."""

import re
from pathlib import Path

import numpy as np
import tvm

from harl.build import c_source
from harl.build.export import llvm_modules
from harl.build.objects import copy_library, write_objects
from harl.build.plan import Plan
from harl.core.errors import HarlError
from harl.core.files import destination, replacing
from harl.core.forks import between_forks
from harl.core.scratch import scratch_folder
from harl.runtime import library, pool
from harl.runtime.cpu import architecture
from harl.runtime.library import Library, Trailer
from harl.runtime.network import ALIGNMENT
from harl.runtime.relax_network import module_of
from harl.runtime.signature import Signature
from harl.runtime.standalone import MOST_AXES
from harl.sizes.shapes import sources_of
from harl.sizes.symbolic import symbols_of
from harl.targets.device import DeviceSpec


@between_forks
def on_our_pool(kernels: tvm.runtime.Module) -> tvm.runtime.Module:
    """Code that TVM compiles just in time can only run on TVM's pool."""
    if kernels.kind != "llvm":  # A network of views and constants has no kernel.
        return kernels
    with scratch_folder() as folder:
        linked = pool.link(None, folder, *write_objects(llvm_modules(kernels), folder))
        file = Library.of(linked.read_bytes(), "the kernels")
    module = module_of(file)
    pool.pool().serve(file)
    return module


def _require_possible(target: tvm.target.Target) -> None:
    if target.kind.name != "llvm":
        raise HarlError("A standalone export is for a CPU. For a GPU, export the usual form.")
    if architecture(target.attrs.get("mtriple")) not in ("x86_64", "aarch64"):
        raise HarlError("A standalone export is for x86-64 or aarch64. Export the usual form.")


def export_standalone(
    kernels: tvm.runtime.Module, plan: Plan, signature: Signature, path: object, device: DeviceSpec
) -> Path:
    """The header goes beside the library."""
    file = destination(path, (".so",))
    header, prefix = (
        destination(file.with_suffix(".h")),
        "harl_" + re.sub(r"\W", "_", file.stem, flags=re.A),
    )
    _require_possible(device.target)
    _require_fit(plan)
    fields = {"prefix": prefix, "signature": signature.to_json()}
    trailer = Trailer(
        pool.built(device.linker), fields | {"dtypes": [each.dtype for each in plan.outputs]}
    )
    exported = "; ".join([*(f"{prefix}_{name}" for name in c_source.FUNCTIONS), library.POOL])
    with scratch_folder() as folder:
        objects = write_objects(llvm_modules(kernels), folder)
        if any(b"GetFuncFromEnv" in each.read_bytes() for each in objects):
            raise HarlError("A kernel calls into TVM's own libraries, so it can't stand alone.")
        (folder / "plan.c").write_text(c_source.tables(plan, signature, prefix))
        (folder / "weights.s").write_text(_weights(plan, folder / "weights.bin"))
        (folder / "exported").write_text(f"{{ global: {exported}; local: *; }};\n")
        sources: list[str | Path] = ["plan.c", pool.SOURCES / "executor.c", pool.SOURCES / "pool.c"]
        options = "-Wl,--version-script=exported,-z,defs,-z,noexecstack"
        inputs: list[str | Path] = [*objects, "weights.s", "-x", "c", *sources]
        library.append(linked := pool.link(device.linker, folder, options, *inputs), trailer)
        with replacing(file) as draft:
            copy_library(linked, draft)
            with replacing(header) as text:
                text.write_text(c_source.header(plan, signature, prefix))
    return file


def _require_fit(plan: Plan) -> None:
    if max(len(each.shape) for each in plan.inputs + plan.outputs) > MOST_AXES:
        raise HarlError(f"A standalone export's inputs and outputs have at most {MOST_AXES} axes.")
    used = symbols_of(*(size for each in plan.views for size in each.shape))
    for name in used.keys() - sources_of([each.shape for each in plan.inputs]).keys():
        raise HarlError(f"No input tells the size {name}, as a standalone export needs.")


def _weights(plan: Plan, data: Path) -> str:
    """Assembly for a section that lies after all code, which can then still reach its own data."""
    lines = ['.section .lrodata,"a"']
    with data.open("wb") as file:
        for number, storage in enumerate(c_source.storages_of(plan)):
            if storage.weight:
                file.write(bytes(-file.tell() % ALIGNMENT))
                lines += [f".globl weight{number}", f".set weight{number}, weights + {file.tell()}"]
                file.write(np.ravel(storage.weight()).view(np.uint8).data)
    return "\n".join([*lines, f".balign {ALIGNMENT}", "weights:", f'.incbin "{data.name}"', ""])
