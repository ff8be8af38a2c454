"""A GPU's generated kernels as sketches, and the trace that stands for one in a log."""

from collections.abc import Iterator
from typing import Annotated, Literal

import msgspec
import numpy as np
import tvm
from tvm import s_tir

from harl.core.dtypes import computed_as
from harl.core.gpu import Gpu
from harl.core.gpu_tiles import ASYNC_FROM, WARP, Tiles
from harl.core.sketch import Ints, Realised
from harl.core.trial import TraceJson, description
from harl.search_policies.sketches.gpu import knobs, matmul, rows
from harl.search_policies.sketches.gpu.product import Product
from harl.search_policies.sketches.gpu.program import program_of
from harl.tir import traces

Form = Literal["simt", "mma", "tf32", "rows"]
TENSOR_CORES_FROM = 75
_FORMS: dict[str, dict[Form, int]] = {
    "float64": {"simt": 0},
    "float32": {"simt": 0, "tf32": ASYNC_FROM},
    "float16": {"mma": TENSOR_CORES_FROM},
    "bfloat16": {"mma": ASYNC_FROM},
}
"""For each type of operand, with the least compute capability."""


class _Stored(msgspec.Struct, forbid_unknown_fields=True):
    """All that the kernel depends on beside its program."""

    version: Literal[1]
    form: Form
    capability: Annotated[int, msgspec.Meta(ge=30, le=999)]
    knobs: dict[str, int]


class GpuSketch:
    """Implements `HostSketch`."""

    def __init__(self, number: int, form: Form, work: Product | rows.Rows, gpu: Gpu) -> None:
        self._form, self._work, self._gpu, self._problem = form, work, gpu, work.problem
        self._values = knobs.values_of(self._problem, gpu.capability)
        self.description = knobs.describe(f"{number}:{form}", self._problem, gpu)

    def realise(self, decisions: Ints) -> Realised[s_tir.Schedule]:
        if isinstance(self._work, Product):
            kernel = matmul.kernel(self._work, Tiles(self._work.problem, self._gpu, decisions))
        else:
            kernel = rows.kernel(self._work, decisions.tolist())
        values = dict(zip(map(str.lower, self._values), decisions.tolist(), strict=True))
        program = traces.program_key(kernel)  # Knobs that change nothing make no other program.
        schedule = traces.generated(kernel, _Stored(1, self._form, self._gpu.capability, values))
        return Realised(schedule, decisions, program)

    def recover(self, trace: TraceJson, parts: object = None) -> Ints | None:
        """The decision vector of a stored trace, or None if another sketch made it."""
        if (stored := description(trace, _Stored)) is None or stored.form != self._form:
            return None
        found = [stored.knobs.get(name.lower()) for name in self._values]
        if any(
            value not in values for value, values in zip(found, self._values.values(), strict=True)
        ):
            return None
        decisions = np.array(found)
        return decisions if WARP <= knobs.threads_of(self._problem, decisions) <= 1024 else None

    def decisions_like(self, trace: TraceJson, annotation: object = None) -> Ints | None:
        """Those of a like task's trace, if they fit."""
        decisions, (limit,) = self.recover(trace), self.description.limits
        fits = decisions is not None and limit.terms[0](decisions) <= limit.most
        return decisions if fits else None


def gpu_sketches(mod: tvm.IRModule, gpu: Gpu, first: int) -> list[GpuSketch]:
    with traces.ignoring_schedule_errors():
        found = _forms(mod, gpu) if gpu.capability else ()
        return [GpuSketch(n, form, work, gpu) for n, (form, work) in enumerate(found, first)]
    return []


def gpu_kernel(mod: tvm.IRModule, trace: TraceJson) -> s_tir.Schedule | None:
    """None unless the trace describes one of this program's."""
    if (stored := description(trace, _Stored)) is None:
        return None
    gpu = Gpu(1024, 0, WARP, capability=stored.capability, tf32=True)
    for sketch in gpu_sketches(mod, gpu, 0):
        if (decisions := sketch.recover(trace)) is not None:
            return sketch.realise(decisions).candidate
    return None


def _forms(mod: tvm.IRModule, gpu: Gpu) -> Iterator[tuple[Form, Product | rows.Rows]]:
    """A product with few rows or columns is also a plain reduction."""
    narrow = True
    if (program := program_of(mod)) is not None:
        total, left, right = program.dtypes
        widens = left == right and total in (left, computed_as(left))
        for form, least in _FORMS.get(left, {}).items() if widens else ():
            if gpu.capability >= least and (gpu.tf32 or form != "tf32"):
                product = Product(program, tensor_cores=form != "simt", capability=gpu.capability)
                narrow = min(product.problem.rows, product.problem.columns) < WARP // 2
                yield form, product
    if narrow and (found := rows.rows_of(mod)) is not None:
        yield "rows", found
