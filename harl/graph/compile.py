"""A Relax module of scheduled kernels, as one that TVM's virtual machine runs."""

from dataclasses import dataclass

import tvm
from tvm import relax, s_tir, tirx
from tvm.relax.backend import cpu_generic

from harl.build.cuda import our_compiler
from harl.build.standalone import on_our_pool
from harl.graph.scratch import takes_from_the_pool
from harl.runtime.signature import FUNCTION, Signature
from harl.targets.device import DeviceSpec
from harl.tir.maths import with_vector_maths
from harl.tir.traces import reporting_schedule_errors

_LEFT_OUT = ("KillAfterLastUse", "RewriteDataflowReshape")
"""Unless a range has no end, every buffer has its planned place, so freeing each after its use
would only take time. And the reshapes are views already: TVM would take some gathers for them."""


@dataclass(frozen=True)
class Compiled:
    """A module to export and one to run, which share their weights.

    One that has run prints a warning for each weight when it is saved, and whenever it is loaded.
    """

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


def compiled(mod: tvm.IRModule, signature: Signature, device: DeviceSpec) -> Compiled:
    with (blocks := relax.BlockBuilder(mod)).function(FUNCTION, []):
        blocks.emit_func_output(tvm.ir.StringImm(signature.to_json()))
    mod, passes = blocks.get(), cpu_generic.pipeline
    pipeline = passes.dataflow_lower_passes(device.target) + passes.finalize_passes(device.target)
    left_out = _LEFT_OUT[not signature.is_bounded :]
    pipeline = [step for step in pipeline if step.info.name not in left_out]
    if device.gpu is not None:
        # Inlining a stage twice defines its variables twice, which a schedule doesn't accept.
        pipeline[:0] = [tirx.transform.ConvertSSA(), s_tir.transform.DefaultGPUSchedule()]
        if not takes_from_the_pool(mod) and not signature.ranges:
            planned = [step.info.name for step in pipeline].index("StaticPlanBlockMemory")
            pipeline.insert(planned + 1, _as_cuda_graphs)
    mod = with_vector_maths(mod) if device.vector_maths else mod
    with reporting_schedule_errors("TVM can't compile the network"):
        with device.target:
            mod = tvm.transform.Sequential(pipeline)(mod)
        with our_compiler(device.target):
            module = relax.build(mod, device.target, relax_pipeline=None).mod
        relax._ffi_api.VMCodeGen(builder := relax.ExecBuilder(), mod)
        return Compiled(module, builder, device)
