"""All that a program says holds in its kernel, as NumPy computes it, or is refused by name."""

import numpy as np
import pytest
import tvm
from tvm import te, tirx, topi
from tvm.s_tir import meta_schedule as ms
from tvm.script import tirx as T

import harl
from harl.core.dtypes import numpy_dtype
from harl.measure.settings import CHECK
from harl.tir.operator import operator_of
from tests.helpers import sabotage

pytestmark = pytest.mark.usefixtures("shared_server")
RNG = np.random.default_rng(3)


def normal(*shape):
    return RNG.standard_normal(shape, "float32")


def tuned(workload, trials=0):
    return harl.tune(workload, max_trials=trials, seed=0, verbose=False)


def assert_gives(module, inputs, wanted, exactly=False):
    starts = [np.full(each.shape, 7).astype(each.dtype) for each in wanted]
    arguments = [tvm.runtime.tensor(each) for each in (*inputs, *starts)]
    module["main"](*arguments)
    for number, (actual, each) in enumerate(zip(arguments[len(inputs) :], wanted, strict=True)):
        if exactly:
            np.testing.assert_array_equal(actual.numpy(), each, err_msg=f"output {number}")
        else:
            np.testing.assert_allclose(actual.numpy(), each, 1e-4, 1e-4, err_msg=f"output {number}")


def assert_each_record_gives(result, inputs, wanted, exactly=False):
    assert_gives(result.build(), inputs, wanted, exactly)
    for record in result.database.get_all_tuning_records():
        built = tirx.build(record.as_measure_candidate().sch.mod, result.target)
        assert_gives(built, inputs, wanted, exactly)


def test_no_accepted_schedule_loses_the_offset_of_a_wrapped_index():
    x, k = te.placeholder((5, 23, 301, 16), name="x"), te.reduce_axis((0, 301))
    top = te.compute((5, 23, 16), lambda i, j, c: te.max(x[(i + 1) % 5, (j + 4) % 23, k, c], k))
    data = normal(5, 23, 301, 16)
    wanted = np.roll(data.max(2), (-1, -4), (0, 1))
    assert_each_record_gives(tuned([x, top], 3), [data], [wanted])


def test_the_default_schedule_serves_where_each_other_one_loses_an_offset(monkeypatch):
    x, data = te.placeholder((5, 8), name="x"), normal(5, 8)
    right, wrong = (te.compute((5, 8), lambda i, j: x[(i + n) % 5, j]) for n in (1, 0))  # noqa: B023
    sabotage(monkeypatch, [operator_of([x, wrong]).mod] * 2)
    with pytest.warns(UserWarning, match="No schedule has passed"):
        result = tuned([x, right], 2)
    assert_gives(result.build(), [data], [np.roll(data, -1, 0)])


def test_right_kernels_pass_where_terms_cancel():
    x, slope = (te.placeholder((24, 48), name=each) for each in ("x", "slope"))
    shares, tenth = topi.nn.softmax(x), x * 0.1
    outputs = [
        shares * (slope - topi.sum(slope * shares, 1, True)),
        x - slope * (topi.sum(x * slope, 1, True) / topi.sum(slope * slope, 1, True)),
        topi.sum(x - topi.sum(x, 1, True) / 48.0, 1),
        topi.greater(tenth, topi.sum(tenth, 1, True) / 48.0),
    ]
    assert [each.error for each in tuned([x, slope, *outputs], 3).trials] == [None] * 3


def rows(reducer, term=lambda x, i, k: x[i, k], span=(0, 40), **options):
    """A stage that reduces each row of `x`. The options are functions of `s`, `i` and `k`."""

    def stage(x, s):
        def element(i):
            k = te.reduce_axis(span(i) if callable(span) else span)
            return reducer(term(x, i, k), k, **{key: f(s, i, k) for key, f in options.items()})

        return te.compute((24,), element)

    return stage


LAST_LEAST = te.comm_reducer(
    lambda a, b: tuple(tirx.Select(b[1] <= a[1], *pair) for pair in zip(b, a, strict=True)),
    lambda place, value: (tirx.const(-1, place), te.max_value(value)),
)
ABOVE = np.triu(np.ones((24, 40), bool), 1)
REDUCTIONS = {
    "sum": [
        (rows(te.sum, init=lambda s, i, _: s[i]), lambda x, s: x.sum(1) + s),
        (rows(te.sum, where=lambda _, i, k: k > i), lambda x, _: (x * ABOVE).sum(1)),
        (rows(te.sum, span=(5, 37)), lambda x, _: x[:, 5:37].sum(1)),
        (
            rows(te.sum, span=lambda i: (i, i + 3)),
            lambda x, _: np.array([x[i, i : i + 3].sum() for i in range(24)]),
        ),
        (
            rows(te.sum, lambda x, i, k: x[i, k - 9], (2, 40), where=lambda *at: at[2] >= 9),
            lambda x, _: x[:, :31].sum(1),
        ),
    ],
    "others": [
        (rows(te.max, init=lambda s, i, _: s[i]), lambda x, s: np.maximum(x.max(1), s)),
        (
            rows(te.min, where=lambda s, i, k: s[k % 24] > 0, init=lambda *_: tirx.const(-1.5)),
            lambda x, s: x.min(1, where=s[np.arange(40) % 24] > 0, initial=-1.5),
        ),
        (
            lambda x, s: rows(
                LAST_LEAST, lambda x, i, k: (k.var, x[i, k]), (3, 40), where=lambda _, i, k: k > i
            )(x, s)[0],
            lambda x, _: np.where(ABOVE, x, np.inf)[:, 3:].argmin(1).astype("int32") + 3,
        ),
    ],
}


@pytest.mark.parametrize("kind", REDUCTIONS)
def test_a_reduction_keeps_its_start_its_condition_and_its_range(kind):
    x, s = te.placeholder((24, 40), name="x"), te.placeholder((24,), name="s")
    outputs, inputs = (
        [stage(x, s + 1) for stage, _ in REDUCTIONS[kind]],
        [normal(24, 40), normal(24)],
    )
    wanted = [definition(inputs[0], inputs[1] + 1) for _, definition in REDUCTIONS[kind]]
    assert_each_record_gives(tuned([x, s, *outputs], 2), inputs, wanted)


def test_a_product_that_starts_from_a_bias_keeps_the_generated_kernels():
    a, b, bias = (te.placeholder(shape) for shape in ((20, 30), (30, 48), (48,)))
    k = te.reduce_axis((4, 30))
    out = te.compute((20, 48), lambda i, j: te.sum(a[i, k] * b[k, j], k, init=bias[j]))
    result, inputs = tuned([a, b, bias, out], 2), [normal(20, 30), normal(30, 48), normal(48)]
    assert "harl.generated" in (result.work_dir / "trials.jsonl").read_text()
    assert_gives(result.build(), inputs, [inputs[0][:, 4:] @ inputs[1][4:] + inputs[2]])


@pytest.mark.parametrize("between_stages", [False, True])
def test_a_block_of_te_extern_is_tuned(between_stages):
    x, data = te.placeholder((12, 50), name="x"), normal(12, 50)
    if between_stages:
        out, wanted = topi.cumsum(twice := x * 2, 1) + twice, 2 * data.cumsum(1) + 2 * data
    else:
        out, wanted = topi.cumsum(x, 1), data.cumsum(1)
    assert_each_record_gives(tuned([x, out], 2), [data], [wanted])


def test_a_scan_with_a_product_in_its_step_is_checked_where_roundings_do_not_grow():
    x, w = te.placeholder((60, 96), name="x"), te.placeholder((96, 96), name="w")
    state, k = te.placeholder((60, 96)), te.reduce_axis((0, 96))
    sums = te.compute(x.shape, lambda t, j: te.sum(state[t - 1, k] * w[k, j], k))
    step = te.compute(x.shape, lambda t, j: te.tanh(sums[t, j] + x[t, j]))
    out = te.scan(te.compute((1, 96), lambda t, j: x[t, j]), step, state)
    result, inputs = tuned([x, w, out], 4), [normal(60, 96), normal(96, 96) / 20]
    assert [trial.error for trial in result.trials] == [None] * 4
    wanted = inputs[0].copy()
    for t in range(1, 60):
        wanted[t] = np.tanh(wanted[t - 1] @ inputs[1] + wanted[t])
    assert_gives(result.build(), inputs, [wanted])


def test_a_program_that_tvm_builds_into_another_is_refused(monkeypatch, override):
    def shifted(last):
        x = te.placeholder((8, 40), name="x")
        return [x, te.compute((8, 40), lambda i, j: x[i, te.min(j + 1, last)] * 2, name="out")]

    miscompiled = operator_of(shifted(38)).mod["main"]
    monkeypatch.setattr("harl.measure.reference.sealed_function", lambda _: miscompiled)
    override(CHECK, evaluating_s=60)
    with pytest.raises(harl.HarlError, match=r"evaluation of it in NumPy.* out\[\d, 3[89]\]"):
        tuned(shifted(39))


@T.prim_func(s_tir=True)
def with_predicates(X: T.Buffer((20, 32), "float32"), Y: T.Buffer((20, 32), "float32")):
    M = T.sblock_alloc_buffer((20, 32), "float32")
    for i, j in T.grid(20, 32):
        with T.sblock("root"):
            vi, vj = T.axis.remap("SS", [i, j])
            M[vi, vj] = X[vi, vj] * T.float32(2)
    for i in range(3, 20):
        for j in T.serial(0, 32, step=2):
            with T.sblock("twin"):
                vi, vj = T.axis.spatial((3, 20), i), T.axis.spatial(32, j)
                T.where(j < i)
                Y[vi, vj] = M[vi, vj] + T.float32(1)
    for i, j in T.grid(3, 32):
        with T.sblock("twin"):
            vi, vj = T.axis.remap("SS", [i, j])
            T.where(X[i, j] > T.float32(0))
            Y[vi, vj] = X[vi, vj]


@T.prim_func(s_tir=True)
def triangle(X: T.Buffer((24, 40), "float32"), Y: T.Buffer((24,), "float32")):
    for i in range(24):
        for k in range(2, 40):
            with T.sblock("sum"):
                vi, vk = T.axis.remap("SR", [i, k])
                T.where(k <= i + 2)
                with T.init():
                    Y[vi] = X[vi, 0]
                Y[vi] = Y[vi] + X[vi, vk]


def test_blocks_keep_their_predicates_their_loops_their_steps_and_may_share_a_name():
    x, (i, j) = normal(20, 32), np.indices((20, 32))
    wanted = np.where(i < 3, np.where(x > 0, x, 7), np.where((j < i) & (j % 2 == 0), 2 * x + 1, 7))
    assert_each_record_gives(tuned(with_predicates, 2), [x], [wanted])


@pytest.mark.parametrize("trials", [0, 3])
def test_a_reduction_with_a_predicate(trials):
    x = normal(24, 40)
    wanted = x[:, 0] + np.tril(x, 2)[:, 2:].sum(1)
    assert_each_record_gives(tuned(triangle, trials), [x], [wanted])


@T.prim_func(s_tir=True)
def from_the_diagonal(X: T.Buffer((24, 40), "float32"), Y: T.Buffer((24,), "float32")):
    for i, k in T.grid(24, 40):
        with T.sblock("sum"):
            vi, vk = T.axis.remap("SR", [i, k])
            T.where(k >= i)
            with T.init():
                Y[vi] = T.float32(0)
            Y[vi] = Y[vi] + X[vi, vk]


@T.prim_func(s_tir=True)
def never_started(X: T.Buffer((40,), "float32"), Y: T.Buffer((1,), "float32")):
    for k in range(4, 40):
        with T.sblock("late"):
            vk = T.axis.reduce(40, k)
            with T.init():
                Y[0] = T.float32(0)
            Y[0] = Y[0] + X[vk]


@T.prim_func(s_tir=True)
def through_a_view(X: T.Buffer((6, 16), "int32"), Y: T.Buffer((6, 16), "int32")):
    for i in range(6):
        with T.sblock("row"):
            vi = T.axis.spatial(6, i)
            R = T.match_buffer(X[vi, 0:16], (16,), "int32", offset_factor=1)
            for j in range(16):
                key: T.let[T.int32] = T.max(R[j], 0) * 1103515245
                Y[vi, j] = key % 15


def test_a_reduction_starts_though_its_predicate_skips_the_first_step():
    x = normal(24, 40)
    assert_each_record_gives(tuned(from_the_diagonal, 2), [x], [np.triu(x).sum(1)])


def test_a_matched_buffer_and_a_bound_variable_keep_their_values():
    x = RNG.integers(-99, 2**20, (6, 16), "int32")
    assert_gives(tuned(through_a_view).build(), [x], [x.clip(0) * 1103515245 % 15], exactly=True)


def test_a_rounding_to_bfloat16_is_kept():
    x, y = (te.placeholder((10, 48), name=each) for each in "xy")
    a, b = (topi.cast(each, "bfloat16") for each in (x, y))
    outputs = [x - topi.cast(a, "float32"), topi.cast((a + b) - b, "float32")]
    inputs = [normal(10, 48), normal(10, 48) * 100]
    a, b = (each.astype(numpy_dtype("bfloat16")) for each in inputs)
    wanted = [inputs[0] - a.astype("float32"), ((a + b) - b).astype("float32")]
    assert_gives(tuned([x, y, *outputs]).build(), inputs, wanted, exactly=True)


def no_terms():
    x, k = te.placeholder((4, 4)), te.reduce_axis((0, 0))
    return [x, te.compute((4,), lambda i: te.sum(x[i, k], k))]


def copy_of(buffer):
    x = te.placeholder((4, 4), name="x")
    func = te.create_prim_func([x, x + 1])
    return tirx.PrimFunc([*func.params, buffer], func.body, attrs=func.attrs)


def squared_often():
    x = te.placeholder((4,))

    def element(i):
        value = x[i] + 1
        for _ in range(16):
            value = value * value
        return value

    return [x, te.compute((4,), element, "power")]


@pytest.mark.parametrize(
    ("workload", "cause"),
    [
        (no_terms, "over 0 terms"),
        (lambda: never_started, "late may skip the first step"),
        (squared_often, "power has an expression of over 100,000"),
        (lambda: copy_of(tirx.decl_buffer((4, 4), strides=(8, 1))), "strides"),
        (lambda: copy_of(tirx.decl_buffer((4, 4), elem_offset=tirx.const(4))), "elem_offset"),
        (lambda: copy_of(tirx.decl_buffer((4, 4), scope="shared")), "scope shared"),
        (lambda: copy_of(tirx.decl_buffer((4, 4), "float32x4")), "vector type"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_what_can_not_be_kept_is_refused_by_name(workload, cause):
    with pytest.raises(harl.HarlError, match=cause):
        operator_of(workload(), None, "llvm")


def each(function, *tensors):
    return te.compute(tensors[0].shape, lambda *i: function(*(t(*i) for t in tensors)))


def of(tensor, value):
    return tirx.const(value, tensor.dtype)


def where(test, a, b):
    return tirx.if_then_else(test, a, b)


def masked(x, _):
    return te.compute(x.shape, lambda i, j: x[i, j] * tirx.Select(j < 3, 0.0, 1.0))


FLOATS = {
    "stages": (lambda x, y: (x + y) - y, lambda x, y: (x + y) - y),
    "one stage": (lambda *t: each(lambda x, y: y - (y + x), *t), lambda x, y: y - (y + x)),
    "a constant": (lambda x, _: (x + 2.0**23) - 2.0**23, lambda x, _: (x + 2.0**23) - 2.0**23),
    "itself": (lambda x, _: x - topi.identity(x), lambda x, _: x - x),
    "not": (lambda x, _: topi.logical_not(topi.greater(x, 0.0)), lambda x, _: ~(x > 0)),
    "unequal": (lambda x, _: each(lambda v: tirx.NE(v, v), x), lambda x, _: x != x),
    "either": (
        lambda *t: each(lambda x, y: te.any(x < y, x > y), *t),
        lambda x, y: (x < y) | (x > y),
    ),
    "else": (
        lambda *t: each(lambda x, y: where(x > 0, 1.0, where(x <= 0, 2.0, y)), *t),
        lambda x, y: np.where(x > 0, 1, np.where(x <= 0, 2, y)),
    ),
    "a choice": (
        lambda *t: each(lambda x, y: tirx.Select(x > 0, y, x) - y, *t),
        lambda x, y: np.where(x > 0, y, x) - y,
    ),
    "other": (lambda x, y: topi.logical_not(topi.equal(x, y)), lambda x, y: x != y),
    "true": (lambda x, _: each(lambda v: tirx.Cast("bool", v), x), lambda x, _: x.astype(bool)),
    "zeros": (lambda x, _: x * topi.full_like(x, 0), lambda x, _: x * 0),
    "a mask": (masked, lambda x, _: x * (np.arange(48) >= 3)),
}
INTEGERS = {
    "a hash": (
        lambda x, _: topi.floor_mod(topi.maximum(x, of(x, 0)) * of(x, 103), of(x, 15)),
        lambda x, _: x.clip(0) * 103 % 15,
    ),
    "a carry": (lambda *t: each(lambda x, y: x + y < x, *t), lambda x, y: x + y < x),
    "a square": (lambda x, _: topi.greater_equal(x * x, of(x, 0)), lambda x, _: x * x >= 0),
    "a difference": (
        lambda x, y: topi.cast(x - y, "float64"),
        lambda x, y: (x - y).astype("float64"),
    ),
    "a sum": (
        lambda x, _: topi.floor_mod(topi.sum(topi.maximum(x, of(x, 0)), 0), of(x, 15)),
        lambda x, _: x.clip(0).sum(0, x.dtype) % 15,
    ),
    "squares": (
        lambda x, _: topi.floor_mod(topi.sum(topi.reshape(x * x, (120, 4)), 1), of(x, 15)),
        lambda x, _: (x * x).reshape(120, 4).sum(1, x.dtype) % 15,
    ),
    "the least square": (lambda x, _: topi.min(x * x, 0), lambda x, _: (x * x).min(0)),
    "the next": (lambda x, _: each(lambda v: v + of(x, 1) > v, x), lambda x, _: x + 1 > x),
    "undone": (lambda x, _: topi.floor_divide(x * of(x, 4), of(x, 4)), lambda x, _: x * 4 // 4),
}


def special(dtype):
    if dtype == "float32":
        values = np.array([np.nan, np.inf, -np.inf, 0, 0.3, -2.6, 3e7, -1e9], dtype)
        return [RNG.choice(values, (10, 48)) for _ in range(2)]
    limits = np.iinfo(dtype)
    return [RNG.integers(limits.min, limits.max, (10, 48), dtype) for _ in range(2)]


@pytest.mark.parametrize(
    ("dtype", "name"),
    [("float32", name) for name in FLOATS] + [("int32", name) for name in INTEGERS],
)
def test_each_hazard_is_found_by_itself(dtype, name):
    x, y = (te.placeholder((10, 48), dtype, each) for each in "xy")
    tensors = [x, y, (FLOATS | INTEGERS)[name][0](x, y)]
    assert operator_of(tensors, None, "llvm").given is not None


@pytest.mark.parametrize("dtype", ["float32", "int8", "int32", "uint32", "int64", "uint64"])
@pytest.mark.slow(after=3)
def test_floats_round_and_integers_wrap(dtype):
    x, y = (te.placeholder((10, 48), dtype, each) for each in "xy")
    forms, inputs = (FLOATS if dtype == "float32" else INTEGERS).values(), special(dtype)
    with np.errstate(all="ignore"):
        wanted = [np.asarray(definition(*inputs)) for _, definition in forms]
    outputs = [stage(x, y) for stage, _ in forms]
    wanted = [each.astype(str(out.dtype)) for each, out in zip(wanted, outputs, strict=True)]
    result = tuned([x, y, *outputs], 1)
    assert not result.trials[0].error
    assert_gives(result.build(), inputs, wanted, exactly=True)


def test_a_hash_picks_rows_and_a_product_of_integers_wraps():
    ids, table = te.placeholder((9, 3), "int64", "ids"), te.placeholder((15, 8), name="table")
    picked = te.compute((9, 8), lambda i, j: table[ids[i, 0] * 6364136223846793005 % 15, j])
    counter = te.compute((9,), lambda i: (i + 5) * 1103515245 % 15)
    product = topi.floor_mod(topi.prod(topi.maximum(ids, 1), 1), 15)
    keys, rows_ = RNG.integers(2**40, size=(9, 3)), normal(15, 8)
    wanted = [
        rows_[keys[:, 0] * 6364136223846793005 % 15],
        (np.arange(9, dtype="int32") + 5) * np.int32(1103515245) % 15,
        keys.prod(1) % 15,
    ]
    built = tuned([ids, table, picked, counter, product]).build()
    assert_gives(built, [keys, rows_], wanted, exactly=True)


def test_a_sealed_functions_records_are_found_by_the_function_as_it_was_given():
    x, y = (te.placeholder((10, 48), name=each) for each in "xy")
    func, inputs = te.create_prim_func([x, y, (x + y) - y]), special("float32")
    result = tuned(func, 1)
    found = ms.tir_integration.compile_tir(result.database, func, result.target)
    with np.errstate(all="ignore"):
        wanted = (inputs[0] + inputs[1]) - inputs[1]
    assert_gives(tirx.build(found.mod, result.target), inputs, [wanted], exactly=True)


@pytest.mark.parametrize(
    "name",
    ["dense:8x8x8,dtype=int8", "conv2d:8x8x4x4,dtype=int32", "softmax:4x8", "layer_norm:4x8"],
)
def test_an_ordinary_operator_stays_as_stock_tvm_reads_it(name):
    assert operator_of(name, None, "llvm").given is None
