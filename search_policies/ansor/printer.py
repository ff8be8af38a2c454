"""A loop nest as a schedule of TVM 0.19, where a declaration holds the statements after it.

The nest is the body of an extern operation. As after `cache_write`, its stage names another
operation as its origin. So the schedule takes the DAG's own tensors, which Relay insists on.
"""

from collections.abc import Sequence

from tvm import ir, te, tir
from tvm.runtime import Object, _ffi_node_api
from tvm.target.codegen import llvm_version_major

from harl.kernels.gpu.launches import Launches
from harl.kernels.nest import Nest
from harl.search_policies.ansor.launches import launching
from harl.tir.operations import Node
from harl.tir.statements import Printer


def scheduled(nest: Nest | Launches, tensors: Sequence[te.Tensor]) -> te.Schedule:
    """It computes those of the `tensors` that are no placeholders."""
    buffers = {(x.op, x.value_index): tir.decl_buffer(x.shape, x.dtype, x.name) for x in tensors}
    *others, last = dict.fromkeys(op for op, _ in buffers if not isinstance(op, te.PlaceholderOp))

    def extern(origin: Object, inputs: Sequence[tuple[Object, int]], body: Node) -> Object:
        outputs = enumerate(map(origin.output, range(origin.num_outputs)))
        written = [
            buffers.get((origin, n)) or tir.decl_buffer(x.shape, x.dtype) for n, x in outputs
        ]
        read = [externs.get(op, op).output(n) for op, n in inputs], [buffers[x] for x in inputs]
        return te._ffi_api.ExternOp(origin.name, "", None, *read, written, body)

    # The last operation writes the outputs of the others too, which it gets as inputs.
    externs = dict[Object, Object]()
    externs |= {each: extern(each, [], tir.Evaluate(0)) for each in others}
    given = list(buffers.values())
    body = _Printer().body(nest, given, {}) if isinstance(nest, Nest) else launching(nest, given)
    externs[last] = extern(last, [each for each in buffers if each[0] != last], body)
    schedule, origins = te.create_schedule([*externs.values()]), {v: k for k, v in externs.items()}
    stages = [_changed("Stage", x, origin_op=origins.get(x.op, x.op)) for x in schedule.stages]
    by_origin = {each.origin_op: each for each in stages}
    return _changed("Schedule", schedule, outputs=[*externs], stages=stages, stage_map=by_origin)


def _changed(kind: str, node: Object, **fields: object) -> Object:
    name_of = _ffi_node_api.NodeListAttrNames(node)
    names = map(name_of, range(name_of(-1)))
    return ir.make_node(kind, **{x: _ffi_node_api.NodeGetAttr(node, x) for x in names} | fields)


class _Printer(Printer):
    """A declaration is a function from the rest of its sequence to a statement."""

    tir, boolean = tir, "uint1"

    def intrinsic(self, dtype: str, name: str, *operands: Node) -> Node:
        count = tir.const(len(operands), "uint32")
        return tir.call_llvm_intrin(dtype, f"llvm.{name}", count, *operands)

    def sequence(self, lines: Sequence[Node]) -> Node:
        rest: list[Node] = []
        for line in reversed(lines):
            if isinstance(line, tir.Stmt):
                rest.append(line)
            else:
                rest = [line(_joined(rest[::-1]))]
        return _joined(rest[::-1])

    def view(self, name: str, dtype: str, size: Node, data: Node, lines: list[Node]) -> Node:
        if isinstance(data, tir.Call):
            call, data = data, _pointer(name, dtype)
            lines.append(lambda body: tir.LetStmt(data, call, body))
        return tir.decl_buffer([size], dtype, name, data)

    def allocation(self, dtype: str, size: Node, lines: list[Node]) -> Node:
        data = _pointer("memory", dtype)
        lines.append(lambda body: tir.Allocate(data, dtype, [size], tir.const(True), body))
        return data

    def masked_load(self, dtype: str, buffer: Node, index: Node, mask: Node) -> Node:
        """TVM has predicates only from 0.17 on, and can't lower a schedule that holds one."""
        place, zero = _place(buffer, index), tir.const(0, buffer.dtype)
        return self.intrinsic(dtype, "masked.load", *place, mask, tir.Broadcast(zero, index.lanes))

    def masked_store(self, buffer: Node, value: Node, index: Node, mask: Node) -> Node:
        return tir.Evaluate(
            self.intrinsic("void", "masked.store", value, *_place(buffer, index), mask)
        )


def _place(buffer: Node, index: Node) -> list[Node]:
    """A vector's address. Up to version 21, LLVM takes its alignment too."""
    address = tir.address_of(tir.BufferLoad(buffer, [index]))
    return [address, tir.const(1, "int32")][: 1 + (llvm_version_major() < 22)]


def _pointer(name: str, dtype: str) -> tir.Var:
    return tir.Var(name, ir.PointerType(ir.PrimType(dtype), "global"))


def _joined(statements: Sequence[Node]) -> Node:
    if len(statements) > 1:
        return tir.SeqStmt(statements)
    return statements[0] if statements else tir.Evaluate(0)
