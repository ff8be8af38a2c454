"""How a host describes a sketch to the engine: knobs, stages and limits.

A schedule of a sketch is a *decision vector*: integers, one in each *slot*. A tiling owns one slot
for each of its levels, which holds that level's factor. A choice owns one, which holds its value.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Callable, Container, Hashable, Sequence
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar, runtime_checkable

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]
Floats = NDArray[np.floating]
Mask = NDArray[np.bool_]
Candidate_co = TypeVar("Candidate_co", covariant=True)

INLINE = -2
"""The compute-at value that folds a stage into its consumer."""
ROOT = -1
"""The compute-at value that gives a stage a loop nest of its own."""


def ceil_div(a: Ints | int, b: Ints | int) -> Ints:
    quotient: Ints = -np.floor_divide(-a, b)
    return quotient


class Head(enum.IntEnum):
    """The agent's action heads. Each knob is moved by one."""

    TILING = 0
    COMPUTE_AT = 1
    PARALLEL = 2
    UNROLL = 3
    OTHER = 4


class Kind(enum.Enum):
    """How a loop runs. `PARALLEL` and `VECTOR` say that it may: the decisions settle whether."""

    SERIAL = "serial"
    PARALLEL = "parallel"
    VECTOR = "vector"
    GPU_BLOCK = "block"
    GPU_VIRTUAL_THREAD = "vthread"
    GPU_THREAD = "thread"


@dataclass(frozen=True)
class Term:
    """A constant times the product of some slots."""

    scale: float = 1
    slots: tuple[int, ...] = ()

    def __mul__(self, other: Term) -> Term:
        return Term(self.scale * other.scale, self.slots + other.slots)

    def __call__(self, decisions: Ints) -> Floats:
        """Its value for one decision vector, or for each row of a batch."""
        value: Floats = self.scale * decisions[..., self.slots].prod(axis=-1, dtype=np.float64)
        return value


@dataclass(frozen=True)
class Tiling:
    """Factors whose product is `extent`, outermost first."""

    slots: tuple[int, ...]
    extent: int
    max_innermost: int


@dataclass(frozen=True)
class Role:
    """What a choice of a generated kernel means, in terms that are the same in any program."""

    kind: int
    """Which knob or which edit it is. Those of a GPU alone count down from -1."""
    stage: int
    """The rank by work of the stage that it changes."""
    traits: tuple[float, ...]
    """Of that stage, and of the axis that it concerns."""


@dataclass(frozen=True)
class Choice:
    """One of `values`, which ascend. Any decision that a host doesn't understand is one of these.

    A value that names a loop exists only while that loop has more than one iteration. `needs` then
    holds, for each value, the extent that must exceed 1; a missing value means the next one down.
    """

    slot: int
    values: tuple[int, ...]
    head: Head = Head.OTHER
    needs: tuple[Term | None, ...] = ()
    role: Role | None = None


@dataclass(frozen=True)
class Loop:
    """One level of one axis. A fused loop is several of these with the same `depth`.

    Loops that always have one iteration are left out, so depths may skip.
    """

    depth: int
    axis: int
    extent: Term
    step: Term = Term()
    """How far one iteration moves along the axis."""
    reduction: bool = False
    kind: Kind = Kind.SERIAL


@dataclass(frozen=True)
class Access:
    """A read or a write of a buffer."""

    buffer: str
    shape: tuple[int, ...]
    item_bytes: int
    slopes: tuple[tuple[float, ...], ...]
    """For each axis, how far a step moves each index. Where an index is not affine, the mean; where
    it depends on data, the whole dimension. A write ignores reduction loops."""
    write: bool = False
    scope: str = "global"
    packed: bool = False
    """TVM lays the buffer out in the order in which the loops read it."""


@dataclass(frozen=True)
class Attach:
    """A stage runs inside the loop of stage `host` at `depth`, or at the depth held in `slot`."""

    host: int
    buffer: str | None
    """What the two stages exchange. The host's use of it sets the size of the attached tile."""
    depth: int = ROOT
    slot: int | None = None


@dataclass(frozen=True)
class Stage:
    """One statement in its loops. An attached stage lists the loops that it would have alone."""

    name: str
    loops: tuple[Loop, ...]
    accesses: tuple[Access, ...]
    operations: int = 1
    """Arithmetic operations in one iteration."""
    calls: int = 0
    """Calls of the maths library in one iteration."""
    branches: int = 0
    attach: Attach | None = None
    parallel_slot: int | None = None
    """Holds a depth: the `PARALLEL` loops above it are fused and run in parallel."""
    parallel_depth: int = 0
    """That depth, where the sketch has fixed it."""
    unroll_slot: int | None = None
    """Holds the most statements that inner loops may be unrolled into."""
    max_vector: int = 0
    """The longest `VECTOR` loop that TVM vectorises."""
    fetch_slot: int | None = None
    """Where a block's threads fill shared memory together: holds the elements of each load."""

    @property
    def fixed_guest(self) -> bool:
        """Whether the sketch itself has put it inside another stage."""
        return self.attach is not None and self.attach.slot is None

    def loop_extent(self, depth: int) -> Term:
        """The extent of the whole loop at a depth."""
        return math.prod((x.extent for x in self.loops if x.depth == depth), start=Term())


@dataclass(frozen=True)
class Limit:
    """What a device demands: the sum of `terms` is at most `most`."""

    name: str
    terms: tuple[Callable[[Ints], Floats], ...]
    most: float


@dataclass(frozen=True)
class Sketch:
    """A family of schedules."""

    name: str
    tilings: tuple[Tiling, ...]
    choices: tuple[Choice, ...]
    stages: tuple[Stage, ...]
    limits: tuple[Limit, ...] = ()
    buffers: int = 1
    """The copies of each shared tile that a software pipeline keeps."""
    problem: object = None
    """In place of the stages, what the cost model needs to know of a generated kernel."""
    starts: tuple[tuple[int, ...], ...] = ()
    """Decision vectors that are known to be promising."""
    clamped: Callable[[Ints], Ints] | None = None
    """Where one choice limits another, it gives a batch's decisions as they take effect."""

    @property
    def width(self) -> int:
        """The length of a decision vector."""
        return sum(len(tiling.slots) for tiling in self.tilings) + len(self.choices)

    def outermost(self) -> Ints:
        """The decision vector that tiles nothing and takes each choice's first value."""
        decisions = np.ones(self.width, np.int64)
        for tiling in self.tilings:
            decisions[tiling.slots[0]] = tiling.extent
        for choice in self.choices:
            decisions[choice.slot] = choice.values[0]
        return decisions

    def work(self, stage: Stage) -> float:
        """A stage's operations, were it computed once."""
        decisions = self.outermost()
        iterations = math.prod(float(loop.extent(decisions)) for loop in stage.loops)
        return iterations * max(stage.operations + stage.calls, 1)


def staged_operands(stages: Sequence[Stage], host: int) -> dict[int, Stage]:
    """A stage's reads that go through shared memory, each with the stage that fills that."""
    guests = [s for s in stages if s.attach and s.attach.host == host]
    writers = {guest.accesses[0].buffer: guest for guest in guests}
    staged = {}
    for index, access in enumerate(stages[host].accesses):
        writer = None if access.write else writers.get(access.buffer)
        if writer and not access.scope.startswith("shared"):  # A tensor core's fragment.
            writer = writers.get(writer.accesses[-1].buffer)
        if writer and writer.accesses[0].scope.startswith("shared"):
            staged[index] = writer
    return staged


@dataclass(frozen=True)
class Realised(Generic[Candidate_co]):
    """A host's candidate."""

    candidate: Candidate_co
    decisions: Ints
    """What TVM really applied: it silently replaces decisions that don't fit."""
    program: Hashable
    """Equal for candidates that are the same program."""


class HostSketch(Protocol[Candidate_co]):
    """All that the engine knows of a host. tests/search_policies/contract.py holds hosts to it."""

    @property
    def description(self) -> Sketch:
        """Its root stages have the extents that the realised program has."""

    def realise(self, decisions: Ints) -> Realised[Candidate_co] | None:
        """The candidate, or None where TVM refuses it; a refusal never raises.

        Realising the applied decisions again gives the same program.
        """


@runtime_checkable
class EditableSketch(HostSketch[Candidate_co], Protocol[Candidate_co]):
    """A sketch from which the search can make others, by changing its structure."""

    @property
    def identity(self) -> Hashable:
        """Equal for sketches that have the same schedules."""

    @property
    def edits(self) -> Sketch:
        """It has a choice between 0 and 1 for each change, such as the fusion of one stage."""

    def edited(
        self, edits: Ints, near: Ints, known: Container[Hashable]
    ) -> EditableSketch[Candidate_co] | None:
        """With those changes, and with starts like the decisions `near`. None if it is `known`."""
