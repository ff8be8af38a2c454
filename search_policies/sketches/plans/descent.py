"""A quick descent on the cost model, which finds good knobs for one group."""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from harl.core.hardware import Hardware
from harl.core.sketch import Floats, Ints
from harl.cost_models.cpu.plans import PlanFeatures
from harl.cost_models.gpu.plans import BlockFeatures
from harl.kernels.gpu.plan import BlockKnobs
from harl.kernels.plan import Knob, Knobs, KnobSpace, Slot, Threads
from harl.search_policies.sketches.plans.gpu_starts import nudged, usual_knobs
from harl.search_policies.sketches.settings import STRUCTURES

_KEEP = -1
"""In a move, a knob that stays as it is."""
_USUAL = {Knob.ROWS: 4, Knob.VECTORS: 2, Knob.UNROLL: 1, Knob.THREADS: Threads.RUNS, Knob.STEP: 8}
_OF_TILINGS = Knob.TILE, Knob.STEP, Knob.COLUMNS_FIRST, Knob.THREADS


def descended(
    knobs: KnobSpace,
    hardware: Hardware,
    near: Mapping[Slot, int],
    scales: Floats | float = 1.0,
    rounds: int = STRUCTURES.rounds,
) -> tuple[dict[Slot, int], float]:
    """The best knobs that it finds, and their cycles. It starts from those of a `near` structure.

    A round tries every change of one knob, random tiles, and the last round's gains together.
    `scales` multiply the events' costs.
    """
    cycles_of: Callable[[Ints], Floats]
    if isinstance(knobs, BlockKnobs):
        cycles_of, tiled = BlockFeatures(knobs, hardware).cycles, nudged
        usual, rounds = usual_knobs(knobs), 2 * rounds
    else:
        assert isinstance(knobs, Knobs)
        cycles_of = functools.partial(PlanFeatures(knobs, hardware).cycles, scales=scales)
        usual, tiled = {slot: _usual(slot, own) for slot, own in knobs.values.items()}, _tilings
    best, moves = knobs.nearest(usual | dict(near)), _moves(knobs)
    rng, combined = np.random.default_rng(0), best[None]
    for turn in range(rounds):
        # Small tiles would cut the register tiles short, so those are chosen first.
        is_warm = bool(turn or near)
        tilings = tiled(knobs, combined[-1], rng) if is_warm else combined
        rows = np.vstack([best, combined, tilings, np.where(moves == _KEEP, best, moves)])
        cycles = cycles_of(rows)
        order = np.argsort(cycles, kind="stable")
        combined = _combined(best, rows[order], int((cycles < cycles[0]).sum()))
        best, lowest = rows[order[0]], float(cycles[order[0]])
        if is_warm and lowest > (1 - STRUCTURES.least_gain) * cycles[0]:
            break
    return dict(zip(knobs.values, best.tolist(), strict=True)), lowest


def _usual(slot: Slot, values: Sequence[int]) -> int:
    if slot.knob is Knob.TILE:
        return values[max(len(values) - 3, 0) if values[-1] > 64 else -1]
    return _USUAL.get(slot.knob, 0)


def _combined(start: Ints, ranked: Ints, gains: int) -> Ints:
    """The best row, with ever more of the other gains, since those in different knobs add up."""
    rows = [ranked[0]]
    for row in ranked[1 : min(gains, STRUCTURES.tilings)]:
        if not ((row != start) & (rows[-1] != start)).any():
            rows.append(np.where(row != start, row, rows[-1]))
    return np.array(rows)


def _moves(knobs: KnobSpace) -> Ints:
    """Each sets one knob, or both sides of a register tile that is about as large as fits."""
    columns = {slot: number for number, slot in enumerate(knobs.values)}
    changes = [(n, x, n, x) for n, values in enumerate(knobs.values.values()) for x in values]
    for rows in (each for each in knobs.values if each.knob is Knob.ROWS):
        vectors = rows._replace(knob=Knob.VECTORS)
        tiles = itertools.product(knobs.values[rows], knobs.values.get(vectors, ()))
        changes += [(columns[rows], a, columns[vectors], b) for a, b in tiles if 12 <= a * b < 30]
    moves, parts = (
        np.full((len(changes), len(columns)), _KEEP),
        np.array(changes, int).reshape(-1, 4),
    )
    np.put_along_axis(moves, parts[:, ::2], parts[:, 1::2], axis=1)
    return moves


def _tilings(knobs: KnobSpace, start: Ints, rng: np.random.Generator) -> Ints:
    """Random tiles, since changes of one knob can't trade one axis for another."""
    rows = np.tile(start, (STRUCTURES.tilings, 1))
    for number, (slot, values) in enumerate(knobs.values.items()):
        if slot.knob in _OF_TILINGS:
            options = np.array([start[number], values[-1], values[0], *values])
            shares = [0.7, 0.8, 0.8] if slot.knob is Knob.THREADS else [0.25, 0.5, 0.65]
            kinds, others = rng.random((2, len(rows)))
            kinds = np.searchsorted(shares, kinds)
            rows[:, number] = options[
                kinds + (kinds == len(shares)) * (others * len(values)).astype(int)
            ]
    return rows
