from dataclasses import replace

import numpy as np
import pytest

from harl.core.hardware import Hardware
from harl.kernels.cpu.emitter import emitted
from harl.kernels.evaluator import evaluate
from harl.kernels.structure import is_valid
from harl.search_policies.sketches.plans.structures import structures_of
from harl.search_policies.sketches.settings import QUICK
from tests.kernels.agreement import assert_agrees
from tests.kernels.random_plans import check
from tests.printing import run
from training.programs.families import random_program


@pytest.mark.parametrize("seed", [*range(20), 24, 29, 34, 39, 44, 49])
def test_a_random_plan_of_a_random_program_agrees_with_the_evaluator_and_stays_in_bounds(seed):
    check(seed, bounds=seed % 4 == 0)


@pytest.mark.parametrize("seed", range(4))
def test_the_cost_models_first_choice_for_a_random_program_is_right(seed):
    program, inputs, sizes = random_program(np.random.default_rng(seed))
    found = structures_of(program, Hardware(3, vector_bytes=32), replace(QUICK, stages=20))
    for each in found:
        assert 0 < each.cycles < np.inf
        assert all(map(is_valid, each.structure.program.stages, each.structure.styles))
    nest = emitted(found[0].structure, found[0].knobs, 3)
    assert_agrees(run(nest, program, inputs, sizes), evaluate(program, inputs, sizes))
