"""Random indices are simplified as they are built, and must keep their values."""

import itertools
import operator
import random

import pytest

from harl.kernels.expr import (
    INDEX,
    Var,
    apply,
    axis,
    cast,
    index,
    nodes,
    select,
    substituted,
)

PLAIN = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "floordiv": operator.floordiv,
    "floormod": operator.mod,
    "min": min,
    "max": max,
    "lt": operator.lt,
    "le": operator.le,
    "eq": operator.eq,
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.not_,
    "select": lambda test, a, b: a if test else b,
}
FACTORS = [1, 2, 2, 3, 4, 4, 6, 8, 12, 16, -1, -2, -4]


def wrapped(n, dtype):
    if dtype == "bool":
        return bool(n)
    width = 32 if dtype == INDEX else int(dtype.rpartition("t")[2])
    lowest = 0 if dtype.startswith("u") else -(2 ** (width - 1))
    return (n - lowest) % 2**width + lowest


def values_of(root, given):
    """Each node's value at every point, which must lie within its bounds."""
    known, count = dict(given), len(next(iter(given.values())))
    for node in nodes([root]):
        args = [known[each] for each in node.args]
        if node.op == "const":
            known[node] = [node.value] * count
        elif node.op == "linear":
            factors, constant = node.value
            known[node] = [
                sum(map(operator.mul, factors, p), constant) for p in zip(*args, strict=True)
            ]
        elif node.op == "cast":
            known[node] = [wrapped(n, node.dtype) for n in args[0]]
        elif args:
            known[node] = list(map(PLAIN[node.op], *args))
        assert node.low <= min(known[node]) <= max(known[node]) <= node.high, node
    return known[root]


def check(seed):
    rng, size = random.Random(seed), Var("n", INDEX, (1, 5))
    variables = [size, Var("s", INDEX, (-3, rng.randint(-3, 4)))]
    variables += [axis("i", rng.choice([1, 2, 3, 4, 6, 8, 13, 24, 50])) for _ in range(3)]
    ranges = [range(each.low, each.high + 1) for each in variables]
    points = [*itertools.product(*((r[0], r[-1]) for r in ranges))]
    points += [[rng.choice(r) for r in ranges] for _ in range(24)]
    given = dict(zip(variables, map(list, zip(*points, strict=True)), strict=True))
    made = list(given.items())

    def some():
        return rng.choice(made if rng.random() < 0.5 else made[-3:])

    def number(n):
        return index(n), [n] * len(points)

    def step(op, *operands):
        args, values = zip(*operands, strict=True)
        x = select(*args) if op == "select" else apply(op, *args)
        expected = list(map(PLAIN[op], *values))
        assert values_of(x, given) == expected, (seed, op, args, x)
        return x, expected

    def comparison():
        return step(
            rng.choice(["lt", "le", "eq"]), some(), rng.choice([some(), number(rng.randint(-2, 9))])
        )

    for _ in range(12):
        a, factor = some(), number(rng.choice(FACTORS))
        divisor = b if 0 not in (b := some())[1] and rng.random() < 0.2 else factor
        match rng.randrange(10):
            case 0 | 1 | 2:
                new = step("add", step("mul", a, factor), some())
            case 3:
                new = step("sub", a, rng.choice([some(), number(rng.randint(-9, 9))]))
            case 4 | 5:
                new = step(rng.choice(["floordiv", "floormod"]), a, divisor)
            case 6:
                quotient, remainder = (step(op, a, divisor) for op in ("floordiv", "floormod"))
                new = step("add", step("mul", quotient, rng.choice([divisor, factor])), remainder)
            case 7:
                new = step(rng.choice(["min", "max", "mul"]), a, rng.choice([some(), factor]))
            case 8:
                test = step(rng.choice(["and", "or"]), comparison(), step("not", comparison()))
                new = step("select", test, a, some())
            case _:
                new = a
                for dtype in [*rng.sample(["int8", "uint8", "int64", "uint32", "bool"], 2), INDEX]:
                    new = cast(new[0], dtype), [wrapped(n, dtype) for n in new[1]]
                    assert values_of(new[0], given) == new[1], (seed, a[0], new[0])
        if -(2**20) < new[0].low <= new[0].high < 2**20:
            made.append(new)
    x, expected = made[-1]
    at, fixed = rng.randrange(len(points)), rng.sample(variables, rng.randint(1, 5))
    (x,) = substituted([x], {each: index(given[each][at]) for each in fixed})
    assert values_of(x, given)[at] == expected[at], seed


def test_a_simplified_index_keeps_its_value_and_lies_within_its_bounds():
    for seed in range(250):
        check(seed)


@pytest.mark.parametrize("extents", [(5, 3, 4), (2, 8, 8), (7, 2, 6)])
def test_splitting_an_index_and_joining_it_gives_the_same_object(extents):
    (i, j, k), (_, rows, columns) = (axis("i", n) for n in extents), extents
    flat = (i * rows + j) * columns + k
    assert flat // (rows * columns) is i
    assert flat % columns is k
    n = axis("n", extents[0] * rows * columns)
    assert (n // (rows * columns) * rows + n // columns % rows) * columns + n % columns is n
