"""Fourier transforms, and the operators that take or give complex tensors."""

import math
from collections.abc import Sequence

from harl.graph.importers.converters import Value, scaled
from harl.graph.importers.pytorch.registry import ATEN, COMPLEX, Call, as_type
from harl.graph.ops import fourier, indexing, products
from harl.graph.ops.fourier import Complex
from harl.graph.ops.tensor import Tensor, UnsupportedError

PARTWISE = frozenset(
    [
        "alias",
        "clone",
        "detach",
        "lift_fresh",
        "lift_fresh_copy",
        "view",
        "_unsafe_view",
        "squeeze",
        "unsqueeze",
        "expand",
        "permute",
        "select",
        "slice",
        "diagonal",
        "repeat",
        "flip",
        "cat",
        "index",
        "index_select",
        "gather",
        "embedding",
        "neg",
        "sum",
        "mean",
        "cumsum",
        "slice_scatter",
        "select_scatter",
    ]
)
"""These act on the real and on the imaginary part alike."""


def _promoted(operands: list[Value], call: Call) -> list[Value]:
    def promoted(x: Value) -> Complex:
        real, imag = (x.real, x.imag) if isinstance(x, Complex | complex) else (x, 0)
        real = as_type(real, call.dtype)
        return Complex(real, as_type(imag, call.dtype).expand(real.shape))

    return list(map(promoted, operands))


def _divided(a: Complex, b: Complex) -> Complex:
    size = b.real.map("hypot", b.imag)
    return (a * b.conjugate().each(lambda t: t / size)).each(lambda t: t / size)


def _polar(size: Tensor, angle: Tensor) -> Complex:
    return Complex(size * angle.map("cos"), size * angle.map("sin"))


def _product(a: Complex, b: Complex) -> Complex:
    real = products.matmul(a.real, b.real) - products.matmul(a.imag, b.imag)
    return Complex(real, products.matmul(a.real, b.imag) + products.matmul(a.imag, b.real))


ATEN.add_all(
    {
        "view_as_complex": Complex.of_pairs,
        "polar": _polar,
        "complex": lambda a, b, *, call: Complex(a.expand(call.shape), b.expand(call.shape)),
    }
)
COMPLEX.add_all(
    {
        "view_as_real": Complex.pairs,
        "_conj _conj_physical": Complex.conjugate,
        "abs": lambda x: x.real.map("hypot", x.imag),
        "angle": lambda x: x.imag.map("atan2", x.real),
        "exp": lambda x: _polar(x.real.map("exp"), x.imag),
        "mm bmm matmul": _product,
    }
)
COMPLEX.add_all(
    {
        "mul": Complex.__mul__,
        "div": _divided,
        "add": lambda a, b, *, alpha: Complex(
            a.real + scaled(b.real, alpha), a.imag + scaled(b.imag, alpha)
        ),
        "sub": lambda a, b, *, alpha: Complex(
            a.real - scaled(b.real, alpha), a.imag - scaled(b.imag, alpha)
        ),
    },
    _promoted,
)


@COMPLEX.add("copy", "self")
def _copy(*, src: Complex | Tensor, call: Call) -> Complex | Tensor:
    x = Complex.of(src)
    return _cast(Complex(x.real.expand(call.shape), x.imag.expand(call.shape)), call=call)


@COMPLEX.add("_to_copy", "dtype")
def _cast(x: Complex, *, call: Call) -> Complex | Tensor:
    if call.dtype == "bool":
        return x.real.astype("bool") | x.imag.astype("bool")
    return x if call.result.is_complex() else x.real


@COMPLEX.add("constant_pad_nd")
def _pad(x: Complex, *, pad: Sequence[int], value: float) -> Complex:
    if value:
        raise UnsupportedError("pads complex numbers with another value than zero")
    return x.each(lambda part: indexing.pad(part, pad[::2][::-1], pad[1::2][::-1]))


def _scale(sizes: Sequence[int], dim: Sequence[int], normalization: int) -> float:
    return float(math.prod(sizes[axis] for axis in dim) ** (-normalization / 2))


def _transformed(x: Complex, axes: Sequence[int], *, inverse: bool) -> Complex:
    for axis in axes:
        x = fourier.dft(x, axis, inverse=inverse)
    return x


@ATEN.add("_fft_r2c")
def _real_to_complex(x: Tensor, dim: list[int], normalization: int, onesided: bool) -> Complex:
    result = _transformed(fourier.dft(x, dim[-1], onesided=onesided), dim[:-1], inverse=False)
    return result.each(lambda part: scaled(part, _scale(x.shape, dim, normalization)))


@COMPLEX.add("_fft_c2c")
def _complex_to_complex(x: Complex, dim: list[int], normalization: int, forward: bool) -> Complex:
    result = _transformed(x, dim, inverse=not forward)
    return result.each(lambda part: scaled(part, _scale(part.shape, dim, normalization)))


@COMPLEX.add("_fft_c2r")
def _complex_to_real(x: Complex, dim: list[int], normalization: int, size: int) -> Tensor:
    result = fourier.inverse_real_dft(_transformed(x, dim[:-1], inverse=True), dim[-1], size)
    return scaled(result, _scale(result.shape, dim, normalization))
