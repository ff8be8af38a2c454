"""Element-wise operators whose signs, roundings or special values take more than one primitive."""

import math

from harl.core.dtypes import bits, is_float, is_signed
from harl.graph.ops import indexing
from harl.graph.ops.checks import forbid
from harl.graph.ops.primitives import Map, Reduce, Reshape
from harl.graph.ops.tensor import Operand, Tensor, broadcast_shape, full, where


def divide(a: Tensor, b: Tensor) -> Tensor:
    """Integers are rounded towards zero."""
    return a / _divisor(b)


def fmod(a: Tensor, b: Tensor) -> Tensor:
    """With the sign of the dividend."""
    return a.map("fmod", _divisor(b))


def remainder(a: Tensor, b: Tensor) -> Tensor:
    """With the sign of the divisor."""
    rest = fmod(a, b)
    return where(_overshoots(rest, b), rest + b, rest)


def floor_divide(a: Tensor, b: Tensor) -> Tensor:
    """As in Python. Rounding `a / b` down would be wrong where it has been rounded up."""
    rest = fmod(a, b)
    lowered = _overshoots(rest, b).astype(a.dtype)
    if not is_float(a.dtype):
        return a / b - lowered
    quotient = ((a - rest) / b - lowered + 0.5).map("floor")
    return where(b.eq(0), a / b, where(quotient.eq(0), copysign(quotient, a / b), quotient))


def _overshoots(rest: Tensor, divisor: Tensor) -> Tensor:
    return ~rest.eq(0) & ((rest < 0) ^ (divisor < 0))


def _divisor(b: Tensor) -> Tensor:
    if not is_float(b.dtype):
        forbid(b.eq(0), "divides an integer by zero")
    return b


def power(base: Tensor, exponent: Tensor) -> Tensor:
    known = exponent.value
    if known is not None and known.size == 1:
        base, number = base.of_rank(max(base.rank, exponent.rank)), float(known.item())
        root = base.operands[0] if isinstance(base.op, Reshape) else base
        if number == 2 and root.op == Map("sqrt") and _is_never_negative(root.operands[0]):
            return root.operands[0].reshape(base.shape)  # As in a squared norm or distance.
        if number in (1, 2, 3, 4):
            return math.prod([base] * int(number - 1), start=base)
        if is_float(base.dtype) and number in (0.5, -0.5, -1, -2):
            root = base.map("sqrt") if abs(number) == 0.5 else power(base, -exponent)
            return root if number > 0 else 1 / root
    if is_float(base.dtype):
        return base.map("pow", exponent)
    places = bits(base.dtype) if known is None else int(known.max(initial=1)).bit_length()
    result, square = full((), 1, base.dtype), base
    for place in range(places):
        odd = (exponent.map("shift_right", place) & 1).eq(1)
        result, square = where(odd, result * square, result), square * square
    if not is_signed(base.dtype):
        return result
    reciprocal = where(base.eq(-1), 1 - 2 * (exponent & 1), base.eq(1).astype(base.dtype))
    return where(exponent < 0, reciprocal, result)


def _is_never_negative(x: Tensor) -> bool:
    """Whether it is a square or is clamped at zero, or is a sum of such."""
    match x.op:
        case Map("multiply"):
            return x.operands[0] is x.operands[1]
        case Map("maximum"):
            return any(t.value is not None and bool((t.value >= 0).all()) for t in x.operands)
        case Reduce("add") | Reshape():
            return _is_never_negative(x.operands[0])
    return False


def sign(x: Tensor) -> Tensor:
    """Zero for a NaN."""
    if x.dtype == "bool":
        return x
    return (x > 0).astype(x.dtype) - (x < 0).astype(x.dtype)


def signbit(x: Tensor) -> Tensor:
    return (_as_bits(x) if is_float(x.dtype) else x) < 0


def copysign(size: Tensor, signed: Tensor) -> Tensor:
    return where(signbit(signed), -abs(size), abs(size))


def nextafter(x: Tensor, towards: Tensor) -> Tensor:
    pattern = _as_bits(x)
    stepped = where((x < towards) ^ (x < 0), pattern + 1, pattern - 1).bitcast(x.dtype)
    stepped = where(x.eq(0), copysign(pattern.like(1).bitcast(x.dtype), towards), stepped)
    return where(x.isnan() | towards.isnan(), x + towards, where(x.eq(towards), towards, stepped))


def isinf(x: Tensor) -> Tensor:
    return abs(x).eq(math.inf) if is_float(x.dtype) else full(x.shape, False, "bool")


def isfinite(x: Tensor) -> Tensor:
    return abs(x) < math.inf if is_float(x.dtype) else full(x.shape, True, "bool")


def clamp(x: Tensor, low: Operand | None, high: Operand | None) -> Tensor:
    """A NaN stays. Where the bounds cross, the upper one holds."""
    x = x if low is None else x.map("maximum", low)
    return x if high is None else x.map("minimum", high)


def gcd(a: Tensor, b: Tensor) -> Tensor:
    """The pair is stored after each step, so that all steps share a kernel."""
    shape = broadcast_shape(a.shape, b.shape)
    a, b = abs(a).expand(shape), abs(b).expand(shape)
    # Euclid's algorithm is slowest on Fibonacci numbers, which gain a bit in 1.44 steps.
    for _ in range(math.ceil(1.45 * bits(a.dtype))):
        pair = indexing.stack([where(b.eq(0), a, b), a.map("fmod", b)], -1)
        a, b = pair.select(-1, 0), pair.select(-1, 1)
    return a


def _as_bits(x: Tensor) -> Tensor:
    return x.bitcast(f"int{bits(x.dtype)}")
