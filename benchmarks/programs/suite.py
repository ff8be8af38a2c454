"""The programs, by family."""

from collections.abc import Callable, Mapping, Sequence

import torch

from benchmarks.programs import (
    held_out,
    irregular,
    layers,
    pairwise,
    products,
    recurrences,
    stencils,
    tvm_workloads,
)
from benchmarks.programs.program import Program, shrunk

FAMILIES: dict[str, Mapping[str, Callable[..., Program]]] = {
    module.__name__.rpartition(".")[2]: module.PROGRAMS
    for module in (
        tvm_workloads,
        stencils,
        products,
        pairwise,
        irregular,
        recurrences,
        layers,
        held_out,
    )
}
DEFAULT = [family for family in FAMILIES if family != "held_out"]
PROGRAMS = {name: make for family in FAMILIES.values() for name, make in family.items()}


def chosen(names: Sequence[str]) -> list[str]:
    """The programs with these names or in these families, or else those of the default run."""
    members = (each for name in names or DEFAULT for each in FAMILIES.get(name, [name]))
    return list(dict.fromkeys(members))


def program(name: str, *, small: bool = False) -> Program:
    """With the same inputs in any process. Those that are held out have no `small` form."""
    torch.manual_seed(0)
    return PROGRAMS[name](shrunk) if small else PROGRAMS[name]()
