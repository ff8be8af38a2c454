"""Settings of the sketch rules."""

from dataclasses import dataclass


@dataclass(frozen=True)
class RuleSettings:
    parallel_from: int = 8192  # Elements. Fewer are done before other threads start.
    sums: int = 4  # Vectors of a reduction, to hide the latency of an addition.
    max_table: int = 8  # An axis that is no longer is unrolled, to drop its tests.
    lanewise_rows: int = 4  # Their partial results stay in registers.
    lanewise_vectors: tuple[int, ...] = (1, 4)  # More take longer to combine.
    max_unroll: int = 4  # Of the reduction. More only lengthens the build.
    inlined_growth: int = 256  # The expression nodes that inlining one stage may add.
    inlined_nesting: int = 2  # Of indices that divide or gather, in one another.
    describing_effort: int = 4000  # The blocks that are replayed for TVM's sketches, in about 3 s,
    effort_beside_plans: int = 600  # and where those serve only the stock database.


@dataclass(frozen=True)
class TileSettings:
    max_vectors: int = 8  # Across a tile.
    max_rows: int = 14  # Each row needs a pointer.
    cache_ways: int = 8  # Of the first cache.
    max_plans: int = 9  # Each is a sketch, which takes time to describe.
    within: float = 1.2  # A plan that is estimated to be slower than this gets no sketch.
    copy_cycles_per_byte: float = 1 / 12
    shared_pack_cost: int = 4  # Times a core's own, for panels that another wrote.
    transpose_cycles: float = 1.2  # For an element that moves across its rows.
    guarded_cost: float = 1.5  # Of a tile that checks its bounds at every step.
    share_cost: float = 1.05  # Uneven shares must be clearly better than another tile.


@dataclass(frozen=True)
class Effort:
    """Of the search for one program's structures."""

    stages: int  # That are judged. Some 300 take a second.
    cycles: float  # Of the kernel, for each of those.
    most: int  # The structures that become sketches.
    start_within: float  # One that starts this much slower than the best is not improved.
    winograds: int  # The sizes of Winograd's tile that are tried.


@dataclass(frozen=True)
class StructureSettings:
    within: float = 1.6  # One that is estimated to be so much slower than the best gets no sketch.
    vector_axes: int = 3  # That are tried for a stage; and as many for its rows and its steps.
    pack_from: float = 4.0  # Uses of each element, from which packing an operand may pay.
    memory_cost: float = 0.03  # The share of speed that halving its buffers is worth.
    least_gain: float = 0.005  # For which a change is kept.
    most_knobs: int = 48  # That a run searches: those of the stages with the most work.
    rounds: int = 6  # Of the descent on a group's knobs,
    edit_rounds: int = 2  # and of one in a structure that the agent has edited.
    edited_stages: int = 12  # Those with the most work.
    tilings: int = 96  # Random ones, in each of its rounds.


STRUCTURES = StructureSettings()
THOROUGH, QUICK = Effort(400, 1, 6, 3.0, 2), Effort(100, 5000, 2, 1.3, 1)
RULES = RuleSettings()
TILES = TileSettings()
