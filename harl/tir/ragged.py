"""Reductions whose extent is loaded, as in a sparse row, or depends on another axis.

TVM runs a block's `init` with its first step, so an empty row would keep what its memory held. Its
schedule rules also take extents for constants. So such a reduction becomes the body of a block that
has only the spatial axes: a store of the start, and then plain loops.
"""

from tvm import s_tir, tirx
from tvm.ir import Range, TensorLoad

from harl.tir.blocks import find, identity, substituted, uses


def with_plain_loops(nest: tirx.Stmt) -> tirx.Stmt:
    """For a statement of the root block. Any other than such a reduction is left as it is."""
    if all(isinstance(each.extent, tirx.IntImm) for each in find(nest, tirx.For)):
        return nest
    loops, blocks, reduced, body = list[tirx.For](), list[s_tir.SBlock](), set[int](), nest
    while isinstance(body, tirx.For | s_tir.SBlockRealize):
        if isinstance(body, tirx.For):
            loops.append(body)
            body = body.body
            continue
        block, values = body.block, list(body.iter_values)
        if (
            block.alloc_buffers
            or block.match_buffers
            or not isinstance(body.predicate, tirx.IntImm)
        ):
            return nest
        for axis, value in zip(block.iter_vars, values, strict=True):
            reduced.update(
                map(identity, find(value, tirx.Var) * (axis.iter_type == axis.CommReduce))
            )
        opened = s_tir.SBlock([], [], [], block.name_hint, block.body, block.init)
        blocks.append(substituted(opened, [axis.var for axis in block.iter_vars], values))
        body = blocks[-1].body
    starts = [each.init for each in blocks if each.init is not None]
    spatial = [each for each in loops if identity(each.loop_var) not in reduced]
    steps = [each for each in loops if identity(each.loop_var) in reduced]
    every = [each.loop_var for each in loops]
    ragged = {
        identity(x.loop_var) for x in loops if find(x.extent, TensorLoad) or uses(x.extent, every)
    }
    is_plain = (
        len(starts) == 1
        and not find(body, s_tir.SBlock)
        and not uses(starts, [each.loop_var for each in steps])
    )
    if not (is_plain and ragged and ragged <= reduced):
        return nest

    # TVM nests the loop over a sparse row's blocks inside those over a block, so it strides.
    inside = [each.loop_var for each in steps]
    steps.sort(key=lambda x: identity(x.loop_var) not in ragged or uses(x.extent, inside))
    for loop in reversed(steps):
        body = tirx.For(loop.loop_var, loop.min, loop.extent, tirx.ForKind.SERIAL, body)
    outer = [each.loop_var for each in spatial]
    inner = [tirx.Var(f"v_{each.name}", each.ty) for each in outer]
    axes = [
        tirx.IterVar(Range(each.extent), v, tirx.IterVar.DataPar)
        for each, v in zip(spatial, inner, strict=True)
    ]
    body = substituted(tirx.SeqStmt([*starts, body]), outer, inner)
    nest = s_tir.SBlockRealize(outer, True, s_tir.SBlock(axes, [], [], blocks[-1].name_hint, body))
    for loop in reversed(spatial):
        nest = tirx.For(loop.loop_var, loop.min, loop.extent, tirx.ForKind.SERIAL, nest)
    return nest
