"""Kernels that earlier releases stored, as plans of today's generator.

Version 1 of a generated kernel described the blocks of one product, of attention or of a few
stages. Its algorithm and its register tile are kept, and the cost model chooses the rest. The
result is another kernel, so it must be checked and timed before it counts.
"""

import collections
import itertools
from collections.abc import Iterable, Iterator
from typing import Annotated, Literal

import msgspec
import tvm
from tvm import s_tir

from harl.core.dtypes import bits
from harl.core.hardware import Hardware
from harl.core.trial import TraceJson, describing, description, is_outdated
from harl.cost_models.gpu.plans import BlockFeatures
from harl.kernels.gpu.plan import BlockKnobs
from harl.kernels.gpu.traits import FRAGMENT
from harl.kernels.plan import Knob, Knobs, Slot
from harl.kernels.program import Program
from harl.kernels.rewrites import Rewrite, rewritten, winograd, winograd_of
from harl.kernels.work import by_work
from harl.search_policies.sketches import generated
from harl.search_policies.sketches.plans.descent import descended
from harl.search_policies.sketches.plans.schedules import read
from harl.search_policies.sketches.plans.stored import StoredPlan
from harl.search_policies.sketches.plans.structures import Found, seed_structures, structures_of
from harl.search_policies.sketches.settings import QUICK, THOROUGH
from harl.targets.hardware import hardware_of
from harl.targets.text import TargetConfig

_TILE = Knob.ROWS, Knob.VECTORS, Knob.UNROLL
"""Version 1 had these under the same names."""
_ON_GPUS = {
    **{
        each.value: each for each in (Knob.ROWS, Knob.STAGES, Knob.ASYNC, Knob.SPLIT, Knob.RESIDENT)
    },
    "columns": Knob.VECTORS,
    "group": Knob.BAND,
}
_GPU_PRODUCTS = "simt", "mma", "tf32"


class _Version1(msgspec.Struct):
    version: Literal[1]
    form: Literal["blocked", "im2col", "dot", "attention", "stages", "simt", "mma", "tf32", "rows"]
    windows: Annotated[int, msgspec.Meta(ge=0, le=3)] = 0
    knobs: dict[str, int] = {}


def translations(mod: tvm.IRModule, trace: TraceJson, hardware: Hardware) -> Iterator[TraceJson]:
    """Of an outdated trace: the nearest plan, and then the cost model's choice if that differs."""
    old, program = description(trace, _Version1), read(mod)
    if old is None or isinstance(program, str):
        return
    if (old.form in (*_GPU_PRODUCTS, "rows")) != bool(hardware.capability):
        return
    if hardware.capability:
        found = structures_of(program, hardware, THOROUGH)
        candidates = itertools.chain(found, seed_structures(program, hardware))
        plans = _with_block(candidates, old, hardware) or found[0], found[0]
    else:
        found = structures_of(program, hardware, QUICK, _rewritings(program, old, hardware))
        plans = _with_tile(found[0], old, hardware), structures_of(program, hardware, QUICK)[0]
    stored = [StoredPlan.of(each, hardware) for each in plans]
    yield from map(describing, stored[: 1 + (stored[0] != stored[1])])


def current(mod: tvm.IRModule, trace: TraceJson, hardware: Hardware) -> TraceJson:
    """The trace itself, unless it is outdated and has a translation."""
    return next(translations(mod, trace, hardware), trace) if is_outdated(trace) else trace


def replay(mod: tvm.IRModule, trace: TraceJson, target: TargetConfig) -> s_tir.Schedule:
    """The schedule of a trace of any release."""
    if is_outdated(trace):
        trace = current(mod, trace, hardware_of(tvm.target.Target(target)))
    return generated.replay(mod, trace)


def _rewritings(program: Program, old: _Version1, hardware: Hardware) -> list[tuple[Rewrite, ...]]:
    if old.form in ("attention", "stages"):
        return []
    last = tuple(old.knobs.get(f"winograd_{n}", 1) for n in range(old.windows))
    plain = rewritten(program, (), hardware.cores, hardware.vector_bytes)
    for sizes, _ in winograd.promising(plain, hardware.vector_bytes) if last else ():
        if sizes == (1,) * (len(sizes) - len(last)) + last:
            return [(winograd_of(sizes),)]
    return [] if last else [(), ("flatten",), ("im2col",)]


def _with_tile(found: Found, old: _Version1, hardware: Hardware) -> Found:
    """Winograd's blocks have a width of their own, so the old tile may not fit them."""
    structure, program = found.structure, found.structure.program
    if old.form not in ("blocked", "im2col") or old.windows:
        return found
    knobs, name = (
        Knobs(structure, structure.groups, hardware.cores),
        program.stages[by_work(program)[0]].name,
    )
    for knob in _TILE:
        if old.knobs.get(knob.value) in knobs.values.get(slot := Slot(name, knob), ()):
            knobs.values[slot] = [old.knobs[knob.value]]
    return Found(found.rewrites, structure, *descended(knobs, hardware, found.knobs))


def _with_block(found: Iterable[Found], old: _Version1, hardware: Hardware) -> Found | None:
    """A GPU's product keeps its block, its threads' tiles and its pipeline, if those still fit."""
    for each in found if old.form in _GPU_PRODUCTS else ():
        knobs = BlockKnobs(each.structure, each.structure.groups, hardware.capability)
        products = [x.last for x in knobs.traits if x.last.is_blocked and x.fetched_ahead]
        if len(products) != 1 or bool(products[0].products) != (old.form != "simt"):
            continue
        (last,), known = products, collections.defaultdict(lambda: 1, old.knobs)
        name, unit = last.stage.name, FRAGMENT if last.products else 1
        item = min(bits(x.buffer.dtype) // 8 for x in last.loads if x.loops)
        kept = {Slot(name, knob): known[key] for key, knob in _ON_GPUS.items()}
        kept[Slot(name, Knob.STEP)] = known["depth_bytes"] // item
        for number, side in ((last.row, "row"), (last.column, "column")):
            size = known[f"{side}s"] * known[f"{side}_threads"] * unit
            kept[Slot(name, Knob.TILE, number or 0)] = size
        for slot in kept.keys() & knobs.values.keys():
            knobs.values[slot] = [min(knobs.values[slot], key=lambda n: abs(n - kept[slot]))]
        values, cycles = descended(knobs, hardware, each.knobs)
        if BlockFeatures(knobs, hardware).excess(knobs.nearest(values)) <= 1:
            return Found(each.rewrites, each.structure, values, cycles)
    return None
