"""Ansor's check reads a `Program`, and `harl.tune`'s reads TIR. Both must be the same check."""

from dataclasses import replace

import pytest
from tvm import te

from harl.measure.arguments import arguments_of, calls_of
from harl.measure.block_traits import BlockTraits
from harl.measure.program_traits import ProgramTraits
from harl.tir.operator import operator_of
from harl.tir.reader.functions import program_of
from tests.measure.test_mutants import REDUCERS, SIMPLIFIED


def comparable(argument):
    """The probed outputs are drawn at random, and NaN equals nothing."""
    ends = [len(leading) for leading, _ in argument.ends]
    return replace(argument, ends=ends, unusual=repr(argument.unusual))


def require_agreement(tensors):
    mod = operator_of(tensors, None, "llvm").mod
    blocks, program = BlockTraits(mod, alike=False), ProgramTraits(program_of(mod["main"]))
    assert program.precision == blocks.precision
    expected, _ = calls_of(mod, arguments_of(mod), blocks)
    found = program.arguments([None] * len(tensors))
    assert list(map(comparable, found)) == list(map(comparable, expected))


@pytest.mark.parametrize("name", REDUCERS)
def test_both_give_a_reduction_the_same_probes_and_tolerance(name):
    stage, _, dtypes = REDUCERS[name]
    for dtype in set(dtypes) - {"bfloat16"}:  # No `Program` accumulates in it.
        for shape in (11, 11, 301), (1, 1, 301):
            x = te.placeholder(shape, dtype, "x")
            require_agreement([x, stage(x)])


def test_a_sum_that_starts_at_a_tenth_rounds_by_its_order():
    x, k = te.placeholder((9, 20), name="x"), te.reduce_axis((0, 20))
    tensors = [x, te.compute((9,), lambda i: te.sum(x[i, k], axis=k, init=0.1))]
    assert BlockTraits(operator_of(tensors, None, "llvm").mod).precision.rounds
    require_agreement(tensors)


@pytest.mark.parametrize("name", SIMPLIFIED)
def test_both_give_a_map_the_same_unusual_values(name):
    dtype, element, *_ = SIMPLIFIED[name]
    x, y = (te.placeholder((9, 20), dtype, each) for each in "xy")
    require_agreement([x, y, te.compute(x.shape, lambda *i: element(x(*i), y(*i)))])
