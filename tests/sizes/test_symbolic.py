"""Sizes that vary, against Python's own integers."""

import itertools
import json
import operator

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from harl.core.errors import HarlError
from harl.graph.ops.tensor import picked
from harl.sizes import ranges, symbolic

ENDS = {"a": (1, 6), "b": (2, 9)}
SYMBOLS = {name: symbolic.symbol(name, *ends) for name, ends in ENDS.items()}
POINTS = [{"a": a, "b": b} for a, b in itertools.product(range(1, 7), range(2, 10))]
BINARY = [operator.add, operator.sub, operator.mul, symbolic.least, symbolic.most]
TREES = st.recursive(
    st.sampled_from([*ENDS, -3, 1, 2, 5]),
    lambda parts: (
        st.tuples(st.sampled_from(BINARY), parts, parts)
        | st.tuples(st.sampled_from([operator.floordiv, operator.mod]), parts, st.integers(1, 4))
    ),
    max_leaves=5,
)


def computed(tree, values):
    if isinstance(tree, tuple):
        return tree[0](computed(tree[1], values), computed(tree[2], values))
    return values.get(tree, tree)


@settings(max_examples=150)
@given(TREES)
def test_a_size_has_the_values_of_its_formula_keeps_to_its_bounds_and_can_be_stored(tree):
    size = computed(tree, SYMBOLS)
    values = [computed(tree, point) for point in POINTS]
    assert [symbolic.value_of(size, point) for point in POINTS] == values
    assert symbolic.lowest(size) <= min(values) <= max(values) <= symbolic.highest(size)
    stored = symbolic.from_json(json.loads(json.dumps(symbolic.to_json(size))), SYMBOLS)
    assert [symbolic.value_of(stored, point) for point in POINTS] == values


@settings(max_examples=60)
@given(
    *[st.sampled_from([None, -7, -3, -1, 0, 2, 4, 2**63 - 1])] * 2, st.sampled_from([-2, -1, 1, 3])
)
def test_a_slice_of_a_size_that_varies_is_pythons(start, stop, step):
    first, count = picked(SYMBOLS["a"], start, stop, step)
    for point in POINTS[::8]:
        places = [
            symbolic.value_of(first + n * step, point)
            for n in range(symbolic.value_of(count, point))
        ]
        assert places == list(range(point["a"])[start:stop:step])


def test_an_order_is_only_given_where_it_holds_over_the_whole_range():
    assert SYMBOLS["a"] < 7
    with pytest.raises(symbolic.VaryingError, match="whether a is less than b"):
        _ = SYMBOLS["a"] < SYMBOLS["b"]


@given(st.integers(1, 600), st.integers(1, 3000), st.integers(1, 9))
def test_each_size_lies_in_one_cell(low, more, most):
    cells = ranges.cells_of({"m": (low, low + more), "n": (1, 8)}, most)
    assert len(cells) <= most
    for m, n in itertools.product((low, low + more // 2, low + more), (1, 3, 8)):
        assert sum(ranges.holds(cell, {"m": m, "n": n}) for cell in cells) == 1


@pytest.mark.parametrize(
    "text", ["m=1..512", " m = 1 .. 512 ", "m=1-512", "m=1:512", "m=1\u2026512"]
)
def test_a_range_is_read_however_it_is_typed(text):
    assert ranges.parse_ranges([text]) == {"m": (1, 512)}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("m=9..2", "9..2, is empty"),
        ("m=0..4", "must lie in 1.."),
        ("m=1..", "Type it as 1..512"),
        ("1..4", "m=1..512"),
    ],
)
def test_a_bad_range_is_named(text, message):
    with pytest.raises(HarlError, match=message):
        ranges.parse_ranges([text])
