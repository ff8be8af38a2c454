"""If, Loop and Scan. Loops are unrolled, and both sides of a branch on data are computed."""

from collections.abc import Sequence

import numpy as np

from harl.graph.importers.onnx.registry import (
    ONNX,
    Call,
    NotConstantError,
    Optional,
    Subgraph,
    number,
)
from harl.graph.ops import indexing, recurrent
from harl.graph.ops.checks import only_if
from harl.graph.ops.tensor import Tensor, UnsupportedError, constant, where
from harl.graph.settings import GRAPH

Sizes = Sequence[int] | None


def _either(condition: Tensor, then: Sequence[Tensor], otherwise: Sequence[Tensor]) -> list[Tensor]:
    if [each.shape for each in then] != [each.shape for each in otherwise]:
        raise NotConstantError(condition)
    return [where(condition, *pair) for pair in zip(then, otherwise, strict=True)]


@ONNX.add("If")
def _if(condition: Tensor, *, then_branch: Subgraph, else_branch: Subgraph) -> list[Tensor]:
    condition = condition.reshape(())
    if condition.value is not None:
        return (then_branch if condition.value else else_branch)([])
    with only_if(condition):
        then = then_branch([])
    with only_if(~condition):
        return _either(condition, then, else_branch([]))


@ONNX.add("Loop")
def _loop(count: Optional, condition: Optional, *first: Tensor, body: Subgraph) -> list[Tensor]:
    """Once the condition depends on data, a step changes the state only while that holds."""
    most = GRAPH.most_steps + 1 if count is None else number(count)
    live, state, scans = (
        constant(True) if condition is None else condition.reshape(()),
        list(first),
        [],
    )
    for step in range(most):
        if live.value is not None and not live.value:
            break
        if step == GRAPH.most_steps or (live.value is None and most > GRAPH.most_steps):
            raise UnsupportedError(f"has no count of at most {GRAPH.most_steps} steps")
        with only_if(live):
            goes_on, *results = body([constant(np.array(step)), constant(True), *state])
        new, scanned = results[: len(state)], results[len(state) :]
        if live.value is None and scanned:
            raise NotConstantError(live)
        state = _either(live, new, state) if live.value is None else new
        live = live if condition is None else live & goes_on.reshape(())
        scans.append(scanned)
    if not scans:
        with only_if(constant(False)):
            scanned = body([constant(0), constant(True), *state])[1 + len(state) :]
        return [*state, *(each.unsqueeze(0).slice(0, 0, 0) for each in scanned)]
    return [*state, *(indexing.stack(each, 0) for each in zip(*scans, strict=True))]


@ONNX.add("Scan")
def _scan(
    *operands: Tensor,
    body: Subgraph,
    num_scan_inputs: int,
    scan_input_axes: Sizes,
    scan_input_directions: Sizes,
    scan_output_axes: Sizes,
    scan_output_directions: Sizes,
    call: Call,
) -> list[Tensor]:
    if call.opset < 9:
        raise UnsupportedError("is implemented from opset 9 on")
    state, zeros = list(operands[:-num_scan_inputs]), [0] * (len(operands) + len(call.used))
    ways = operands[-num_scan_inputs:], scan_input_axes or zeros, scan_input_directions or zeros
    sequences = [
        x.move(axis, 0).slice(0, None, None, -1 if back else 1)
        for x, axis, back in zip(*ways, strict=False)
    ]
    if not 0 < (steps := sequences[0].shape[0]) <= GRAPH.most_steps:
        raise UnsupportedError(f"has {steps} steps, and not from 1 to {GRAPH.most_steps}")
    scans: list[list[Tensor]] = []
    for step in range(steps):
        results = body([*state, *(recurrent.step_of(each, step) for each in sequences)])
        state, scans = results[: len(state)], [*scans, results[len(state) :]]
    outputs = zip(*scans, strict=True), scan_output_axes or zeros, scan_output_directions or zeros
    stacked = (
        indexing.stack(parts[:: -1 if back else 1], 0).move(0, axis)
        for parts, axis, back in zip(*outputs, strict=False)
    )
    return [*state, *stacked]
