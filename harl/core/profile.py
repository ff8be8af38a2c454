"""A row of a network's profile."""

from dataclasses import dataclass


@dataclass(frozen=True)
class KernelTime:
    name: str
    layers: list[str]
    """The places in the model that it computes."""
    calls: int
    latency_s: float
    """Of one call, inside the network."""
    share: float
    """Of the time in all kernels."""
    roofline: float
    """Its speed over what its `bound` allows. Winograd's form can pass 1."""
    bound: str
    """`compute` or `memory`."""
