"""Settings of progress, reports, and the comparison with the libraries."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ReportSettings:
    quiet_s: float = 10.0  # In a pipe, a line is printed for each gain of 1%, and this often.
    rows: int = 16  # Of a table, so that it fits a screen.
    gain: float = 0.02  # A smaller one is within the noise.
    vector_points: int = 1000  # More are drawn as one image, to keep the page small.
    overlay_height: float = 2.5  # Of the axis of latency, over the slowest run's best.
    code_timeout_s: float = 120.0  # For TVM's import and one replay.
    pause_from_s: float = 600.0  # In a host's log, a longer gap lies between two runs.
    rounds: int = 9  # Of the winner and the libraries in turn.
    sweep_sizes: int = 10  # Of a range, from end to end,
    sweep_rounds: int = 3  # with so many rounds at each.
    sweep_s: float = 4.0  # For a network and its library at all of them.
    turn_s: float = 0.05  # A turn has four calls and lasts this long,
    long_turn_s: float = 0.3  # or ends after this.
    pause_s: float = 0.2  # For the threads of the pool that ran last to stop spinning.


REPORT = ReportSettings()
