import itertools
from dataclasses import replace

import numpy as np
import pytest
import tvm

from harl.core.hardware import Hardware
from harl.cost_models.settings import PLAN
from training.cost_model import collect, dataset, networks, programs, sampling, timings, trees
from training.cost_model.pipelines import PIPELINES
from training.cost_model.ranking import measures

CPU = Hardware(2, 32)
pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(scope="module")
def tasks():
    stored = itertools.islice(timings.read(min(timings.FOLDER.glob("*.xz"))), 1, 21)
    return list(filter(None, (dataset.task_of("cpu", each) for each in stored)))


@pytest.mark.parametrize("family", PIPELINES)
def test_a_pipeline_depends_only_on_its_seed_and_its_number(family):
    first, again, other = (programs.program(n, 0, CPU, [family]).mod for n in (1, 1, 2))
    texts = list(map(tvm.IRModule.script, (first, again, other)))
    assert texts[0] == texts[1] != texts[2]


def test_a_benchmarks_program_is_never_drawn(monkeypatch):
    names = iter(["gemm:512x512x512", "gemm:512x512x500"])
    monkeypatch.setattr(programs, "_name", lambda *_: next(names))
    found = programs.program(0, 0, CPU, ["gemm"])
    assert found.name == "gemm:512x512x500"


@pytest.mark.slow
def test_a_collection_goes_on_where_it_stopped_and_its_timings_can_be_read(tmp_path, monkeypatch):
    for name, count in {"FIRST": 3, "STARTS": 1, "RANDOM": 1, "SECOND": 2, "PROPOSED": 1}.items():
        monkeypatch.setattr(sampling, name, count)
    monkeypatch.setattr(sampling, "STOCK", 1)
    counts = [collect.collect(0, None, tmp_path, families=["triangle"]) for _ in range(2)]
    (path,) = tmp_path.glob("*.xz")
    every = list(timings.read(path))
    assert [(each.number, len(each.trials)) for each in every] == list(enumerate(counts))
    for timed in every:
        assert sum(len(rows) for _, rows, _ in timings.recovered(timed)) == len(timed.trials)
        assert any(each.earlier_s for each in timed.trials)
        assert all(each.latency_s > 0 and each.error >= 0 for each in timed.trials)


@pytest.mark.slow
def test_the_networks_learn_a_cost_that_holds_for_unseen_programs(tasks, monkeypatch):
    monkeypatch.setattr(networks, "BATCH", 2)
    monkeypatch.setattr(networks, "EPOCHS", 10)
    true = np.array([6.0 if kind in ("load", "near_line") else 1 for kind in vars(PLAN)])
    made_up = [replace(each, measured=each.priced(true)) for each in tasks]
    fitted, unseen = networks.fit(made_up[:14]), made_up[14:]

    def error(estimates):
        return np.mean([np.std(x.measured - own) for x, own in zip(unseen, estimates, strict=True)])

    learned = [networks.predict(fitted, each).mean(axis=0) for each in unseen]
    assert error(learned) < 0.8 * error([each.priced() for each in unseen])


def test_the_trees_mend_the_order_and_keep_the_level(tasks):
    priors = [each.priced() for each in tasks]
    booster = trees.fit(tasks, priors, level=0.5)
    corrections = [booster.inplace_predict(each.features) for each in tasks]
    before, after = (
        np.nanmean(measures(tasks, each)[:, 0])
        for each in (priors, list(map(np.add, priors, corrections)))
    )
    assert after > before + 0.03
    assert np.concatenate(corrections).mean() == pytest.approx(0.5, abs=0.05)
