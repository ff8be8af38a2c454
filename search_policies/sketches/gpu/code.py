"""A GPU's TIR, top to bottom. `for i in code.loop(n):` runs its body once, to write the loop's."""

import contextlib
import math
from collections.abc import Iterator, Sequence

import tvm
from tvm import s_tir, tirx
from tvm.backend.cuda.op import cuda_func_call

from harl.search_policies.sketches.gpu.instructions import Function
from harl.tir.indices import Expr, Index, Indices, ceil, is_one, uneven

BLOCK_THREADS = 256
"""Of an element-wise kernel."""


class GpuCode:
    def __init__(self) -> None:
        self._open: list[list[tirx.Stmt]] = [[]]

    def body(self) -> tirx.Stmt:
        statements = self._open.pop() or [tirx.Evaluate(0)]
        # TVM would let a buffer overwrite the one that it is made from, if that had no later use.
        views = [each for each in statements if isinstance(each, tirx.DeclBuffer)]
        statements += [tirx.Evaluate(view.data) for view in views]
        return tirx.SeqStmt(statements) if len(statements) > 1 else statements[0]

    def module(self, func: tirx.PrimFunc, scratch: Sequence[tirx.Buffer] = ()) -> tvm.IRModule:
        root = s_tir.SBlock([], [], [], "root", self.body(), None, list(scratch))
        return tvm.IRModule({"main": func.with_body(s_tir.SBlockRealize([], True, root))})

    def loop(
        self,
        extent: Index,
        kind: int = tirx.ForKind.SERIAL,
        annotations: dict[str, bool] | None = None,
    ) -> Iterator[Index]:
        if isinstance(extent, int) and extent <= 1:
            yield from range(extent)
            return
        var = tirx.Var("i", "int32")
        self._open.append([])
        yield var
        body = self.body()
        self._open[-1].append(
            tirx.For(var, tirx.const(0), _expr(extent), kind, body, None, annotations)
        )

    def unrolled(self, extent: int) -> Iterator[Index]:
        return self.loop(extent, tirx.ForKind.UNROLLED)

    @contextlib.contextmanager
    def only_if(self, conditions: Sequence[Expr]) -> Iterator[None]:
        self._open.append([])
        yield
        body = self.body()
        self._open[-1].append(
            tirx.IfThenElse(tirx.all(*conditions), body, None) if conditions else body
        )

    def allocate(self, buffer: tirx.Buffer) -> tirx.Buffer:
        """As a view of other memory, or TVM would shrink it by indices that it can't follow."""
        memory = tirx.decl_buffer(buffer.shape, buffer.dtype, "memory", scope=buffer.scope())
        self._open[-1] += [tirx.AllocBuffer(memory), tirx.DeclBuffer(buffer, data=memory.data)]
        return buffer

    def buffer(self, name: str, shape: Indices, dtype: str, scope: str = "local") -> tirx.Buffer:
        return self.allocate(tirx.decl_buffer(shape, dtype, name, scope=scope))

    def store(self, buffer: tirx.Buffer, index: Sequence[Index], value: Index) -> None:
        self._open[-1].append(tirx.BufferStore(buffer, _expr(value), list(map(_expr, index))))

    def bind(self, value: Expr) -> Expr:
        self._open[-1].append(tirx.Bind(var := tirx.Var("x", value.ty), value))
        return var

    def opaque(self, value: Index) -> Index:
        """TVM's simplifier is slow on nested divisions, and wrong on some. This hides one."""
        if isinstance(value, int | tirx.Var):
            return value
        cell = tirx.decl_buffer([1], "int32", "index", scope="local")
        self._open[-1].append(tirx.AllocBuffer(cell))
        self.store(cell, [0], value)
        return self.bind(cell[0])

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


def _expr(value: Index) -> Expr:
    return tirx.const(value) if isinstance(value, int) else value
