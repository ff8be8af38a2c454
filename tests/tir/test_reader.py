"""A function's Program gives what TVM's build of it gives, or the function is refused by name."""

import numpy as np
import pytest
import tvm
from tvm import te, tirx, topi
from tvm.script import tirx as T

import harl
from benchmarks.programs.suite import PROGRAMS
from harl.kernels.evaluator import evaluate
from harl.kernels.expr import TRUE, Reduction, nodes
from harl.kernels.program import Fold, Scatter, UnsupportedError
from harl.tir.operator import operator_of
from harl.tir.reader.functions import program_of

RNG = np.random.default_rng(5)


def function(workload, ranges=None):
    return operator_of(workload, ranges, "llvm").mod["main"]


def agreed(workload, *inputs, ranges=None, sizes=None, exactly=False):
    """The Program and its outputs, once TVM's build has given the same."""
    func, sizes = function(workload, ranges), sizes or {}
    program = program_of(func)
    given = {each.name: x for each, x in zip(program.arguments, inputs, strict=False)}
    outputs = list(evaluate(program, given, sizes).values())
    starts = [np.full(each.shape, 7).astype(each.dtype) for each in outputs]
    tensors = [tvm.runtime.tensor(each) for each in (*inputs, *starts)]
    tirx.build(func, "llvm")["main"](*tensors)
    for number, (ours, theirs) in enumerate(zip(outputs, tensors[len(inputs) :], strict=True)):
        bound = 1e-4 * (not exactly and ours.dtype.kind == "f")
        pair = [each.astype("float64") for each in (ours, theirs.numpy())]
        np.testing.assert_allclose(*pair, bound, bound, err_msg=f"output {number}")
    return program, outputs


def normal(*shape):
    return RNG.standard_normal(shape, "float32")


def each(function, *tensors):
    return te.compute(tensors[0].shape, lambda *i: function(*(t(*i) for t in tensors)))


def summed(shape, span, term, reducer=te.sum):
    def element(*i):
        k = te.reduce_axis(span(*i) if callable(span) else (0, span))
        return reducer(term(*i, k), k)

    return te.compute(shape, element)


def fold_of(stage):
    return Fold.of(Reduction.of(stage.values[0].args[0]))


def extern(shape, inputs, loops, dtype="float32"):
    """`loops` gives statements, from a function that makes a loop, and from the buffers."""

    def loop(extent, body):
        var = tirx.Var("i", "int32")
        return tirx.For(var, 0, extent, tirx.ForKind.SERIAL, body(var))

    def statements(given, outputs):
        return tirx.stmt_seq(*loops(loop, *given, *outputs))

    return te.extern(shape, inputs, statements, dtype=dtype)


def store(buffer, value, *indices):
    return tirx.BufferStore(buffer, tirx.convert(value), indices)


@pytest.mark.filterwarnings("ignore:Sparse")
def test_every_program_of_the_benchmark_is_read():
    for name, make in PROGRAMS.items():
        assert program_of(function(make().definition)).stages, name


def test_topis_operators_agree():
    x, w = te.placeholder((1, 4, 6, 6), name="x"), te.placeholder((3, 4, 3, 3), name="x")
    rows = topi.reshape(x, (12, 12))
    outputs = [
        topi.nn.conv2d_nchw(x, w, 2, 1, 1),
        topi.nn.pool2d(x, (3, 3), (2, 2), (1, 1), (1, 1, 1, 1), "avg"),
        topi.nn.softmax(rows),
        topi.argmax(rows, 1),
        topi.sum(x),
        topi.prod(w, 1, keepdims=True),
        topi.any(topi.greater(rows, 1.5), 0),
        topi.concatenate([rows, topi.transpose(rows)], 1),
        topi.image.resize2d(x, (0.0,) * 4, (9, 4)),
        topi.round(topi.floor(rows * 4) / 2),
        topi.power(topi.abs(rows), topi.tanh(rows)) + topi.erf(rows) * topi.sigmoid(rows),
    ]
    program, _ = agreed([x, w, *outputs], normal(1, 4, 6, 6), normal(3, 4, 3, 3))
    names = [each.name for stage in program.stages for each in stage.outputs]
    assert len({*names, *(each.name for each in program.arguments[:2])}) == len(names) + 2


def test_sealed_arithmetic_is_read_as_plain_operations():
    x, y = (te.placeholder((64,), name=name) for name in "xy")
    outputs = [(x + y) - y, each(tirx.NE, x, y), each(lambda a, b: tirx.Not(a < b), x, y)]
    outputs += [topi.cast(x, "bool"), topi.cast(x, "bfloat16") * topi.cast(y, "bfloat16")]
    floats = normal(2, 64) * np.float32([[1], [100]])
    floats[0, :3], floats[1, 2:5] = np.nan, np.inf
    program, _ = agreed([x, y, *outputs], *floats, exactly=True)
    assert repr(program.stages[1].values[0]).startswith("sub(T_add[")

    for dtype in ("int32", "int64", "uint8"):
        a, b = (te.placeholder((64,), dtype, name) for name in "ab")
        wrapped = each(lambda p, q: (p * q - p) // 3 + (q + q > p).astype(p.ty.dtype), a, b)
        limits = np.iinfo(dtype)
        program, _ = agreed([a, b, wrapped], *RNG.integers(limits.min, limits.max, (2, 64), dtype))
        assert not {"not", "bitcast"} & {each.op for each in nodes(program.stages[0].values)}


def test_a_predicate_becomes_the_test_of_a_fold_however_it_is_spelt():
    x, ids = te.placeholder((6, 6), name="x"), te.placeholder((6,), "int64", "ids")
    k = te.reduce_axis((0, 6))
    outputs = [
        te.compute((6,), lambda i: te.sum(x[i, k] * x[k, i], k, where=k <= i)),
        te.compute((6,), lambda i: te.max(x[i, k], k, where=k <= i)),
        summed((6,), 6, lambda i, k: tirx.Select(k > i, 0.0, x[i, k])),
        summed((4,), 6, lambda b, k: tirx.EQ(ids[k], b.astype("int64")).astype("int32")),
    ]
    program, _ = agreed([x, ids, *outputs], normal(6, 6), np.int64([0, 3, 3, -1, 2**32, 1]))
    folds = [fold_of(each) for each in program.stages]
    assert [each.term.op for each in folds] == ["mul", "load", "load", "const"]
    assert TRUE not in [each.test for each in folds]
    assert Scatter.of(program.stages[-1])


def test_symbolic_sizes_hold_above_their_cell():
    n = te.var("n", "int64")
    x = te.placeholder((n, 6), name="x")
    flat = topi.reshape(topi.nn.pad(x, (1, 0), (2, 0)), ((n + 3) * 6,))
    outputs = [flat, topi.sum(x, 0) / n.astype("float32"), topi.cumsum(x, 0), topi.cumsum(x, 1)]
    program, _ = agreed([x, *outputs], normal(19, 6), ranges={"n": (2, 8)}, sizes={"n": 19})
    assert [(each.value, each.low) for each in program.sizes] == [("n", 2)]


def test_cumulative_operators_are_scans_along_any_axis():
    x, data = te.placeholder((3, 4, 5), name="x"), normal(3, 4, 5)
    outputs = [topi.cumsum(x, n, exclusive=e) for n in range(3) for e in (False, True)]
    program, _ = agreed([x, *outputs, topi.cumprod(x, 1), topi.cumsum(x)], data)
    scans = [each.axes.index(each.scan) for each in program.stages if each.scan is not None]
    assert scans == [0, 0, 1, 1, 2, 2, 1, 0]


def test_a_scan_keeps_several_states_and_the_stages_of_its_step():
    x, w = te.placeholder((7, 5), name="x"), te.placeholder((5, 5), name="w")
    h, c, y = (te.placeholder((7, 5), name=name) for name in "hcy")
    mixed = summed((7, 5), 5, lambda t, j, k: h[t - 1, k] * w[k, j])
    cell = te.compute((7, 5), lambda t, j: c[t - 1, j] * x[t, j] + mixed[t, j])
    first = te.compute((1, 5), lambda t, j: x[t, j])
    states = te.scan([first, first], [each(tirx.tanh, cell), cell], [h, c])
    two = te.compute((2, 5), lambda t, j: x[t, j])
    second = te.scan(two, summed((7, 5), 2, lambda t, j, k: y[t - 1 - k, j] * w[k, j]), y)
    xs, ws = normal(7, 5), normal(5, 5)
    program, outputs = agreed([x, w, *states, second], xs, ws)

    hs, cs, ys = xs.copy(), xs.copy(), xs.copy()
    for t in range(1, 7):
        cs[t] = cs[t - 1] * xs[t] + hs[t - 1] @ ws
        hs[t], ys[t] = np.tanh(cs[t]), ys[t - 1] * ws[0] + ys[t - 2] * ws[1] if t > 1 else xs[t]
    np.testing.assert_allclose(outputs, [hs, cs, ys], 1e-4, 1e-4)
    assert [len(each.outputs) for each in program.stages if each.scan is not None] == [2, 1]


@pytest.mark.parametrize(("back", "cause"), [(0, "a step before"), (2, "as many rows")])
def test_a_scan_that_reads_a_missing_state_is_refused(back, cause):
    x, state = te.placeholder((4,)), te.placeholder((4,))
    step = te.compute((4,), lambda t: state[t - back] + x[t])
    with pytest.raises(harl.HarlError, match=cause):
        function([x, te.scan(te.compute((1,), lambda t: x[t]), step, state)])


def test_an_empty_row_gives_the_start_and_a_scatter_is_recognised():
    x, starts = te.placeholder((9, 3), name="x"), te.placeholder((5,), "int32", "starts")
    ids = te.placeholder((9,), "int64", "ids")
    rows = summed((4, 3), lambda i, _: (starts[i], starts[i + 1]), lambda _, j, k: x[k, j])
    before = summed((9,), lambda i: (0, i), lambda _, k: x[k, 0], te.max)
    segments = extern(
        (4, 3),
        [x, ids],
        lambda loop, x, ids, y: [
            loop(12, lambda n: store(y, 0.0, n // 3, n % 3)),
            loop(9, lambda i: loop(3, lambda j: store(y, y[ids[i], j] + x[i, j], ids[i], j))),
        ],
    )
    data, owners = normal(9, 3), np.int64([0, 0, 2, 2, 2, 2, 3, 3, 3])
    inputs = data, np.int32([0, 2, 2, 6, 9]), owners
    program, outputs = agreed([x, starts, ids, rows, segments, before], *inputs)
    wanted = [data[owners == row].sum(0) for row in range(4)]
    np.testing.assert_allclose(outputs[:2], [wanted, wanted], 1e-5, 1e-5)
    assert list(outputs[2]) == [np.finfo("float32").min, *np.maximum.accumulate(data[:-1, 0])]
    assert len(Scatter.of(program.stages[1]).places) == 1


@T.prim_func(s_tir=True)
def by_hand(X: T.Buffer((6, 10), "float32"), Y: T.Buffer((6, 10), "float32"), Z: T.Buffer((6,))):
    for i in range(6):
        with T.sblock("row"):
            vi = T.axis.spatial(6, i)
            total = T.sblock_alloc_buffer((1,), "float32")
            total[0] = 0.0
            for k in range(10):
                total[0] = total[0] + X[vi, k]
            for a, b in T.grid(3, 4):
                if a * 4 + b < 10:
                    Y[vi, a * 4 + b] = X[vi, a * 4 + b] - total[0]
    with T.sblock("peak"):
        for t in range(6):
            if t == 0:
                Z[t] = Y[t, 0]
            else:
                Z[t] = T.max(Z[t - 1] * 0.5, Y[t, 0])


def test_loops_that_are_written_by_hand_agree():
    program, _ = agreed(by_hand, normal(6, 10))
    assert [each.scan is not None for each in program.stages] == [False, False, True]


def test_a_long_sum_needs_no_deep_recursion():
    x, i = te.placeholder((2100,), name="x"), tirx.Var("i", "int32")
    func = te.create_prim_func([x, te.compute((100,), lambda j: x[j])])
    source, target = func.params
    total = sum(source[i + n] for n in range(2000))
    body = tirx.For(i, 0, 100, tirx.ForKind.SERIAL, store(target, total, i))
    assert len(program_of(func.with_body(body)).stages[0].loads) == 2000


def cleared(loop, y):
    return loop(4, lambda i: store(y, 0.0, i))


REFUSED = {
    "in place": lambda loop, x, y: [loop(4, lambda i: store(y, y[i] + x[i], i))],
    "only a part": lambda loop, x, y: [loop(3, lambda i: store(y, x[i], i))],
    "before it has finished": lambda loop, x, y: [
        cleared(loop, y),
        loop(3, lambda i: store(y, y[i + 1] + x[i], i)),
    ],
    "only earlier ones": lambda loop, x, y: [
        cleared(loop, y),
        loop(3, lambda i: store(y, y[3 - i] + x[i], 2 - i)),
    ],
    "computed indices": lambda loop, x, y: [
        cleared(loop, y),
        loop(4, lambda i: store(y, x[i], x[i].astype("int32"))),
    ],
    "after overwriting": lambda loop, x, y: [
        cleared(loop, y),
        loop(4, lambda i: tirx.IfThenElse(y[i] < x[i], store(y, 9.0, i), store(y, 1.0, i))),
    ],
    "while loop": lambda _, x, y: [tirx.While(y[0] < 1, store(y, x[0], 0))],
    "calls mystery": lambda loop, x, y: [
        loop(4, lambda i: store(y, tirx.call_pure_extern("float32", "mystery", x[i]), i))
    ],
}


@pytest.mark.parametrize("cause", REFUSED)
def test_what_a_program_can_not_say_is_refused_by_name(cause):
    x = te.placeholder((4,), name="x")
    with pytest.raises(UnsupportedError, match=cause):
        program_of(function([x, extern((4,), [x], REFUSED[cause])]))


def test_a_sort_a_huge_buffer_and_a_narrow_type_are_refused():
    x, huge = te.placeholder((4,)), te.placeholder((2**15, 2**15))
    cases = {"sort": [x, topi.sort(x)], "elements": [huge, huge + 1]}
    for cause, tensors in (cases | {"float8": [x, topi.cast(x, "float8_e4m3fn")]}).items():
        with pytest.raises(UnsupportedError, match=cause):
            program_of(te.create_prim_func(tensors))
