"""How a range of sizes is divided into cells."""

from dataclasses import dataclass


@dataclass(frozen=True)
class RangeSettings:
    widest_ratio: float = 3.0  # Of a cell's ends. One blocking serves so wide a range.
    operator_cells: int = 9  # Each takes its share of the trials.
    product_cells: int = 5  # Of a network's kernel, each of whose variants is compiled,
    other_cells: int = 2  # and of one with no product: it runs on one thread, or on all.
    draws: int = 512  # Of sizes, to find each cell's share of a range.
    horizon: int = 128  # A range with no end is tuned up to twice the size seen, or up to here
    horizon_elements: int = 2**27  # while the network's tensors have no more than this together.
    near: int = 4  # Sizes within this factor of the one seen get the trials.


RANGES = RangeSettings()
