"""A kernel that is safe on any argument. TVM's own checks cover only shapes, strides and types.

Left alone, it crashes on data that is not aligned, on an index outside its table and on a zero
divisor, and gives wrong numbers where an output overlaps another argument.
"""

import itertools
import math
from collections.abc import Iterator, Sequence

import tvm
import tvm_ffi
from tvm import s_tir, tirx

from harl.core.dtypes import is_integer
from harl.tir.blocks import (
    DIVISIONS,
    blocks_of,
    changed,
    conjuncts,
    find,
    identity,
    size_of,
    substituted,
    uses,
)
from harl.tir.dispatch import ERROR_KIND
from harl.tir.hazards import Arithmetic, branches_of
from harl.tir.seals import Expr, sealed, type_of

_GPU_ALIGNMENT = 32
"""In bytes: that of a tensor core's fragments, which is more than any vector's."""
_UNION_VALUE = 15
"""TVM's `kTVMFFIAnyUnionValue`."""
_LARGEST_TEST = 1000
"""In expression nodes, once the stages that it reads are inlined."""
_Loop = tuple[tirx.Var, Expr, Expr]
"""A variable, its first value, and its extent."""


def with_entry_checks(kernel: tvm.IRModule, program: tvm.IRModule, *, on_gpu: bool) -> tvm.IRModule:
    """`kernel` is a schedule of the `program`. A GPU's data can't be read before the launch."""
    func, given = kernel["main"], program["main"]
    written = {identity(store.buffer) for store in find(given.body, tirx.BufferStore)}
    checks = list(_address_checks(given.params, written, on_gpu=on_gpu))
    root = func.body.block
    if (early := [] if on_gpu else _early_checks(program)) is None:
        root = _with_late_checks(root, Arithmetic.of(func))
    else:
        checks += early

    # The kernel may have parameters and sizes of its own.
    params = list(map(_at_any_address, func.params))
    new: dict[int, Expr] = {}
    for theirs, ours, param in zip(given.params, func.params, params, strict=True):
        new |= {identity(theirs): param, identity(ours): param}
        sizes = zip(theirs.shape, ours.shape, strict=True)
        new |= {identity(a): b for a, b in sizes if isinstance(a, tirx.Var)}
    for match in (each for block in find(root, s_tir.SBlock) for each in block.match_buffers):
        new |= {} if on_gpu else {identity(match.buffer): _at_any_address(match.buffer)}
    body = s_tir.SBlockRealize([], True, changed(root, body=tirx.SeqStmt([*checks, root.body])))
    body = tvm_ffi.structural_map(body, (tirx.Var, lambda var: new.get(identity(var), var)))
    return tvm.IRModule({"main": tirx.PrimFunc(params, body, func.ret_type, func.attrs)})


def has_late_checks(program: tvm.IRModule) -> bool:
    """Whether an index or a divisor is known only once the kernel has begun."""
    return _early_checks(program) is None


def _at_any_address(buffer: tirx.Buffer) -> tirx.Buffer:
    """On aligned data, a CPU's unaligned loads and stores are as fast as the others."""
    return tirx.decl_buffer(
        buffer.shape,
        buffer.dtype,
        str(buffer.name),
        strides=buffer.strides,
        elem_offset=buffer.elem_offset,
        scope=buffer.scope(),
        data_alignment=buffer.dtype.itemsize,
        offset_factor=buffer.offset_factor,
        layout=buffer.ty.layout,
    )


def _address_checks(
    buffers: Sequence[tirx.Buffer], written: set[int], *, on_gpu: bool
) -> Iterator[tirx.Stmt]:
    """TVM's passes fail on a pointer that is reinterpreted, so each passes through a union."""
    union = tirx.tvm_stack_alloca("tvm_ffi_any", len(buffers))
    yield tirx.Bind(cells := tirx.Var("addresses", union.ty), union)
    spans = []
    for number, each in enumerate(buffers):
        yield tirx.Evaluate(tirx.tvm_struct_set(cells, number, _UNION_VALUE, each.data))
        address = tirx.tvm_struct_get(cells, number, _UNION_VALUE, "int64")
        yield tirx.Bind(start := tirx.Var("start", "int64"), address)
        size = math.prod((n.astype("int64") for n in each.shape), start=each.dtype.itemsize)
        spans.append((each, start, start + size))
        if on_gpu:
            text = f"{each.name} is not aligned to {_GPU_ALIGNMENT} bytes. Give a copy of it."
            yield _assertion(tirx.EQ(start % _GPU_ALIGNMENT, tirx.const(0, "int64")), text)
    for (a, a_start, a_end), (b, b_start, b_end) in itertools.combinations(spans, 2):
        if written & {identity(a), identity(b)}:
            text = f"{a.name} and {b.name} overlap. Give each its own memory."
            yield _assertion(tirx.Or(a_end <= b_start, b_end <= a_start), text)


def _assertion(condition: Expr, text: str) -> tirx.Stmt:
    return tirx.AssertStmt(condition, tvm.ir.StringImm(ERROR_KIND), [tvm.ir.StringImm(text)])


def _early_checks(program: tvm.IRModule) -> list[tirx.Stmt] | None:
    """None unless each index and divisor follows from the inputs by element-wise steps alone."""
    func, checks = program["main"], list[tirx.Stmt]()
    stages = dict[int, tuple[Sequence[Expr], Expr]]()
    if not (count := len(_faults(func.body, arithmetic := Arithmetic.of(func)))):
        return []
    written = {identity(store.buffer) for store in find(func.body, tirx.BufferStore)}

    def inlined(load: Expr) -> Expr:
        if (stage := stages.get(identity(load.source))) is None:
            return load
        return substituted(stage[1], stage[0], load.indices)

    for block in blocks_of(program):
        store, predicate = block.node.body, block.realizes[-1].predicate
        is_whole = isinstance(predicate, tirx.IntImm) and len(block.realizes) == 2
        if not is_whole:
            continue
        outer = [(loop.loop_var, loop.min, loop.extent) for loop in block.loops]
        outer += [(axis.var, axis.dom.min, axis.dom.extent) for axis in block.axes]
        for part, loops in _parts(store, outer):
            for fault, text in _faults(part, arithmetic):
                test = _nowhere(loops, fault, text)
                test = tvm_ffi.structural_map(test, (tvm.ir.TensorLoad, inlined))
                loaded = {identity(x.source) for x in find(test, tvm.ir.TensorLoad)}
                if not written & loaded and not find(test, tirx.Let):
                    checks += test
                    count -= 1
        if not isinstance(store, tirx.BufferStore):
            continue
        value = tvm_ffi.structural_map(store.value, (tvm.ir.TensorLoad, inlined))
        axes = [axis.var for axis in block.axes]
        maps = sorted(map(identity, axes)) == sorted(map(identity, store.indices))
        if maps and identity(store.buffer) not in stages and size_of(value) <= _LARGEST_TEST:
            stages[identity(store.buffer)] = store.indices, value
    return None if count else checks


def _parts(node: tirx.Stmt, loops: list[_Loop]) -> Iterator[tuple[object, list[_Loop]]]:
    """A block's stores and its loops' ranges, each with the loops around it."""
    if isinstance(node, tirx.For):
        yield [node.min, node.extent], loops
        yield from _parts(node.body, [*loops, (node.loop_var, node.min, node.extent)])
    elif isinstance(node, tirx.BufferStore):
        yield node, loops
    elif isinstance(node, tirx.SeqStmt) and not find(node, (tirx.Bind, tirx.AllocBuffer)):
        for each in node.seq:
            yield from _parts(each, loops)


def _with_late_checks(root: s_tir.SBlock, arithmetic: Arithmetic) -> s_tir.SBlock:
    """Before each statement. TVM can't vectorise a loop that has one."""

    def checked(statement: tirx.Stmt) -> tirx.Stmt:
        head = [statement.min, statement.extent] if isinstance(statement, tirx.For) else statement
        faults = _faults(getattr(statement, "condition", head), arithmetic)
        checks = [_assertion(tirx.Not(x), text) for x, text in faults if not find(x, tirx.Let)]
        return tirx.SeqStmt([*checks, statement]) if checks else statement

    def serial(loop: tirx.For) -> tirx.For:
        if loop.kind != tirx.ForKind.VECTORIZED or not find(loop, tirx.AssertStmt):
            return loop
        return tirx.For(loop.loop_var, loop.min, loop.extent, tirx.ForKind.SERIAL, loop.body)

    kinds = tirx.BufferStore, tirx.Bind, tirx.IfThenElse, tirx.While
    return tvm_ffi.structural_map(
        root, [(kinds, checked), (tirx.For, lambda x: checked(serial(x)))]
    )


def _faults(
    root: object, arithmetic: Arithmetic, reached: Expr | None = None, tested: Sequence[Expr] = ()
) -> list[tuple[Expr, str]]:
    """Conditions under which evaluating it would crash, each safe to test after those before.

    An index is safe if an `if` round the store has `tested` both of its ends.
    """
    found: list[tuple[Expr, str]] = []

    def guarded(test: Expr) -> Expr:
        return test if reached is None else tirx.if_then_else(reached, test, tirx.const(False))

    def is_tested(index: Expr, size: Expr) -> bool:
        simple = tvm.sym.Analyzer().simplify
        ends = index >= 0, index < size
        return all(
            any(tvm_ffi.structural_equal(simple(a), simple(b)) for b in tested) for a in ends
        )

    def visit(x: Expr) -> tvm_ffi.WalkResult | None:
        if isinstance(x, tirx.IfThenElse) and isinstance(x.then_case, tirx.BufferStore):
            found.extend(_faults([x.condition, x.else_case], arithmetic, reached))
            found.extend(_faults(x.then_case, arithmetic, reached, conjuncts(x.condition)))
        elif choice := branches_of(x):
            found.extend(_faults(choice[0], arithmetic, reached))
            for test, value in zip((choice[0], tirx.Not(choice[0])), choice[1:], strict=True):
                found.extend(_faults(value, arithmetic, guarded(test)))
        elif isinstance(x, tirx.BufferStore):
            found.extend(
                _faults([x.value, x.buffer[tuple(x.indices)]], arithmetic, reached, tested)
            )
        elif isinstance(x, tvm.ir.TensorLoad):
            found.extend(_faults(x.indices, arithmetic, reached))
            for index, size in zip(x.indices, x.source.shape, strict=True):
                low, high = arithmetic.bounds(index)
                is_inside = low >= 0 and high < getattr(size, "value", 0)
                if arithmetic.is_loaded(index) and not (is_inside or is_tested(index, size)):
                    wide = sealed(index.astype("int64"), always=True)
                    text = f"An index into {x.source.name} is outside of it."
                    found.append((guarded(tirx.Or(wide < 0, wide >= size)), text))
        elif (
            isinstance(x, DIVISIONS)
            and is_integer(dtype := type_of(x))
            and arithmetic.is_loaded(x.b)
        ):
            found.extend(_faults([x.a, x.b], arithmetic, reached))
            found.append((guarded(tirx.EQ(x.b, tirx.const(0, dtype))), "A divisor is zero."))
            if dtype.startswith("int"):
                ends = tirx.EQ(x.a, tirx.min_value(dtype)), tirx.EQ(x.b, tirx.const(-1, dtype))
                found.append((guarded(tirx.And(*ends)), f"A quotient overflows {dtype}."))
        elif not isinstance(x, tvm.ir.TensorRegion):
            return None
        return tvm_ffi.WalkResult.SKIP

    kinds = tvm.ir.Expr, tirx.BufferStore, tirx.IfThenElse
    tvm_ffi.structural_walk(root, (kinds, visit), order="pre")
    return found


def _nowhere(loops: Sequence[_Loop], fault: Expr, text: str) -> list[tirx.Stmt]:
    """In only the loops that it depends on, or that may be empty. LLVM vectorises them."""
    flag = tirx.decl_buffer([1], "int32", "faults", scope="local")
    body = tirx.BufferStore(flag, tirx.bitwise_or(flag[0], fault.astype("int32")), [0])
    for var, low, extent in reversed(loops):
        is_loaded = bool(find(extent, tvm.ir.TensorLoad))
        if is_loaded or uses(body, [var]) or uses(extent, [each[0] for each in loops]):
            step = tirx.Var("i", var.ty)
            body = tirx.For(
                step, low, extent, tirx.ForKind.SERIAL, substituted(body, [var], [step])
            )
        if is_loaded:  # The first row that is too long ends the test.
            body = tirx.SeqStmt([body, _assertion(tirx.EQ(flag[0], tirx.const(0)), text)])
    start = tirx.AllocBuffer(flag), tirx.BufferStore(flag, tirx.const(0), [0])
    return [*start, body, _assertion(tirx.EQ(flag[0], tirx.const(0)), text)]
