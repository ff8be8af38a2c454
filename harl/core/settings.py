"""How results are ranked, and how large an input may be."""

from dataclasses import dataclass


@dataclass(frozen=True)
class RankingSettings:
    floor_bytes: int = 4096  # Added to a size, so that a size of 0 doesn't outweigh any latency.
    least_latency_weight: float = 1e-3  # It breaks ties between other objectives.
    finalists: int = 6
    close: float = 1.5  # No noise hides that a kernel is this much slower than the best.
    quickest: int = 3  # Finalists by one sample: a disturbance may have skewed the scale.
    close_way: float = 1.25  # A way of computing a step that is nearer may yet overtake.


@dataclass(frozen=True)
class InputLimits:
    line_characters: int = 32 * 2**20  # The largest subgraph has some hundred thousand.
    log_bytes: int = 512 * 2**20  # About 100,000 trials.
    blocks: int = 256  # TVM's rules take minutes beyond this, or beyond so many loops.
    loops: int = 32
    operations: int = 100_000  # In one stage's expression. A build of more takes minutes.
    memory_copies: int = 4  # Of the arguments: themselves, their first values, answers, a copy.


RANKING, INPUT = RankingSettings(), InputLimits()
