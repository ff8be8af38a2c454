"""What a program's arguments are to it."""

import contextlib
import functools
import hashlib
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import tvm
from tvm import tirx

from harl.core.errors import HarlError
from harl.kernels.program import UnsupportedError
from harl.measure.check import Argument, Role
from harl.measure.traits import Traits
from harl.runtime import arrays
from harl.search_policies.sketches.contraction import fuses_safely
from harl.sizes.ranges import Sizes, measured_in, resized
from harl.tir.blocks import blocks_of, find, identity
from harl.tir.dot_products import BYTES_KEY
from harl.tir.hazards import Arithmetic
from harl.tir.reader.functions import program_of
from harl.tir.variables import Variables


def arguments_of(
    mod: tvm.IRModule, inputs: object = None, sizes: Sizes | None = None
) -> list[Argument]:
    """What each parameter is to the program. `inputs` are samples for those that it reads.

    Where its sizes vary and none are given, they are those in the middle of its cell.
    """
    variables = Variables.of(mod["main"])
    sizes = sizes or variables.typical
    outputs: set[int] = set()
    read: set[int] = set()
    updated: set[int] = set()
    for block in blocks_of(mod):
        loads = {identity(load.source) for load in find(block.node.body, tvm.ir.TensorLoad)}
        stores = {identity(access.buffer) for access in block.accesses if access.write}
        starts = [r.block.init for r in block.realizes if r.block.init is not None]
        before = find([*starts, *(r.predicate for r in block.realizes)], tvm.ir.TensorLoad)
        read |= {identity(load.source) for load in before} | (loads - stores if starts else loads)
        outputs |= stores - read
        updated |= stores & read
    if updated:  # A scan or a scatter reads its output, but only what it has written there.
        with contextlib.suppress(UnsupportedError):
            program_of(mod["main"])
            outputs |= updated

    arguments, bounds = [], _index_bounds(mod, sizes)
    for buffer in mod["main"].params:
        key, dtype = identity(buffer), str(buffer.dtype)
        indexes = key in bounds and "int" in dtype
        role = Role.OUTPUT if key in outputs else Role.INDEX if indexes else Role.INPUT
        shape = tuple(variables.value(size, sizes) for size in buffer.shape)
        bound, name = bounds.get(key, 1), str(buffer.name)
        pairs = dtype == "int32" and mod["main"].attrs.get(BYTES_KEY) == "bfloat16"
        known = name, shape, dtype, role, bound
        arguments.append(Argument(*known, steers=key in bounds, pairs=pairs))
    return arguments if inputs is None else _with_samples(mod, arguments, inputs)


def checked_on(mod: tvm.IRModule, arguments: Sequence[Argument]) -> str | None:
    """What a stored winner must have been checked on. None if any check will do.

    TVM may miscompile a wrapped index, and a winner that has no digest may have had only one probe.
    """
    samples = [each.sample.tobytes() for each in arguments if each.sample is not None]
    samples += [] if all(map(fuses_safely, blocks_of(mod))) else [b"probes"]
    return hashlib.sha256(b"".join(samples)).hexdigest()[:16] if samples else None


def calls_of(
    mod: tvm.IRModule, arguments: Sequence[Argument], traits: Traits
) -> tuple[list[Argument], list[list[int]]]:
    """The data of the calls that check and time a kernel, and each call's places in that."""
    data, calls = list[Argument](), list[list[int]]()
    if not (cell := Variables.of(mod["main"]).cell):
        return traits.described(arguments, {}), [list(range(len(arguments)))]
    places: dict[tuple[object, ...], int] = {}
    for sizes in measured_in(cell):
        calls.append([])
        for number, sized in enumerate(traits.described(arguments_of(mod, sizes=sizes), sizes)):
            key = number, sized.shape, sized.bound, len(calls) * (sized.role is Role.OUTPUT)
            if places.setdefault(key, len(data)) == len(data):
                given = arguments[number]
                sample = None if given.sample is None else resized(given.sample, sized.shape)
                name = f"{sized.name} of shape {sized.shape}"
                data.append(replace(sized, name=name, sample=sample, weight=given.weight))
            calls[-1].append(places[key])
    return data, calls


def _index_bounds(mod: tvm.IRModule, sizes: Sizes) -> dict[int, int]:
    """For each buffer whose values end up in an index or an extent, what they must be less than."""
    bounds: dict[int, int] = {}
    arithmetic = functools.cache(lambda: Arithmetic.of(mod["main"]))

    def bind(index: tvm.ir.Expr, size: int) -> None:
        bare = index
        while isinstance(bare, tirx.Cast | tirx.Min | tirx.Max):
            sides = [bare.value] if isinstance(bare, tirx.Cast) else [bare.a, bare.b]
            bare = next((side for side in sides if not isinstance(side, tirx.IntImm)), None)
        if (loads := find(index, tvm.ir.TensorLoad)) and not isinstance(bare, tvm.ir.TensorLoad):
            low, high = arithmetic().bounds(index)
            if low >= 0 and high < size and all("int" in str(x.ty.dtype) for x in loads):
                return  # A hash that is taken modulo the size, say.
            # Arithmetic may move an index anywhere. Zero is the likeliest to stay in range.
            size = 1
        for load in loads:
            key = identity(load.source)
            bounds[key] = min(size, bounds.get(key, size))

    for loop in find(mod["main"].body, tirx.For):
        bounds |= dict.fromkeys(
            (identity(x.source) for x in find(loop.extent, tvm.ir.TensorLoad)), 1
        )
    for block in (each.at(sizes) for each in reversed(blocks_of(mod))):
        for access in block.accesses:
            for index, size in zip(access.indices, access.shape, strict=True):
                bind(index, size)
        for store in find(block.node.body, tirx.BufferStore):
            if identity(store.buffer) in bounds:
                bind(store.value, bounds[identity(store.buffer)])
    return bounds


def _with_samples(mod: tvm.IRModule, arguments: list[Argument], inputs: object) -> list[Argument]:
    wanted = [i for i, argument in enumerate(arguments) if argument.role is not Role.OUTPUT]
    if not isinstance(inputs, list | tuple) or len(inputs) not in (len(wanted), len(arguments)):
        names = ", ".join(arguments[i].name for i in wanted)
        raise HarlError(f"inputs must be a list of {len(wanted)} arrays, for {names}.")
    if len(inputs) > len(wanted):
        inputs = [inputs[i] for i in wanted]
    for index, given in zip(wanted, inputs, strict=True):
        argument = arguments[index]
        given = np.asarray(given) if isinstance(given, list | tuple | int | float) else given
        sample = arrays.to_numpy(given, f"The input for {argument.name}")
        extents = zip(mod["main"].params[index].shape, argument.shape, sample.shape, strict=False)
        shape = [size if isinstance(e, tirx.IntImm) else seen or size for e, size, seen in extents]
        shape += argument.shape[len(shape) :]
        arrays.require_like(sample, argument.name, shape, argument.dtype)
        arguments[index] = replace(argument, sample=sample)
    return arguments
