"""Several layers of a model as one program."""

import torch
from torch import Tensor
from torch.nn import functional
from tvm import te, tirx, topi

from benchmarks.programs.program import Expr, Program, Size, dense, mapped, placeholders, summed

EPSILON = 1e-5


def rms_rope(size: Size = int) -> Program:
    """An RMS norm of each head, and then the rotary embedding."""
    tokens = size(512)
    inputs = x, gain, cos, sin = placeholders((tokens, 16, 128), (128,), *[(tokens, 128)] * 2)
    squares = summed((tokens, 16), [128], lambda t, h, k: x[t, h, k] * x[t, h, k])
    scale = mapped(lambda total: te.rsqrt(total / 128 + EPSILON), squares)
    normed = te.compute(x.shape, lambda t, h, d: x[t, h, d] * scale[t, h] * gain[d], "normed")

    def rotated(t: Expr, h: Expr, d: Expr) -> Expr:
        other = tirx.if_then_else(d < 64, -normed[t, h, d + 64], normed[t, h, d - 64])
        return normed[t, h, d] * cos[t, d] + other * sin[t, d]

    def function(x: Tensor, gain: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        y = functional.rms_norm(x, (128,), gain, EPSILON)
        return y * cos[:, None] + torch.cat([-y[..., 64:], y[..., :64]], -1) * sin[:, None]

    return dense([*inputs, te.compute(x.shape, rotated, "rotated")], function)


def conv_norm_pool(size: Size = int) -> Program:
    """A convolution, a group norm, SiLU and a maximum over windows of 2 by 2."""
    inputs = x, weight, gain, bias = placeholders(
        (8, 16, 34, 34), (64, 16, 3, 3), (64,), (64,), size=size
    )
    convolved = topi.nn.conv2d_nchw(x, weight, 1, 0, 1)
    normed = topi.nn.group_norm(convolved, gain, bias, 8, 1, [2, 3], EPSILON)
    active = mapped(lambda y: y * te.sigmoid(y), normed)
    output = topi.nn.pool2d(active, (2, 2), (2, 2), (1, 1), (0, 0, 0, 0), "max")

    def function(x: Tensor, weight: Tensor, gain: Tensor, bias: Tensor) -> Tensor:
        y = functional.group_norm(functional.conv2d(x, weight), 8, gain, bias, EPSILON)
        return functional.max_pool2d(functional.silu(y), 2)

    return dense([*inputs, output], function)


PROGRAMS = {each.__name__: each for each in (rms_rope, conv_norm_pool)}
