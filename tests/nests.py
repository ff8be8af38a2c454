"""Loop nests written by hand, for the printers of both TVMs. This module imports neither."""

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
