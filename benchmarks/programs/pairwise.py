"""Reductions over pairs of points."""

import torch
from torch import Tensor
from torch.nn import functional
from tvm import te, topi

from benchmarks.programs.program import Expr, Program, Size, dense, placeholders, shape_of, summed


def _squared_distances(a: te.Tensor, b: te.Tensor) -> te.Tensor:
    def term(i: Expr, j: Expr, k: Expr) -> Expr:
        return (a[i, k] - b[j, k]) * (a[i, k] - b[j, k])

    return summed((shape_of(a)[0], shape_of(b)[0]), shape_of(a)[1:], term)


def distances(size: Size = int) -> Program:
    """Manhattan's."""
    a, b = placeholders((512, 128), (768, 128), size=size)
    output = summed((size(512), size(768)), [size(128)], lambda i, j, k: te.abs(a[i, k] - b[j, k]))
    return dense([a, b, output], lambda x, y: torch.cdist(x, y, 1))


def kernel_sum(size: Size = int) -> Program:
    a, b, weights = placeholders((2048, 3), (2048, 3), (2048,), size=size)
    squares = _squared_distances(a, b)
    output = summed(
        (size(2048),), [size(2048)], lambda i, j: te.exp(squares[i, j] * -0.5) * weights[j]
    )
    return dense([a, b, weights, output], lambda x, y, w: (torch.cdist(x, y) ** 2 / -2).exp() @ w)


def nearest_centroid(size: Size = int) -> Program:
    """Its points lie near their centroids, so that no rounding decides between two."""
    a, b = placeholders((8192, 16), (256, 16), size=size)
    centroids = torch.randn(shape_of(b))
    points = centroids[torch.randint(size(256), (size(8192),))] + torch.randn(shape_of(a)) / 20
    definition = [a, b, topi.argmin(_squared_distances(a, b), 1)]
    return Program(definition, lambda x, y: torch.cdist(x, y).argmin(1), [points, centroids])


def correlation(size: Size = int) -> Program:
    """Optical flow's volume, for displacements of up to 4 pixels."""
    a, b = placeholders((64, 48, 64), (64, 48, 64), size=size)
    wide, (depth, height, width) = topi.nn.pad(b, (0, 4, 4)), shape_of(a)
    output = summed(
        (9, 9, height, width), [depth], lambda i, j, y, x, c: a[c, y, x] * wide[c, y + i, x + j]
    )

    def function(x: Tensor, y: Tensor) -> Tensor:
        y = functional.pad(y, (4, 4, 4, 4))
        planes = [
            (x * y[:, i : i + height, j : j + width]).sum(0) for i in range(9) for j in range(9)
        ]
        return torch.stack(planes).view(9, 9, height, width)

    return dense([a, b, output], function)


PROGRAMS = {each.__name__: each for each in (distances, kernel_sum, nearest_centroid, correlation)}
