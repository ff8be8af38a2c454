"""An operator, from any of the forms that it may be given in."""

import math
from dataclasses import dataclass

import tvm
from tvm import s_tir, te, tirx
from tvm.s_tir.meta_schedule.tune_context import _normalize_mod

from harl.core.errors import HarlError, brief
from harl.core.hardware import free_bytes
from harl.core.settings import INPUT
from harl.tir.blocks import blocks_of, find
from harl.tir.traces import ignoring_schedule_errors
from harl.workloads import names, user_file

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

    @property
    def mod(self) -> tvm.IRModule:
        """The same, with its function exported as `main` whatever it was called."""
        return tvm.IRModule({"main": self.workload["main"].with_attr("global_symbol", "main")})


def operator_of(workload: object) -> Operator:
    name = None
    if isinstance(workload, str):
        name, reference = workload.strip(), user_file.split_reference(workload)
        workload = user_file.load(*reference) if reference else names.parse(workload).tensors()
    func = _function(workload)
    _require_static(func)
    _require_room(func)
    mod = _normalize_mod(func)
    if not isinstance(func.body, s_tir.SBlockRealize) or not (blocks := blocks_of(mod)):
        raise HarlError(
            "The function has no blocks to schedule. Put its loops' bodies in "
            "`with T.sblock(...)`, and tune it before it is lowered."
        )
    if len(blocks) > INPUT.blocks or max(len(block.loops) for block in blocks) > INPUT.loops:
        raise HarlError(
            f"The function has {len(blocks)} block(s), in up to "
            f"{max(len(block.loops) for block in blocks)} loops. The limits are {INPUT.blocks} "
            f"and {INPUT.loops}: split it, or merge some of its axes."
        )
    symbol = str(mod["main"].attrs["global_symbol"])
    name = name or (max(blocks, key=lambda b: b.iterations).name if symbol == "main" else symbol)
    flops = 0.0
    with ignoring_schedule_errors():
        flops = float(s_tir.analysis.estimate_tir_flops(mod))
    return Operator(name, mod, flops)


def _function(workload: object) -> tirx.PrimFunc:
    if isinstance(workload, tvm.IRModule):
        functions = {gv.name_hint: func for gv, func in workload.functions_items()}
        if len(functions) != 1:
            raise HarlError(
                f"The module has {len(functions)} functions ({', '.join(sorted(functions))}). "
                f"Tune one at a time, as in harl.tune(mod[{min(functions, default='main')!r}])."
            )
        (workload,) = functions.values()
    if isinstance(workload, list | tuple | tvm.ir.Array):
        if not workload or not all(isinstance(item, te.Tensor) for item in workload):
            raise HarlError(f"The list must hold TE tensors, and only those. {_FORMS}")
        try:
            workload = te.create_prim_func(list(workload))
        except (RuntimeError, TypeError, ValueError) as error:
            raise HarlError(
                f"The tensors make no function ({brief(error)}). List every input, then outputs."
            ) from None
    if not isinstance(workload, tirx.PrimFunc):
        raise HarlError(f"A {type(workload).__name__} can't be tuned. {_FORMS}")
    return workload


def _require_static(func: tirx.PrimFunc) -> None:
    for param in func.params:
        if not isinstance(param.ty, tirx.BufferType):
            raise HarlError(
                f"The parameter {param.name} is not a buffer. Fix its value first, with "
                "func.specialize(...), or pass it as a buffer of one element."
            )
        for size in param.shape:
            if not isinstance(size, tirx.IntImm):
                raise HarlError(
                    f"{param.name} has the symbolic extent {size}. A schedule is tuned for fixed "
                    "sizes: give a number instead, or use func.specialize(...)."
                )
            if size.value < 1:
                raise HarlError(f"{param.name} has the extent {size.value}. It must be at least 1.")
    for block in find(func.body, s_tir.SBlock):
        for axis in block.iter_vars:
            if not isinstance(axis.dom.extent, tirx.IntImm):
                raise HarlError(
                    f"{block.name_hint} has the symbolic extent {axis.dom.extent}. A schedule is "
                    "tuned for fixed sizes: give a number instead."
                )


def _require_room(func: tirx.PrimFunc) -> None:
    def size(buffer: tirx.Buffer) -> int:
        extents = [e.value for e in buffer.shape if isinstance(e, tirx.IntImm)]
        return int(math.prod(extents) * buffer.dtype.itemsize)

    scratch = [buffer for block in find(func.body, s_tir.SBlock) for buffer in block.alloc_buffers]
    needed = INPUT.memory_copies * sum(map(size, func.params)) + sum(map(size, scratch))
    if needed > (free := free_bytes()):
        raise HarlError(
            f"The operator is too large for memory: timing and checking it takes "
            f"{needed / 2**30:,.1f} GiB, and {free / 2**30:,.1f} GiB are free. Give smaller sizes."
        )
