"""Ansor's layout rewrite, which permutes a layout-free weight into the order of a state's loops."""

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

import tvm
from tvm import auto_scheduler, te, tir
from tvm.auto_scheduler import _ffi_api
from tvm.auto_scheduler.loop_state import StateObject

from harl.core.errors import HarlError

PACKED_AHEAD = auto_scheduler.LayoutRewriteOption.REWRITE_FOR_PRE_TRANSFORMED
FREE_KEY = "layout_free_placeholders"


class Permutation(NamedTuple):
    """A kernel takes the argument of this `number` as `array.reshape(split).transpose(order)`."""

    number: int
    split: tuple[int, ...]
    order: tuple[int, ...]


def rewritten(
    dag: auto_scheduler.ComputeDAG, state: StateObject
) -> auto_scheduler.ComputeDAG | None:
    """None where TVM's rewrite fails: it can't parse an axis with a digit in its name, as `dense`
    has. None also for a `batch_matmul`. Relay can't rebuild that for a batch of one, and mostly
    would permute an operand that is no constant, at each call, in a kernel that nobody tunes.
    """
    if any(op.tag == "batch_matmul" for op in dag.ops):
        return None
    try:
        return _ffi_api.ComputeDAGRewriteLayoutFromState(dag, state)
    except tvm.TVMError:
        return None


def in_panels(dag: auto_scheduler.ComputeDAG, width: int) -> auto_scheduler.ComputeDAG | None:
    """With its weights as `[n // width, terms..., n % width]`. None if they can't lie so."""
    found = [op for op in dag.ops if FREE_KEY in getattr(op, "attrs", {})]
    if not width or len(found) != 1 or len((op := found[0]).attrs[FREE_KEY]) != 1:
        return None
    own, others = set[tir.Var](), set[tir.Var]()

    def note(node: tir.PrimExpr) -> None:
        if isinstance(node, tir.ProducerLoad):
            used = own if node.producer.op.same_as(op.attrs[FREE_KEY][0].op) else others
            used.update(x for i in node.indices for x in tir.analysis.undefined_vars(i))

    tir.stmt_functor.post_order_visit(op.body[0], note)
    columns = [n for n, each in enumerate(op.axis) if each.var in own - others]
    if not columns or int(op.axis[columns[-1]].dom.extent) % width:
        return None
    state, column = dag.get_init_state(), columns[-1]
    iterators = list(state[op].iters)
    panel, lane = state.split(op, iterators.pop(column), [width])
    iterators.insert(len(op.axis) - 1, panel)
    state.reorder(op, [*iterators, lane])
    return rewritten(dag, state.state_object)


def permutations_of(
    task: auto_scheduler.SearchTask, args: Sequence[te.Tensor]
) -> tuple[Permutation, ...]:
    """Of a kernel that was built for these `args`."""
    if task.layout_rewrite_option != PACKED_AHEAD:
        return ()
    found, names = [], [each.op.name for each in args]
    for stage in te.create_schedule([each.op for each in args]).stages:
        if "new_placeholder_layout" in (attrs := stage.op.attrs or {}):
            texts = [attrs[f"{kind}_placeholder_layout"] for kind in ("ori", "new")]
            old, new = map(_axes, texts)
            if any(math.prod(n for n, x in new if x == name) != size for size, name in old):
                raise HarlError(f"TVM's layout rewrite turns {texts[0]} into {texts[1]}")
            places = [n for _, name in old for n, (_, x) in enumerate(new) if x == name]
            order = tuple(map(places.index, range(len(new))))
            number = names.index(attrs[FREE_KEY][-1].op.name)
            found.append(Permutation(number, tuple(new[n][0] for n in places), order))
    return tuple(found)


def _axes(layout: str) -> list[tuple[int, str]]:
    """Of a layout such as `4ff3ry3rx64rc16ff`."""
    return [(int(size), name) for size, name in re.findall(r"(\d+)(\D+)", str(layout))]
