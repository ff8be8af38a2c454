import contextlib
import os

import pytest
from hypothesis import HealthCheck, settings

from harl.core.hardware import usable_cores
from harl.core.installed_tvm import Host, installed_host

os.environ["TVM_NUM_THREADS"] = str(usable_cores())
# Tests share the cores with each other, where a spinning or pinned thread only gets in the way.
os.environ["TVM_THREAD_POOL_SPIN_COUNT"] = "0"
os.environ["TVM_BIND_THREADS"] = "0"

# The two TVMs never share an environment. Each runs its own host's tests; the new one, the rest.
if installed_host() is Host.ANSOR:
    os.environ["TOPHUB_LOCATION"] = "NONE"  # Relay would try a download.


def pytest_addoption(parser):
    parser.addoption("--kills", type=int, default=4, help="How often test_deaths.py kills its run.")


def pytest_ignore_collect(collection_path):
    if collection_path.name.startswith("test_"):
        return (collection_path.parent.name == "ansor") != (installed_host() is Host.ANSOR) or None
    return None


settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def no_default(monkeypatch):
    """On a busy machine the default schedule of a small workload may beat any parallel trial."""
    monkeypatch.setattr("harl.driver.task.Tuner._enter_default", lambda *_: None)


@pytest.fixture(scope="session")
def workers():
    from harl.build.workers import Workers

    with contextlib.closing(Workers()) as started:
        yield started


@pytest.fixture
def shared_workers(workers, monkeypatch):
    """Spares each `harl.tune` of a test the start of its own nursery."""
    from harl.api import tuning
    from harl.build.workers import Worker

    started = []
    stock = Worker.__init__

    def noted(self, *arguments):
        stock(self, *arguments)
        started.append(self)

    class Borrowed:
        def __getattr__(self, name):
            return getattr(workers, name)

        def close(self):
            for worker in started:
                if worker._workers is self:
                    worker.stop()

    monkeypatch.setattr(Worker, "__init__", noted)
    monkeypatch.setattr(tuning, "Workers", Borrowed)


@pytest.fixture
def tune(shared_workers):
    """`harl.tune_network`, by default with no trial."""
    import harl

    def quickly(model, inputs=None, target=None, **options):
        defaults = {"max_trials": 0, "seed": 0, "verbose": False}
        return harl.tune_network(model, inputs, target, **defaults | options)

    return quickly


@pytest.fixture
def rack(workers, shared_workers):
    from benchmarks.rack import Rack

    with contextlib.closing(Rack(workers)) as started:
        yield started
