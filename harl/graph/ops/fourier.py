"""Complex numbers as pairs of real tensors, and the discrete Fourier transform."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from harl.core.dtypes import Array
from harl.graph.ops import indexing, products
from harl.graph.ops.tensor import Tensor, constant, full
from harl.graph.settings import GRAPH


@dataclass(frozen=True)
class Complex:
    real: Tensor
    imag: Tensor

    @classmethod
    def of(cls, x: Tensor | Complex) -> Complex:
        return x if isinstance(x, Complex) else cls(x, full(x.shape, 0, x.dtype))

    @classmethod
    def of_pairs(cls, x: Tensor) -> Complex:
        return cls(x.select(-1, 0), x.select(-1, 1))

    def pairs(self) -> Tensor:
        return indexing.stack([self.real, self.imag], -1)

    def each(self, function: Callable[[Tensor], Tensor]) -> Complex:
        return Complex(function(self.real), function(self.imag))

    def conjugate(self) -> Complex:
        return Complex(self.real, -self.imag)

    def __mul__(self, other: Complex) -> Complex:
        return Complex(
            self.real * other.real - self.imag * other.imag,
            self.real * other.imag + self.imag * other.real,
        )


def dft(
    x: Tensor | Complex, axis: int, *, inverse: bool = False, onesided: bool = False
) -> Complex:
    """Not scaled. `onesided` keeps the first half of the frequencies, and the middle one."""
    real = (x.real if isinstance(x, Complex) else x).move(axis, -1)
    size = real.shape[-1]
    kept = size // 2 + 1 if onesided else size
    factor = next(n for n in range(math.isqrt(size), 0, -1) if size % n == 0)
    if size > GRAPH.longest_transform and factor > 1:
        parts = Complex.of(x).each(lambda t: t.move(axis, -1).unflatten(-1, (factor, -1)))
        twiddles = _roots(np.outer(range(factor), range(size // factor)), size, real.dtype, inverse)
        result = dft(dft(parts, -2, inverse=inverse) * twiddles, -1, inverse=inverse)
        result = result.each(lambda t: t.move(-1, -2).flatten(-2).slice(-1, 0, kept))
    else:
        roots = _roots(np.outer(range(size), range(kept)), size, real.dtype, inverse)
        result = roots.each(lambda matrix: products.matmul(real, matrix))
        if isinstance(x, Complex):
            imag = x.imag.move(axis, -1)
            turned = roots.each(lambda matrix: products.matmul(imag, matrix))
            result = Complex(result.real - turned.imag, result.imag + turned.real)
    return result.each(lambda t: t.move(-1, axis))


def inverse_real_dft(x: Complex, axis: int, size: int) -> Tensor:
    """The real signal of `size` whose first frequencies are `x`. Not scaled."""
    places = np.arange(size)
    mirrored = np.minimum(places, size - places)
    x = x.each(lambda t: indexing.pad(t.move(axis, -1), [0], [size // 2 + 1 - t.shape[axis]]))
    whole = x.each(lambda t: indexing.pick(t, mirrored, -1))
    signs = constant(np.where(mirrored == places, 1, -1), x.real.dtype)
    return dft(Complex(whole.real, whole.imag * signs), -1, inverse=True).real.move(-1, axis)


def _roots(powers: Array, size: int, dtype: str, inverse: bool) -> Complex:
    """Those on an axis are exact, so that the parts that must be zero are."""
    roots = np.exp((2j if inverse else -2j) * np.pi * (powers % size) / size)
    roots = np.where(4 * powers % size == 0, roots.round(), roots)
    return Complex(constant(roots.real, dtype), constant(roots.imag, dtype))
