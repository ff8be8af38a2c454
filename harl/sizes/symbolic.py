"""Sizes that vary, such as `batch * (length + 1) // 2`. No TVM.

A `Size` stands wherever an `int` does, and arithmetic that leaves no symbol gives an `int`. Two are
equal if they are the same expression. An order is given only where it holds over the whole range.
"""

from __future__ import annotations

import math
import numbers
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from fractions import Fraction
from functools import lru_cache
from typing import TYPE_CHECKING, Any, TypeVar

from harl.core.errors import HarlError
from harl.core.json_lines import Json

UNBOUNDED = 2**31 - 1
"""The upper end of a range that has none."""
T = TypeVar("T")


class VaryingError(HarlError):
    """A size is needed as a number. The message goes on from an operator's name."""


@dataclass(frozen=True)
class Symbol:
    name: str
    low: int
    high: int

    def __str__(self) -> str:
        return self.name

    @property
    def size(self) -> int:
        return _of(self)


@dataclass(frozen=True)
class Quotient:
    """Rounded down."""

    a: int
    b: int

    def __str__(self) -> str:
        return f"({_grouped(self.a)} // {_grouped(self.b)})"


@dataclass(frozen=True)
class Least:
    a: int
    b: int

    def __str__(self) -> str:
        return f"min({self.a}, {self.b})"


Atom = Symbol | Quotient | Least
Product = tuple[Atom, ...]
Terms = Mapping[Product, int]

if TYPE_CHECKING:
    _Number = int
else:
    _Number = object


class Size(_Number):
    """A polynomial. Make one with `symbol`."""

    def __init__(self, terms: Any) -> None:
        self.terms: Terms = terms

    def __add__(self, other: int) -> int:
        if not _is_size(other):
            return NotImplemented
        return _sum([*self.terms.items(), *_terms(other).items()])

    def __mul__(self, other: int) -> int:
        if not _is_size(other):
            return NotImplemented
        theirs = _terms(other).items()
        return _sum((_ordered(p + q), a * b) for p, a in self.terms.items() for q, b in theirs)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> int:
        return self * -1

    def __sub__(self, other: int) -> int:
        return self + -other if _is_size(other) else NotImplemented

    def __rsub__(self, other: int) -> int:
        return -self + other

    def __floordiv__(self, other: int) -> int:
        return _quotient(self, other) if _is_size(other) else NotImplemented

    def __rfloordiv__(self, other: int) -> int:
        return _quotient(other, self) if _is_size(other) else NotImplemented

    def __mod__(self, other: int) -> int:
        return self - self // other * other

    def __rmod__(self, other: int) -> int:
        return other - other // self * self

    def __lt__(self, other: int) -> bool:
        return _is_less(self, other) if _is_size(other) else NotImplemented

    def __gt__(self, other: int) -> bool:
        return _is_less(other, self) if _is_size(other) else NotImplemented

    def __le__(self, other: int) -> bool:
        return not _is_less(other, self) if _is_size(other) else NotImplemented

    def __ge__(self, other: int) -> bool:
        return not _is_less(self, other) if _is_size(other) else NotImplemented

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Size) and self.terms == other.terms

    def __hash__(self) -> int:
        # Up to Python 3.11, cached_property takes a lock that a forked child could find taken.
        if "_hash" not in vars(self):
            vars(self)["_hash"] = hash(frozenset(self.terms.items()))
        found: int = vars(self)["_hash"]
        return found

    def __index__(self) -> int:
        raise VaryingError(f"needs a fixed size, and {self} varies")

    def __truediv__(self, other: int) -> float:
        return self.__index__() / other if _is_size(other) else NotImplemented

    def __rtruediv__(self, other: int) -> float:
        return other / self.__index__()

    def __repr__(self) -> str:
        def term(product: Product, factor: int) -> str:
            return "*".join(map(str, [factor] * (factor != 1 or not product) + list(product)))

        text = " + ".join(term(*each) for each in self.terms.items())
        return text.replace("+ -", "- ").replace("- 1*", "- ")


def symbol(name: str, low: int, high: int) -> int:
    return low if low == high else _of(Symbol(name, low, high))


def varies(*sizes: object) -> bool:
    return any(isinstance(each, Size) for each in sizes)


def as_size(value: Any) -> int:
    """One of NumPy's or TVM's integers becomes Python's."""
    return value if isinstance(value, Size) else int(value)


def least(a: int, b: int) -> int:
    if lowest(b - a) >= 0:
        return a
    return b if lowest(a - b) >= 0 else _of(Least(*sorted((a, b), key=str)))


def most(a: int, b: int) -> int:
    return a + b - least(a, b)


def lowest(size: int) -> int:
    """No value is lower. It is exact for a sum of products with factors of one sign."""
    return math.ceil(_lowest(size)) if isinstance(size, Size) else size


def highest(size: int) -> int:
    return -lowest(-size)


def symbols_of(*sizes: int) -> dict[str, Symbol]:
    found: dict[str, Symbol] = {}
    for atom in (a for size in sizes if varies(size) for product in _terms(size) for a in product):
        found |= {atom.name: atom} if isinstance(atom, Symbol) else symbols_of(atom.a, atom.b)
    return found


def name_of(size: int) -> str | None:
    """None unless it is a symbol alone."""
    match list(_terms(size).items()):
        case [((Symbol(name),), 1)]:
            return name
    return None


def value_of(size: int, values: Mapping[str, T], lesser: Callable[[Any, Any], Any] = least) -> T:
    """With a value for each symbol: numbers, other sizes, or TVM's expressions."""
    total: Any = 0
    for product, factor in _terms(size).items():
        term: Any = factor
        for atom in product:
            if isinstance(atom, Symbol):
                term = term * values[atom.name]
            else:
                a: Any = value_of(atom.a, values, lesser)
                b = value_of(atom.b, values, lesser)
                term = term * (a // b if isinstance(atom, Quotient) else lesser(a, b))
        total = total + term
    found: T = total
    return found


def to_json(size: int) -> Json:
    """A number, a symbol's name, or `[operator, operands...]`."""

    def atom(each: Atom) -> Json:
        if isinstance(each, Symbol):
            return each.name
        return ["//" if isinstance(each, Quotient) else "min", to_json(each.a), to_json(each.b)]

    if not isinstance(size, Size):
        return size
    return name_of(size) or ["+", *(["*", n, *map(atom, p)] for p, n in size.terms.items())]


def from_json(stored: Json, symbols: Mapping[str, int]) -> int:
    if not isinstance(stored, list):
        return symbols[stored] if isinstance(stored, str) else int(stored)
    operands = [from_json(each, symbols) for each in stored[1:]]
    if stored[0] in "+*":
        return sum(operands) if stored[0] == "+" else math.prod(operands)
    return operands[0] // operands[1] if stored[0] == "//" else least(*operands)


def _is_size(value: object) -> bool:
    return isinstance(value, Size | int | numbers.Integral)


def _terms(size: int) -> Terms:
    return size.terms if isinstance(size, Size) else {(): int(size)}


def _of(atom: Atom) -> int:
    return Size({(atom,): 1})


def _ordered(product: Product) -> Product:
    return tuple(sorted(product, key=str))


def _rank(term: tuple[Product, object]) -> tuple[int, list[str]]:
    return -len(term[0]), list(map(str, term[0]))


def _sum(terms: Iterable[tuple[Product, int]]) -> int:
    total = Counter[Product]()
    for product, factor in terms:
        total[product] += factor
    kept = dict(sorted((each for each in total.items() if each[1]), key=_rank))
    return Size(kept) if any(kept) else kept.get((), 0)


def _grouped(size: int) -> str:
    return f"({size})" if len(_terms(size)) > 1 else str(size)


def _is_less(a: int, b: int) -> bool:
    if lowest(b - a) > 0 or lowest(a - b) >= 0:
        return lowest(b - a) > 0
    raise VaryingError(f"depends on whether {a} is less than {b}, which changes within the range")


def _quotient(a: int, b: int) -> int:
    """In one form, however it was written: PyTorch's shapes are compared with ours."""
    if isinstance(b, Size):
        return _of(Quotient(a, b)) if (exact := _divided(a, b)) is None else exact
    if b < 0:
        return -a // -b
    whole = _sum((p, n // b) for p, n in _terms(a).items() if n % b == 0 or not p)
    rest = a - whole * b
    if lowest(rest) // b == highest(rest) // b:
        return whole + lowest(rest) // b
    factors = [factor for product, factor in _terms(rest).items() if product]
    if max(factors) < 0:
        return whole - (b - 1 - rest) // b
    if (common := math.gcd(b, *factors)) > 1:
        return whole + _sum((p, n // common) for p, n in _terms(rest).items()) // (b // common)
    match [each for each in _terms(rest).items() if each[0]]:
        case [((Quotient(inner, int(divisor)),), 1)]:
            return whole + (inner + _terms(rest).get((), 0) * divisor) // (divisor * b)
    return whole + _of(Quotient(rest, b))


def _divided(a: int, b: Size) -> int | None:
    """By long division. None if something is left."""
    (first, factor), *_ = b.terms.items()
    total = 0
    while a != 0:
        (product, count), *_ = _terms(a).items()
        if count % factor or Counter(first) - Counter(product):
            return None
        step = _sum([(tuple((Counter(product) - Counter(first)).elements()), count // factor)])
        a, total = a - step * b, total + step
    return total


@lru_cache(maxsize=4096)
def _lowest(size: int) -> Fraction:
    """A quotient's remainder becomes a symbol, and a minimum each of its two sides."""
    terms = _terms(size)
    for atom in sorted({atom for each in terms for atom in each}, key=lambda a: -len(str(a))):
        if isinstance(atom, Symbol):
            continue
        products = [each for each in terms if atom in each]
        if isinstance(atom, Least):
            sides = [_lowest(_replaced(terms, atom, side)) for side in (atom.a, atom.b)]
            return max(sides) if products == [(atom,)] and terms[atom,] < 0 else min(sides)
        if isinstance(atom.b, Size):
            bound = max(highest(atom.a), 0), min(lowest(atom.a), 0)
            return _lowest(_replaced(terms, atom, symbol(f"{atom}", bound[1], bound[0])))
        power = max(each.count(atom) for each in products)
        scaled = {p: n * atom.b ** (power - p.count(atom)) for p, n in terms.items()}
        exact = atom.a - symbol(f"{atom}%", 0, atom.b - 1)
        relaxed = _lowest(_replaced(scaled, atom, exact)) / atom.b**power
        ends = lowest(atom.a) // atom.b, highest(atom.a) // atom.b
        return max(relaxed, _lowest(_replaced(terms, atom, symbol(f"{atom}", *ends))))
    # With each symbol counted from its lower end, no product is negative.
    symbols = symbols_of(size)
    shifted = value_of(size, {n: s.low + symbol(n, 0, s.high - s.low) for n, s in symbols.items()})
    falls = (
        factor * math.prod(atom.high for atom in product if isinstance(atom, Symbol))
        for product, factor in _terms(shifted).items()
        if factor < 0 or not product
    )
    return Fraction(sum(falls))


def _replaced(terms: Terms, atom: Atom, value: int) -> int:
    return sum(
        math.prod((value if each == atom else _of(each) for each in product), start=factor)
        for product, factor in terms.items()
    )
