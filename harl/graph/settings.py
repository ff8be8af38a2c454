"""Settings of importing, fusing and checking a network."""

from dataclasses import dataclass


@dataclass(frozen=True)
class GraphSettings:
    most_fixed: int = 16  # An input of no more numbers may be a shape.
    most_steps: int = 4096  # Of a loop, which is unrolled.
    most_degree: int = 64  # Of a polynomial whose degree is data.
    few_taps: int = 4  # Of a resize. A longer filter keeps NaNs outside of it out.
    long_sum: int = 4096  # Terms. A longer sum is kept in float64, for its error.
    most_joined: int = 16  # A kernel tests for each part, so more are joined in a tree.
    most_columns: int = 64  # Of a factorisation. Each costs a few calls of kernels.
    sweeps: int = 10  # Jacobi's method converges quadratically, so this is ample.
    longest_transform: int = 1024  # A longer one is split, to keep its matrix small.
    small_bytes: int = 64  # Larger constants aren't compared, to be merged.
    most_sizes: int = 64  # In a tensor whose arithmetic on sizes is done while importing.
    shared_from_bytes: int = 2**16  # Networks of one process share an equal weight this large.
    score_steps: int = 8  # Element-wise, between attention's product and its softmax.
    most_members: int = 96  # LLVM's time grows faster than a kernel's length.
    most_paths: int = 128  # TVM's analyses visit a member once for each path to it.
    most_repeats: int = 3  # The kernels that may compute one step of a function, and its operands.
    cheap_steps: int = 16  # Storing a value and loading it takes about as long as so many,
    costly_steps: int = 10  # and `exp` or a division as so many.
    cached_bytes: int = 2**22  # A larger tensor leaves the second cache of a few cores.
    thin_terms: int = 256  # A product with longer sums gains more from a kernel of its own.
    tiny_elements: int = 1024  # A kernel of no larger tensors takes less time than its call.
    narrow_share: float = 0.75  # Of a vector. With no more channels, planes are tried too.
    most_kernels: int = 12  # In a region.
    max_waste: float = 1.1  # Of padded 16-bit columns. Beyond it, panels are half a vector.
    recurring_from: int = 4  # Uses of one matrix. Then every other use reads it backwards.
    low_bit_panel: int = 16  # Columns. Any CPU's vectors divide it.
    parallel_from: int = 8192  # Elements. Fewer are done before other threads start.
    block_threads: int = 128  # Any GPU has them.


@dataclass(frozen=True)
class WinogradSettings:
    min_channels: int = 32  # With fewer, the transforms outweigh the product.
    few_tiles: int = 128  # With fewer, this way is taken until both have been timed.
    min_saving: float = 0.9  # Of the direct way's estimate, to be worth tuning.
    weight_cost: float = 0.75  # Reading one, in multiplications of whole vectors.
    transform_cost: int = 64  # Of one element, in multiplications.


@dataclass(frozen=True)
class InnerProductSettings:
    """Costs are in multiply-adds of vectors."""

    min_rows: int = 32  # With fewer, reading the weights takes as long as multiplying them.
    min_saving: float = 0.88  # Of the direct way's estimate.
    term_cost: float = 10.0  # Of scaling a vector of data,
    sum_cost: float = 4.0  # of correcting a vector of sums,
    row_cost: float = 100.0  # of finding a row's scale,
    kernel_cost: float = 4000.0  # and of one more kernel, on each core.
    small_weight: float = 1 / 32  # Of the typical one,
    least_spread: float = 0.6  # which this share of each column's weights must exceed.
    copies: int = 3  # Of all the weights, that must fit in free memory. This way makes one more.


@dataclass(frozen=True)
class ToleranceSettings:
    share: float = 1e-3  # Of an element plus its output's root mean square.
    tf32_share: float = 1e-2  # Where products keep 11 bits of their operands.
    roundings: int = 32  # The least, in epsilons, for 16-bit floats.
    noisy_runs: int = 4  # At most, in NumPy, to find how sensitive a model is,
    noise_epsilons: int = 8  # with this much noise in each inexact step.
    sum_epsilons: float = 2.0  # A sum gets this much more, of the sum of its terms' magnitudes,
    sum_growth: float = 0.1  # or this much times the root of their count.
    spreads: int = 4  # So many times their spread is allowed.
    edge: float = 0.02  # This near to a quantisation step's edge, either side is right.
    large_mean: float = 8.0  # In standard deviations. An input with one is also checked without it.
    samples: int = 2**16  # The elements that are compared at once, or that tell a tensor's scale.


GRAPH = GraphSettings()
WINOGRAD = WinogradSettings()
INNER_PRODUCTS = InnerProductSettings()
TOLERANCE = ToleranceSettings()
