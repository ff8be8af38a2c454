"""The fixtures are real timings, written by `python -m benchmarks.record`."""

import json
from dataclasses import replace

import numpy as np
import pytest
import tvm
from scipy.stats import spearmanr

from harl.core.hardware import Hardware
from harl.cost_models.features import WIDTH, Described, Featuriser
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
    assert np.median(gap) == pytest.approx(np.log(1000), abs=0.1)
    model.add("new", schedules[:1], latencies_s[:1] / 1000)
    learned = spearmanr(model.predict("new", schedules), latencies_s)[0]
    assert learned > spearmanr(schedules.prior, latencies_s)[0] + 0.03


def test_one_timing_sets_the_estimate_of_its_schedule(recorded):
    schedules, _ = recorded
    model = CostModel(np.random.default_rng(0))
    model.add("task", schedules[:1], np.array([0.25]))
    assert np.exp(model.predict("task", schedules[:1])) == pytest.approx(0.25)


@pytest.mark.parametrize("error", [-10, 10])
def test_a_prior_that_is_far_off_spoils_neither_the_others_estimates_nor_its_doubt(recorded, error):
    stock = recorded[0][:1]
    features = np.pad(np.eye(5, dtype="f"), [(0, 0), (WIDTH - 5, 0)])
    generated = replace(recorded[0][:5], features=features, prior=np.log(np.arange(1.0, 6)))
    model = CostModel(np.random.default_rng(0))
    model.add("task", replace(stock, prior=np.array([float(error)])), np.ones(1))
    assert abs(model.predict("task", generated) - generated.prior).max() < 1.6
    model.add("task", generated[:3], np.arange(1.0, 4))
    assert np.exp(model.predict("task", generated)) == pytest.approx(np.arange(1, 6))
    assert np.exp(model.predict("task", generated[4:], optimism=2)) > 3


def test_its_doubt_is_small_only_where_it_has_timings(recorded):
    schedules, latencies_s = recorded
    model, fastest = CostModel(np.random.default_rng(0)), np.argsort(latencies_s)[:40]
    model.add("task", schedules[fastest[::2]], latencies_s[fastest[::2]])
    doubt = model.predict("task", schedules) - model.predict("task", schedules, optimism=1)
    assert 0 < doubt[fastest[::2]].mean() < doubt[fastest[1::2]].mean() / 2
