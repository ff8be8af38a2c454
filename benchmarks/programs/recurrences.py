"""Scans along the first axis."""

from collections.abc import Callable

import torch
from torch import Tensor
from tvm import te, topi

from benchmarks.programs.program import Expr, Program, Size, dense, placeholders, shape_of

SHAPE = (256, 1024)


def _scan(start: te.Tensor, order: int, step: Callable[[te.Tensor, Expr, Expr], Expr]) -> te.Tensor:
    """Its first rows are those of `start`. `step` gives a later element from the state."""
    state = te.placeholder(start.shape, name="state")
    first = te.compute((order, start.shape[1]), lambda t, j: start[t, j], "first")
    return te.scan(first, te.compute(start.shape, lambda t, j: step(state, t, j), "step"), state)


def cumulative_sum(size: Size = int) -> Program:
    (x,) = placeholders((1024, 2048), size=size)
    return dense([x, topi.cumsum(x, 0)], lambda x: x.cumsum(0))


def gated_scan(size: Size = int) -> Program:
    gates, x = placeholders(SHAPE, SHAPE, size=size)
    output = _scan(x, 1, lambda h, t, j: gates[t, j] * h[t - 1, j] + x[t, j])

    def function(gates: Tensor, x: Tensor) -> Tensor:
        states = [x[0]]
        for t in range(1, len(x)):
            states.append(gates[t] * states[-1] + x[t])
        return torch.stack(states)

    return Program(
        [gates, x, output], function, [torch.rand(shape_of(x)), torch.randn(shape_of(x))]
    )


def iir(size: Size = int) -> Program:
    """Of the second order."""
    (x,) = placeholders(SHAPE, size=size)
    output = _scan(x, 2, lambda y, t, j: x[t, j] + y[t - 1, j] * 1.2 - y[t - 2, j] * 0.5)

    def function(x: Tensor) -> Tensor:
        states = [x[0], x[1]]
        for t in range(2, len(x)):
            states.append(x[t] + states[-1] * 1.2 - states[-2] * 0.5)
        return torch.stack(states)

    return dense([x, output], function)


PROGRAMS = {each.__name__: each for each in (cumulative_sum, gated_scan, iir)}
