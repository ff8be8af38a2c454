"""Settings of the priors and of the learned model. Saved models depend on the priors'."""

from dataclasses import dataclass


@dataclass(frozen=True)
class CpuSettings:
    """Roughly any recent x86 or Arm core. The learned model corrects them."""

    clock_hz: float = 3e9
    launch_cycles: int = 4000  # For waking the other threads.
    tile_entry_cycles: int = 8
    inline_cycles: float = 1.5  # For each use of an inlined stage.
    arithmetic_pipes: int = 2
    load_pipes: int = 2
    issue_width: int = 4  # Instructions in a cycle.
    accumulate_cycles: int = 4  # The latency of a multiply-add.
    call_cycles: int = 12  # Of the maths library.
    branch_cycles: int = 1
    gather_loads: int = 2  # For each lane of a strided vector.
    loop_instructions: int = 2  # A count and a jump.
    load_cycles: float = 0.15  # Even where the arithmetic is the bottleneck.
    spill_cycles: float = 1.3
    write_back_cycles: float = 0.75
    ragged_cycles: int = 2  # An element of a wide vector that is no power of two: LLVM crawls.
    usable_share: tuple[float, ...] = (0.9, 0.7, 0.5)  # Outer caches miss before they fill.
    build_cost: float = 0.01  # The share of speed that halving a plan's build time is worth,
    cheap_code_size: int = 768  # which so many instructions double.
    prefetch_bytes: int = 96  # Lost at a new stretch, before the prefetcher follows.


@dataclass(frozen=True)
class PlanCosts:
    """The cycles for each event in a plan's kernel.

    They were set by hand, between a core's nominal costs and those that fit the timings of one
    machine. Lines that pass between cores are priced for cores that share no cache, where they
    take some 70 cycles, about a quarter of the time. The shipped models correct these costs.
    """

    bound: float = 1.0  # A cycle of the arithmetic, the loads or the latency, whichever is longest.
    load: float = 0.11
    spill: float = 0.8  # Of a register, in one step.
    iteration: float = 0.15  # Of an innermost loop.
    loop: float = 1.5  # Entering a reduction's loop.
    resume: float = 1.2  # Storing an accumulator after a block of its reduction, and loading it.
    tile: float = 0.9  # Starting a register tile.
    call: float = 4.0  # Starting a stage's region.
    near_line: float = 0.34  # From the second cache.
    far_line: float = 0.43  # From beyond it.
    memory_line: float = 1.9  # From beyond the third.
    unfetched_line: float = 0.3  # More for a panel's from beyond the second, with no prefetch,
    unfetched_cold_line: float = 3.0  # and more again from memory.
    late_line: float = 0.08  # Of a panel, that isn't fetched ahead into the first cache.
    broadcast_line: float = 0.04  # The same, of the operand that is broadcast beside it.
    stored_line: float = 1.5  # More for a line from beyond the second that is written.
    evicted_line: float = 0.55  # And for one of a tile's scratch buffer.
    crossed_line: float = 20.0  # Between two groups that share it out along different axes.
    neighbours_line: float = 20.0  # The same between kernels, which no kernel's own timing shows.
    border: float = 10.0  # Between two cores' parts of a row, across which the hardware prefetches,
    split_line: float = 150.0  # and more if it lies within a line.
    prefetch: float = 0.06
    stall: float = 0.5  # A cycle by which those transfers outlast the arithmetic.
    run: float = 0.6  # A new stretch of lines, which the hardware's prefetcher has to find.
    near_run: float = 1.5  # The same from the second cache, with no reduction to hide it.
    decode: float = 1.0  # A cycle of `bound`, in a loop that fills the cache of instructions.
    job: float = 11.0  # Starting one.
    launch: float = 10000.0  # Waking the other threads.


@dataclass(frozen=True)
class GpuSettings:
    """One multiprocessor of a recent NVIDIA GPU. None of these is fitted to a timing."""

    clock_hz: float = 1.5e9
    launch_cycles: int = 4000
    schedulers: int = 4
    banks: int = 32
    sector_bytes: int = 32
    global_bytes_per_cycle: int = 20  # Mostly from the second-level cache.
    global_latency_cycles: int = 500
    latency_instructions: int = 64  # So many independent ones keep it busy.
    fetch_instructions: int = 6  # A load, a store, and their addresses.
    tensor_core_speedup: int = 8
    memory_bytes_per_cycle: int = 10  # From beyond that cache.
    second_cache_bytes: int = 2**17
    barrier_cycles: int = 60  # From a barrier to the first operands in registers.
    double_slowdown: int = 16  # It is 2 on some cards, and 64 on most.
    shared_latency_cycles: int = 30
    chain_cycles: int = 5  # From one step of a reduction to the next.
    first_cache_bytes: int = 2**15
    register_margin: float = 1.22  # For the error of their estimate, since a spill fails a trial.
    launch_surcharge: float = 0.3  # One launch wins unless it loses by more than the model errs.
    most_passes: int = 32  # The vectors of one copy that a thread fetches.
    most_instructions: int = 4000  # More would not fit the instruction cache.


@dataclass(frozen=True)
class KernelCosts:
    """What each event of a GPU's plan costs, over what its hardware's figures say.

    `python -m training.gpu_model` fits them to public timings.
    """

    instruction: float = 0.99
    arithmetic: float = 0.8  # The share of the instructions that need a lane.
    wavefront: float = 1.55  # Of shared memory,
    cached_wavefront: float = 2.37  # and of the first cache.
    access: float = 2.52  # The least cycles of a warp's load or store.
    second_cache: float = 0.39
    memory: float = 0.78
    overlap: float = 0.23  # Of the work that a slower pipe should hide.
    serial: float = 0.78  # One warp's instructions, beside its latencies.
    latency: float = 0.72
    barrier: float = 1.0
    fetch: float = 0.99  # The wait for a copy.
    spill: float = 2.11  # For a kernel that needs twice the registers that it may have.
    sharpness: float = 5.33  # The power of the norm that combines the bounds.


@dataclass(frozen=True)
class RegisterCosts:
    """The registers of a GPU's thread for each thing that it holds.

    `python -m training.gpu_registers` fits them to what nvcc reports.
    """

    base: float = 42.8
    sum: float = 0.93
    operand: float = 0.64  # A word from shared memory.
    staged: float = 0.58  # A word on its way there.
    address: float = 0.84  # Of a vector that it fetches,
    guard: float = 1.85  # and more if that takes divisions or comparisons.


@dataclass(frozen=True)
class ModelSettings:
    min_rows: int = 6  # A first batch.
    max_rows: int = 2048  # The fastest and the latest trials, to bound a fit's cost.
    max_trees: int = 160  # That a long line of warm runs keeps.
    trees: int = 40  # Of one fit.
    failure_slowdown: float = 8.0  # What a failed trial is taught as.
    shared_error: float = 1.5  # Of one prior, the most that is expected of another with no timing.


@dataclass(frozen=True)
class ProcessSettings:
    """Of a task's Gaussian process. Deviations and the knee are logarithms of latency."""

    length: float = 1.0  # Of its kernel, in mean distances between the timed schedules,
    least_distance: float = 1.0  # or in this, while they are few or alike.
    profile_weight: float = 4.0  # Of a plan's profile in a distance, beside its features.
    noise: float = 0.01  # The variance of a timing, as a share of that of the errors.
    deviation: float = 0.1  # Of one imagined error, so that a first timing leaves some doubt.
    knee: float = 0.25  # Beyond this distance from the fastest, latencies are compressed.
    max_rows: int = 256  # The fastest and the latest trials, to bound a prediction's cost.
    trees_share: float = 0.5  # Of the trees' correction, since those have learned its trials too.


UNFIT = 1e3
"""A plan past a limit is charged so many times its cycles, so that a descent leaves it."""
PROCESS = ProcessSettings()
CPU = CpuSettings()
PLAN = PlanCosts()
GPU = GpuSettings()
KERNEL = KernelCosts()
REGISTERS = RegisterCosts()
MODEL = ModelSettings()
