"""Stages that read their own or each other's earlier elements, as one stage with a scan axis."""

from collections.abc import Mapping, Sequence

from harl.kernels.expr import TRUE, Buffer, Expr, index, select, substituted, transformed
from harl.kernels.program import Stage, UnsupportedError, guarded, loads_in
from harl.tir.reader.writes import boundaries, restricted


def scanned(cycle: Sequence[Stage], carried: set[Buffer]) -> list[Stage]:
    """The scan of the buffers that are `carried` from step to step, and then the other stages.

    Within a step, every stage is inlined into those that read it.
    """
    states = [each for each in cycle if carried.intersection(each.outputs)]
    outputs, axes = tuple(b for each in states for b in each.outputs), states[0].axes
    if len({each.shape for each in outputs}) > 1:
        raise UnsupportedError(f"the scan of {states[0].name} has states of different shapes")
    for number, along in enumerate(axes):
        values = _inlined(cycle, states, number)
        loads = [each for each in loads_in(values) if each.value in outputs]
        if loads and all((each.args[1 + number] < along) is TRUE for each in loads):
            break
    else:
        raise UnsupportedError(
            f"{states[0].name} reads its own elements, and not only earlier ones along one axis"
        )
    for order in reversed(boundaries(values, along)):
        starts = restricted(values, along, 0, order - 1)
        if not any(each.value in outputs for each in loads_in(starts)):
            pairs = zip(starts, restricted(values, along, order, along.high), strict=True)
            values = guarded([select(along < order, *each) for each in pairs])
            break
    return [Stage(outputs, axes, tuple(values), along), *(s for s in cycle if s not in states)]


def _inlined(cycle: Sequence[Stage], states: Sequence[Stage], dimension: int) -> list[Expr]:
    """The states' values at the first one's axes, if this dimension is the one of the steps."""
    done: dict[Buffer, tuple[Stage, Expr]] = {}
    for stage in cycle:
        values = _expanded(stage, done, states, dimension)
        done |= {each: (stage, value) for each, value in zip(stage.outputs, values, strict=True)}
    axes = [index(0) if each.extent is index(1) else each for each in states[0].axes]
    return guarded([_at(*done[each], axes) for stage in states for each in stage.outputs])


def _expanded(
    stage: Stage, done: Mapping[Buffer, tuple[Stage, Expr]], states: Sequence[Stage], dimension: int
) -> list[Expr]:
    def expanded(x: Expr) -> Expr:
        if x.op != "load" or x.value not in done:
            return x
        is_state = done[x.value][0] in states
        is_current = x.args[1 + dimension] in stage.axes if is_state else True
        return _at(*done[x.value], x.args[1:]) if is_current else x

    return transformed(stage.values, expanded)


def _at(stage: Stage, value: Expr, indices: Sequence[Expr]) -> Expr:
    return substituted([value], dict(zip(stage.axes, indices, strict=True)))[0]
