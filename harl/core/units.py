"""Numbers as people read them."""

from collections.abc import Mapping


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


def device(target: Mapping[str, object]) -> str:
    if target.get("kind") == "cuda":
        return f"CUDA {target.get('arch')}"
    name, threads = target.get("mcpu") or target.get("kind", "unknown"), target.get("num-cores")
    return f"{name}, {count(threads, 'thread')}" if isinstance(threads, int) else str(name)


def size(amount: float) -> str:
    for unit, bits in (("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if amount >= 2**bits:
            return f"{amount / 2**bits:.4g} {unit}"
    return f"{amount:.0f} B"


def calls(number: float) -> str:
    """A variant has its share of its kernel's calls."""
    return str(number) if isinstance(number, int) else f"{number:.2f}"
