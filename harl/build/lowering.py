"""TVM's build of some functions, as trials and networks both need it."""

from collections.abc import Sequence

import tvm
import tvm_ffi
from tvm import tirx

from harl.build.pass_context import Passes
from harl.runtime.library import NEXT_LOOP
from harl.tir.printer import is_printed

_NEEDLESS_PASSES = (
    "s_tir.PlanAndUpdateBufferAllocationLocation", "s_tir.CompactBufferAllocation",
    "s_tir.LowerAutoCopy", "s_tir.StmtSimplify", "s_tir.InjectSoftwarePipeline",
    "tirx.FlattenBuffer", "tirx.BF16ComputeLegalize", "tirx.NarrowDataType", "s_tir.LoopPartition",
    "s_tir.InjectVirtualThread", "s_tir.HoistIfThenElse", "s_tir.RenormalizeSplitPattern",
    "tirx.RemoveNoOp", "tirx.FP8ComputeLegalize", "s_tir.ThreadSync", "s_tir.LowerThreadAllreduce",
)  # fmt: skip
"""They take most of the time of TVM's lowering, and a printed loop nest needs none of them."""


def passes_for(mod: tvm.IRModule, passes: Passes) -> Passes:
    is_lowered = all(map(is_printed, mod.functions.values()))
    return passes.without(*_NEEDLESS_PASSES) if is_lowered else passes


def for_our_pool(mod: tvm.IRModule) -> tvm.IRModule:
    """Each generated parallel loop tells its length, by which the pool cuts it into tasks."""

    def announced(loop: tirx.For) -> tirx.Stmt:
        if loop.kind != tirx.ForKind.PARALLEL:
            return loop
        return tirx.SeqStmt([tirx.Evaluate(tirx.call_extern("void", NEXT_LOOP, loop.extent)), loop])

    mod = mod.clone()
    for name, func in list(mod.functions_items()):
        if is_printed(func):
            mod[name] = func.with_body(tvm_ffi.structural_map(func.body, (tirx.For, announced)))
    return mod


def built(
    mod: tvm.IRModule, target: tvm.target.Target, passes: Passes, instruments: Sequence[object] = ()
) -> tvm.runtime.Module:
    passes = passes_for(mod, passes)
    try:
        with passes.context(instruments):
            return tirx.build(mod, target)
    except tvm.error.InternalError as error:
        if "has been used before definition" not in str(error):
            raise
    # TVM puts a common subexpression into a `Let`'s body, yet defines it only at a later use.
    with passes.without("tirx.CommonSubexprElim").context(instruments):
        return tirx.build(mod, target)
