"""An operator, from any of the forms that it may be given in."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace

import tvm
import tvm_ffi
from tvm import s_tir, te, tirx
from tvm.s_tir.meta_schedule.tune_context import _normalize_mod

from harl.core.errors import HarlError
from harl.core.hardware import free_bytes
from harl.core.settings import INPUT
from harl.sizes.ranges import Ranges, Sizes, cells_of, measured_in, require_known, text_of
from harl.sizes.settings import RANGES
from harl.tir.blocks import blocks_of, find
from harl.tir.hazards import Arithmetic
from harl.tir.normal_form import no_blocks, normalised
from harl.tir.sealing import sealed_function
from harl.tir.seals import for_cuda
from harl.tir.tensors import function_of, stock_function_of
from harl.tir.traces import ignoring_schedule_errors
from harl.tir.variables import MOST_VARIABLES, Variables, in_cell, is_varying, variables_in
from harl.workloads import names, user_file

_LISTS = (list, tuple, tvm.ir.Array)
_FORMS = (
    "Give a PrimFunc, an IRModule of one function, a list of TE tensors (inputs, then outputs), "
    "or a name such as 'gemm:512x512x512'."
)


@dataclass(frozen=True)
class Operator:
    name: str
    workload: tvm.IRModule
    """As MetaSchedule normalises it, which is how a database is searched."""
    flops: float
    """Over the sizes that are measured, the geometric mean, as its latency is."""
    ranges: Ranges = field(default_factory=dict)
    given: tvm.IRModule | None = None
    """The same program as a script that uses TVM alone has it, where `workload` is another."""

    def variants(self) -> list[Operator]:
        """One for each cell of its ranges."""
        if not self.ranges:
            return [self]
        cells = cells_of(self.ranges, RANGES.operator_cells)
        return [
            _operator(in_cell(self.workload["main"], cell), f"{self.name} at {text_of(cell)}")
            for cell in cells
        ]

    @property
    def mod(self) -> tvm.IRModule:
        """The same, with its function exported as `main` whatever it was called."""
        return tvm.IRModule({"main": self.workload["main"].with_attr("global_symbol", "main")})


def operator_of(
    workload: object, ranges: Ranges | None = None, target_kind: str | None = None
) -> Operator:
    """With the kind of its target, a PrimFunc's values are sealed where they need it.

    Those of a network's kernel are sealed already.
    """
    name = None
    if isinstance(workload, str):
        name, reference = workload.strip(), user_file.split_reference(workload)
        if reference:
            workload = user_file.load(*reference)
        else:
            named = names.parse(workload, ranges)
            name, workload, ranges = str(named) if ranges else name, named.tensors(), named.ranges
    func = normalised(read := _function(workload))
    if target_kind is not None and Arithmetic.of(func).has_hazard():
        func = sealed_function(func)
    func = for_cuda(func) if target_kind == "cuda" else func
    given = stock_function_of(list(workload)) if isinstance(workload, _LISTS) else read
    given = (
        None if given is None or tvm_ffi.structural_equal(given, func) else _normalize_mod(given)
    )
    func = func if is_varying(func) else _over(func, ranges or {})
    _require_known_extents(func)
    if target_kind is not None:
        _require_terms(func)
    _require_room(func)
    return replace(_operator(func, name), given=given)


def _operator(func: tirx.PrimFunc, name: str | None) -> Operator:
    mod = _normalize_mod(func)
    if not (blocks := blocks_of(mod)):
        raise no_blocks()
    if len(blocks) > INPUT.blocks or max(len(block.loops) for block in blocks) > INPUT.loops:
        raise HarlError(
            f"The function has {len(blocks)} block(s), in up to "
            f"{max(len(block.loops) for block in blocks)} loops. The limits are {INPUT.blocks} "
            f"and {INPUT.loops}: split it, or merge some of its axes."
        )
    symbol = str(mod["main"].attrs["global_symbol"])
    name = name or (max(blocks, key=lambda b: b.iterations).name if symbol == "main" else symbol)
    flops, variables = 0.0, Variables.of(func)
    with ignoring_schedule_errors():
        counts = [flops_at(func, sizes) for sizes in measured_in(variables.cell)]
        flops = math.prod(counts) ** (1 / len(counts))
    return Operator(name, mod, flops, variables.cell)


def flops_at(func: tirx.PrimFunc, sizes: Sizes) -> float:
    return float(s_tir.analysis.estimate_tir_flops(tvm.IRModule({"main": _fixed(func, sizes)})))


def _function(workload: object) -> tirx.PrimFunc:
    if isinstance(workload, tvm.IRModule):
        functions = {gv.name_hint: func for gv, func in workload.functions_items()}
        if len(functions) != 1:
            raise HarlError(
                f"The module has {len(functions)} functions ({', '.join(sorted(functions))}). "
                f"Tune one at a time, as in harl.tune(mod[{min(functions, default='main')!r}])."
            )
        (workload,) = functions.values()
    if isinstance(workload, _LISTS):
        if not workload or not all(isinstance(item, te.Tensor) for item in workload):
            raise HarlError(f"The list must hold TE tensors, and only those. {_FORMS}")
        workload = function_of(list(workload))
    if not isinstance(workload, tirx.PrimFunc):
        raise HarlError(f"A {type(workload).__name__} can't be tuned. {_FORMS}")
    return workload


def _over(func: tirx.PrimFunc, ranges: Ranges) -> tirx.PrimFunc:
    """With all of its ranges as its cell. A range of one size is a fixed size."""
    found = [str(var.name) for var in variables_in(func)]
    require_known(ranges, found)
    if missing := [name for name in found if name not in ranges]:
        raise HarlError(
            f"The function has the symbolic extent {missing[0]}. Give its range, as in "
            f"ranges={dict.fromkeys(missing, (1, 512))}, or --range {missing[0]}=1..512."
        )
    bare = {str(e.name) for p in func.params for e in p.shape if isinstance(e, tirx.Var)}
    if len(found) > min(len(bare), MOST_VARIABLES):
        raise HarlError(
            f"The function's symbolic extents are {', '.join(found)}. There may be "
            f"{MOST_VARIABLES}, each with a name of its own, and each alone as an argument's size."
        )
    func = _fixed(func, {name: low for name, (low, high) in ranges.items() if low == high})
    cell = {name: ranges[name] for name in found if ranges[name][0] < ranges[name][1]}
    return in_cell(func, cell) if cell else func


def _fixed(func: tirx.PrimFunc, sizes: Sizes) -> tirx.PrimFunc:
    def extent(node: tvm.ir.Expr) -> tvm.ir.Expr:
        known = isinstance(node, tirx.Var) and str(node.name) in sizes
        return tirx.IntImm(str(node.ty.dtype), sizes[str(node.name)]) if known else node

    for number in range(len(func.params)):
        param = func.params[number]
        shape = list(map(extent, param.shape))
        if not all(map(tvm.ir.Expr.same_as, shape, param.shape)):
            like = tirx.decl_buffer(shape, param.dtype, str(param.name), strides=param.strides)
            func = func.specialize({param: like})
    return func


def _require_known_extents(func: tirx.PrimFunc) -> None:
    variables = Variables.of(func)
    lowest = {name: low for name, (low, _) in variables.cell.items()}
    for block in find(func.body, s_tir.SBlock):
        for axis in block.iter_vars:
            if not variables.knows(axis.dom.extent):
                raise HarlError(
                    f"{block.name_hint} has the symbolic extent {axis.dom.extent}, which doesn't "
                    "follow from the arguments' shapes. Only a reduction's axis may have one."
                )
    for param, extent in ((each, e) for each in func.params for e in each.shape):
        size = variables.value(extent, lowest) if variables.knows(extent) else 0
        if size < isinstance(extent, tirx.IntImm) or not variables.knows(extent):
            raise HarlError(f"{param.name} has the extent {size}. It must be at least 1.")


def _require_terms(func: tirx.PrimFunc) -> None:
    """TVM starts a reduction at its first step, so one of no steps leaves its output unwritten."""
    variables = Variables.of(func)
    for block in find(func.body, s_tir.SBlock):
        for axis in (each for each in block.iter_vars if each.iter_type == each.CommReduce):
            if variables.fewest(axis.dom.extent) < 1:
                raise HarlError(
                    f"{block.name_hint} reduces over {axis.dom.extent} terms, which may be none. "
                    "Give sizes at which it has at least one."
                )


def _require_room(func: tirx.PrimFunc) -> None:
    def size(buffer: tirx.Buffer) -> int:
        extents = [
            variables.value(e, variables.largest) for e in buffer.shape if variables.knows(e)
        ]
        return int(math.prod(extents) * buffer.dtype.itemsize)

    variables = Variables.of(func)
    scratch = [buffer for block in find(func.body, s_tir.SBlock) for buffer in block.alloc_buffers]
    needed = INPUT.memory_copies * sum(map(size, func.params)) + sum(map(size, scratch))
    if needed > (free := free_bytes()):
        raise HarlError(
            f"The operator is too large for memory: timing and checking it takes "
            f"{needed / 2**30:,.1f} GiB, and {free / 2**30:,.1f} GiB are free. Give smaller sizes."
        )
