"""What a plan depends on beside its program, and so which kind of plan it is."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import NamedTuple

from harl.core.hardware import Hardware
from harl.kernels.gpu.plan import BlockKnobs, traits_of
from harl.kernels.gpu.traits import suits_gpu
from harl.kernels.plan import Knobs, KnobSpace
from harl.kernels.program import Program, Stage
from harl.kernels.rewrites import Rewrite, rewritten
from harl.kernels.structure import Group, Structure, Style, is_valid


class Machine(NamedTuple):
    cores: int
    """A GPU's are its multiprocessors."""
    vector_bytes: int
    capability: int = 0
    """0 for a CPU."""

    @classmethod
    def of(cls, hardware: Hardware) -> Machine:
        cores = hardware.gpu.multiprocessors if hardware.gpu else hardware.cores
        return cls(cores, hardware.vector_bytes, hardware.capability)

    def rewritten(self, program: Program, rewrites: Collection[Rewrite]) -> Program:
        on_gpu = self.capability > 0
        return rewritten(program, rewrites, self.cores, self.vector_bytes, on_gpu=on_gpu)

    def is_valid(self, stage: Stage, style: Style) -> bool:
        if self.capability:
            return suits_gpu(stage, style, self.capability)
        return is_valid(stage, style) and not style.tensor

    def can_hold(self, structure: Structure) -> bool:
        """A block's shared memory has one size, so it can't hold all of an axis that varies."""
        groups = structure.groups if self.capability else ()
        return all(traits_of(structure, each).is_sized for each in groups)

    def knobs(self, structure: Structure, groups: Sequence[Group] = ()) -> KnobSpace:
        """Of these groups, or of all."""
        if self.capability:
            return BlockKnobs(structure, groups or structure.groups, self.capability)
        return Knobs(structure, groups or structure.groups, self.cores)
