"""Scans, scatters and sorts as plain loops.

On a CPU, the generator reads those that are stages. The rest are opaque to it, as all are on a GPU,
and their independent rows go to the threads.
"""

from collections.abc import Callable, Sequence
from typing import Literal, TypeAlias

import tvm
from tvm import te, tirx

from harl.core.dtypes import HALVES, computed_as
from harl.graph.kernels import scalars
from harl.graph.kernels.extents import Extents
from harl.graph.kernels.scalars import Expr, Scope
from harl.graph.ops.primitives import Argsort, Scan, Scatter
from harl.graph.ops.tensor import Tensor, placeholder
from harl.graph.passes.fusion import Kernel
from harl.graph.settings import GRAPH
from harl.sizes.symbolic import highest
from harl.tir.seals import type_of

Count: TypeAlias = "Expr | int"
Body = Callable[[Expr], tirx.Stmt]
ERROR_KIND = "IndexError"
IN_PLACE_KEY = "harl.in_place"
"""Of a kernel that may be given its first argument as its result. It then writes only updates."""
_DIFFER = """
define i64 @harl_differ(ptr %a, ptr %b) alwaysinline {
  %test = icmp ne ptr %a, %b
  %number = zext i1 %test to i64
  ret i64 %number
}
"""
"""TIR can't compare two addresses."""


def scratch_of(t: Tensor) -> list[Tensor]:
    """What its kernel writes beside `t`."""
    return [placeholder("scratch", t.shape, t.dtype)] if isinstance(t.op, Argsort) else []


def is_stage(t: Tensor) -> bool:
    """Whether the generator can read its loops: it combines elements by an associative function."""
    return isinstance(t.op, Scan | Scatter) and t.op.function is not None and t.dtype not in HALVES


def stage(t: Tensor, operands: Sequence[te.Tensor], extents: Extents) -> te.Tensor:
    def loops(inputs: Sequence[tirx.Buffer], outputs: Sequence[tirx.Buffer]) -> tirx.Stmt:
        return _body(t, _Lines(t, extents, threads=None), [*inputs, *outputs])

    name = type(t.op).__name__.lower()
    result: te.Tensor = te.extern(extents.of(t.shape), list(operands), loops, name, t.dtype)
    return result


def serial(kernel: Kernel, extents: Extents, *, on_gpu: bool) -> tirx.PrimFunc:
    t, scratch = kernel.result, scratch_of(kernel.result)
    buffers = {
        each: tirx.decl_buffer(list(map(extents, each.shape)), each.dtype, "buffer")
        for each in (*kernel.parameters, t, *scratch, *extents.carriers)
    }
    lines = _Lines(t, extents, threads="gpu" if on_gpu else "cpu")
    body = _body(t, lines, [buffers[each] for each in (*t.operands, t, *scratch)])
    func = _function(list(buffers.values()), body)
    if on_gpu:
        return scalars.for_gpu(func)
    return func.with_attr(IN_PLACE_KEY, True) if t.op == Scatter(None) else func


def _body(t: Tensor, lines: "_Lines", buffers: Sequence[tirx.Buffer]) -> tirx.Stmt:
    if isinstance(t.op, Scan):
        return _scan(lines, t.op.function, *buffers)
    if isinstance(t.op, Scatter):
        return _scatter(lines, t.op.function, *buffers)
    return _argsort(lines, (highest(t.shape[1]) - 1).bit_length(), *buffers)


def assertions(messages: Sequence[str]) -> tirx.PrimFunc:
    """It runs on the host, and raises the message of the first flag that is set."""
    flags = tirx.decl_buffer((len(messages),), "int32", "flags")
    kind = tvm.ir.StringImm(ERROR_KIND)
    tests = [
        tirx.AssertStmt(tirx.EQ(flags[number], tirx.const(0)), kind, [tvm.ir.StringImm(message)])
        for number, message in enumerate(messages)
    ]
    return _function([flags], _in_turn(*tests)).with_attr("tirx.is_host_func", True)


def _function(buffers: Sequence[tirx.Buffer], body: tirx.Stmt) -> tirx.PrimFunc:
    attributes = {"tirx.is_scheduled": True, "tirx.noalias": True, "s_tir": True}
    return tirx.PrimFunc(buffers, body).with_attr(attributes)


def _in_turn(*statements: tirx.Stmt) -> tirx.Stmt:
    return tirx.SeqStmt(statements) if len(statements) > 1 else statements[0]


def _wide(count: Count) -> Expr:
    return tirx.const(count, "int64") if isinstance(count, int) else count


def _is_one(extent: Expr) -> bool:
    return isinstance(extent, tirx.IntImm) and extent.value == 1


def _loop(extent: Count, body: Body, kind: int = tirx.ForKind.SERIAL, axis: str = "") -> tirx.Stmt:
    i, start, size = tirx.Var("i", "int64"), tirx.const(0, "int64"), _wide(extent)
    thread = tirx.IterVar(None, tirx.Var(axis, "int64"), tirx.IterVar.ThreadIndex, axis)
    return tirx.For(i, start, size, kind, body(i), thread if axis else None)


class _Lines:
    """Runs a kernel's independent lines: those along its middle axis."""

    def __init__(self, t: Tensor, extents: Extents, threads: Literal["cpu", "gpu"] | None) -> None:
        self._shape, self.threads = [*map(extents.index, t.shape), 1], threads

    def each(
        self, phases: Sequence[tuple[Count, Callable[[Expr, Expr, Expr], tirx.Stmt]]]
    ) -> tirx.Stmt:
        """A phase is a count of steps, and a step's statement at `[outer, step, inner]`."""
        outer, length, inner = self._shape[:3]

        def on_cpu(p: Expr) -> tirx.Stmt:
            def phase(steps: Count, step: Callable[..., tirx.Stmt]) -> tirx.Stmt:
                return _loop(steps, lambda n: _loop(inner, lambda q: step(p, n, q)))

            return _in_turn(*(phase(*each) for each in phases))

        def on_gpu(line: Expr) -> tirx.Stmt:
            def phase(steps: Count, step: Callable[..., tirx.Stmt]) -> tirx.Stmt:
                return _loop(steps, lambda n: step(line // inner, n, line % inner))

            body = _in_turn(*(phase(*each) for each in phases))
            return tirx.IfThenElse(line < outer * inner, body, None)

        if self.threads is None:
            return _loop(outer, on_cpu)
        if self.threads == "cpu":
            large = _wide(outer * length * inner) >= GRAPH.parallel_from
            sides = (_loop(outer, on_cpu, k) for k in (tirx.ForKind.PARALLEL, tirx.ForKind.SERIAL))
            return tirx.IfThenElse(tirx.all(_wide(outer) > 1, large), *sides)
        bound = tirx.ForKind.THREAD_BINDING
        return _loop(
            (outer * inner + GRAPH.block_threads - 1) // GRAPH.block_threads,
            lambda b: _loop(
                GRAPH.block_threads,
                lambda t: on_gpu(b * GRAPH.block_threads + t),
                bound,
                "threadIdx.x",
            ),
            bound,
            "blockIdx.x",
        )


def _combined(function: str, a: Expr, b: Expr) -> Expr:
    scope, dtype = Scope(), type_of(a)
    value = scalars.applied(function, [scalars.loaded(a), scalars.loaded(b)], scope)
    assert type_of(value) == computed_as(dtype)
    return scalars.stored(scope.closed(value), dtype)


def _scan(lines: _Lines, function: str, x: tirx.Buffer, result: tirx.Buffer) -> tirx.Stmt:
    def first(p: Expr, n: Expr, q: Expr) -> tirx.Stmt:
        return tirx.BufferStore(result, x[p, n, q], [p, n, q])

    def later(p: Expr, n: Expr, q: Expr) -> tirx.Stmt:
        value = _combined(function, result[p, n, q], x[p, n + 1, q])
        return tirx.BufferStore(result, value, [p, n + 1, q])

    return lines.each([(tirx.min(x.shape[1], 1), first), (x.shape[1] - 1, later)])


def _scatter(lines: _Lines, function: str | None, *buffers: tirx.Buffer) -> tirx.Stmt:
    x, index, updates, result = buffers

    def copy(p: Expr, n: Expr, q: Expr) -> tirx.Stmt:
        return tirx.BufferStore(result, x[p, n, q], [p, n, q])

    def update(p: Expr, n: Expr, q: Expr) -> tirx.Stmt:
        at = index[0 if _is_one(index.shape[0]) else p, n, 0 if _is_one(index.shape[2]) else q]
        value = updates[p, n, q]
        value = value if function is None else _combined(function, result[p, at, q], value)
        store = tirx.BufferStore(result, value, [p, at, q])
        return tirx.IfThenElse(tirx.all(at >= 0, at < x.shape[1]), store, None)

    copied = x.shape[1]
    if in_place := lines.threads == "cpu" and function is None:
        copied = copied.astype("int64") * tirx.call_extern(
            "int64", "harl_differ", x.data, result.data
        )
    body = lines.each([(copied, copy), (updates.shape[1], update)])
    return tirx.AttrStmt(0, "pragma_import_llvm", _DIFFER, body) if in_place else body


def _argsort(lines: _Lines, levels: int, keys: tirx.Buffer, *orders: tirx.Buffer) -> tirx.Stmt:
    """Merges runs of doubling length, from one order to the other and last into the first.

    The place that a step writes first holds how many of its left run the merge has used.
    """
    size = keys.shape[1]

    def start(p: Expr, n: Expr, _: Expr) -> tirx.Stmt:
        return tirx.BufferStore(orders[levels % 2], n, [p, n])

    def merge(level: int) -> Callable[[Expr, Expr, Expr], tirx.Stmt]:
        source, target, run = (
            orders[(levels - level) % 2],
            orders[(levels - level - 1) % 2],
            _wide(2**level),
        )

        def step(p: Expr, n: Expr, _: Expr) -> tirx.Stmt:
            used, left_wins = tirx.Var("used", "int64"), tirx.Var("left_wins", "bool")
            first, none = n // (2 * run) * (2 * run), tirx.const(0, "int64")
            left, right = first + used, n + run - used
            a, b = (source[p, tirx.min(at, size - 1)] for at in (left, right))
            spent = right >= tirx.min(first + 2 * run, size)
            return _in_turn(
                tirx.Bind(used, tirx.if_then_else(n > first, target[p, n], none)),
                tirx.Bind(
                    left_wins, tirx.all(used < run, tirx.any(spent, keys[p, a] <= keys[p, b]))
                ),
                tirx.BufferStore(target, tirx.Select(left_wins, a, b), [p, n]),
                tirx.IfThenElse(
                    n + 1 < size,
                    tirx.BufferStore(target, used + left_wins.astype("int64"), [p, n + 1]),
                    None,
                ),
            )

        return step

    return lines.each([(size, start), *((size, merge(level)) for level in range(levels))])
