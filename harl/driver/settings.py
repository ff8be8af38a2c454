"""Settings of the rounds, and of the time that is kept for the end of a run."""

from dataclasses import dataclass


@dataclass(frozen=True)
class DriverSettings:
    first_batch: int = 6  # Small, so that the cost model gets its first timings soon.
    batch: int = 12  # Large enough to keep search a small share of the time.
    max_batch: int = 64  # Batches grow with a task's trials, up to this.
    light_share: float = 0.002  # A task with less of a network's latency starts with one trial.
    resumed: int = 16  # A later run takes up the structures of so many of the fastest trials.
    patience: int = 128  # A run has converged after at least this many trials with no gain.
    min_gain: float = 0.02  # A smaller share of the latency doesn't count as a gain.
    roofline: float = 0.92  # A subgraph stops at this share of its roofline's speed.
    negligible_share: float = 0.03  # A run ends if the unfinished tasks have less of the latency.
    roofline_from_s: float = 2e-5  # A shorter kernel's latency is mostly call overhead.
    hopeless_trials: int = 48  # A task is given up if so many trials all fail.
    straggler_slowdown: float = 5.0  # A build is stopped once it is this much slower than usual,
    straggler_share: float = 1 / 50  # and has also taken this share of the time limit.
    first_build_s: float = 3.0  # Extra time for the first build, which may overrun the limit.
    final_s: float = 1.0  # The final re-measurement takes the longest of this time,
    final_rounds: int = 4  # so many runs of each finalist,
    final_share: float = 1 / 25  # and this share of the run, which outlasts a burst of noise.
    board_patience_s: float = 60.0  # The final re-measurement waits this long for a board.
    choice_s: float = 0.8  # Kept for building and timing the algorithms of one step of a network,
    choice_share: float = 1 / 40  # up to this share of the time limit for all steps together.
    exit_s: float = 0.3  # Kept for the export of the database, and the summary.
    default_slowdown: float = 3.0  # The default schedule is timed unless it takes this many times
    default_cheap_s: float = 0.05  # the best latency, plus this.
    heavy_share: float = 0.01  # A subgraph with this share of the iterations warns if unscheduled.
    tiny_iterations: int = 256  # A smaller subgraph takes no longer than its call overhead.
    most_steps_per_s: float = 8e9  # No core runs an unscheduled program faster. It is refused if
    least_refused_s: float = 30.0  # it would even then need more than this and the time limit.
    build_attempts: int = 4  # How many of the cost model's choices are tried without a trial.


DRIVER = DriverSettings()
