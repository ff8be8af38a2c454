"""A GPU kernel's scratch memory, as arguments that the network plans for.

TVM would take it from a pool at each call. A CUDA graph would go on using those addresses after the
pool has freed them, and calls on two streams would share them.
"""

import tvm
from tvm import s_tir, tirx

from harl.tir.blocks import find


def with_scratch_as_outputs(func: tirx.PrimFunc) -> tirx.PrimFunc:
    if not isinstance(func.body, s_tir.SBlockRealize):
        return func
    root = func.body.block
    scratch = [each for each in root.alloc_buffers if _is_global(each)]
    kept = [each for each in root.alloc_buffers if not _is_global(each)]
    parts = root.iter_vars, root.reads, root.writes, root.name_hint, root.body, root.init
    root = s_tir.SBlock(*parts, kept, root.match_buffers, root.annotations)
    body = s_tir.SBlockRealize([], True, root)
    return tirx.PrimFunc([*func.params, *scratch], body, attrs=func.attrs) if scratch else func


def takes_from_the_pool(mod: tvm.IRModule) -> bool:
    """As one of TVM's own kernels may, such as its sort."""
    bodies = [each.body for each in mod.functions.values() if isinstance(each, tirx.PrimFunc)]
    buffers = [each.buffer for body in bodies for each in find(body, tirx.AllocBuffer)]
    buffers += [
        b for body in bodies for each in find(body, s_tir.SBlock) for b in each.alloc_buffers
    ]
    return any(map(_is_global, buffers))


def _is_global(buffer: tirx.Buffer) -> bool:
    return str(buffer.scope()) in ("global", "")
