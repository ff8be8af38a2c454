import numpy as np

from harl.kernels import evaluator
from harl.kernels.evaluator import evaluate
from harl.kernels.expr import INDEX, nodes
from harl.kernels.program import Fold, Scatter
from tests.kernels.agreement import assert_agrees
from training.programs.families import random_program


def sample(seed):
    return random_program(np.random.default_rng(seed))


def test_a_seed_decides_the_program_and_its_inputs():
    first, second = sample(3), sample(3)
    assert repr(first.program) == repr(second.program)
    np.testing.assert_equal(first.inputs, second.inputs)


def test_results_are_the_same_step_by_step_and_in_small_blocks(monkeypatch):
    """Single steps round each partial sum, and use neither `einsum` nor a scatter."""
    for seed in range(25):
        case = sample(seed)
        expected = evaluate(*case)
        assert all(np.isfinite(each).all() for each in expected.values())
        with monkeypatch.context() as patch:
            patch.setattr(evaluator, "BLOCK", 200)
            assert_agrees(evaluate(*case), expected)
        with monkeypatch.context() as patch:
            patch.setattr(Fold, "of", lambda _: None)
            assert_agrees(evaluate(*case), expected)


def test_programs_have_every_kind_of_stage_and_type():
    programs = [sample(seed).program for seed in range(80)]
    stages = [stage for program in programs for stage in program.stages]
    assert {len(each.stages) for each in programs} == set(range(1, 9))
    assert any(each.sizes for each in programs)
    assert any(each.scan is not None for each in stages)
    assert any(map(Scatter.of, stages))
    assert any(each.outputs[1:] for each in stages)
    assert {node.dtype for each in stages for node in nodes(each.values)} >= {
        *("float16", "float32", "float64", "int8", "uint8", "int32", "bool", INDEX)
    }


def test_a_program_that_no_stage_can_extend_is_still_drawn():
    assert random_program(np.random.default_rng(4566))[0].stages
