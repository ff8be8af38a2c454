"""The loads and stores of a register tile.

Adjacent lanes are one instruction. Lanes that lie a few elements apart are shuffled out of whole
vectors. Where lanes lie far apart but the tile's rows are adjacent, a block is transposed. Only
what is left is moved lane by lane.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

from harl.kernels.builder import Builder, Lane, lane_of
from harl.kernels.expr import (
    TRUE,
    Expr,
    dot,
    every,
    flat,
    index,
    least,
    linear,
    load,
    most,
    nodes,
    select,
    substituted,
    terms_of,
)
from harl.kernels.nest import Address, Call, Memory, Prefetch, Value
from harl.kernels.program import conjuncts

NEAR = 4
"""Lanes are shuffled out of whole vectors if they lie within this many of those."""
_BROADCAST = """
define <{0} x float> @harl_broadcast{0}(ptr %place) alwaysinline {{
  %x = call <{0} x float> asm "vpbroadcastd $1, $0", "=v,*m"(ptr elementtype(float) %place) #0
  ret <{0} x float> %x
}}
attributes #0 = {{ nounwind willreturn memory(argmem: read) }}
"""
"""In assembly, since LLVM would turn any other spelling into the instruction for floats."""


@dataclass(frozen=True)
class Storage:
    """Where a buffer's elements lie. With no `pitches`, they lie as its shape says."""

    memory: Memory
    pitches: Sequence[Expr] = ()
    origins: Sequence[Expr] = ()
    ring: tuple[int, int] | None = None
    """A dimension that wraps around, and after how many indices."""

    def offset(self, shape: Sequence[Expr], indices: Sequence[Expr]) -> Expr:
        if not self.pitches:
            return flat(indices, shape)
        if not self.ring:
            return dot(indices, self.pitches) - self._origin
        places = [i - origin for i, origin in zip(indices, self.origins, strict=True)]
        places[self.ring[0]] = indices[self.ring[0]] % self.ring[1]
        return dot(places, self.pitches)

    @cached_property
    def _origin(self) -> Expr:
        return dot(self.origins, self.pitches)

    @cached_property
    def offsets(self) -> dict[Expr, Expr]:
        """Of the accesses so far."""
        return {}


class _Lanes(NamedTuple):
    """Each lane that is in use lies at `base` plus its own constant."""

    memory: Memory
    base: Expr
    lane: Lane
    offsets: tuple[int, ...]

    @property
    def stride(self) -> int | None:
        first, *others = self.offsets
        stride = others[0] - first if others else 1
        is_even = others == [first + n * stride for n in range(1, len(self.offsets))]
        return stride if is_even else None

    @property
    def is_whole(self) -> bool:
        """Whether it is known which lanes are in use."""
        return self.lane.width.op == "const"


class Accesses:
    def __init__(self, builder: Builder, storages: Mapping[str, Storage]) -> None:
        self._builder, self._storages = builder, storages
        self._planned: dict[Expr, Callable[[], Value]] = {}
        builder.load, builder.load_word = self._load, self._load_word

    def expect(self, values: Iterable[Expr]) -> None:
        """These are computed next, so their loads may share instructions."""
        builder, self._planned = self._builder, {}
        new = (
            x for x in nodes(values, lambda each: not builder.knows(each)) if not builder.knows(x)
        )
        for loads in self._clusters(x for x in new if x.op == "load" and x.args[0] is TRUE):
            for block in _blocks(loads):
                for number, node in enumerate(block):
                    self._planned[node] = partial(self._column, block, loads[block[0]], number)
            near = {
                x: each for x, each in loads.items() if x not in self._planned and _is_near(each)
            }
            windows = _windows(near.values())
            self._planned |= {x: partial(self._picked, each, windows) for x, each in near.items()}

    def store(self, places: Sequence[Expr], values: Sequence[Expr]) -> None:
        """Each place is given as a load. A value is stored as soon as it can be."""
        by_place, plans = dict(zip(places, values, strict=True)), dict[Expr, Callable[[], None]]()
        for stores in self._clusters(each for each in places if each.args[0] is TRUE):
            offsets = {x for each in stores.values() for x in each.offsets}
            is_dense = max(offsets) - min(offsets) < len(offsets) and len(stores) > 1
            if is_dense and all(map(_is_near, stores.values())):
                own = [(each, by_place[place]) for place, each in stores.items()]
                plans |= dict.fromkeys(stores, partial(self._interleave, own))
                continue
            for block in _blocks(stores):
                write = partial(self._transpose, stores[block[0]], [by_place[x] for x in block])
                plans |= dict.fromkeys(block, write)
        for plan in dict.fromkeys(
            plans.get(x, partial(self._store, x, by_place[x])) for x in places
        ):
            plan()

    def prefetch(self, node: Expr, level: int) -> None:
        self._builder.body.append(Prefetch(self.address(*self._place(node)), level))

    def fresh(self, node: Expr) -> Value:
        """A load that must see the stores before it."""
        return self._load(node)

    def broadcast(self, node: Expr, lanes: int) -> Value | None:
        """By x86's instruction for integers. On a Zen, that for floats takes an adder's turn."""
        if node.dtype != "float32" or node.args[0] is not TRUE or lanes not in (8, 16):
            return None

        def write() -> Value:
            address, result = self.address(*self._place(node)), Value("float32", lanes)
            call = Call(result, f"harl_broadcast{lanes}", _BROADCAST.format(lanes), [address])
            self._builder.body.append(call)
            return result

        return self._builder.once((node, lanes), write)

    def place_of_word(self, node: Expr) -> tuple[Memory, Expr] | None:
        """Where it starts, if it is an unguarded load, or a `word` of adjacent ones."""
        parts = node.args if node.op == "word" else [node]
        if any(each.op != "load" or each.args[0] is not TRUE for each in parts):
            return None
        places = list(map(self._place, parts))
        memory, first = places[0]
        return places[0] if places == [(memory, first + n) for n in range(len(parts))] else None

    def _load_word(self, node: Expr) -> Value | None:
        """With one instruction, if its lanes follow one another."""
        place, lane, count = self.place_of_word(node), lane_of(node), len(node.args)
        own = self._lanes(node.args[0]) if place and lane else None
        if place is None or (lane and not (own and own.stride == count)):
            return None
        if lane and self._builder.in_use(lane) is not TRUE:
            return None
        lanes, first = (lane.lanes, own.base + own.offsets[0]) if lane and own else (1, place[1])
        parts = self._builder.read(self.address(place[0], first), lanes * count)
        return self._builder.compute("bitcast", parts, dtype="int32", lanes=lanes)

    def _clusters(self, accesses: Iterable[Expr]) -> Iterable[dict[Expr, _Lanes]]:
        """Those whose lanes are not adjacent, in sets that lie known distances apart."""
        clusters = defaultdict[object, dict[Expr, _Lanes]](dict)
        for node in accesses:
            if (lanes := self._lanes(node)) and lanes.is_whole and lanes.stride != 1:
                clusters[lanes[:3]][node] = lanes
        return clusters.values()

    def _place(self, node: Expr) -> tuple[Memory, Expr]:
        storage = self._storages[node.value.name]
        if node not in storage.offsets:
            storage.offsets[node] = storage.offset(node.value.shape, node.args[1:])
        return storage.memory, storage.offsets[node]

    def _lanes(self, node: Expr) -> _Lanes | None:
        memory, offset = self._place(node)
        if (lane := lane_of(offset)) is None:
            return None
        terms, constant = terms_of(offset)
        varying = {atom: n for atom, n in terms.items() if lane in atom.free}
        if any(atom is not lane and (len(atom.free) > 1 or _reads(atom)) for atom in varying):
            return None
        count, base = int(lane.high) + 1, linear(x for x in terms.items() if x[0] not in varying)
        if varying.keys() == {lane}:
            offsets = [*range(constant, constant + count * varying[lane], varying[lane])]
        else:
            offsets = [
                substituted([offset - base], {lane: index(n)})[0].value for n in range(count)
            ]
        return _Lanes(memory, base, lane, tuple(offsets))

    def address(self, memory: Memory, offset: Expr, stride: int = 1, mask: Expr = TRUE) -> Address:
        builder, constant = self._builder, terms_of(offset)[1]
        lanes = None if mask is TRUE else builder.value(mask)
        return Address(memory, builder.value(offset - constant), constant, stride, lanes)

    def _load(self, node: Expr) -> Value:
        if node in self._planned:
            return self._planned[node]()
        builder, guard, (memory, offset) = self._builder, node.args[0], self._place(node)
        lanes, lane = self._lanes(node), lane_of(node)
        in_use = builder.in_use(lane)
        if lanes and lanes.stride == 1:
            first = lanes.base + lanes.offsets[0]
            if lane_of(guard) is None and in_use is TRUE and guard is TRUE:
                return builder.read(self.address(memory, first), lanes.lane.lanes)
            if within := self._lanes(_kept_within(node)):
                first = within.base + within.offsets[0]
            mask = builder.variable(
                builder.spread(builder.value(guard & in_use), lanes.lane.lanes), node
            )
            return builder.read(self.address(memory, first, mask=mask), lanes.lane.lanes)
        if lanes and lanes.stride and (guard & in_use) is TRUE:
            first = lanes.base + lanes.offsets[0]
            return builder.read(self.address(memory, first, lanes.stride), lanes.lane.lanes)
        if lane_of(offset) is None and lane_of(guard):  # One address, which some lanes may use.
            wanted = builder.across("or", builder.value(guard & in_use))
            guard, in_use = builder.variable(wanted, node), TRUE
        base = builder.value(safe := select(guard & in_use, offset, 0))
        return builder.read(
            Address(memory, base) if lane_of(safe) else self.address(memory, safe), base.lanes
        )

    def _store(self, place: Expr, stored: Expr) -> None:
        builder, (memory, offset) = self._builder, self._place(place)
        value = builder.value(stored)
        lanes, lane = self._lanes(place), lane_of(offset)
        tests = list(conjuncts(place.args[0]))
        for _ in builder.only_if(every(each for each in tests if not lane_of(each))):
            in_use = builder.in_use(lane) & every(filter(lane_of, tests))
            self._write(memory, offset, lanes, value, in_use)

    def _write(
        self, memory: Memory, offset: Expr, lanes: _Lanes | None, value: Value, in_use: Expr
    ) -> None:
        builder, lane = self._builder, lane_of(offset)
        if lane is None:
            builder.write(self.address(memory, offset), value)
        elif lanes and lanes.stride and (lanes.stride == 1 or in_use is TRUE):
            address = self.address(memory, lanes.base + lanes.offsets[0], lanes.stride, in_use)
            builder.write(address, builder.spread(value, lane.lanes))
        else:
            for number in range(int(lane.high) + 1):
                lanes_in = (x for x in (*in_use.free, lane) if isinstance(x, Lane))
                own, test = substituted([offset, in_use], dict.fromkeys(lanes_in, index(number)))
                for _ in builder.only_if(test):
                    element = builder.shuffle([value], [number]) if value.lanes > 1 else value
                    builder.write(self.address(memory, own), element)

    def _run(self, lanes: _Lanes, first: int, count: int, width: int) -> Address:
        """Of `count` adjacent elements, in a vector of `width` lanes."""
        mask = self._builder.in_use(self._builder.lane(width, index(count)))
        return self.address(lanes.memory, lanes.base + first, mask=mask)

    def _gathered(self, elements: Sequence[tuple[Value, int]]) -> Value:
        """A vector of these lanes of other vectors. The last is repeated to fill it."""
        result, *others = dict.fromkeys(vector for vector, _ in elements)
        elements = [*elements, *[elements[-1]] * (result.lanes - len(elements))]
        picks = [lane * (vector is result) for vector, lane in elements]
        for other in others:
            pairs = zip(elements, picks, strict=True)
            picks = [result.lanes + lane if vector is other else n for (vector, lane), n in pairs]
            result, picks = self._builder.shuffle([result, other], picks), list(range(len(picks)))
        return self._builder.shuffle([result], picks)

    def _picked(self, lanes: _Lanes, windows: Sequence[range]) -> Value:
        builder, width, elements = self._builder, lanes.lane.lanes, []
        for offset in lanes.offsets:
            window = next(each for each in windows if offset in each)
            read = partial(builder.read, self._run(lanes, window.start, len(window), width), width)
            elements.append(
                (builder.once((*lanes[:2], window, width), read), offset - window.start)
            )
        return self._gathered(elements)

    def _interleave(self, stores: Sequence[tuple[_Lanes, Expr]]) -> None:
        """Between them, their lanes fill a stretch of memory."""
        builder, first, elements = self._builder, stores[0][0], dict[int, tuple[Value, int]]()
        for lanes, value in stores:
            vector = builder.spread(builder.value(value), width := first.lane.lanes)
            elements |= {offset: (vector, lane) for lane, offset in enumerate(lanes.offsets)}
        for start in range(min(elements), max(elements) + 1, width):
            run = [elements[each] for each in range(start, start + width) if each in elements]
            builder.write(self._run(first, start, len(run), width), self._gathered(run))

    def _column(self, block: Sequence[Expr], first: _Lanes, number: int) -> Value:
        """Each lane's run is loaded, and rounds of shuffles part the even from the odd elements."""
        builder, width, count = self._builder, first.lane.lanes, len(block)
        parts = [builder.read(self._run(first, x, count, count), count) for x in first.offsets]
        parts += parts[-1:] * (width - len(parts))
        while (size := parts[0].lanes) < width:
            pairs = list(zip(parts[::2], parts[1::2], strict=True))
            parts = [builder.shuffle(pair, range(2 * size)) for pair in pairs]
        for _ in range(count.bit_length() - 1):
            pairs = list(zip(parts[::2], parts[1::2], strict=True))
            parts = [builder.shuffle(x, range(odd, 2 * width, 2)) for odd in (0, 1) for x in pairs]
        for node, column in zip(block, parts, strict=True):
            builder.define(node, column)
        return parts[number]

    def _transpose(self, first: _Lanes, columns: Sequence[Expr]) -> None:
        """Rounds of shuffles interleave the vectors, and each lane's run is then stored."""
        builder, width, count = self._builder, first.lane.lanes, len(columns)
        parts = [builder.spread(builder.value(each), width) for each in columns]
        mixes = [[(n + start) // 2 + n % 2 * width for n in range(width)] for start in (0, width)]
        for _ in range(count.bit_length() - 1):
            pairs = zip(parts[: count // 2], parts[count // 2 :], strict=True)
            parts = [builder.shuffle(pair, mix) for pair in pairs for mix in mixes]
        for number, offset in enumerate(first.offsets):
            source, start = divmod(number * count, width)
            row = builder.shuffle([parts[source]], range(start, start + count))
            builder.write(self._run(first, offset, count, count), row)


def _reads(x: Expr) -> bool:
    return any(each.op in ("load", "cast", "result") for each in nodes([x]))


def _kept_within(node: Expr) -> Expr:
    """The load, with a clamp on the outermost index that only its guard keeps inside the buffer.

    A load that is masked off takes hundreds of cycles where no page is mapped. Inner indices leave
    the buffer only at its two ends.
    """
    guard, *indices = node.args
    tested = {each.free for each in conjuncts(guard) if not lane_of(each)}
    for number, (own, extent) in enumerate(zip(indices, node.value.shape, strict=True)):
        is_guarded = own.free in tested and not _reads(own)
        if is_guarded and (inside := least(most(own, 0), extent - 1)) is not own:
            return load(node.value, [*indices[:number], inside, *indices[number + 1 :]], guard)
    return node


def _is_near(lanes: _Lanes) -> bool:
    return max(lanes.offsets) - min(lanes.offsets) < NEAR * lanes.lane.lanes


def _blocks(accesses: Mapping[Expr, _Lanes]) -> Iterator[list[Expr]]:
    """Runs of accesses, each one element after the one before, whose lengths are powers of two."""
    starts = {(x.stride, x.offsets[0]): node for node, x in accesses.items() if (x.stride or 0) > 1}
    while starts:
        stride, first = min(starts)
        assert stride is not None
        count, most = 1, min(accesses[starts[stride, first]].lane.lanes, stride)
        while 2 * count <= most and all((stride, first + n) in starts for n in range(2 * count)):
            count *= 2
        block = [starts.pop((stride, first + n)) for n in range(count)]
        if count > 1 and stride > NEAR:
            yield block


def _windows(loads: Iterable[_Lanes]) -> list[range]:
    """Vectors that cover these loads' elements, and reach neither before nor past them."""
    every = list(loads)
    offsets, windows = sorted({x for each in every for x in each.offsets}), list[range]()
    for offset in offsets:
        if not windows or offset not in windows[-1]:
            start = max(min(offset, offsets[-1] + 1 - every[0].lane.lanes), offsets[0])
            windows.append(range(start, min(start + every[0].lane.lanes, offsets[-1] + 1)))
    return windows
