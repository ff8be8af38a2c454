"""A trace's sampling instructions, as knobs."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field

from harl.core.json_lines import Json
from harl.core.sketch import ROOT, Choice, Head, Ints, Tiling
from harl.core.trial import TraceJson

_UNROLL_KEYS = (
    "meta_schedule.unroll_explicit",
    "meta_schedule.unroll_implicit",
    "pragma_auto_unroll_max_step",
)
_SAMPLES_OF_UNKNOWN = 16


@dataclass
class Knobs:
    """Translates between a decision vector and the decisions of a trace, by instruction index."""

    tilings: dict[int, Tiling] = field(default_factory=dict)
    choices: dict[int, Choice] = field(default_factory=dict)
    locations: dict[int, int] = field(default_factory=dict)
    """The slots of compute locations. Which values they take follows from the stages."""
    tables: dict[int, dict[int, Json]] = field(default_factory=dict)
    """For each choice, TVM's decision for each value."""
    width: int = 0
    understood: bool = True
    """False if a decision is of an unknown kind. It may then change any loop."""

    @classmethod
    def of(cls, trace: TraceJson, resample: Callable[[int, int], Json]) -> Knobs:
        """`resample(index, seed)` draws an instruction's decision anew, or gives None."""
        knobs, (instructions, decisions) = cls(), trace
        unrolled = {
            inputs[1]
            for kind, inputs, attributes, _ in instructions
            if kind == "Annotate" and attributes[0] in _UNROLL_KEYS and isinstance(inputs[1], str)
        }
        for index, decision in decisions:
            kind, _, attributes, outputs = instructions[index]
            if kind == "SamplePerfectTile" and min(decision) > 0:
                extent = math.prod(decision)
                cap = attributes[1] if attributes[1] > 0 else extent
                knobs.tilings[index] = Tiling(knobs._new_slots(len(decision)), extent, cap)
            elif kind == "SampleComputeLocation":
                (knobs.locations[index],) = knobs._new_slots(1)
            elif kind == "SampleCategorical":
                possible = enumerate(zip(*attributes, strict=True))
                table = {value: i for i, (value, chance) in possible if chance > 0}
                knobs._add_choice(
                    index, table, Head.UNROLL if outputs[0] in unrolled else Head.OTHER
                )
            else:
                seen, knobs.understood = [decision], False
                for seed in range(1, _SAMPLES_OF_UNKNOWN):
                    if (drawn := resample(index, seed)) is not None and drawn not in seen:
                        seen.append(drawn)
                knobs._add_choice(index, dict(enumerate(seen)), Head.OTHER)
        return knobs

    def untiled(self) -> list[int]:
        """The decision vector that tiles nothing and leaves every stage at the root."""
        vector = [1] * self.width
        for tiling in self.tilings.values():
            vector[tiling.slots[0]] = tiling.extent
        for choice in self.choices.values():
            vector[choice.slot] = choice.values[0]
        for slot in self.locations.values():
            vector[slot] = ROOT
        return vector

    def decisions(self, vector: Ints | list[int]) -> dict[int, Json]:
        decisions: dict[int, Json] = {i: int(vector[slot]) for i, slot in self.locations.items()}
        for index, tiling in self.tilings.items():
            decisions[index] = [int(vector[slot]) for slot in tiling.slots]
        for index, choice in self.choices.items():
            decisions[index] = self.tables[index][int(vector[choice.slot])]
        return decisions

    def vector(self, decisions: list[Json]) -> list[int]:
        """The vector of a trace's decisions, given in the order of their instructions."""
        vector = self.untiled()
        indices = sorted([*self.tilings, *self.choices, *self.locations])
        for index, decision in zip(indices, decisions, strict=False):
            if index in self.tilings:
                for slot, factor in zip(self.tilings[index].slots, decision, strict=True):
                    vector[slot] = max(factor, 1)
            elif index in self.locations:
                vector[self.locations[index]] = decision
            else:
                for value, option in self.tables[index].items():
                    if option == decision:
                        vector[self.choices[index].slot] = value
        return vector

    def _add_choice(self, index: int, table: dict[int, Json], head: Head) -> None:
        self.tables[index] = table
        self.choices[index] = Choice(self._new_slots(1)[0], tuple(sorted(table)), head)

    def _new_slots(self, count: int) -> tuple[int, ...]:
        self.width += count
        return tuple(range(self.width - count, self.width))
