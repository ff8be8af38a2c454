"""Settings of checking and timing."""

from dataclasses import dataclass


@dataclass(frozen=True)
class TimingSettings:
    sample_s: float = 0.002  # A quicker kernel is called several times for one sample.
    far_sample_s: float = 0.1  # Only a longer call on a GPU or a board is timed by our own clock.
    max_calls: int = 100_000  # In one sample, however quick a call seems.
    retakes: int = 4  # Of a sample, when the clock stands still or jumps.
    weight_copies: int = 256  # The most that take turns, to leave the caches.
    pair_s: float = 0.4  # The most for one paired timing,
    behind_s: float = 0.1  # and for one that the candidate is losing.
    pair_rounds: int = 14
    give_up: tuple[tuple[int, float], ...] = ((2, 1.25), (4, 1.10), (8, 1.02))  # Rounds, slowdown.
    clear_win: float = 2.5  # In standard errors.
    hopeless_slowdown: float = 3.0  # A first run that is this slow gets no paired timing,
    cold_start_s: float = 0.03  # beyond waking threads and faulting a workspace's pages in.
    drops_per_pace: int = 4  # After so many hopeless kernels, the device may have slowed down.
    attempts: int = 3  # Of a kernel that was right, and then fails for a passing cause.
    max_rejections: int = 12  # When more fail in a row, the device is the likelier cause.
    ways_s: float = 0.3  # For the ways of computing one step of a network, in turn.
    network_s: float = 1.0  # For a whole network,
    network_runs: int = 50  # or until it has run this often.
    batch_final_s: float = 0.3  # `HarlRunner`'s re-measurement after a batch with a new best.


@dataclass(frozen=True)
class TimeoutSettings:
    """Generous: each is there to end a hang."""

    run_s: float = 2.0  # For a run, plus
    run_slowdown: float = 30.0  # this many times the incumbent's latency.
    bytes_per_s: float = 2e6  # The slowest that data is made, sent and compared.
    iterations_per_s: float = 1e7  # The slowest that an unscheduled program runs.
    build_s: float = 10.0  # For a build, at least,
    cuda_build_s: float = 60.0
    build_slowdown: float = 50.0  # or this many times the unscheduled program's.
    long_build_s: float = 300.0  # Where there is nothing to compare with.
    cuda_start_s: float = 20.0
    board_slowdown: float = 5.0  # A board may be this much slower than this machine.


@dataclass(frozen=True)
class CheckSettings:
    max_tolerance: float = 1 / 8  # However long a sum is.
    library_epsilons: float = 24.0  # CUDA's functions are within 4 each, and a few may follow.
    tf32_error: float = 2**-8  # Eight roundings of an operand to its 11 bits.
    largest_nudge: float = 2**-12  # Of the inputs, to find how sensitive the outputs are.
    slack: float = 8.0  # Times an output's move under that nudge.
    jump: float = 2**-6  # Of the largest output. A larger move is a step, not a rounding.
    safety_sigmas: float = 6.0  # A random sum stays this far within its type's exact integers.
    max_undefined: float = 1 / 4  # The share of NaNs in an output at which other data is tried.
    enough_variety: float = 0.4  # The share of outputs that differ from their neighbours.
    judged_elements: int = 2**14  # Of an output, for its variety.
    scales: tuple[float, ...] = (1.0, 2**-2, 2**-4, 2**-7)  # Of made-up floats, tried in turn.
    damping: float = 3.0  # A scan's sum of n terms gets floats of 1 / (this * sqrt(n)) at most.
    peaks: tuple[float, float] = (2.0, 0.7)  # In each maximum, and in each logical reduction.
    peak: float = 1024.0
    low_peak: float = 8.0
    largest_threshold: float = 2.0**20  # A larger constant in a test stands for infinity.
    unusual_share: float = 1 / 4  # Of the outputs, that an input's extreme values reach.
    chances: int = 32  # With fewer outputs that one step is likely to decide, it gets probes.
    probed_outputs: int = 4  # Of such a reduction,
    probed_depth: int = 4  # through so many stages before it,
    probed_reads: int = 16  # to so many elements of the inputs.
    choosing_s: float = 3.0  # When the reference has run for this long, the probes are enough.
    evaluating_s: float = 1.0  # The most for the evaluator's check of the reference.
    flipped_share: float = 1 / 8  # Of an inexact program's outputs, in which the two may differ.
    kept_bytes: int = 2**26  # A larger probe is made again for each run.


@dataclass(frozen=True)
class BoardSettings:
    session_s: float = 10.0  # Others may be waiting for the board,
    session_per_setup: float = 10.0  # but connecting and sending the data must pay.
    idle_s: float = 3.0  # A board that has had no work for this long goes back to the tracker.
    waiting_s: float = 2.0  # After this long without a board, the user is told.
    shun_s: float = 1.0  # The tracker offers a board that has just failed again at once.
    connect_s: float = 10.0
    reply_s: float = 2.0  # A board ends a hanging kernel itself. Silent for longer, it is frozen.
    visit_s: float = 600.0  # For running a whole network.
    final_attempts: int = 6  # Sessions that may end under one final re-measurement.
    noise_cost: float = 10.0  # Timings that scatter by a tenth halve a board's reward.
    tracker_s: float = 4.0  # For the tracker to answer.
    ping_s: float = 2.0  # A machine that loses power closes no connection.
    key_s: float = 2.0  # A server takes a moment to register.
    retry_s: float = 0.5
    poll_s: float = 0.05


@dataclass(frozen=True)
class MachineSettings:
    chains: int = 12  # Independent multiply-adds, which fill any CPU's pipes.
    steps: int = 100_000  # About a quarter of a millisecond.
    runs: int = 7
    least_bytes: int = 2**18  # Reading fewer takes as long as starting the threads.
    most_bytes: int = 2**26  # Beyond the caches that a core has a share of.
    profile_s: float = 0.5


TIMING, TIMEOUTS = TimingSettings(), TimeoutSettings()
CHECK, BOARDS = CheckSettings(), BoardSettings()
MACHINE = MachineSettings()
