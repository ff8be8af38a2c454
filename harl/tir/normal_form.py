"""A PrimFunc in the form that the sketches, ours and TVM's, take for granted.

It has a root block, blocks with names of their own that declare what they access, and loops that
count from zero in steps of one. A function that has this form already is left as it is.
"""

import itertools

import tvm
import tvm_ffi
from tvm import s_tir, tirx

from harl.core.errors import HarlError
from harl.tir.blocks import changed, conjuncts, find, identity, substituted
from harl.tir.ragged import with_plain_loops
from harl.tir.seals import Expr

ROOT = "root"


def normalised(func: tirx.PrimFunc) -> tirx.PrimFunc:
    _require_dense(func)
    body = _with_root(func.body)
    body = tvm_ffi.structural_map(body, (tirx.For, _counted_from_zero))
    nests = body.block.body.seq if isinstance(body.block.body, tirx.SeqStmt) else [body.block.body]
    statements = tirx.stmt_seq(*map(with_plain_loops, nests))
    body = s_tir.SBlockRealize([], True, changed(body.block, body=statements))
    taken, loops = {ROOT}, {identity(loop.loop_var): loop for loop in find(body, tirx.For)}
    for realize in find(body, s_tir.SBlockRealize):  # A callback's error would lose its type.
        _always_started(_axes_from_zero(realize), loops)

    def inner(realize: s_tir.SBlockRealize) -> s_tir.SBlockRealize:
        given = str(realize.block.name_hint)
        names = (f"{given}_{number}" if number else given for number in itertools.count())
        taken.add(name := next(each for each in names if each not in taken))
        return _declared(_always_started(_axes_from_zero(realize), loops), name)

    statements = tvm_ffi.structural_map(body.block.body, (s_tir.SBlockRealize, inner))
    root = changed(body.block, name_hint=ROOT, body=statements)
    normal = func.with_body(s_tir.SBlockRealize([], True, root))
    return (
        func
        if tvm_ffi.structural_equal(normal, func) and _names(normal) == _names(func)
        else normal
    )


def _require_dense(func: tirx.PrimFunc) -> None:
    for param in func.params:
        if not isinstance(param.ty, tirx.BufferType):
            raise HarlError(
                f"The parameter {param.name} is not a buffer. Fix its value first, with "
                "func.specialize(...), or pass it as a buffer of one element."
            )
        pitch, dense = tirx.const(1), True
        for stride, extent in reversed(list(zip(param.strides, param.shape, strict=False))):
            dense &= isinstance(stride, tirx.Var) or tvm.sym.Analyzer().can_prove_equal(
                stride, pitch
            )
            pitch = pitch * extent
        faults = {
            "strides that leave gaps or reorder it": not dense,
            "an elem_offset": getattr(param.elem_offset, "value", 0) != 0,
            f"the scope {param.scope()}": str(param.scope()) != "global",
            f"the vector type {param.dtype}": param.dtype.lanes != 1,
        }
        if fault := next((text for text, found in faults.items() if found), None):
            raise HarlError(
                f"The parameter {param.name} has {fault}. Declare it as a dense buffer of scalars "
                "in global memory, and index the part that the function needs."
            )


def _with_root(body: tirx.Stmt) -> s_tir.SBlockRealize:
    """The one block of `topi.cumsum`, say, holds the work itself, and can't serve as the root."""
    blocks = find(body, s_tir.SBlock)
    if isinstance(body, s_tir.SBlockRealize) and isinstance(body.predicate, tirx.IntImm):
        top = body.block
        if not top.iter_vars and top.init is None and (top.name_hint == ROOT or blocks[1:]):
            return body
    if not blocks:
        raise no_blocks()
    return s_tir.SBlockRealize([], True, s_tir.SBlock([], [], [], ROOT, body))


def no_blocks() -> HarlError:
    return HarlError(
        "The function has no blocks to schedule. Put its loops' bodies in "
        "`with T.sblock(...)`, and tune it before it is lowered."
    )


def _counted_from_zero(loop: tirx.For) -> tirx.For:
    step = 1 if loop.step is None else getattr(loop.step, "value", loop.step)
    if _is_zero(loop.min) and isinstance(step, int) and step == 1:
        return loop
    body = substituted(loop.body, [loop.loop_var], [loop.loop_var * step + loop.min])
    extent, zero = (loop.extent + step - 1) // step, loop.extent * 0
    return tirx.For(
        loop.loop_var, zero, extent, loop.kind, body, loop.thread_binding, loop.annotations
    )


def _axes_from_zero(realize: s_tir.SBlockRealize) -> s_tir.SBlockRealize:
    block, axes, values = realize.block, list(realize.block.iter_vars), list(realize.iter_values)
    for number, axis in enumerate(axes):
        if isinstance(start := axis.dom.min, tirx.IntImm) and start.value:
            domain = tvm.ir.Range.from_min_extent(start * 0, axis.dom.extent)
            axes[number] = tirx.IterVar(domain, axis.var, axis.iter_type)
            values[number] = tvm.sym.Analyzer().simplify(values[number] - start)
            moved = substituted(changed(block, iter_vars=[]), [axis.var], [axis.var + start])
            block = changed(moved, iter_vars=axes)
    return s_tir.SBlockRealize(values, realize.predicate, block)


def _always_started(
    realize: s_tir.SBlockRealize, loops: dict[int, tirx.For]
) -> s_tir.SBlockRealize:
    """TVM runs a block's `init` with its first step, and never if that step is left out."""
    block, analyzer = realize.block, tvm.sym.Analyzer()
    bound = list(zip(block.iter_vars, realize.iter_values, strict=True))
    steps = [value for axis, value in bound if axis.iter_type == axis.CommReduce]
    reduced = {identity(var) for var in find(steps, tirx.Var)} & loops.keys()
    if block.init is None or not reduced:
        return realize
    for loop in loops.values():
        analyzer.bind(loop.loop_var, tvm.ir.Range(loop.extent), True)

    def first(x: Expr) -> Expr:
        return tvm_ffi.structural_map(
            x, (tirx.Var, lambda v: v * 0 if identity(v) in reduced else v)
        )

    starts = (analyzer.simplify(first(step)) for step in steps)
    is_reached = not any(isinstance(each, tirx.IntImm) and each.value for each in starts)
    tests = conjuncts(realize.predicate)
    varying = (x for x in tests if reduced & set(map(identity, find(x, tirx.Var))))
    if is_reached and all(analyzer.can_prove(first(each)) for each in varying):
        return realize
    axes, store = {identity(value): axis.var for axis, value in bound}, block.body
    used = set(map(identity, find(realize.predicate, tirx.Var))) & loops.keys()
    if not is_reached or not isinstance(store, tirx.BufferStore) or used - axes.keys():
        raise HarlError(
            f"{block.name_hint} may skip the first step of its reduction, and TVM would then skip "
            "its T.init(). Give the start a block of its own."
        )
    test = tvm_ffi.structural_map(realize.predicate, (tirx.Var, lambda v: axes.get(identity(v), v)))
    value = tirx.if_then_else(test, store.value, store.buffer[tuple(store.indices)])
    block = changed(block, body=tirx.BufferStore(store.buffer, value, store.indices))
    return s_tir.SBlockRealize(realize.iter_values, True, block)


def _declared(realize: s_tir.SBlockRealize, name: str) -> s_tir.SBlockRealize:
    """TVM's rules would move or drop a stage whose reader doesn't declare it, as in `te.extern`."""
    block = realize.block
    parts = [realize.predicate, block.body, *filter(None, [block.init])]
    own = [each for inner in find(block, s_tir.SBlock) for each in inner.alloc_buffers]
    own += [each.buffer for inner in find(block, s_tir.SBlock) for each in inner.match_buffers]
    own += [each.buffer for each in find(parts, (tirx.AllocBuffer, tirx.DeclBuffer))]

    def lacking(buffers: list[tirx.Buffer], regions: list[Expr]) -> list[Expr]:
        known = {*map(identity, own), *(identity(region.source) for region in regions)}
        return [
            tirx.BufferRegion(each, [tvm.ir.Range(size) for size in each.shape])
            for each in {identity(b): b for b in buffers if identity(b) not in known}.values()
        ]

    writes = [*block.writes]
    writes += lacking([store.buffer for store in find(parts, tirx.BufferStore)], writes)
    loaded = [load.source for load in find(parts, tvm.ir.TensorLoad)]
    reads = [*block.reads, *lacking(loaded, [*block.reads, *writes])]
    block = changed(block, name_hint=name, reads=reads, writes=writes)
    return s_tir.SBlockRealize(realize.iter_values, realize.predicate, block)


def _names(func: tirx.PrimFunc) -> list[str]:
    return [str(block.name_hint) for block in find(func.body, s_tir.SBlock)]


def _is_zero(x: Expr) -> bool:
    return isinstance(x, tirx.IntImm) and x.value == 0
