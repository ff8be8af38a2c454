"""A loop nest as a function of TVM 0.19, where a declaration holds the statements after it."""

from collections.abc import Sequence

from tvm import ir, tir

from harl.kernels.nest import Nest
from harl.tir.operations import Node
from harl.tir.statements import Printer


def printed(nest: Nest, func: tir.PrimFunc) -> tir.PrimFunc:
    """`func` with the nest for its body."""
    buffers, sizes = [func.buffer_map[param] for param in func.params], {}

    def note(node: Node) -> None:
        if isinstance(node, tir.Var):
            sizes[node.name] = node

    for extent in (extent for buffer in buffers for extent in buffer.shape):
        tir.stmt_functor.post_order_visit(extent, note)
    return func.with_body(_Printer().body(nest, buffers, sizes)).with_attr("tir.noalias", True)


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
        return tir.BufferLoad(buffer, [index], mask)

    def masked_store(self, buffer: Node, value: Node, index: Node, mask: Node) -> Node:
        return tir.BufferStore(buffer, value, [index], mask)


def _pointer(name: str, dtype: str) -> tir.Var:
    return tir.Var(name, ir.PointerType(ir.PrimType(dtype), "global"))


def _joined(statements: Sequence[Node]) -> Node:
    if len(statements) > 1:
        return tir.SeqStmt(statements)
    return statements[0] if statements else tir.Evaluate(0)
