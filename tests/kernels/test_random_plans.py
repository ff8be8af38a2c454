import pytest

from tests.kernels.random_plans import check


@pytest.mark.parametrize("seed", range(40))
def test_a_random_plan_of_a_random_program_agrees_with_the_evaluator_and_stays_in_bounds(seed):
    check(seed, bounds=seed % 4 == 0)
