"""TIR for a GPU: launches, barriers, and calls of our CUDA functions."""

import math
from collections.abc import Iterator

from tvm import tirx
from tvm.backend.cuda.op import cuda_func_call

from harl.search_policies.sketches.code import Code, Expr, Index, Indices, ceil, is_one, uneven
from harl.search_policies.sketches.gpu.instructions import Function

BLOCK_THREADS = 256
"""Of an element-wise kernel."""


class GpuCode(Code):
    scope = "local"

    def launch(self, blocks: Index, threads: int, resident: int = 1) -> Iterator[tuple[Expr, Expr]]:
        """A block's number and a thread's. nvcc unrolls the loops: TVM would take far longer."""
        axes = tirx.Var("block", "int32"), tirx.Var("thread", "int32")
        self._open.append([])
        yield axes
        body = tirx.AttrStmt(0, "pragma_unroll_explicit", tirx.const(0), self.body())
        # With no least count of blocks, nvcc at times spills to make room for one more.
        body = tirx.AttrStmt(0, "tirx.launch_bounds_min_blocks_per_sm", tirx.const(resident), body)
        for var, count, tag in ((axes[1], threads, "threadIdx.x"), (axes[0], blocks, "blockIdx.x")):
            axis = tirx.IterVar(None, tirx.Var(tag, "int32"), tirx.IterVar.ThreadIndex, tag)
            start, extent = tirx.const(0), tirx.convert(count)
            body = tirx.For(var, start, extent, tirx.ForKind.THREAD_BINDING, body, axis)
        # In place of no block, TVM would launch one.
        self._open[-1].append(
            body if isinstance(blocks, int) else tirx.IfThenElse(blocks > 0, body, None)
        )

    def elements(self, extents: Indices) -> Iterator[list[Index]]:
        """A kernel with a thread for each place of a grid."""
        count = math.prod(extents)
        for block, thread in self.launch(ceil(count, BLOCK_THREADS), BLOCK_THREADS):
            number = self.opaque(block * BLOCK_THREADS + thread)
            with self.only_if([number < count] * uneven(count, BLOCK_THREADS)):
                yield self.split(number, extents)

    def rolled(self, extent: Index) -> Iterator[Index]:
        """nvcc would unroll a short loop, and then spill."""
        return self.loop(extent, annotations={"disable_unroll": True})

    def split(self, number: Index, extents: Indices) -> list[Index]:
        """The first index may pass its extent. Unsigned divisions take the fewest instructions."""
        found: list[Index] = []
        for extent in reversed(extents[1:]):
            if is_one(extent):
                digit: Index = 0
            elif isinstance(number, int) and isinstance(extent, int):
                number, digit = divmod(number, extent)
            else:
                whole = tirx.Cast("uint32", tirx.convert(self.opaque(number)))
                size = tirx.convert(self.opaque(extent)).astype("uint32")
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
