import ml_dtypes
import numpy as np
import pytest

from harl.kernels import evaluator
from harl.kernels.evaluator import evaluate
from harl.kernels.expr import (
    INDEX,
    Buffer,
    Reduction,
    Var,
    apply,
    axis,
    cast,
    const,
    index,
    load,
    most,
    select,
)
from harl.kernels.program import Program, Stage, folded

ZERO = const(0, "float32")


@pytest.fixture(autouse=True, params=[8, 2**18])
def block(request, monkeypatch):
    monkeypatch.setattr(evaluator, "BLOCK", request.param)


def floats(*shape):
    return np.random.default_rng(shape).integers(-4, 5, shape).astype("float32")


def reader(buffer):
    return lambda *at: load(buffer, at)


def run(shape, body, *inputs, scan=None):
    """The stage `y[axes] = body(*readers of the inputs, *axes)`. A scan's last reader is of `y`."""
    axes = tuple(axis("i", n) for n in shape)
    given = [
        Buffer(f"x{n}", x.dtype.name, tuple(map(index, x.shape))) for n, x in enumerate(inputs)
    ]
    output = Buffer("y", "float32", tuple(map(index, shape)))
    value = body(*map(reader, given if scan is None else [*given, output]), *axes)
    output = output._replace(dtype=value.dtype)
    stage = Stage((output,), axes, (value,), None if scan is None else axes[scan])
    arrays = {buffer.name: x for buffer, x in zip(given, inputs, strict=True)}
    return evaluate(Program((*given, output), (stage,)), arrays)["y"]


def total(extent, term, test=None):
    k, sums = axis("k", extent), Var("sums", "float32")
    update = sums + term(k) if test is None else select(test(k), sums + term(k), sums)
    return Reduction((k,), (k.extent,), (sums,), (ZERO,), (update,)).results()[0]


def same(actual, expected):
    np.testing.assert_array_equal(actual, expected, strict=True)


def test_nested_products_equal_matmul():
    def chain(a, b, c, i, j):
        return total(7, lambda k: total(9, lambda m: a(i, m) * b(m, k)) * c(k, j))

    a, b, c = floats(5, 9), floats(9, 7), floats(7, 3)
    same(run((5, 3), chain, a, b, c), a @ b @ c)


def test_a_sum_counts_the_steps_that_its_term_ignores():
    x = floats(5)
    same(run((5,), lambda x, i: total(11, lambda k: x(i)), x), 11 * x)
    same(run((5,), lambda x, i: total(11, lambda k: x(i) * x(i)), x), 11 * x * x)
    same(run((5,), lambda x, i: total(0, lambda k: x(k) * x(k + 9)), x), 0 * x)


def test_a_masked_step_neither_faults_nor_spreads_a_nan():
    def causal(x, w, i):
        return total(6, lambda k: x(i - k) * w(k), lambda k: k <= i)

    x, w = floats(9), floats(6)
    same(run((9,), causal, x, w), np.convolve(x, w)[:9])
    w[4] = np.nan
    same(run((9,), causal, x, w), np.convolve(x, w)[:9])


def test_only_a_load_that_decides_a_result_must_be_inside_its_buffer():
    x = floats(9)
    same(run((9,), lambda x, i: select(i > 1, x(i - 2), 0), x), np.pad(x, (2, 0))[:9])
    same(run((10,), lambda x, i: (i < 9) & (x(i) > 0), x), np.append(x > 0, False))
    with pytest.raises(IndexError, match=r"Index -1 .* of x0"):
        run((9,), lambda x, i: select(i > 0, x(i - 2), 0), x)
    with pytest.raises(IndexError, match=r"Index 9 .* of x0"):
        run((2,), lambda x, i: total(9, lambda k: x(i + k) * x(k)), x)


def test_loaded_extents_give_sparse_rows_of_which_some_are_empty():
    def rows(starts, x, i):
        first = cast(starts(i), INDEX)
        return total(cast(starts(i + 1), INDEX) - first, lambda k: x(first + k) * 2)

    starts, x = np.int32([0, 0, 4, 4, 13, 14, 14]), floats(14)
    same(run((6,), rows, starts, x), np.float32([2 * p.sum() for p in np.split(x, starts[1:-1])]))


def test_an_extent_may_depend_on_an_outer_axis_of_its_reduction():
    k = axis("k", 9)
    m, x = axis("m", k), floats(9, 9)
    same(run((), lambda x: folded("add", [k, m], x(k, m), ZERO), x), np.tril(x, -1).sum())


def test_two_accumulators_take_their_steps_in_order():
    def argmax(x, i):
        k, at, best = axis("k", 11), Var("at", "int32"), Var("best", "float32")
        updates = select(x(i, k) > best, cast(k, "int32"), at), most(best, x(i, k))
        starts = const(-1, "int32"), const(-np.inf, "float32")
        return Reduction((k,), (k.extent,), (at, best), starts, updates).results()[0]

    x = floats(13, 11)
    same(run((13,), argmax, x), x.argmax(1).astype("int32"))


def test_max_gives_its_second_operand_if_either_is_a_nan():
    x, k = np.float32([9, np.nan, 1, 2]), axis("k", 4)
    same(run((4,), lambda x, i: most(x(i), 3), x), np.float32([9, 3, 3, 3]))
    same(run((), lambda x: folded("max", [k], x(k), ZERO), x), np.float32(2))


@pytest.mark.parametrize("along", [0, 1])
def test_a_scan_reads_its_earlier_steps(along):
    def step(x, y, i, j):
        return x(i, j) + select((i, j)[along] > 0, y(i - 1 + along, j - along), 0)

    x = floats(9, 11)
    same(run(x.shape, step, x, scan=along), x.cumsum(along))


def test_a_scatter_drops_the_steps_that_belong_to_no_element():
    def histogram(keys, x, i, j):
        return total(20, lambda k: x(k, j), lambda k: apply("eq", cast(keys(k), INDEX), i))

    keys, x = floats(20).astype("int32"), floats(20, 3)
    same(run((4, 3), histogram, keys, x), (np.arange(4)[:, None] == keys) @ x)


def test_integers_wrap_and_divide_as_their_operation_says():
    x, k = np.int8([-128, -7, 0, 7, 100]), axis("k", 5)
    same(
        run((), lambda x: folded("add", [k], x(k) * x(k), x(4)), x),
        np.int8([x @ x, 100]).sum(dtype="int8"),
    )
    for op, expected in {
        "div": [-42, -2, 0, 2, 33],
        "mod": [-2, -1, 0, 1, 1],
        "floordiv": [-43, -3, 0, 2, 33],
        "floormod": [1, 2, 0, 1, 1],
        "mul": [-128, -21, 0, 21, 44],
    }.items():
        same(run((5,), lambda x, i, op=op: apply(op, x(i), 3), x), np.int8(expected))
    same(run((5,), lambda x, i: apply("clz", x(i)), x), np.int8([0, 0, 8, 5, 1]))
    same(run((5,), lambda x, i: apply("popcount", x(i)), x), np.int8([1, 6, 0, 3, 3]))


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_each_operation_on_halves_rounds(dtype):
    x, k = (floats(9) / 7).astype(dtype), axis("k", 9)
    same(run((9,), lambda x, i: (x(i) + 100) - 100, x), (x + dtype(100)) - dtype(100))
    same(run((), lambda x: folded("max", [k], x(k), x(0)), x), x.max())


def test_a_view_has_its_own_shape_at_the_given_size():
    n = Var("n", INDEX, (1, 99))
    x, y = (Buffer(name, "float32", (n, index(2))) for name in "xy")
    i, j = axis("i", n), axis("j", 2)
    stage = Stage((y,), (i, j), (load(x._replace(shape=(index(2), n)), [j, i]),))
    result = evaluate(Program((x, y), (stage,), {n: 3}), {"x": floats(7, 2)}, {"n": 7})
    same(result["y"], floats(7, 2).reshape(2, 7).T)
