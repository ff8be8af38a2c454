"""A product's kernels as a sketch, and the trace that stands for one in a log."""

import contextlib
from typing import Annotated, Literal

import msgspec
import numpy as np
import tvm
from tvm import s_tir, tirx

from harl.core.blocking import Form, Knob, with_rows_flipped
from harl.core.hardware import Hardware
from harl.core.sketch import Ints, Realised
from harl.core.trial import GENERATED_KEY, TraceJson
from harl.search_policies.sketches.cpu.generated import knobs
from harl.search_policies.sketches.cpu.generated.kernel import kernel
from harl.search_policies.sketches.cpu.generated.plan import Plan
from harl.search_policies.sketches.cpu.generated.product import Product
from harl.search_policies.sketches.program import program_of
from harl.tir import traces


class _Stored(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True):
    """All that the kernel depends on beside its program, so it is the same on any machine."""

    version: Literal[1]
    form: Form
    column: int
    windows: Literal[0, 1, 2, 3]
    lanes: Literal[1, 2, 4, 8, 16]
    cores: Annotated[int, msgspec.Meta(ge=1, le=2**16)]
    knobs: dict[str, int]
    instruction: Literal["", "vnni", "pmaddwd", "sdot"] = ""

    def vector(self) -> list[int]:
        return [self.knobs.get(knob.name.lower(), -1) for knob in Knob]


class CpuSketch:
    """Implements `HostSketch`."""

    def __init__(self, number: int, product: Product, hardware: Hardware) -> None:
        self._product, self._hardware, self.problem = product, hardware, product.problem
        self.description = knobs.describe(f"{number}:{product.name}", product.problem, hardware)

    def realise(self, decisions: Ints) -> Realised[s_tir.Schedule] | None:
        plan = Plan(self._product, self._flipped(decisions).tolist(), self._hardware.cores)
        schedule = _schedule(plan)
        return Realised(
            schedule, self._flipped(np.array(plan.knobs)), traces.program_key(schedule.mod)
        )

    def recover(self, trace: TraceJson, parts: object = None) -> Ints | None:
        """The decision vector of a stored trace, or None if another sketch made it."""
        vector = self._knobs_of(trace)
        allowed = vector is not None and knobs.allows(self.problem, vector)
        return self._flipped(np.array(vector)) if allowed else None

    def decisions_like(self, trace: TraceJson, annotation: object = None) -> Ints | None:
        """Those of a like task's trace, or the nearest that this one has."""
        if (exact := self.recover(trace)) is not None or (vector := self._knobs_of(trace)) is None:
            return exact
        near = [
            min(choice.values, key=lambda value: abs(value - vector[choice.slot]))
            for choice in self.description.choices
        ]
        return self._flipped(np.array(near)) if knobs.allows(self.problem, near) else None

    def _knobs_of(self, trace: TraceJson) -> list[int] | None:
        stored, product = traces.description(trace, _Stored), self._product
        ours = product.form, product.column, product.transformed, product.lanes
        if stored is None or (stored.form, stored.column, stored.windows, stored.lanes) != ours:
            return None
        return stored.vector() if stored.instruction == product.instruction else None

    def _flipped(self, decisions: Ints) -> Ints:
        problem, registers = self._product.problem, self._hardware.registers
        flipped: Ints = with_rows_flipped(problem, decisions[None], registers)[0]
        return flipped


def cpu_sketches(mod: tvm.IRModule, hardware: Hardware, first: int) -> list[CpuSketch]:
    with traces.ignoring_schedule_errors():
        products = knobs.products_of(program, hardware) if (program := program_of(mod)) else ()
        return [CpuSketch(n, each, hardware) for n, each in enumerate(products, first)]
    return []


def cpu_kernel(mod: tvm.IRModule, trace: TraceJson) -> s_tir.Schedule | None:
    """None unless the trace describes one of this program's."""
    stored = traces.description(trace, _Stored)
    return _schedule(plan) if stored and (plan := _plan(mod, stored)) else None


def mirrored(func: tirx.PrimFunc, scheduled: tvm.IRModule) -> tvm.IRModule:
    """The same kernel, with each core's columns from last to first. Any other stays as it is."""
    text = scheduled["main"].body.block.annotations.get(GENERATED_KEY, "")
    with contextlib.suppress(msgspec.DecodeError):
        stored = msgspec.json.decode(str(text), type=_Stored)
        if plan := _plan(tvm.IRModule({"main": func}), stored):
            return kernel(plan, backwards=True)
    return scheduled


def _plan(mod: tvm.IRModule, stored: _Stored) -> Plan | None:
    if (program := program_of(mod)) is None:
        return None
    known = stored.form, stored.column, stored.windows, stored.lanes, stored.instruction
    product = knobs.product_of(program, *known)
    allowed = product.applies and knobs.allows(product.problem, stored.vector())
    return Plan(product, stored.vector(), stored.cores) if allowed else None


def _schedule(plan: Plan) -> s_tir.Schedule:
    product, values = plan.product, {knob.name.lower(): plan[knob] for knob in Knob}
    known = product.form, product.column, product.transformed, product.lanes, plan.cores
    return traces.generated(kernel(plan), _Stored(1, *known, values, product.instruction))  # type: ignore[arg-type]
