"""A network's distinct kernels. One whose sizes vary has a subgraph to tune for each cell."""

import itertools
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import tvm_ffi
from tvm import tirx

from harl.graph.graph import is_weight
from harl.graph.kernels.recipe import Recipe
from harl.graph.ops.tensor import Tensor
from harl.graph.settings import GRAPH
from harl.sizes.ranges import Coverage, Ranges, Sizes, cells_of, drawn_from, holds, text_of
from harl.sizes.settings import RANGES
from harl.sizes.symbolic import value_of
from harl.tir.variables import in_cell, variables_in

BACKWARDS = "_backwards"
"""It ends the symbol of a kernel's other form."""


@dataclass(frozen=True)
class Subgraph:
    name: str
    func: tirx.PrimFunc
    weights: frozenset[int]
    """The parameters that are given weights."""
    share: float = 1
    """Of its kernel's calls."""
    cell: Ranges = field(default_factory=dict)
    finish: Callable[[], tirx.PrimFunc] | None = None

    @cached_property
    def untuned(self) -> tirx.PrimFunc:
        """What runs if it gets no schedule."""
        return self.finish().without_attr("global_symbol") if self.finish else self.func


@dataclass(frozen=True)
class Routine:
    name: str
    subgraphs: range
    ranges: Ranges
    meanings: Mapping[str, int]
    """Each variable's size, in the network's symbols."""

    @property
    def symbol(self) -> str:
        return f"kernel{self.subgraphs[0]}_{self.name.partition(' ')[0]}"

    def sizes_at(self, sizes: Sizes) -> Sizes:
        return {name: value_of(size, sizes) for name, size in self.meanings.items()}


@dataclass(frozen=True, eq=False)
class Call:
    routine: Routine
    arguments: Sequence[Tensor]
    results: Sequence[Tensor]
    backwards: bool = False
    """Whether each core is to take its columns from the last to the first."""


class Catalogue:
    def __init__(self, coverage: Coverage) -> None:
        self.subgraphs: list[Subgraph] = []
        self._coverage, self._draws = coverage, drawn_from(coverage.usual)
        self._names = Counter[str]()
        self._by_key: dict[Hashable, Routine] = {}
        self._by_hash: dict[Hashable, tuple[tirx.PrimFunc, Routine]] = {}

    def call(self, recipe: Recipe) -> Call:
        if recipe.key not in self._by_key:
            self._by_key[recipe.key] = self._enrol(recipe)
        return Call(self._by_key[recipe.key], recipe.arguments, recipe.results)

    def covering_sizes(self) -> list[Sizes]:
        """A few of the network's sizes, among which each subgraph runs."""
        routines = [each for _, each in self._by_hash.values() if each.ranges]
        candidates = sorted(drawn_from(self._coverage.tuned), key=lambda each: sum(each.values()))
        runs = [
            {i for each in routines for i in self._running(each, sizes)} for sizes in candidates
        ]
        found, left = [], set[int]().union(*runs)
        while left:
            best = max(range(len(runs)), key=lambda number: len(runs[number] & left))
            found.append(candidates[best])
            left -= runs[best]
        return found

    def _running(self, routine: Routine, sizes: Sizes) -> list[int]:
        own = routine.sizes_at(sizes)
        return [index for index in routine.subgraphs if holds(self.subgraphs[index].cell, own)]

    def _enrol(self, recipe: Recipe) -> Routine:
        func, extents = recipe.write().without_attr("global_symbol"), recipe.extents
        meanings = extents.meanings if extents else {}
        key = tvm_ffi.structural_hash(func), *(meanings[str(v.name)] for v in variables_in(func))
        key = (recipe.key,) if recipe.finish else key
        if key in self._by_hash and tvm_ffi.structural_equal(self._by_hash[key][0], func):
            return self._by_hash[key][1]
        weights = frozenset(i for i, t in enumerate(recipe.arguments) if is_weight(t))
        data = [t for t in recipe.arguments if not is_weight(t)][:1]
        between = "x" if extents is None else " x "
        shapes = ">".join(between.join(map(str, t.shape)) for t in (*data, recipe.results[0]))
        name, first = f"{recipe.name} {shapes}".strip(), len(self.subgraphs)
        self._names[name] += 1
        name += f" ({self._names[name]})" * (self._names[name] > 1)
        if extents is None:
            self.subgraphs.append(Subgraph(name, func, weights, finish=recipe.finish))
        else:
            most = RANGES.product_cells if recipe.multiplies else RANGES.other_cells
            plain = func.attrs.get("tirx.is_scheduled") or extents.largest < GRAPH.parallel_from
            cells = cells_of(extents.tuned, 1 if plain else most)
            drawn = list(map(Routine(name, range(0), {}, meanings).sizes_at, self._draws))
            for cell in cells:
                count = len(list(itertools.compress(drawn, (holds(cell, x) for x in drawn))))
                where = text_of({str(meanings[label]): ends for label, ends in cell.items()})
                label = f"{name} at {where}" if len(cells) > 1 else name
                share = max(count, 1) / len(drawn)
                self.subgraphs.append(Subgraph(label, in_cell(func, cell), weights, share, cell))
        routine = Routine(
            name, range(first, len(self.subgraphs)), extents.ranges if extents else {}, meanings
        )
        self._by_hash[key] = func, routine
        return routine
