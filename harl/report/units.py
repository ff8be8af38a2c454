"""Numbers as people read them."""

from __future__ import annotations


def latency(seconds: float) -> str:
    for unit, size in (("s", 1.0), ("ms", 1e-3), ("us", 1e-6)):
        if seconds >= size:
            return f"{seconds / size:.4g} {unit}"
    return f"{seconds * 1e9:.3g} ns"


def speed(seconds: float, flops: float) -> str:
    """A latency, with its GFLOPS where the operator does arithmetic."""
    rate = flops / seconds / 1e9
    return latency(seconds) + (f" ({rate:.{1 if rate >= 10 else 2}f} GFLOPS)" if flops else "")


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
