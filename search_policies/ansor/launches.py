"""A GPU's kernels as a statement of TVM 0.19. Each launch calls one function in CUDA's C++."""

from collections.abc import Mapping, Sequence

from tvm import te, tir
from tvm.tir.ir_builder import IRBuilder

from harl.kernels.gpu.launches import Kernel, Launches
from harl.kernels.gpu.source import source_of


def launching(launches: Launches, buffers: Sequence[tir.Buffer]) -> tir.Stmt:
    """Ansor's programs have no symbolic size."""
    builder = IRBuilder()
    data = {x.name: each.data for x, each in zip(launches.arguments, buffers, strict=True)}
    for memory, size in launches.scratch.items():
        data[memory.name] = _allocated(builder, size.value, memory.storage_dtype, "global")
    for kernel in (each for each in launches.kernels if each.blocks.value > 0):
        steps = builder.for_range(0, 1 if kernel.steps is None else kernel.steps.value, "step")
        with steps as step:
            _launch(builder, kernel, data, step)
    return builder.get()


def _launch(builder: IRBuilder, kernel: Kernel, data: Mapping[str, tir.Var], step: tir.Var) -> None:
    """This TVM can't tell nvcc how many blocks are to be `resident`."""
    source, block, thread = source_of(kernel), *map(te.thread_axis, ("blockIdx.x", "threadIdx.x"))
    builder.scope_attr(block, "thread_extent", kernel.blocks.value)
    builder.scope_attr(thread, "thread_extent", kernel.threads)
    shared = _allocated(builder, max(sum(kernel.shared.values()), 1), "uint8", "shared.dyn")
    guard = source.name.upper()  # Two kernels of one module may be the same.
    text = f"#ifndef {guard}\n#define {guard}\n{source.text}#endif\n"
    builder.scope_attr(block, "pragma_import_c", text)
    pointers = [*(data[each] for each in source.buffers), shared]
    builder.emit(tir.call_extern("int32", source.name, *pointers, block.var, thread.var, step))


def _allocated(builder: IRBuilder, size: int, dtype: str, scope: str) -> tir.Var:
    name = f"harl_{scope.partition('.')[0]}"
    return builder.allocate(dtype, size, name, scope=scope).asobject().data
