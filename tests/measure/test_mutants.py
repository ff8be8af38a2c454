"""The output check, proved by mutation: it fails every kernel whose mathematics differs.

Each mutant is its reducer's definition in NumPy, with one fault. The probes, the reference's
answers and the comparison are the real ones.
"""

import contextlib
import functools

import numpy as np
import pytest
from tvm import te, tirx, topi

from harl.measure.answers import Answers
from harl.measure.arguments import arguments_of, calls_of
from harl.measure.block_traits import BlockTraits
from harl.measure.local_worker import LocalWorker
from harl.measure.timing_worker import Kernel, Setup
from harl.tir.operator import operator_of
from harl.tir.sealing import sealed_function

FLOATS = ["float32", "float64", "float16", "bfloat16"]
INTEGERS = ["int8", "uint8", "int32", "int64"]
NUMBERS = [*FLOATS, *INTEGERS]
PRODUCT = te.comm_reducer(lambda a, b: a * b, lambda dtype: tirx.const(1, dtype))


def by(reducer, term=lambda x: x):
    def stage(x):
        k = te.reduce_axis((0, x.shape[2]))
        return te.compute(x.shape[:2], lambda i, j: reducer(term(x[i, j, k]), axis=k))

    return stage


def number(value, like):
    return tirx.const(value, tirx.convert(like).ty.dtype)


def first_largest(x):
    """TVM's gives -1 where all are the type's lowest, and doesn't compile for bfloat16."""
    return np.where((x.dtype.kind == "u") & ~x.any(-1), -1, x.argmax(-1))


# Each has its stage, its definition along the last axis, and its dtypes.
REDUCERS = {
    "sum": (by(te.sum), lambda x: x.sum(-1), NUMBERS),
    "product": (by(PRODUCT), lambda x: x.prod(-1), NUMBERS),
    "max": (by(te.max), lambda x: x.max(-1), NUMBERS),
    "min": (by(te.min), lambda x: x.min(-1), NUMBERS),
    "argmax": (
        lambda x: topi.argmax(x, 2),
        first_largest,
        ["float32", "float64", "float16", *INTEGERS],
    ),
    "argmin": (lambda x: topi.argmin(x, 2), lambda x: x.argmin(-1), ["float32", "int8"]),
    "any": (lambda x: topi.any(x, 2), lambda x: x.any(-1), ["bool"]),
    "all": (lambda x: topi.all(x, 2), lambda x: x.all(-1), ["bool"]),
    "any above": (
        lambda x: topi.any(topi.greater(x, tirx.const(50, x.dtype)), 2),
        lambda x: (x > 50).any(-1),
        ["float32", "uint8"],
    ),
    "least size": (by(te.min, te.abs), lambda x: abs(x).min(-1), ["float32"]),
    "largest power": (by(te.max, te.exp), lambda x: np.exp(x).max(-1), ["float32"]),
    "sum of the positive": (
        by(te.sum, lambda x: te.max(x, number(0, x))),
        lambda x: np.where(x > 0, x, 0).sum(-1),
        ["float32", "int32"],
    ),
    "Gaussian": (
        lambda x: topi.exp(-by(te.sum, lambda each: each * each)(x)),
        lambda x: np.exp(-(x * x).sum(-1)),
        ["float32"],
    ),
    "maximum plus a term": (
        lambda x: by(te.max)(x) + by(te.sum)(x),
        lambda x: x.max(-1) + x.sum(-1),
        ["float32"],
    ),
}


def mutants(name, reduce, shape):
    """Each takes the input and the output's earlier values, and gives the output."""
    offset = int(name.startswith("arg"))

    def but(place, values):
        def mutant(x, out):
            result = reduce(x).astype(out.dtype)
            result[place] = values(x, out)[place]
            return result

        return mutant

    found = {
        "no first step": lambda x, _: reduce(x[..., 1:]) + offset,
        "no last step": lambda x, _: reduce(x[..., :-1]),
        "no edge tile of the reduction": lambda x, _: reduce(x[..., : shape[2] // 16 * 16]),
        "the first output unwritten": but((0, 0), lambda _, out: out),
        "the last output unwritten": but((-1, -1), lambda _, out: out),
    }
    if offset:
        found["a shifted step"] = lambda x, _: reduce(np.roll(x, 1, 2))
    if shape[0] > 1:
        found |= {
            "a shifted row": lambda x, _: reduce(np.roll(x, 1, 0)),
            "a shifted column": lambda x, _: reduce(np.roll(x, 1, 1)),
            "a shifted edge": but(np.s_[:, -1], lambda x, _: reduce(np.roll(x, 1, 1))),
            "swapped axes": lambda x, _: reduce(x.swapaxes(0, 1)),
            "no edge tile": but(np.s_[:, -3:], lambda _, out: out),
        }
    return found


class Checker(LocalWorker):
    """A kernel's `library` is a function of the arguments' tensors."""

    def _run(self, call):
        call[0].library(*self._tensors)
        return 1e-6


@contextlib.contextmanager
def checking(tensors, folder, inputs=None):
    """Gives what the check says of a function: None, or its fault."""
    mod = operator_of(tensors, None, "llvm").mod
    traits, answers = BlockTraits(mod), Answers(folder / "answers.npz")
    arguments, _ = calls_of(mod, arguments_of(mod, inputs), traits)
    reference = tirx.build(sealed_function(mod["main"]), "llvm")["main"]
    writer = Checker(Setup(arguments, 1, traits.precision), folder / "marker")
    writer.write_answers(Kernel("reference", reference), answers)
    checker = Checker(Setup(arguments, 1, traits.precision, answers), folder / "marker")
    checker.ready()

    def run(function, *tensors):
        *given, out = (each.numpy() for each in tensors)
        wide = [each.astype("float64") if "float" in each.dtype.name else each for each in given]
        tensors[-1].copyfrom(np.asarray(function(*wide, out)).astype(out.dtype))

    def fault(function):
        outcome = checker.check(Kernel("", functools.partial(run, function)))
        return outcome if isinstance(outcome, str) else None

    with np.errstate(all="ignore"):
        yield fault


@pytest.fixture(autouse=True)
def _threads(monkeypatch):
    monkeypatch.setenv("TVM_NUM_THREADS", "1")  # A worker sets it.


@pytest.mark.parametrize("shape", [(11, 11, 301), (1, 1, 301)], ids=["many outputs", "one output"])
@pytest.mark.parametrize(
    ("name", "dtype"), [(name, each) for name, row in REDUCERS.items() for each in row[2]]
)
def test_every_mutant_is_caught_and_the_definition_passes(name, dtype, shape, tmp_path):
    stage, reduce, _ = REDUCERS[name]
    x = te.placeholder(shape, dtype, "x")
    with checking([x, stage(x)], tmp_path) as fault:
        assert fault(lambda x, _: reduce(x)) is None
        passed = [key for key, each in mutants(name, reduce, shape).items() if not fault(each)]
    assert not passed, passed


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_lost_step_shows_in_a_sum_so_long_that_its_inputs_are_sparse(dtype, tmp_path):
    x = te.placeholder((1, 1, 200_001), dtype, "x")
    with checking([x, by(te.sum)(x)], tmp_path) as fault:
        assert fault(lambda x, _: x.sum(-1)) is None
        assert fault(lambda x, _: x[..., 1:].sum(-1))
        assert fault(lambda x, _: x[..., :-1].sum(-1))


def test_sample_inputs_that_are_all_alike_do_not_blind_the_check(tmp_path):
    x = te.placeholder((5, 5, 40), name="x")
    with checking([x, by(te.sum)(x)], tmp_path, [np.ones((5, 5, 40), "float32")]) as fault:
        assert fault(lambda x, _: x.sum(-1)) is None
        assert fault(lambda x, _: x.sum(-1).T)


def test_a_chain_of_products_that_outgrows_exact_integers_passes_and_a_lost_term_shows(tmp_path):
    x, w = (te.placeholder((64, 64), name=each) for each in "xw")
    with checking([x, w, functools.reduce(topi.matmul, [x, *[w] * 5])], tmp_path) as fault:
        assert fault(lambda x, w, _: functools.reduce(product, [x, *[w] * 5])) is None
        lost = np.arange(64) > 0
        assert fault(lambda x, w, _: functools.reduce(product, [x * lost, *[w] * 5]))


def product(a, b):
    return (a[..., None] * b).sum(1)


def rounded(value):
    return value.astype("float32").astype("float64")


# Each has its dtype, its element, its value, and its value among the reals or unbounded integers.
SIMPLIFIED = {
    "a rounding": (
        "float32",
        lambda x, y: (x + y) - y,
        lambda x, y: rounded(x + y) - y,
        lambda x, y: np.where(np.isfinite(y), x, np.nan),
    ),
    "a NaN": (
        "float32",
        lambda x, _: tirx.Not(x > 0),
        lambda x, _: ~(x > 0),
        lambda x, _: x <= 0,
    ),
    "an infinity": ("float16", lambda x, y: x - x, lambda x, _: x - x, lambda x, _: 0 * (x == x)),
    "a threshold": ("float32", lambda x, _: x > 6, lambda x, _: x > 6, lambda x, _: x >= 6),
    **{
        f"a product of {dtype}": (
            dtype,
            lambda x, y: x * y % number(15, x),
            lambda x, y: x * y % 15,
            lambda x, y: x.astype(object) * y.astype(object) % 15,
        )
        for dtype in ("int8", "int32", "uint32", "int64")
    },
}


@pytest.mark.parametrize("name", SIMPLIFIED)
def test_a_kernel_that_takes_floats_for_reals_or_integers_for_unbounded_is_caught(name, tmp_path):
    dtype, element, right, simplified = SIMPLIFIED[name]
    x, y = (te.placeholder((9, 20), dtype, each) for each in "xy")
    out = te.compute(x.shape, lambda *i: element(x(*i), y(*i)))
    with checking([x, y, out], tmp_path) as fault:
        assert fault(lambda x, y, _: right(x, y)) is None
        assert fault(lambda x, y, _: simplified(x, y))


def test_a_product_that_spreads_a_nan_to_another_row_is_caught(tmp_path):
    a, b = te.placeholder((12, 30), name="a"), te.placeholder((30, 7), name="b")
    with checking([a, b, topi.matmul(a, b)], tmp_path) as fault:
        assert fault(lambda a, b, _: product(a, b)) is None
        assert fault(lambda a, b, _: product(a + 0 * np.roll(a, 1, 0), b))
