"""Image pipelines and stencils. Each stage leaves out the border that it can't compute."""

import itertools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from tvm import te

from benchmarks.programs.program import Expr, Program, Size, dense, mapped, placeholders, shape_of

IMAGE = (1080, 1920)
BINOMIAL = [1 / 16, 4 / 16, 6 / 16, 4 / 16, 1 / 16]
SOBEL = [[-1 / 8, 0, 1 / 8], [-2 / 8, 0, 2 / 8], [-1 / 8, 0, 1 / 8]]
Window = Sequence[Sequence[float]]


def taps(window: Window) -> list[tuple[int, int, float]]:
    """The row, the column and the weight of each element that is not zero."""
    return [(i, j, w) for i, row in enumerate(window) for j, w in enumerate(row) if w]


def _filtered(image: te.Tensor, window: Window, stride: int = 1) -> te.Tensor:
    spans = zip(shape_of(image), (len(window), len(window[0])), strict=True)

    def pixel(y: Expr, x: Expr) -> Expr:
        return sum(image[y * stride + i, x * stride + j] * w for i, j, w in taps(window))

    return te.compute([(size - span) // stride + 1 for size, span in spans], pixel, "filtered")


def _filter(image: Tensor, window: Window, stride: int = 1) -> Tensor:
    """By slices, which Inductor fuses. A `conv2d` of one channel is many times slower."""
    height, width = image.shape[0] - len(window) + 1, image.shape[1] - len(window[0]) + 1
    terms = [image[i : i + height : stride, j : j + width : stride] * w for i, j, w in taps(window)]
    return sum(terms[1:], terms[0])


def blurred(image: Expr, filtered: Callable[..., Expr]) -> Expr:
    return filtered(filtered(image, [BINOMIAL]), [[each] for each in BINOMIAL])


def blur(size: Size = int) -> Program:
    (image,) = placeholders(IMAGE, size=size)
    return dense([image, blurred(image, _filtered)], lambda x: blurred(x, _filter))


def unsharp(size: Size = int) -> Program:
    (image,) = placeholders(IMAGE, size=size)
    soft = blurred(image, _filtered)

    def pixel(y: Expr, x: Expr) -> Expr:
        return te.min(te.max(image[y + 2, x + 2] * 2.5 - soft[y, x] * 1.5, -1.0), 1.0)

    def function(x: Tensor) -> Tensor:
        return torch.clamp(x[2:-2, 2:-2] * 2.5 - blurred(x, _filter) * 1.5, -1, 1)

    return dense([image, te.compute(soft.shape, pixel, "sharp")], function)


def response(image: Expr, filtered: Callable[..., Expr], each: Callable[..., Expr]) -> Expr:
    """Harris's measure of a corner. `each` applies a function to the pixels of some images."""
    slopes = filtered(image, SOBEL), filtered(image, list(zip(*SOBEL, strict=True)))
    pairs = itertools.combinations_with_replacement(slopes, 2)
    sums = (filtered(each(lambda a, b: a * b, *pair), [[1.0] * 3] * 3) for pair in pairs)
    return each(lambda xx, xy, yy: xx * yy - xy * xy - (xx + yy) * (xx + yy) * 0.04, *sums)


def corners(size: Size = int) -> Program:
    (image,) = placeholders(IMAGE, size=size)
    output = response(image, _filtered, mapped)
    return dense([image, output], lambda x: response(x, _filter, lambda f, *xs: f(*xs)))


def top(image: Expr, filtered: Callable[..., Expr]) -> Expr:
    """The fourth level of a Gaussian pyramid."""
    for _ in range(3):
        image = filtered(image, [[a * b for a in BINOMIAL] for b in BINOMIAL], 2)
    return image


def pyramid(size: Size = int) -> Program:
    (image,) = placeholders(IMAGE, size=size)
    return dense([image, top(image, _filtered)], lambda x: top(x, _filter))


def diffused(u: Expr, z: Expr, y: Expr, x: Expr) -> Expr:
    """One point after a step of the heat equation."""
    around = u[z, y + 1, x + 1] + u[z + 2, y + 1, x + 1] + u[z + 1, y, x + 1]
    around += u[z + 1, y + 2, x + 1] + u[z + 1, y + 1, x] + u[z + 1, y + 1, x + 2]
    return u[z + 1, y + 1, x + 1] * 0.4 + around * 0.1


def heat(size: Size = int) -> Program:
    (u,) = placeholders((130, 130, 130), size=size)

    def function(v: Tensor) -> Tensor:
        around = v[:-2, 1:-1, 1:-1] + v[2:, 1:-1, 1:-1] + v[1:-1, :-2, 1:-1]
        around += v[1:-1, 2:, 1:-1] + v[1:-1, 1:-1, :-2] + v[1:-1, 1:-1, 2:]
        return v[1:-1, 1:-1, 1:-1] * 0.4 + around * 0.1

    output = te.compute([size(130) - 2] * 3, lambda z, y, x: diffused(u, z, y, x), "heat")
    return dense([u, output], function)


def relaxed(grid: Expr, filtered: Callable[..., Expr]) -> Expr:
    """After four Jacobi steps."""
    for _ in range(4):
        grid = filtered(grid, [[0, 0.25, 0], [0.25, 0, 0.25], [0, 0.25, 0]])
    return grid


def jacobi(size: Size = int) -> Program:
    grid = te.placeholder([size(1024)] * 2, name="grid")

    def function(u: Tensor) -> Tensor:
        for _ in range(4):
            u = (u[:-2, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:] + u[2:, 1:-1]) * 0.25
        return u

    return dense([grid, relaxed(grid, _filtered)], function)


PROGRAMS = {each.__name__: each for each in (blur, unsharp, corners, pyramid, heat, jacobi)}
