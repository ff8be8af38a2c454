"""A Relax module of scheduled kernels, as one that TVM's virtual machine runs."""

import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import tvm
from tvm import relax, s_tir, tirx
from tvm.relax.backend import cpu_generic

from harl.build import lowering
from harl.build.cuda import our_compiler
from harl.build.pass_context import Passes
from harl.build.standalone import on_our_pool
from harl.core.hardware import usable_cores
from harl.graph.scratch import takes_from_the_pool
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
class Compiled:
    """A module to export and one to run, which share their weights.

    One that has run prints a warning for each weight when it is saved, and whenever it is loaded.
    """

    source: tvm.IRModule
    for_export: tvm.runtime.Module
    _bytecode: relax.ExecBuilder
    _device: DeviceSpec

    @property
    def kernels(self) -> tvm.runtime.Module:
        return self.for_export.imports[0]

    def to_run(self) -> tvm.runtime.Module:
        kernels = on_our_pool(self.kernels) if self._device.gpu is None else self.kernels
        return relax._ffi_api.VMLink(self._bytecode, self._device.target, kernels, [], {})


@tvm.transform.module_pass(opt_level=0)
def _as_cuda_graphs(mod: tvm.IRModule, _: tvm.transform.PassContext) -> tvm.IRModule:
    """Each run of kernels that touches no input and no output is recorded, and replayed as one."""
    with tvm.transform.PassContext(config={"relax.backend.use_cuda_graph": True}):
        return relax.transform.RewriteCUDAGraph()(mod)


def with_schedules_finished(mod: tvm.IRModule, device: DeviceSpec) -> tvm.IRModule:
    """What is left to do is TVM's own lowering."""
    mod = with_vector_maths(mod) if device.vector_maths else mod
    if device.gpu is None:
        return mod
    with device.target:
        # Inlining a stage twice defines its variables twice, which a schedule doesn't accept.
        return s_tir.transform.DefaultGPUSchedule()(tirx.transform.ConvertSSA()(mod))


def compiled(source: tvm.IRModule, signature: Signature, device: DeviceSpec) -> Compiled:
    with (blocks := relax.BlockBuilder(source)).function(FUNCTION, []):
        blocks.emit_func_output(tvm.ir.StringImm(signature.to_json()))
    mod, passes = blocks.get(), cpu_generic.pipeline
    pipeline = passes.dataflow_lower_passes(device.target) + passes.finalize_passes(device.target)
    left_out = _LEFT_OUT[not signature.is_bounded :]
    pipeline = [step for step in pipeline if step.info.name not in left_out]
    if device.gpu is not None and not takes_from_the_pool(mod) and not signature.ranges:
        planned = [step.info.name for step in pipeline].index("StaticPlanBlockMemory")
        pipeline.insert(planned + 1, _as_cuda_graphs)
    with reporting_schedule_errors("TVM can't compile the network"):
        mod = with_schedules_finished(mod, device)
        with device.target:
            mod = tvm.transform.Sequential(pipeline)(mod)
        if device.gpu is None and not mod.attrs.get("external_mods"):
            rest = relax._ffi_api.VMCodeGen(exported := relax.ExecBuilder(), mod)
            module = relax._ffi_api.VMLink(exported, device.target, _built(rest, device), [], {})
        else:
            with our_compiler(device.target):
                module = relax.build(mod, device.target, relax_pipeline=None).mod
        relax._ffi_api.VMCodeGen(builder := relax.ExecBuilder(), mod)
        return Compiled(source, module, builder, device)


def _built(mod: tvm.IRModule, device: DeviceSpec) -> tvm.runtime.Module | None:
    """Its kernels, compiled in parts on all cores. The first part imports the others."""
    funcs = {x: each for x, each in mod.functions_items() if isinstance(each, tirx.PrimFunc)}
    names, passes = sorted(funcs, key=lambda x: x.name_hint), Passes.current()
    cores = usable_cores()

    def parts_of(*, printed: bool) -> list[list[tvm.ir.GlobalVar]]:
        """Printed kernels take fewer passes."""
        own = [each for each in names if is_printed(funcs[each]) == printed]
        count = min(_PARTS * cores, math.ceil(len(own) / _PARTS))
        return [own[number::count] for number in range(count)]

    call_others = any("global_symbol" not in each.attrs for each in funcs.values())
    parts = [names] if call_others else parts_of(printed=True) + parts_of(printed=False)

    def built(part: Sequence[tvm.ir.GlobalVar]) -> tvm.runtime.Module:
        own = tvm.IRModule({each: funcs[each] for each in part}, attrs=mod.attrs)
        return lowering.built(own, device.target, passes)

    with ThreadPoolExecutor(cores) as threads:
        first, *others = [*threads.map(built, parts)] or [None]
    for each in others:
        first.import_module(each)
    return first
