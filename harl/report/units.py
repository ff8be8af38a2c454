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


def size(count: float) -> str:
    for unit, bits in (("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if count >= 2**bits:
            return f"{count / 2**bits:.4g} {unit}"
    return f"{count:.0f} B"
