"""Objectives beyond latency, the cap on scratch memory, exports and warm starts."""

import ctypes
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tvm
import xgboost
from hypothesis import given
from hypothesis import strategies as st
from tvm import te

import harl
from harl.api import goals
from harl.build.workspace import workspace_bytes
from harl.core.goal import pareto_front
from harl.core.trial import Trial
from harl.cost_models.features import STAGES_WIDTH, WIDTH, Described
from harl.search_policies.engine.learners import Learners
from harl.search_policies.engine.settings import SEARCH
from harl.search_policies.sketches.plans.schedules import first_choice
from harl.search_policies.sketches.settings import QUICK
from harl.store import models
from harl.targets.device import DeviceSpec
from harl.tir.operator import operator_of
from tests.helpers import FIXTURES, assert_same_output, log_entries

pytestmark = pytest.mark.usefixtures("shared_server")
DENSE = "dense:96x96x96,activation=none"
"""Its weights lie across the vectors, so a fast kernel copies them."""


def tune(workload=DENSE, **options):
    return harl.tune(workload, **{"work_dir": "work", "seed": 0, "verbose": False, **options})


def peak_bytes(result):
    """What the built kernel really holds at once, on one thread, by a hook in its library."""
    library = ctypes.CDLL(str(path := result.export(f"kernel{len(list(Path().iterdir()))}.so")))
    kernel, held, peaks = tvm.runtime.load_module(str(path))["main"], {}, [0]
    ints = [ctypes.c_int] * 2

    @ctypes.CFUNCTYPE(ctypes.c_void_p, *ints, ctypes.c_uint64, *ints)
    def allocate(_kind, _index, size, *_):
        memory = np.empty(size + 64, np.uint8)
        held[address := memory.ctypes.data + -memory.ctypes.data % 64] = memory
        peaks.append(sum(each.size - 64 for each in list(held.values())))
        return address

    @ctypes.CFUNCTYPE(ctypes.c_int, *ints, ctypes.c_void_p)
    def free(_kind, _index, address):
        return int(held.pop(address) is None)

    for name, hook in (("Alloc", allocate), ("Free", free)):
        if hasattr(library, symbol := f"__TVMBackend{name}Workspace"):
            ctypes.c_void_p.in_dll(library, symbol).value = ctypes.cast(hook, ctypes.c_void_p).value
    params = result.schedule.mod["main"].params
    kernel(*(tvm.runtime.tensor(np.ones([int(s) for s in p.shape], "f")) for p in params))
    return max(peaks)


def winner():
    source = log_entries("work", "winner")[-1]["source"]
    return next(entry for entry in log_entries("work", "trial") if entry["id"] == source)


@pytest.mark.usefixtures("no_default")
def test_a_cap_changes_the_winner_and_holds_in_the_built_kernel():
    free = tune(max_trials=1)  # The prior's favourite wins, however the timings fall.
    need = winner()["workspace_bytes"]
    assert 2048 < need / free.threads <= peak_bytes(free) <= need

    capped = tune(max_trials=4, max_workspace_bytes=2048)
    assert peak_bytes(capped) <= winner()["workspace_bytes"] <= 2048
    assert all(trial.workspace_bytes <= 2048 for trial in capped.trials[1:])
    assert_same_output(capped.schedule.mod, operator_of(DENSE).mod)
    assert tune(max_trials=0, max_workspace_bytes=2048).latency_s == capped.latency_s

    frugal = tune(max_trials=0, objectives={"latency": 0, "workspace": 1})
    assert winner()["workspace_bytes"] <= min(trial.workspace_bytes for trial in frugal.trials)
    assert min(trial.workspace_bytes for trial in frugal.pareto) <= 2048
    assert_undominated(frugal.pareto, frugal.trials)


@pytest.mark.parametrize("cap", [0, 8192, 40_000])
def test_under_a_cap_the_first_choice_is_a_plan_that_fits(cap):
    target = tvm.target.Target({"kind": "llvm", "mcpu": "haswell", "num-cores": 4})
    hardware = DeviceSpec(target, max_workspace_bytes=cap).hardware
    kernel = first_choice(operator_of("gemm:256x256x256").mod, hardware, QUICK)
    assert workspace_bytes(kernel.mod, target) <= cap


def test_a_cap_that_no_schedule_meets_names_the_smallest_need(override):
    override(SEARCH, max_turned_away=2)
    x, j, k = te.placeholder((512, 4), name="x"), te.reduce_axis((0, 4)), te.reduce_axis((0, 512))
    sums = te.compute((512,), lambda i: te.sum(x[i, j], axis=j), "sums")
    y = te.compute((4,), lambda i: te.sum(sums[k] * sums[511 - k] * x[k, i], axis=k), "y")
    with pytest.raises(harl.HarlError, match=r"keeps to 1 KiB.*smallest need was 2,048 bytes"):
        tune([x, y], max_trials=4, max_workspace_bytes=1024)


def assert_undominated(front, trials):
    def point(trial):
        return np.array([trial.latency_s, trial.workspace_bytes, trial.traffic_bytes])

    timed = [point(trial) for trial in trials if trial.latency_s]
    assert not any((t <= point(f)).all() and (t < point(f)).any() for f in front for t in timed)
    assert all(any((point(f) <= t).all() for f in front) for t in timed)


@given(st.lists(st.tuples(st.sampled_from([None, 1.0, 2.0, 3.0]), *[st.integers(0, 3)] * 2)))
def test_no_point_of_the_front_is_dominated_and_every_other_is(points):
    trials = [Trial(latency_s, None, "local", 0.0, *sizes) for latency_s, *sizes in points]
    assert_undominated(pareto_front(trials), trials)


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ({"latency": -1}, "0 or more"),
        ({"latency": float("nan")}, "0 or more"),
        ({"latncy": 1}, "Did you mean 'latency'"),
        ({"latency": 0, "traffic": 0}, "above 0"),
        ("latency", "must be a dict"),
    ],
)
def test_bad_weights_are_refused(weights, message):
    with pytest.raises(harl.HarlError, match=message):
        tune(objectives=weights)


def test_sizes_and_weights_as_they_are_typed():
    assert [goals.parse_size(t) for t in ("4096", "256KiB", " 1.5 mb")] == [4096, 2**18, 1_500_000]
    assert goals.parse_objectives("Latency, workspace = .5") == {"latency": 1, "workspace": 0.5}
    with pytest.raises(harl.HarlError, match="256KB or 256KiB"):
        goals.parse_size("256k")


@given(st.text("0123456789.,=: eEkKiBbmlatency-+", max_size=24) | st.text(max_size=8))
def test_any_text_gives_a_value_or_our_error(text):
    from harl.core.limits import Limits, parse_duration
    from harl.workloads import models as networks

    for parse in (
        lambda: goals.goal_of(goals.parse_objectives(text), None),
        lambda: goals.goal_of(None, goals.parse_size(text)),
        lambda: Limits(parse_duration(text)),
        lambda: networks.parse(f"bert:{text}"),
    ):
        try:
            assert parse() is not None
        except harl.HarlError:
            continue


WITHOUT_HARL = """
import sys
sys.modules["harl"] = sys.modules["torch"] = None
import numpy as np, tvm, my_kernel
a, b = np.random.rand(37, 43).astype("f"), np.random.rand(43, 41).astype("f")
for module in (my_kernel.build(), tvm.runtime.load_module("./my kernel.so")):
    tensors = [tvm.runtime.tensor(x) for x in (a, b, np.zeros((37, 41), "f"))]
    module["main"](*tensors)
    np.testing.assert_allclose(tensors[2].numpy(), a @ b, rtol=1e-4)
assert len(my_kernel.schedule().trace.insts) > 4
"""


@pytest.mark.usefixtures("no_default")
def test_both_exports_give_the_right_answer_in_a_process_without_harl():
    result = tune("gemm:37x41x43", max_trials=1)
    for path in ("my kernel.so", "my_kernel.py"):
        assert result.export(path) == Path(path).absolute()
    subprocess.run([sys.executable, "-c", WITHOUT_HARL], check=True)
    for path in ("kernel.txt", "nowhere/kernel.so"):
        with pytest.raises(harl.HarlError, match="Can't write to"):
            result.export(path)


@pytest.mark.usefixtures("simulated")
def test_a_run_starts_warm_from_what_another_has_learned():
    tune("gemm:16x16x16", max_trials=8, work_dir="first")
    predicted = []
    for folder, start in (("cold", None), ("warm", "first")):
        tune("gemm:48x32x24", max_trials=1, work_dir=folder, warm_start=start)
        predicted.append(log_entries(folder, "trial")[0]["predicted_s"])
    assert predicted[0] != predicted[1]


@pytest.mark.parametrize("version", [1, 2, 3, 4])
def test_a_saved_model_predicts_and_values_as_it_did(version):
    saved = models.load(path := FIXTURES / f"model_v{version}.npz", "llvm")
    with np.load(path) as arrays:
        stored = xgboost.Booster(model_file=bytearray(arrays["trees"]))
        agent = {name.removeprefix("agent."): arrays[name] for name in arrays}
    rows = np.random.default_rng(0).normal(size=(9, WIDTH)).astype(np.float32)
    rows[:, STAGES_WIDTH:] *= version != 2  # Those features now describe another kind of kernel.
    known, learners = rows[:, : stored.num_features()], Learners(0, saved)
    predicted = learners.model.predict("task", Described(rows, *np.zeros((4, 9))))
    np.testing.assert_allclose(predicted, stored.inplace_predict(known))
    hidden = np.tanh(known @ agent["critic.0.weight"].T + agent["critic.0.bias"])
    values = hidden @ agent["critic.2.weight"][0] + agent["critic.2.bias"]
    np.testing.assert_allclose(learners.agent.value(rows), values, atol=1e-5)


@pytest.mark.usefixtures("simulated")
def test_the_searchs_options_reach_the_agent_and_bad_ones_are_refused():
    for folder, is_on in (("on", True), ("off", False)):
        options = {"stop_by_advantage": True, "learned_rate": True}
        search = harl.SearchOptions(walks=is_on, edits=is_on, **options)
        tune("gemm:48x32x24", max_trials=12, work_dir=folder, search=search)
        assert bool(log_entries(folder, "agent")) == is_on
    with pytest.raises(harl.HarlError, match="walks must be True or False"):
        harl.SearchOptions(walks="no")
    with pytest.raises(harl.HarlError, match=r"search must be harl\.SearchOptions"):
        tune(search={"walks": False})


def test_a_damaged_newer_or_pickled_model_is_refused():
    with np.load(FIXTURES / "model_v1.npz") as stored:
        np.savez("newer.npz", **{**stored, "version": models.VERSION + 1})
        np.savez("pickled.npz", **{**stored, "trees": np.array([print])})
        np.savez("trees.npz", **{**stored, "trees": stored["trees"][:99]})
    Path("torn.npz").write_bytes((FIXTURES / "model_v1.npz").read_bytes()[:999])
    shutil.copy(FIXTURES / "model_v1.npz", "cpu.npz")
    messages = {"newer": "Upgrade", "cpu": "trained for llvm", "missing": "There is no"}
    for name in ("newer", "pickled", "trees", "torn", "cpu", "missing"):
        with pytest.raises(harl.HarlError, match=messages.get(name, "damaged")):
            models.load(f"{name}.npz", "cuda" if name == "cpu" else "llvm")
