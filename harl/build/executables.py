"""Linking a CPU's kernels with the executor: for this process, or as a file of either form."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import tvm

from harl.build import c_source
from harl.build.export import parts_of
from harl.build.level import Level
from harl.build.objects import copy_library, write_objects
from harl.core.errors import HarlError
from harl.core.files import destination, replacing
from harl.core.forks import between_forks
from harl.core.json_lines import Json
from harl.core.scratch import scratch_folder
from harl.runtime import library, pool, toolchain
from harl.runtime.arrays import ALIGNMENT
from harl.runtime.cpu import architecture, require_architecture, require_instructions
from harl.runtime.executor import MOST_AXES, Executor
from harl.runtime.library import Library, Trailer
from harl.runtime.relax_network import module_of
from harl.sizes.shapes import sources_of
from harl.sizes.symbolic import symbols_of
from harl.targets.device import DeviceSpec

ENTRY = "harl_run"
"""The function of tvm_entry.c, as TVM names it."""
_PREFIX = "harl_network"
_FOR_TVM = f"__tvm_ffi_{ENTRY}", "__tvm_ffi_shape_func*", "__tvm_ffi__*", "__TVM*"


def prepare() -> None:
    """Compile what any network of this process will need."""
    pool.built(None)
    _executor(None, MOST_AXES)


@between_forks
def executor_of(level: Level) -> Executor:
    """Its kernels read the weights where they are, so networks with equal weights share them."""
    require_architecture(level.target.attrs.get("mtriple"))
    require_instructions(level.target)
    with scratch_folder() as folder:
        places = {address: f"(const void *){address}ull" for address in level.weights}
        plans = _plans([level], _PREFIX, places, _FOR_TVM, folder)
        linked = toolchain.link(None, folder, *_code([level], None, folder), *plans)
        file = Library.of(linked.read_bytes(), "the kernels")
    pool.pool()
    needed = level.plan, level.calls_tvm and module_of(file)
    return Executor(file, _fields(level, _PREFIX), None, needed)


@between_forks
def on_our_pool(kernel: tvm.runtime.Module) -> tvm.runtime.Module:
    """Code that TVM compiles just in time can only run on TVM's pool."""
    return served(library_of(kernel), "the kernel")


def served(content: bytes, what: str) -> tvm.runtime.Module:
    """A library of kernels, loaded to run on HARL's pool."""
    module = module_of(file := Library.of(content, what))
    pool.pool().serve(file.path)
    return module


def library_of(kernel: tvm.runtime.Module) -> bytes:
    with scratch_folder() as folder:
        return toolchain.link(None, folder, *write_objects([kernel], folder)).read_bytes()


def export_usual(
    levels: Sequence[Level], main: tvm.runtime.Module, path: object, device: DeviceSpec
) -> Path:
    """`main` is for TVM's virtual machine, and only calls the `ENTRY`."""
    file, linker = destination(path, (".so",)), device.linker
    fields = None if levels[0].calls_tvm else _fields(levels[-1], _PREFIX)
    trailer = Trailer(pool.for_export(linker), fields)
    entry = toolchain.compiled(linker, "tvm_entry.c", f"-DMOST_AXES={levels[0].axes}")
    with scratch_folder() as folder:
        more = toolchain.written(folder, {"entry.o": entry})
        more += write_objects(parts_of(main, device), folder)
        library.append(linked := _linked(levels, _PREFIX, _FOR_TVM, more, linker, folder), trailer)
        with replacing(file) as draft:
            copy_library(linked, draft)
    return file


def export_standalone(levels: Sequence[Level], path: object, device: DeviceSpec) -> Path:
    """The header goes beside the library."""
    file, linker, modest = destination(path, (".so",)), device.linker, levels[-1]
    header = destination(file.with_suffix(".h"))
    prefix = "harl_" + re.sub(r"\W", "_", file.stem, flags=re.A)
    _require_fit(modest)
    trailer = Trailer(pool.built(linker), _fields(modest, prefix))
    with scratch_folder() as folder:
        more = toolchain.written(folder, {"pool.o": toolchain.compiled(linker, "pool.c")})
        linked = _linked(levels, prefix, [library.POOL], more, linker, folder)
        library.append(linked, trailer)
        with replacing(file) as draft:
            copy_library(linked, draft)
            with replacing(header) as text:
                text.write_text(c_source.header(modest.plan, modest.signature, prefix))
    return file


def _require_fit(level: Level) -> None:
    plan = level.plan
    if architecture(level.target.attrs.get("mtriple")) not in ("x86_64", "aarch64"):
        raise HarlError("A standalone export is for x86-64 or aarch64. Export the usual form.")
    if level.calls_tvm:
        raise HarlError("A kernel calls into TVM's own libraries, so it can't stand alone.")
    if level.axes > MOST_AXES:
        raise HarlError(f"A standalone export's inputs and outputs have at most {MOST_AXES} axes.")
    used = symbols_of(*(size for each in plan.views for size in each.shape))
    for name in used.keys() - sources_of([each.shape for each in plan.inputs]).keys():
        raise HarlError(f"No input tells the size {name}, as a standalone export needs.")


def _fields(level: Level, prefix: str) -> Json:
    fields = {"prefix": prefix, "signature": level.signature.to_json(), "axes": level.axes}
    return fields | {"dtypes": [each.dtype for each in level.plan.outputs]}


def _linked(
    levels: Sequence[Level],
    prefix: str,
    exported: Iterable[str],
    more: Sequence[Path],
    linker: str | None,
    folder: Path,
) -> Path:
    """A library with the weights, and with `more` objects."""
    code = _code(levels, linker, folder)
    if not levels[0].calls_tvm:  # A portable link can't tell that a function is missing.
        toolchain.link(linker, folder, "-Wl,-z,defs", *code)
    plans = _plans(levels, prefix, _weights(levels, folder), exported, folder)
    return toolchain.link(linker, folder, *code, *more, "weights.s", *plans, portable=True)


def _code(levels: Sequence[Level], linker: str | None, folder: Path) -> list[Path]:
    """The most modest CPU's objects come first, so that the linker takes its weak functions."""
    files = {}
    for number in reversed(range(len(levels))):
        tvms, own = (c_source.kernels(each).encode() for each in (0, number))
        for part, code in enumerate(levels[number].objects):
            files[f"level{number}.{part}.o"] = code.replace(tvms, own)
    return toolchain.written(folder, files | {"executor.o": _executor(linker, levels[0].axes)})


def _executor(linker: str | None, axes: int) -> bytes:
    return toolchain.compiled(linker, "executor.c", f"-DMOST_AXES={axes}")


def _plans(
    levels: Sequence[Level],
    prefix: str,
    places: dict[int, str],
    exported: Iterable[str],
    folder: Path,
) -> list[str]:
    """The last arguments of a link."""
    (folder / "plans.c").write_text(c_source.plans(levels, prefix, places))
    names = "; ".join([*(f"{prefix}_{name}" for name in c_source.FUNCTIONS), *exported])
    names += f"; {library.NEXT_LOOP}"
    (folder / "exported").write_text(f"{{ global: {names}; local: *; }};\n")
    return ["-Wl,--version-script=exported,-z,noexecstack", "-x", "c", "plans.c"]


def _weights(levels: Sequence[Level], folder: Path) -> dict[int, str]:
    """Write weights.s, and give each weight's place in C, by its address in this process.

    Their section lies after all code, which can then still reach its own data.
    """
    places = {}
    with (folder / "weights.bin").open("wb") as file:
        for address, weight in {k: v for x in levels for k, v in x.weights.items()}.items():
            file.write(bytes(-file.tell() % ALIGNMENT))
            places[address] = f"weights + {file.tell()}"
            file.write(np.ravel(weight.numpy()).view(np.uint8).data)
    lines = '.section .lrodata,"a"', ".globl weights", f".balign {ALIGNMENT}", "weights:"
    (folder / "weights.s").write_text("\n".join([*lines, '.incbin "weights.bin"', ""]))
    return places
