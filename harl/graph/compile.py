"""A module of scheduled kernels, compiled for our executor on a CPU, or for TVM's on a GPU."""

import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import tvm
from tvm import relax, s_tir, tirx
from tvm.relax.backend import cpu_generic

from harl.build import lowering
from harl.build.cuda import our_compiler
from harl.build.executables import ENTRY, executor_of, export_usual
from harl.build.export import export_library
from harl.build.level import Level
from harl.build.pass_context import Passes
from harl.build.plan import Plan
from harl.core.hardware import usable_cores
from harl.graph.scratch import takes_from_the_pool
from harl.runtime.executor import CpuNetwork
from harl.runtime.library import Trailer
from harl.runtime.relax_network import RelaxNetwork
from harl.runtime.signature import FUNCTION, Signature
from harl.targets.device import DeviceSpec
from harl.tir.maths import with_vector_maths
from harl.tir.printer import is_printed
from harl.tir.traces import reporting_schedule_errors

_PARTS = 4
"""Of the kernels for each core, since they take unequal times; and the fewest kernels in one."""
_LEFT_OUT = ("KillAfterLastUse", "RewriteDataflowReshape")
"""Unless a range has no end, every buffer has its planned place, so freeing each after its use
would only take time. And the reshapes are views already: TVM would take some gathers for them."""


@dataclass(frozen=True)
class ForCpu:
    source: tvm.IRModule
    device: DeviceSpec
    level: Level

    def network(self) -> CpuNetwork:
        return CpuNetwork(partial(executor_of, self.level), self.level.signature)

    def export(self, path: object, levels: Sequence[Level] = ()) -> Path:
        """With these `levels`, or else its own. For plain TVM, `main` calls the executor."""
        levels, main, blocks = levels or [self.level], self.source["main"], relax.BlockBuilder()
        is_tuple = isinstance(main.ret_ty, tvm.ir.TupleType)
        kinds = list(main.ret_ty.fields) if is_tuple else main.ret_ty
        with blocks.function("main", list(main.params), dict(main.attrs)):
            call = relax.call_dps_packed(ENTRY, relax.Tuple(main.params), kinds)
            blocks.emit_func_output(blocks.emit(call))
        target = levels[-1].target
        lowered = _lowered(blocks.get(), levels[-1].signature, target)
        built = relax.build(lowered, target, relax_pipeline=None).mod
        return export_usual(levels, built, path, self.device)


@dataclass(frozen=True)
class ForGpu:
    """A module to export and one to run, which share their weights.

    One that has run prints a warning for each weight when it is saved, and whenever it is loaded.
    """

    source: tvm.IRModule
    device: DeviceSpec
    signature: Signature
    for_export: tvm.runtime.Module
    bytecode: relax.ExecBuilder
    level = None

    def network(self) -> RelaxNetwork:
        linked = self.bytecode, self.device.target, self.for_export.imports[0]
        to_run = partial(relax._ffi_api.VMLink, *linked, [], {})
        return RelaxNetwork(to_run, self.signature, self.device.gpu)

    def export(self, path: object, _levels: Sequence[Level] = ()) -> Path:
        return export_library(self.for_export, path, self.device, Trailer(b""))


Compiled = ForCpu | ForGpu


def compiled(
    source: tvm.IRModule, plan: Plan, signature: Signature, device: DeviceSpec
) -> Compiled:
    with reporting_schedule_errors("TVM can't compile the network"):
        mod = with_schedules_finished(source, device)
        if device.gpu is None:
            return ForCpu(source, device, Level(_kernels(mod, device.target), plan, signature))
        mod = _lowered(mod, signature, device.target)
        with our_compiler(device.target):
            module = relax.build(mod, device.target, relax_pipeline=None).mod
        relax._ffi_api.VMCodeGen(builder := relax.ExecBuilder(), mod)
        return ForGpu(source, device, signature, module, builder)


def with_schedules_finished(mod: tvm.IRModule, device: DeviceSpec) -> tvm.IRModule:
    """What is left to do is TVM's own lowering."""
    mod = with_vector_maths(mod) if device.vector_maths else mod
    if device.gpu is None:
        return mod
    with device.target:
        # Inlining a stage twice defines its variables twice, which a schedule doesn't accept.
        return s_tir.transform.DefaultGPUSchedule()(tirx.transform.ConvertSSA()(mod))


def _lowered(mod: tvm.IRModule, signature: Signature, target: tvm.target.Target) -> tvm.IRModule:
    """For TVM's virtual machine, with a function that gives the signature."""
    with (blocks := relax.BlockBuilder(mod)).function(FUNCTION, []):
        blocks.emit_func_output(tvm.ir.StringImm(signature.to_json()))
    mod, passes = blocks.get(), cpu_generic.pipeline
    pipeline = passes.dataflow_lower_passes(target) + passes.finalize_passes(target)
    left_out = _LEFT_OUT[not signature.is_bounded :]
    pipeline = [step for step in pipeline if step.info.name not in left_out]
    if target.kind.name == "cuda" and not takes_from_the_pool(mod) and not signature.ranges:
        planned = [step.info.name for step in pipeline].index("StaticPlanBlockMemory")
        pipeline.insert(planned + 1, _as_cuda_graphs)
    with target:
        return tvm.transform.Sequential(pipeline)(mod)


@tvm.transform.module_pass(opt_level=0)
def _as_cuda_graphs(mod: tvm.IRModule, _: tvm.transform.PassContext) -> tvm.IRModule:
    """Each run of kernels that touches no input and no output is recorded, and replayed as one."""
    with tvm.transform.PassContext(config={"relax.backend.use_cuda_graph": True}):
        return relax.transform.RewriteCUDAGraph()(mod)


def _kernels(mod: tvm.IRModule, target: tvm.target.Target) -> list[tvm.runtime.Module]:
    """Compiled in parts, on all cores."""
    funcs = {
        name: each.with_attr("global_symbol", name.name_hint)
        for name, each in mod.functions_items()
        if isinstance(each, tirx.PrimFunc)
    }
    names, passes = sorted(funcs, key=lambda x: x.name_hint), Passes.current()
    cores = usable_cores()

    def parts_of(*, printed: bool) -> list[list[tvm.ir.GlobalVar]]:
        """Printed kernels take fewer passes."""
        own = [each for each in names if is_printed(funcs[each]) == printed]
        count = min(_PARTS * cores, math.ceil(len(own) / _PARTS))
        return [own[number::count] for number in range(count)]

    def built(part: Sequence[tvm.ir.GlobalVar]) -> tvm.runtime.Module:
        own = tvm.IRModule({each: funcs[each] for each in part}, attrs=mod.attrs)
        return lowering.built(lowering.for_our_pool(own), target, passes)

    with ThreadPoolExecutor(cores) as threads:
        return list(threads.map(built, parts_of(printed=True) + parts_of(printed=False)))
