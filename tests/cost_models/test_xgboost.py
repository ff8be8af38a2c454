"""The fixtures are real timings, written by `python -m benchmarks.record`."""

import json

import numpy as np
import pytest
import tvm
from scipy.stats import spearmanr

from harl.core.hardware import Hardware
from harl.cost_models.features import Described, Featuriser
from harl.cost_models.xgboost import CostModel
from harl.search_policies.meta_schedule.spaces import sketches_of, stock_contexts
from harl.tir.operator import operator_of
from tests.helpers import FIXTURES


@pytest.fixture(scope="module", params=["gemm_timings.json", "conv2d_timings.json"])
def recorded(request):
    stored = json.loads((FIXTURES / request.param).read_text())
    (context,) = stock_contexts(
        operator_of(stored["workload"]).mod, tvm.target.Target(stored["target"])
    )
    hardware = Hardware(**stored["hardware"])
    sketches = sketches_of(context, context.generate_design_space(), hardware)
    describers = [Featuriser(sketch.description, hardware) for sketch in sketches]
    rows = [describers[sketch](np.array([row])) for sketch, row, _ in stored["timings"]]
    return Described.join(rows), np.array([latency for *_, latency in stored["timings"]])


@pytest.mark.parametrize("seed", range(3))
def test_it_ranks_held_out_timings_better_than_the_prior_alone(recorded, seed):
    schedules, latencies_s = recorded
    rng = np.random.default_rng(seed)
    seen, held_out = np.array_split(rng.permutation(len(latencies_s)), 2)
    model = CostModel(rng)
    model.add("task", schedules[seen], latencies_s[seen])
    learned = spearmanr(model.predict("task", schedules[held_out]), latencies_s[held_out])[0]
    prior = spearmanr(schedules.prior[held_out], latencies_s[held_out])[0]
    assert learned > prior + 0.03
    assert prior > 0.3


def test_without_timings_it_is_the_prior(recorded):
    schedules, _ = recorded
    model = CostModel(np.random.default_rng(0))
    model.add("task", schedules[:8], np.full(8, np.inf))
    np.testing.assert_array_equal(model.predict("task", schedules), schedules.prior)


def test_tasks_of_any_size_share_what_is_learned(recorded):
    schedules, latencies_s = recorded
    model = CostModel(np.random.default_rng(0))
    model.add("small", schedules[:100], latencies_s[:100])
    model.add("large", schedules[100:], latencies_s[100:] * 1000)
    gap = model.predict("large", schedules) - model.predict("small", schedules)
    np.testing.assert_allclose(gap, np.log(1000), atol=0.3)
