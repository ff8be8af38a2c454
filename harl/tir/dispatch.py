"""The variants of one program as one function, which picks among them by its arguments' sizes."""

import itertools
import math
from collections.abc import Sequence

import tvm
from tvm import s_tir, tirx

from harl.sizes import symbolic
from harl.sizes.ranges import Ranges, text_of
from harl.tir.blocks import find
from harl.tir.variables import CELL_KEY, Variables, expression

ERROR_KIND = "ValueError"


def dispatching(variants: Sequence[tirx.PrimFunc], ranges: Ranges) -> tirx.PrimFunc:
    """Their cells are a grid, in the order of `cells_of`. The last ones reach the ranges' ends."""
    first, variables = variants[0], Variables.of(variants[0]).by_name
    kind, message = tvm.ir.StringImm(ERROR_KIND), f"This kernel takes only {text_of(ranges)}."
    tests = [
        tirx.all(variables[name] >= low, variables[name] <= high)
        for name, (low, high) in ranges.items()
    ]
    check = tirx.AssertStmt(tirx.all(*tests), kind, [tvm.ir.StringImm(message)])
    is_open = Variables.of(variants[-1]).largest != {n: high for n, (_, high) in ranges.items()}
    body = tirx.SeqStmt([check, _chosen(variants, list(ranges), ranges if is_open else {})])
    root = s_tir.SBlock([], [], [], "root", body)
    func = first.with_body(s_tir.SBlockRealize([], True, root)).without_attr(CELL_KEY)
    return tirx.transform.ConvertSSA()(tvm.IRModule({"main": func}))["main"]


def _chosen(variants: Sequence[tirx.PrimFunc], names: Sequence[str], ranges: Ranges) -> tirx.Stmt:
    if not names:
        (variant,) = variants
        root, guards = _without_axes(variant).body.block, _guards(variant, ranges) if ranges else []
        steps = [*guards, *map(tirx.AllocBuffer, root.alloc_buffers), root.body]
        return tirx.SeqStmt(steps) if len(steps) > 1 else root.body
    var = Variables.of(variants[0]).by_name[names[0]]
    parts = itertools.groupby(variants, lambda each: Variables.of(each).cell[names[0]][1])
    *earlier, (_, body) = [(end, _chosen(list(part), names[1:], ranges)) for end, part in parts]
    for end, branch in reversed(earlier):
        body = tirx.IfThenElse(var <= end, branch, body)
    return body


def _without_axes(variant: tirx.PrimFunc) -> tirx.PrimFunc:
    """Unscheduled variants share their blocks' variables, which may be defined only once."""
    if len(find(variant.body, s_tir.SBlock)) == 1:
        return variant
    steps = s_tir.transform.LowerInitBlock(), s_tir.transform.ConvertBlocksToOpaque()
    return tvm.transform.Sequential(steps)(tvm.IRModule({"main": variant}))["main"]


def _guards(variant: tirx.PrimFunc, ranges: Ranges) -> list[tirx.Stmt]:
    """Past the sizes that it is tuned for, a buffer may outgrow its indices of 32 bits."""
    variables, root = Variables.of(variant), variant.body.block
    symbols = {name: symbolic.symbol(name, *ends) for name, ends in ranges.items()}
    wide = {name: var.astype("int64") for name, var in variables.by_name.items()}
    buffers = [*variant.params, *root.alloc_buffers]
    buffers += [each.buffer for each in find(root.body, tirx.AllocBuffer)]
    counts = [math.prod(variables.value(extent, symbols) for extent in b.shape) for b in buffers]
    text = tvm.ir.StringImm("A tensor is too large for this kernel's indices.")
    return [
        tirx.AssertStmt(
            expression(count, wide, "int64") < tirx.const(symbolic.UNBOUNDED // 2, "int64"),
            tvm.ir.StringImm(ERROR_KIND),
            [text],
        )
        for count in dict.fromkeys(counts)
        if symbolic.varies(count) and symbolic.highest(count) >= symbolic.UNBOUNDED // 2
    ]
