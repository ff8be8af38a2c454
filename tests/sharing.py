"""What the tests of one process share: a fork server, real builds, and described sketches."""

import functools
import shutil
from dataclasses import replace

from harl.build.pool import BuildPool
from harl.build.workers import Worker
from harl.driver.settings import DRIVER
from harl.measure.settings import TIMING
from harl.search_policies.engine.adaptive_stopping import AdaptiveStopping
from harl.search_policies.engine.settings import AGENT
from harl.search_policies.meta_schedule import spaces
from harl.tir.traces import program_key

_BUILDS, _SKETCHES = {}, {}


class _Borrowed:
    """The shared server. Closing it ends only the workers that were started through it."""

    def __init__(self, server, *_preloaded):
        self._server, self.workers = server, []

    def __getattr__(self, name):
        return getattr(self._server, name)

    def close(self):
        for worker in self.workers:
            worker.stop()


def install(server, monkeypatch, override):
    def noted(self, owner, make, stock=Worker.__init__):
        stock(self, owner, make)
        getattr(owner, "workers", []).append(self)

    for module in (
        "api.tuning",
        "cli",
        "cli.doctor",
        "build.builder",
        "measure.runner",
        "measure.host_check",
    ):
        monkeypatch.setattr(f"harl.{module}.ForkServer", functools.partial(_Borrowed, server))
    monkeypatch.setattr(Worker, "__init__", noted)
    monkeypatch.setattr(BuildPool, "_build", _built_once)
    monkeypatch.setattr("harl.api.operator.sketches_for", _described_once)
    # The engine's own tests make whole walks. Here, two rounds of stopping reach all its code.
    short = functools.partial(AdaptiveStopping, window=2, max_steps=5)
    monkeypatch.setattr("harl.search_policies.engine.search.AdaptiveStopping", short)
    override(AGENT, max_minibatches=2)
    override(DRIVER, final_s=0.02)
    override(TIMING, network_runs=2, batch_final_s=0.02, ways_s=0.02)


def _built_once(pool, job, *limits, stock=BuildPool._build):
    key = repr(replace(job, path=job.path.suffix))
    if key in _BUILDS:
        shutil.copy(_BUILDS[key].path, job.path)
        return replace(_BUILDS[key], path=job.path)
    if (built := stock(pool, job, *limits)) and not built.failure:
        _BUILDS[key] = replace(built, path=shutil.copy(built.path, pool.server.new_path(".kept")))
    return built


def _described_once(mod, target, hardware):
    # `stock_only` replaces the generator, and must neither read nor fill the others' entry.
    key = program_key(mod), str(target), hardware, spaces.generated_sketches
    if key not in _SKETCHES:
        _SKETCHES[key] = spaces.sketches_for(mod, target, hardware)
    return _SKETCHES[key]
