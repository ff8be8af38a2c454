"""A loop nest as a function of TVM 0.27."""

import functools
from collections.abc import Sequence

import tvm
from tvm import s_tir, tirx

from harl.kernels.nest import Nest
from harl.tir.operations import Node
from harl.tir.statements import Printer
from harl.tir.variables import variables_in

PRINTED_KEY = "harl.printed"
"""The root block's annotation, which says that the function has only what this module writes."""


def printed(nest: Nest, func: tirx.PrimFunc) -> tvm.IRModule:
    """`func` with the nest for its body, under a root block."""
    sizes = {str(var.name): var for var in variables_in(func)}
    body = _Printer().body(nest, func.params, sizes)
    root = s_tir.SBlock([], [], [], "root", body, annotations={PRINTED_KEY: True})
    func = func.with_body(s_tir.SBlockRealize([], True, root))
    return tvm.IRModule({"main": func.with_attr("tirx.noalias", True)})


def is_printed(func: tirx.PrimFunc) -> bool:
    return PRINTED_KEY in getattr(getattr(func.body, "block", None), "annotations", {})


class _Printer(Printer):
    tir = tirx

    def intrinsic(self, dtype: str, name: str, *operands: Node) -> Node:
        return tvm.ir.Call("tirx.call_llvm_intrin", [_number_of(name), *operands], ret_ty=dtype)

    def sequence(self, lines: Sequence[Node]) -> Node:
        return tirx.SeqStmt(lines) if len(lines) > 1 else lines[0] if lines else tirx.Evaluate(0)

    def view(self, name: str, dtype: str, size: Node, data: Node, lines: list[Node]) -> Node:
        buffer = tirx.decl_buffer([size], dtype, name, layout=None)
        lines.append(tirx.DeclBuffer(buffer, data=data))
        return buffer

    def allocation(self, dtype: str, size: Node, lines: list[Node]) -> Node:
        buffer = tirx.decl_buffer([size], dtype, "memory", layout=None)
        lines.append(tirx.AllocBuffer(buffer))
        return buffer.data

    def masked_load(self, dtype: str, buffer: Node, index: Node, mask: Node) -> Node:
        return tirx.op.masked_load(dtype, buffer, index, mask)

    def masked_store(self, buffer: Node, value: Node, index: Node, mask: Node) -> Node:
        return tirx.Evaluate(tirx.op.masked_store(buffer, value, index, mask))


@functools.cache
def _number_of(intrinsic: str) -> tirx.IntImm:
    return tirx.IntImm("uint32", tvm.target.codegen.llvm_lookup_intrinsic_id(f"llvm.{intrinsic}"))
