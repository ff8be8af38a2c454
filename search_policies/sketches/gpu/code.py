"""TIR for a GPU: launches, barriers, and calls of our CUDA functions."""

import math
from collections.abc import Iterator, Sequence

from tvm import tirx
from tvm.backend.cuda.op import cuda_func_call

from harl.search_policies.sketches.code import Code, Expr, Index
from harl.search_policies.sketches.gpu.instructions import Function

BLOCK_THREADS = 256
"""Of an element-wise kernel."""


class GpuCode(Code):
    scope = "local"

    def launch(self, blocks: int, threads: int, resident: int = 1) -> Iterator[tuple[Expr, Expr]]:
        """A block's number and a thread's. nvcc unrolls the loops: TVM would take far longer."""
        axes = tirx.Var("block", "int32"), tirx.Var("thread", "int32")
        self._open.append([])
        yield axes
        body = tirx.AttrStmt(0, "pragma_unroll_explicit", tirx.const(0), self.body())
        # With no least count of blocks, nvcc at times spills to make room for one more.
        body = tirx.AttrStmt(0, "tirx.launch_bounds_min_blocks_per_sm", tirx.const(resident), body)
        for var, count, tag in ((axes[1], threads, "threadIdx.x"), (axes[0], blocks, "blockIdx.x")):
            axis = tirx.IterVar(None, tirx.Var(tag, "int32"), tirx.IterVar.ThreadIndex, tag)
            start, extent = tirx.const(0), tirx.const(count)
            body = tirx.For(var, start, extent, tirx.ForKind.THREAD_BINDING, body, axis)
        self._open[-1].append(body)

    def elements(self, extents: Sequence[int]) -> Iterator[list[Index]]:
        """A kernel with a thread for each place of a grid."""
        count = math.prod(extents)
        for block, thread in self.launch(math.ceil(count / BLOCK_THREADS), BLOCK_THREADS):
            number = self.opaque(block * BLOCK_THREADS + thread)
            with self.only_if([number < count] * bool(count % BLOCK_THREADS)):
                yield self.split(number, extents)

    def rolled(self, extent: int) -> Iterator[Index]:
        """nvcc would unroll a short loop, and then spill."""
        return self.loop(extent, annotations={"disable_unroll": True})

    def split(self, number: Index, extents: Sequence[int]) -> list[Index]:
        """The first index may pass its extent. Unsigned divisions take the fewest instructions."""
        found: list[Index] = []
        for extent in reversed(extents[1:]):
            if isinstance(number, int) or extent == 1:
                number, digit = divmod(number, extent) if extent > 1 else (number, 0)
            else:
                whole, size = tirx.Cast("uint32", self.opaque(number)), tirx.const(extent, "uint32")
                number, digit = (
                    self.opaque(divide(whole, size).astype("int32"))
                    for divide in (tirx.truncdiv, tirx.truncmod)
                )
            found.insert(0, digit)
        return [number, *found][: len(extents)]

    def shared(self, size: int) -> tirx.Buffer:
        """So many bytes. A kernel has one such buffer."""
        return self.buffer("shared", [size], "uint8", "shared.dyn")

    def barrier(self) -> None:
        self._open[-1].append(
            tirx.Evaluate(tirx.call_intrin("int32", "tirx.tvm_storage_sync", "shared"))
        )

    def call(self, function: Function, *arguments: "Expr | int | bool") -> None:
        call = cuda_func_call(function.name, *arguments, source_code=function.source)
        self._open[-1].append(tirx.Evaluate(call))


def address(buffer: tirx.Buffer, *index: Index) -> Expr:
    return tirx.address_of(buffer[index])
