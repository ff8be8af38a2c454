"""A thread's loads and stores. Those of adjacent, aligned elements become one instruction.

Here a load gives zero where its guard is false.
"""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from harl.core.dtypes import bits
from harl.core.gpu import REGISTER_BYTES, VECTOR_BYTES
from harl.kernels import dots
from harl.kernels.expr import (
    INDEX,
    TRUE,
    Buffer,
    Expr,
    const,
    dot,
    every,
    flat,
    index,
    linear,
    load,
    nodes,
    terms_of,
)
from harl.kernels.gpu import instructions
from harl.kernels.gpu.builder import ThreadBuilder
from harl.kernels.nest import Address, Memory, Value
from harl.kernels.program import conjuncts, loads_in


@dataclass(frozen=True)
class Storage:
    """Where a buffer's elements lie. With no `pitches`, they lie as its shape says."""

    memory: Memory
    pitches: Sequence[Expr] = ()
    is_shared: bool = False
    origins: Sequence[Expr] = ()
    extents: Sequence[int] = ()
    """With `origins`, the region that shared memory holds, from the element `base` on."""
    base: Expr | int = 0
    ring: int | None = None
    """A dimension that wraps around at its extent."""

    def offset(self, shape: Sequence[Expr], indices: Sequence[Expr]) -> Expr:
        if not self.pitches:
            return flat(indices, shape) + self.base
        return dot(self.within(indices) if self.origins else indices, self.pitches) + self.base

    def within(self, indices: Sequence[Expr]) -> list[Expr]:
        """The indices in its region."""
        places = [i - origin for i, origin in zip(indices, self.origins, strict=True)]
        if self.ring is not None:
            places[self.ring] = indices[self.ring] % self.extents[self.ring]
        return places


def is_aligned(offset: Expr, count: int) -> bool:
    terms, constant = terms_of(offset)
    return all(each % count == 0 for each in (*terms.values(), constant))


@functools.lru_cache(maxsize=16384)
def plain_guard(guard: Expr) -> Expr:
    """One spelling for equal tests of indices: `4 * t + 3 < 16` and `4 * t < 16` are `t < 4`."""

    def lowest_terms(test: Expr) -> Expr:
        if test.op != "lt" or test.args[0].dtype != INDEX:
            return test
        terms, constant = terms_of(test.args[0])
        factor = math.gcd(*terms.values())
        return linear(((x, n // factor) for x, n in terms.items()), constant // factor) < 0

    return every(sorted({*map(lowest_terms, conjuncts(guard))}, key=lambda each: each.order))


class Accesses:
    def __init__(self, builder: ThreadBuilder, storages: dict[str, Storage]) -> None:
        self._builder, self.storages = builder, storages
        self._vectors: dict[Expr, Sequence[Expr]] = {}
        """Of each expected load, those that one instruction makes with it."""
        self._loaded: dict[tuple[Value, ...], Value] = {}
        self.has_copies = False
        """Whether asynchronous copies have started that no wait has followed."""
        builder.load = self._load

    def offset(self, node: Expr) -> Expr:
        return self.storages[node.value.name].offset(node.value.shape, node.args[1:])

    def is_shared(self, node: Expr) -> bool:
        return self.storages[node.value.name].is_shared

    def address(self, node: Expr, offset: Expr | None = None, mask: Expr = TRUE) -> Address:
        offset = self.offset(node) if offset is None else offset
        builder, constant = self._builder, terms_of(offset)[1]
        memory, test = self.storages[node.value.name].memory, plain_guard(mask)
        base, lanes = (
            builder.value(offset - constant),
            None if test is TRUE else builder.value(test),
        )
        return Address(memory, base, constant, 1, lanes)

    def expect(self, values: Iterable[Expr]) -> None:
        """These are computed next, so their loads may share instructions."""
        knows = self._builder.knows
        new = (x for x in nodes(values, lambda each: not knows(each)) if not knows(x))
        vectors = self._in_vectors([x for x in new if x.op == "load"])
        self._vectors = {node: each for each in vectors for node in each}

    def as_word(self, node: Expr) -> Expr:
        """A `word` of four adjacent bytes as one load."""
        if any(x.op != "load" for x in node.args) or self._in_vectors(node.args) != [[*node.args]]:
            return node
        first, storage = node.args[0], self.storages[node.args[0].value.name]
        words = Buffer(f"{first.value.name}.as_words", "int32", (index(1),))
        self.storages[words.name] = Storage(
            Memory(storage.memory.name, "int32"), (), storage.is_shared
        )
        return load(words, [self.offset(first) // dots.WORD], plain_guard(first.args[0]))

    def store(self, places: Sequence[Expr], values: Sequence[Expr]) -> None:
        """Each place is given as a load, whose guard says whether it is stored."""
        by_place = dict(zip(places, values, strict=True))
        for vector in self._in_vectors([each for each in by_place if each.op == "load"]):
            parts = tuple(self._builder.value(by_place[each]) for each in vector)
            whole = self._loaded.get(parts) or parts[0]
            if whole.lanes < len(parts):
                whole = self._builder.compute("vector", *parts, lanes=len(parts))
            self._builder.write(self.address(vector[0], mask=vector[0].args[0]), whole)

    def fetch(
        self, places: Sequence[Expr], values: Sequence[Expr], *, is_async: bool
    ) -> Callable[[], None]:
        """Start to fill shared memory from global memory. What it returns ends that."""
        left = {x: value for x, value in zip(places, values, strict=True) if x.op == "load"}
        for vector in self._in_vectors(list(left)) if is_async else ():
            for targets in self._copyable(vector, [left[each] for each in vector]):
                first, size = left[targets[0]], len(targets) * bits(targets[0].dtype) // 8
                ends = self.address(targets[0]), self.address(first)
                valid = self._builder.value(plain_guard(first.args[0]))
                for _ in self._builder.only_if(plain_guard(targets[0].args[0])):
                    self._builder.call(instructions.copy(size), *ends, valid)
                self.has_copies = True
                for each in targets:
                    del left[each]
        self.expect(left.values())
        for each in loads_in(left.values()):
            self._builder.value(each)
        storages = dict(self.storages)

        def end() -> None:
            now, self.storages = self.storages, storages
            self.store(list(left), list(left.values()))
            self.storages = now

        return end

    def fresh(self, node: Expr) -> Value:
        """A load that must see the stores before it."""
        return self._read([node])

    def _copyable(self, places: Sequence[Expr], values: Sequence[Expr]) -> Iterator[Sequence[Expr]]:
        """The parts of a vector that are plain copies of an aligned one."""
        if len(places) * bits(places[0].dtype) < 8 * REGISTER_BYTES:
            return
        if all(x.op == "load" for x in values) and self._in_vectors(values) == [[*values]]:
            yield places
        elif half := len(places) // 2:
            yield from self._copyable(places[:half], values[:half])
            yield from self._copyable(places[half:], values[half:])

    def _in_vectors(self, accesses: Sequence[Expr]) -> list[list[Expr]]:
        """Each in one list. Those of a list follow one another in memory, under one guard."""
        clusters, found = defaultdict[tuple[object, ...], dict[int, Expr]](dict), []
        for node in dict.fromkeys(accesses):
            constant = terms_of(offset := self.offset(node))[1]
            key = offset - constant, node.value.name, plain_guard(node.args[0])
            if clusters[key].setdefault(constant, node) is not node:
                found.append([node])
        for (base, *_), cluster in clusters.items():
            assert isinstance(base, Expr)
            while cluster:
                first = min(cluster)
                item = bits(cluster[first].dtype) // 8
                width = VECTOR_BYTES // item
                while not is_aligned(base + first, width) or any(
                    first + n not in cluster for n in range(width)
                ):
                    width //= 2
                width = width if width * item >= REGISTER_BYTES else 1
                found.append([cluster.pop(first + n) for n in range(width)])
        return found

    def _load(self, node: Expr) -> Value:
        vector = self._vectors.get(node, [node])
        if not vector[1:]:
            return self._read(vector)
        parts = self._builder.lanes_of(whole := self._read(vector))
        self._loaded[tuple(parts)] = whole
        for each, part in zip(vector, parts, strict=True):
            self._builder.define(each, part)
        return parts[vector.index(node)]

    def _read(self, vector: Sequence[Expr]) -> Value:
        address = self.address(vector[0], mask=vector[0].args[0])
        return self._builder.read(address, len(vector))


def zero_filled(node: Expr) -> Expr:
    """A `select` between a load and zero as one load."""
    test, value, other = node.args
    if value.op != "load" or other is not const(0, other.dtype):
        return node
    return load(value.value, value.args[1:], value.args[0] & test)
