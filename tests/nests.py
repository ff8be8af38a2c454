"""Loop nests written by hand, for the printers of both TVMs. This module imports neither."""

import functools
import math

import numpy as np

from harl.kernels.expr import INDEX
from harl.kernels.nest import (
    Address,
    Allocate,
    Compute,
    If,
    Load,
    Loop,
    Memory,
    Nest,
    Prefetch,
    Store,
    Value,
)


class Writer:
    def __init__(self):
        self.body = []

    def op(self, op, *operands, dtype=None, lanes=None, picks=()):
        kind = next((x.dtype for x in reversed(operands) if isinstance(x, Value)), INDEX)
        operands = [x if isinstance(x, Value) else Value(kind, 1, x) for x in operands]
        dtype = dtype or ("bool" if op in ("lt", "le", "eq", "isnan") else kind)
        result = Value(dtype, lanes or len(picks) or max(x.lanes for x in operands))
        self.body.append(Compute(result, op, operands, picks))
        return result

    def load(self, memory, lanes, base=0, *rest, **more):
        address = Address(memory, whole(base), *rest, **more)
        self.body.append(Load(result := Value(memory.dtype, lanes), address))
        return result

    def store(self, value, memory, base=0, *rest, **more):
        self.body.append(Store(value, Address(memory, whole(base), *rest, **more)))

    def allocate(self, name, dtype, size, registers=False):
        self.body.append(Allocate(memory := Memory(name, dtype), whole(size), registers))
        return memory

    def loop(self, count, parallel=False):
        for _ in self._inside(loop := Loop(Value(INDEX), whole(count), parallel)):
            yield loop.counter

    def only_if(self, test):
        return self._inside(If(test))

    def _inside(self, statement):
        self.body.append(statement)
        outer, self.body = self.body, statement.body
        yield
        self.body = outer


def whole(x):
    return x if isinstance(x, Value) else Value(INDEX, 1, x)


def gemm(m, n, k, rows=6, vectors=4, lanes=16, unroll=4):
    """C = A @ B, with B packed by each thread, and with masks on the last columns."""
    a, b, c = (Memory(name, "float32") for name in "ABC")
    w, width = Writer(), vectors * lanes
    places = [(r, v) for r in range(rows) for v in range(vectors)]

    def panel(column, is_edge):
        masks = [None] * vectors
        for v in range(vectors * is_edge):
            masks[v] = w.op("lt", w.op("iota", lanes=lanes), w.op("sub", n - v * lanes, column))
        packed = w.allocate("packed", "float32", k * width)
        for step in w.loop(k):
            source, target = w.op("add", w.op("mul", step, n), column), w.op("mul", step, width)
            for v in range(vectors):
                w.store(
                    w.load(b, lanes, source, v * lanes, mask=masks[v]), packed, target, v * lanes
                )
        for block in w.loop(m // rows):
            sums = w.allocate("sums", "float32", rows * width, registers=True)
            zero = w.op("broadcast", Value("float32", 1, 0.0), lanes=lanes)
            for r, v in places:
                w.store(zero, sums, 0, r * width + v * lanes)
            for step in w.loop(k // unroll):
                left = w.op("add", w.op("mul", block, rows * k), w.op("mul", step, unroll))
                right = w.op("mul", step, unroll * width)
                for u in range(unroll):
                    ys = [
                        w.load(packed, lanes, right, u * width + v * lanes) for v in range(vectors)
                    ]
                    for r in range(rows):
                        x = w.op("broadcast", w.load(a, 1, left, r * k + u), lanes=lanes)
                        for v, y in enumerate(ys):
                            total = w.op("fma", x, y, w.load(sums, lanes, 0, r * width + v * lanes))
                            w.store(total, sums, 0, r * width + v * lanes)
            corner = w.op("add", w.op("mul", block, rows * n), column)
            w.body.append(Prefetch(Address(c, corner, rows * n), 2, write=True))
            for r, v in places:
                total = w.load(sums, lanes, 0, r * width + v * lanes)
                w.store(total, c, corner, r * n + v * lanes, mask=masks[v])

    for number in w.loop(-(-n // width), parallel=True):
        column, is_inside = w.op("mul", number, width), w.op("lt", number, n // width)
        for _ in w.only_if(is_inside):
            panel(column, False)
        for _ in w.only_if(w.op("not", is_inside)):
            panel(column, True)
    return Nest([a, b, c], {}, w.body)


class Cases(Writer):
    """Many small computations in one nest. Each has a row in the output of its type."""

    SIZE = 64

    def __init__(self):
        super().__init__()
        self.inputs, self.outputs = {}, {}

    def given(self, array, dtype=None):
        memory = Memory(f"input{len(self.inputs)}", dtype or array.dtype.name)
        self.inputs[memory] = array
        return memory

    def expect(self, name, value, expected, place=0, **address):
        dtype = "int32" if value.dtype == INDEX else value.dtype
        memory, rows = self.outputs.setdefault(dtype, (Memory(f"output_{dtype}", dtype), []))
        self.store(value, memory, place, len(rows) * self.SIZE, **address)
        rows.append((name, np.broadcast_to(expected, self.SIZE)))

    def check(self, call):
        """`call(nest, arrays)` runs the nest, and gives all the arrays as they then are."""
        outputs = {
            memory: np.zeros((len(rows), self.SIZE), memory.dtype.replace("bfloat", "uint"))
            for memory, rows in self.outputs.values()
        }
        arrays = self.inputs | outputs
        found = call(Nest(list(arrays), {}, self.body), list(arrays.values()))[len(self.inputs) :]
        for (memory, rows), array in zip(self.outputs.values(), found, strict=True):
            for (name, expected), row in zip(rows, array, strict=True):
                if name in FUNCTIONS:
                    margin = 8 * np.finfo(row.dtype).eps
                    np.testing.assert_allclose(row, expected, margin, 1e-37, err_msg=name)
                else:
                    assert list(map(repr, row)) == list(map(repr, expected)), (name, memory.dtype)


FUNCTIONS = {
    "exp": np.exp,
    "tanh": np.tanh,
    "erf": lambda x: np.array([math.erf(each) for each in x], x.dtype),
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
}
_OF_NUMBERS = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "min": lambda a, b: np.where(a < b, a, b),
    "max": lambda a, b: np.where(a > b, a, b),
    "lt": np.less,
    "le": np.less_equal,
    "eq": np.equal,
}
_OF_BITS = {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}


def _pairs(w, values, dtype, lanes):
    """Every pair of eight values: as two arrays, and as the vectors in a loop over them."""
    a, b = (each.ravel() for each in np.meshgrid(*[np.array(values, dtype)] * 2))
    left, right = w.given(a), w.given(b)
    for step in w.loop(w.SIZE // lanes):
        place = w.op("mul", step, lanes)
        x, y = w.load(left, lanes, place), w.load(right, lanes, place)
        yield a, b, x, y, functools.partial(w.expect, place=place)


def floats(w, dtype, lanes):
    values = [0.0, -0.0, 2.5, -1e-4, 2**15 + 16.0001, np.inf, -np.inf, np.nan]
    for a, b, x, y, expect in _pairs(w, values, dtype, lanes):
        for op, function in (_OF_NUMBERS | {"div": np.divide, "mod": np.fmod}).items():
            expect(op, w.op(op, x, y), function(a, b))
            expect(f"x {op} x", w.op(op, x, x), function(a, a))
        for op in ("abs", "sqrt", "floor", "ceil", "trunc", "rint", "isnan"):
            expect(op, w.op(op, x), getattr(np, op)(a))
        for op, function in FUNCTIONS.items():
            expect(op, w.op(op, x), function(a))
        expect("round", w.op("round", x), np.where(a == 2.5, 3, np.rint(a)))
        expect("floordiv", w.op("floordiv", x, y), np.floor(a / b))
        expect("fma", w.op("fma", x, -1, y), b - a)
        expect("x * 0", w.op("mul", x, 0), a * 0)
        expect("x + 0", w.op("add", x, 0), a + 0)
        expect("x * -0", w.op("mul", x, -0.0), a * -0.0)
        expect("x + y - y", w.op("sub", w.op("add", x, y), y), a + b - b)
        expect("not x < y", w.op("not", w.op("lt", x, y)), ~(a < b))
        expect("x < inf", w.op("lt", x, np.inf), a < np.inf)
        expect("select", w.op("select", w.op("le", x, y), x, np.nan), np.where(a <= b, a, np.nan))
        expect("to bool", w.op("cast", x, dtype="bool"), a.astype(bool))
        for other in ("float16", "float32", "float64"):
            expect("cast", w.op("cast", x, dtype=other), a.astype(other))


def integers(w, dtype, lanes):
    limits, size = np.iinfo(dtype), 8 * np.dtype(dtype).itemsize
    values = [
        limits.min or 5,
        limits.max,
        limits.max - 1,
        1,
        2,
        7,
        *np.array([-1, -7]).astype(dtype),
    ]
    for a, b, x, y, expect in _pairs(w, values, dtype, lanes):
        rest = np.fmod(a, b)
        divisions = {"div": (a - rest) // b, "mod": rest, "floordiv": a // b, "floormod": a % b}
        results = {op: function(a, b) for op, function in (_OF_NUMBERS | _OF_BITS).items()}
        for op, expected in (results | divisions).items():
            expect(op, w.op(op, x, y), expected)
        expect("x < x + 1", w.op("lt", x, w.op("add", x, 1)), a < a + 1)
        expect("x - 1 < x", w.op("lt", w.op("sub", x, 1), x), a - 1 < a)
        expect("x * 2 / 2", w.op("floordiv", w.op("mul", x, 2), 2), a * 2 // 2)
        expect("x % 3", w.op("floormod", x, 3), a % 3)
        expect("fma", w.op("fma", x, y, x), a * b + a)
        expect("extremes", w.op("xor", w.op("xor", x, limits.min), limits.max), ~a)
        expect("abs", w.op("abs", x), np.abs(a))
        expect("shl", w.op("shl", x, 3), a << 3)
        expect("shr", w.op("shr", x, 3), a >> 3)
        unsigned = [int(each) % 2**size for each in a]
        expect("popcount", w.op("popcount", x), np.array([n.bit_count() for n in unsigned], dtype))
        expect("clz", w.op("clz", x), np.array([size - n.bit_length() for n in unsigned], dtype))
        for other in ("int8", "uint64", "float32"):
            expect("cast", w.op("cast", x, dtype=other), a.astype(other))


def booleans(w, dtype, lanes):
    for a, b, x, y, expect in _pairs(w, [False, True] * 4, dtype, lanes):
        for op, function in (_OF_NUMBERS | _OF_BITS).items():
            if op != "sub":
                expect(op, w.op(op, x, y), function(a, b))
        expect("select", w.op("select", x, y, True), ~a | b)
        expect("masked", w.op("not", y), a & ~b, mask=x)
        for other in ("int32", "float32"):
            expect("cast", w.op("cast", x, dtype=other), a.astype(other))


def accesses(w, dtype, lanes):
    a, i = np.arange(200).astype(dtype), np.arange(w.SIZE, dtype="int32")
    source, halves = w.given(a), w.given(i.astype("uint16") + 0x4000, "bfloat16")
    two = w.op("add", w.load(source, lanes, 1, stride=0), 1)
    for step in w.loop(w.SIZE // lanes, parallel=True):
        place = w.op("mul", step, lanes)
        expect = functools.partial(w.expect, place=place)
        places = w.op("add", w.op("iota", lanes=lanes), place)
        mask = w.op("lt", places, 37)
        expect("literal", w.op("cast", 300, dtype="int8", lanes=lanes), np.int8(44))
        expect("from outside", two, a[2])
        expect("unaligned", w.load(source, lanes, place, 3), a[i + 3])
        expect("strided", w.load(source, lanes, w.op("mul", place, -2), 150, -2), a[150 - 2 * i])
        expect("gather", w.load(source, lanes, w.op("mod", places, 7), 1), a[i % 7 + 1])
        w.expect("scatter", places, i[::-1], w.op("sub", w.SIZE - 1, places))
        expect("floordiv", w.op("floordiv", w.op("sub", places, 9), 5), (i - 9) // 5)
        expect("floormod", w.op("floormod", w.op("sub", places, 9), 5), (i - 9) % 5)
        x = w.load(source, lanes, place, 163, mask=mask)
        expect("masked", x, np.where(i < 37, a[(i + 163) % 200], 0), mask=mask)
        half = w.load(halves, lanes, place)
        expect("bfloat16", half, w.inputs[halves])
        expect("its bits", w.op("bitcast", half, dtype="uint16"), w.inputs[halves])
        x, y = (w.load(source, lanes, place, offset) for offset in (0, 100))
        shuffled = w.op("shuffle", x, y, picks=[n + lanes * (n % 2) for n in range(lanes)])
        expect("shuffle", shuffled, a[i + 100 * (i % lanes % 2)])
        for registers in (False, True):
            first, second = (w.allocate("scratch", dtype, lanes, registers) for _ in range(2))
            w.store(x, first)
            for n in range(lanes):
                w.store(w.load(first, 1, n), second, lanes - 1 - n)
            before = w.load(second, lanes)
            w.store(y, second)
            expect("reversed, and read before it is overwritten", before, a[i ^ (lanes - 1)])
        deep = x
        for _ in range(40):  # As a tree, it has 2**40 leaves.
            deep = w.op("max", w.op("min", deep, y), deep)
        expect("deep", deep, a[i])


def cases(*kinds):
    """Each kind is a function above, a type, and a number of lanes."""
    w = Cases()
    with np.errstate(all="ignore"):
        for write, dtype, lanes in kinds:
            write(w, dtype, lanes)
    return w


def suite():
    """A scalar and a vector of most kinds. Each `check` of it is one build."""
    return cases(
        *[(floats, "float16", 8), (floats, "float32", 1), (floats, "float64", 4)],
        *[(integers, "int8", 16), (integers, "int32", 8), (integers, "int64", 1)],
        *[(integers, "uint64", 2), (booleans, "bool", 1), (booleans, "bool", 8)],
        *[(accesses, "float32", 8), (accesses, "uint8", 1)],
    )


def reversed_rows():
    """For a symbolic `n`, B[n, 300] is A with its rows reversed, through two allocations."""
    a, b, n, w = Memory("A", "float32"), Memory("B", "float32"), Value(INDEX), Writer()
    copy = w.allocate("copy", "float32", size := w.op("mul", n, 300))
    for i in w.loop(size):
        w.store(w.load(a, 1, i), copy, i)
    for row in w.loop(n, parallel=True):
        own = w.allocate("own", "float32", 300)
        for i in w.loop(300):
            w.store(w.load(copy, 1, w.op("add", w.op("mul", row, 300), i)), own, i)
        for i in w.loop(300):
            w.store(
                w.load(own, 1, i), b, w.op("add", w.op("mul", w.op("sub", n, row), 300), i), -300
            )
    return Nest([a, b], {"n": n}, w.body)
