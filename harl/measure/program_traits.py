"""The traits and the arguments of a `Program` of fixed shapes, with no scan. No TVM."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property

import numpy as np

from harl.core.dtypes import Array, is_float, is_integer
from harl.core.errors import HarlError
from harl.kernels.expr import INDEX, Buffer, Expr, Reduction, Var, index, nodes, substituted
from harl.kernels.program import Fold, Program, Stage, loads_in
from harl.measure.check import Argument, Role
from harl.measure.settings import CHECK
from harl.measure.traits import Element, Reduced, Traits, has_many_bits
from harl.sizes.ranges import Sizes

_EXACT = {"const", "var", "load", "result", "add", "sub", "mul", "min", "max", "select", "cast"}
_EXACT |= {"abs", "bitcast"}
_FRAGILE = "div", "mod", "floordiv", "floormod", "shl", "shr"


class ProgramTraits(Traits):
    """The reference's compiler may rearrange the program, so it is not `alike`."""

    _may_fuse_products = True

    def __init__(self, program: Program) -> None:
        super().__init__(thorough=True, alike=False)
        self._program, self._stages = program, len(program.stages)
        self._writers = {x.name: each for each in program.stages for x in each.outputs}
        self._numbers = {each.name: n for n, each in enumerate(program.arguments)}
        self._nodes = every = list(nodes([x for each in program.stages for x in each.values]))
        floats = [each for each in every if is_float(each.dtype)]
        self._stored = {x.dtype for each in program.stages for x in each.outputs}
        self._reductions = [_reduced(*each) for each in self._reducing]
        self._adds = any(x.op == "add" and any(v.dtype != INDEX for v in x.free) for x in floats)
        self._has_calls = any(each.op not in (*_EXACT, "div") for each in floats)
        self._is_inexact = any(
            x.op not in _EXACT or (x.op == "const" and has_many_bits(x.value, x.dtype))
            for x in floats
        )
        self._clamps = any(each.op in ("min", "max") for each in floats)
        self._has_fragile_integers = any(
            x.op in _FRAGILE and not is_float(x.dtype) and loads_in(x.args[1:]) for x in every
        )
        tests = (each for each in every if each.op in ("lt", "le", "eq") and loads_in([each]))
        self._compared = {x.value for each in tests for x in each.args if x.op == "const"}

    def arguments(self, samples: Sequence[Array | None]) -> list[Argument]:
        """With a sample, or None, for each."""
        found, bounds = [], self._index_bounds()
        for buffer, sample in zip(self._program.arguments, samples, strict=True):
            name, steers = buffer.name, buffer.name in bounds
            if bounds.get(name) == 0 and sample is None:
                raise HarlError(
                    f"The values of {name} decide how long the loops are, and none are given."
                )
            role = Role.INDEX if steers and is_integer(buffer.dtype) else Role.INPUT
            role = Role.OUTPUT if name in self._writers else role
            known = name, _shape(buffer), buffer.dtype, role, bounds.get(name) or 1, sample
            found.append(Argument(*known, steers=steers))
        return self.described(found, {})

    def _index_bounds(self) -> dict[str, int]:
        """For each buffer whose values end up in an index, what they must be less than.

        Arithmetic may move an index anywhere, and zero is the likeliest to stay in range. A buffer
        that gives an extent has 0, since no made-up value will do.
        """
        bounds = dict[str, int]()

        def bind(value: Expr, size: int) -> None:
            steps = nodes([value], lambda each: each.op != "load")
            is_bare = all(each.op in ("load", "cast", "min", "max", "const") for each in steps)
            for each in loads_in([value]):
                bound = size if is_bare else min(size, 1)
                bounds[each.value.name] = min(bound, bounds.get(each.value.name, bound))

        for stage in reversed(self._program.stages):
            for node in nodes(stage.values):
                for extent in Reduction.of(node).extents if node.op == "reduce" else ():
                    bind(extent, 0)
                for pair in (
                    zip(node.args[1:], _shape(node.value), strict=True) if node.op == "load" else ()
                ):
                    bind(*pair)
            for output, value in zip(stage.outputs, stage.values, strict=True):
                if output.name in bounds:
                    bind(value, bounds[output.name])
        return bounds

    @cached_property
    def _reducing(self) -> list[tuple[Stage, Reduction]]:
        every = ((each, x) for each in self._program.stages for x in nodes(each.values))
        found = [(stage, Reduction.of(node)) for stage, node in every if node.op == "reduce"]
        return [each for each in found if _reduced(*each).length > 1]

    def _masked(self) -> set[int]:
        zeros = set[Expr | str]()
        for stage in self._program.stages:
            for x in nodes(stage.values):
                sources = x.args[1:] if x.op == "select" else x.args if x.op == "cast" else ()
                is_zero = x.op == "const" and x.value == 0
                if is_zero or zeros & {*sources} or (x.op == "load" and x.value.name in zeros):
                    zeros.add(x)
            zeros |= {
                x.name for x, own in zip(stage.outputs, stage.values, strict=True) if own in zeros
            }
        pairs = (x.args[::step] for x in self._nodes if x.op == "mul" for step in (1, -1))
        names = {x.value.name for x in loads_in(b for a, b in pairs if a in zeros)}
        for stage in reversed(self._program.stages):
            if any(each.name in names for each in stage.outputs):
                names |= {each.value.name for each in stage.loads}
        return {self._numbers[name] for name in names & self._numbers.keys()}

    def _converts(self, source: Callable[[str], bool], result: Callable[[str], bool]) -> bool:
        casts = (x for x in self._nodes if x.op == "cast" and loads_in([x]))
        kinds = ([each.dtype.replace(INDEX, "int32") for each in (*x.args, x)] for x in casts)
        return any(source(before) and result(after) for before, after in kinds)

    def _reads(
        self, end: int, sizes: Sizes, rng: np.random.Generator
    ) -> Iterator[Iterator[Element]]:
        for stage, reduction in self._reducing:
            fold = Fold.of(reduction)
            factors = fold and (fold.term.args if fold.term.op == "mul" else [fold.term])
            is_plain = all(
                x.op == "load" and x.value.name not in self._writers for x in factors or ()
            )
            for _ in range(self._probed_outputs(_reduced(stage, reduction), is_plain=is_plain)):
                point = {each: index(int(rng.integers(each.extent.value))) for each in stage.axes}
                yield self._read(stage, point, end, CHECK.probed_depth)

    def _read(
        self, stage: Stage, point: Mapping[Var, Expr], end: int, depth: int
    ) -> Iterator[Element]:
        """What one element of a stage takes from the inputs, at one end of its reductions."""
        steps = (a for x in nodes(stage.values) if x.op == "reduce" for a in Reduction.of(x).axes)
        places = {**point, **{a: substituted([a.extent - 1], point)[0] * end for a in steps}}
        for node in stage.loads:
            indices, shape = substituted(node.args[1:], places), _shape(node.value)
            if not all(
                i.op == "const" and 0 <= i.value < n for i, n in zip(indices, shape, strict=True)
            ):
                continue
            if (writer := self._writers.get(node.value.name)) is None:
                place = (
                    np.ravel_multi_index([each.value for each in indices], shape) if shape else 0
                )
                yield self._numbers[node.value.name], int(place)
            elif depth:
                yield from self._read(
                    writer, dict(zip(writer.axes, indices, strict=True)), end, depth - 1
                )


def _reduced(stage: Stage, reduction: Reduction) -> Reduced:
    """A loaded extent is no longer than any dimension of what the steps read."""
    most = max((n for x in loads_in(reduction.updates) for n in _shape(x.value)), default=1)
    length = math.prod(most if loads_in([x]) else int(x.high) for x in reduction.extents)
    fold, dtypes = Fold.of(reduction), [each.dtype for each in reduction.accumulators]
    reducer = fold.op if fold and fold.op in ("add", "mul") and dtypes != ["bool"] else None
    factors = fold.term.args if fold and fold.term.op == "mul" else ()
    is_product = sum(len(loads_in([each])) for each in factors) > 1
    return Reduced(reducer, length, math.prod(_shape(stage.outputs[0])), dtypes, is_product)


def _shape(buffer: Buffer) -> tuple[int, ...]:
    return tuple(each.value for each in buffer.shape)
