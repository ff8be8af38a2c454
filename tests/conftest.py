import collections
import contextlib
import fcntl
import functools
import gc
import os
import sys
import warnings

import pytest
from hypothesis import HealthCheck, settings

from harl.core.hardware import usable_cores
from harl.core.installed_tvm import Host, installed_host

os.environ["TVM_NUM_THREADS"] = str(usable_cores())
# Tests share the cores with each other, where a spinning or pinned thread only gets in the way.
os.environ["TVM_THREAD_POOL_SPIN_COUNT"] = "0"
os.environ["TVM_BIND_THREADS"] = "0"
os.environ["HARL_CACHE"] = "off"
gc.set_threshold(50_000, 20, 20)

# The two TVMs never share an environment. Each runs its own host's tests; the new one, the rest.
if installed_host() is Host.ANSOR:
    os.environ["TOPHUB_LOCATION"] = "NONE"  # Relay would try a download.


def pytest_addoption(parser):
    parser.addoption("--kills", type=int, default=2, help="How often test_deaths.py kills its run.")
    parser.addoption("--stress-seconds", type=float, default=1, help="Of test_stress.py.")
    parser.addoption("--slow", action="store_true", help="Also run the tests that are marked slow.")


def pytest_collection_modifyitems(config, items):
    seen = collections.Counter()

    def is_quick(item):
        seen[function := item.nodeid.partition("[")[0]] += 1
        mark = item.get_closest_marker("slow")
        return mark is None or seen[function] <= mark.kwargs.get("after", 0)

    if not config.getoption("--slow"):
        kept = list(filter(is_quick, items))
        config.hook.pytest_deselected(items=list(set(items) - set(kept)))
        items[:] = kept


class _QuickCallable:
    """`collections.abc.Callable`, without the checks of each subscript."""

    def __getitem__(self, _):
        return self

    def __instancecheck__(self, value):
        return callable(value)


def pytest_collection_finish():
    # Each export evaluates an annotation in `py_impl` thousands of times.
    if operators := sys.modules.get("torch._ops"):
        operators.Callable = _QuickCallable()
    # Each export would list torch's operators three times. No test adds a composite one.
    if utils := sys.modules.get("torch._export.utils"):
        utils._materialize_cpp_cia_ops = functools.cache(utils._materialize_cpp_cia_ops)
    gc.freeze()  # Each full collection would walk all of torch, transformers and TVM.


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
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / ".cache"))


@pytest.fixture(autouse=True)
def _with_gradients():
    """A script that a test runs, such as a tutorial, may switch them off for the whole process."""
    import torch

    with torch.enable_grad():
        yield


@pytest.fixture
def override(monkeypatch):
    """Change some of a part's settings for one test."""

    def change(settings, **values):
        for name, value in values.items():
            assert name in vars(settings)
            monkeypatch.setitem(vars(settings), name, value)

    return change


@pytest.fixture
def workers_without_torch(monkeypatch):
    """TVM's stock builder and runner start processes that would each import it for nothing."""
    from tests.helpers import WITHOUT_TORCH

    monkeypatch.setenv("PYTHONPATH", WITHOUT_TORCH["PYTHONPATH"])


@pytest.fixture
def no_default(monkeypatch):
    """On a busy machine the default schedule of a small workload may beat any parallel trial."""
    monkeypatch.setattr("harl.driver.task.Task._measure_default", lambda *_: None)


@pytest.fixture(scope="session")
def server():
    from harl.build.workers import ForkServer

    with contextlib.closing(ForkServer("harl.measure.rpc.timing_worker", "tests.quick")) as started:
        yield started


@pytest.fixture
def shared_server(server, monkeypatch, override):
    """Spares a test the start of a fork server, and the builds and sketches of other tests."""
    from tests import sharing

    sharing.install(server, monkeypatch, override)


@pytest.fixture
def simulated(shared_server, monkeypatch):
    from tests.simulated import Simulated

    device = Simulated()
    monkeypatch.setattr("harl.build.pool.BuildPool._build", lambda _, job, *__: device.build(job))
    monkeypatch.setattr(
        "harl.measure.device_runner.DeviceRunner._call",
        lambda runner, _, method, *arguments: device.call(runner, method.__name__, arguments),
    )
    return device


@pytest.fixture
def command(shared_server, monkeypatch):
    """`harl` in this process. It gives the standard output."""
    from click.testing import CliRunner

    from harl import cli
    from harl.report.settings import REPORT

    monkeypatch.setattr(gc, "freeze", lambda: None)
    monkeypatch.setattr(warnings, "formatwarning", warnings.formatwarning)
    monkeypatch.setitem(vars(REPORT), "rounds", 1)
    monkeypatch.setitem(vars(REPORT), "pause_s", 0)

    def run(*arguments, status=0):
        done = CliRunner().invoke(cli.main, arguments, catch_exceptions=False)
        assert done.exit_code == status, done.output
        return done.stderr if status else done.stdout

    return run


@pytest.fixture
def tune(shared_server):
    """`harl.tune_network`, by default with no trial."""
    import harl

    def quickly(model, inputs=None, target=None, **options):
        defaults = {"max_trials": 0, "seed": 0, "verbose": False}
        return harl.tune_network(model, inputs, target, **defaults | options)

    return quickly


@pytest.fixture
def rack(server, shared_server):
    from tests.rack import Rack

    with contextlib.closing(Rack(server)) as started:
        yield started


@pytest.fixture
def emulated_gpus(tmp_path_factory, monkeypatch, override):
    """Gives the processes that start from now on GPUs of these compute capabilities."""
    from harl.build.cuda import find_nvcc
    from harl.measure.settings import TIMEOUTS
    from tests import emulator

    if find_nvcc() is None:
        pytest.skip("needs the CUDA toolkit")
    override(TIMEOUTS, run_s=emulator.RUN_S)
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "emulator"

    def install(*gpus, cubins=False):
        with folder.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            variables = emulator.environment(folder, *gpus, cubins=cubins)
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        for name, value in variables.items():
            monkeypatch.setenv(name, value)

    return install


@pytest.fixture
def stock_only(monkeypatch):
    """For a test of what stock TVM reads, which mustn't depend on the kind of kernel that wins."""
    monkeypatch.setattr(
        "harl.search_policies.meta_schedule.spaces.generated_sketches", lambda *_: []
    )
