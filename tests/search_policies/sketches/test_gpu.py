"""A GPU's generated kernels, in the emulator; and that it finds the faults that it is for."""

import contextlib
import json

import numpy as np
import pytest
import tvm
from tvm import te

from benchmarks.cuda import samples
from harl.build.pool import BuildPool
from harl.build.workers import ForkServer
from harl.core.trial import generated_text
from harl.cost_models.features import Featuriser
from harl.measure.devices import device_for
from harl.search_policies.engine.space import Space
from harl.search_policies.sketches.generated import generated_sketches, replay
from harl.search_policies.sketches.gpu import instructions, tiles
from harl.search_policies.sketches.gpu.code import GpuCode
from harl.targets.cpu import expanded
from harl.targets.cuda import cuda_target
from harl.targets.hardware import hardware_of
from harl.targets.text import same_device
from harl.tir.operator import operator_of
from harl.tir.traces import TraceError, to_json
from tests.helpers import FIXTURES

STORED = json.loads((FIXTURES / "generated_gpu_v1.json").read_text())


def sketches(workload, typed="cuda -arch=sm_90"):
    hardware = hardware_of(cuda_target(expanded(typed), None))
    found = generated_sketches(operator_of(workload).mod, hardware, 0)
    return {each.description.name.partition(":")[2]: each for each in found}, hardware


@pytest.fixture
def gpus(emulated_gpus):
    """A pool, and an sm_75 and an sm_90."""
    emulated_gpus(75, 90)
    with contextlib.closing(ForkServer("tests.quick")) as server:
        devices = [device_for(expanded(f"cuda:{i} -tf32"), None, server, print) for i in range(2)]
        yield BuildPool(server), *devices


def test_random_knobs_and_stored_kernels_of_version_1_are_right(gpus):
    pool, old, new = gpus
    for seed, (workload, device) in enumerate(
        [
            ("conv2d:7x9x5x11,stride=2,batch=2", new),
            ("dense:40x36x100,activation=gelu,dtype=float16", old),
            ("batch_matmul:3x20x24x40,dtype=bfloat16", new),
            ("softmax:1..13x1..333", old),
            ("gemm:1..20x1..30x1..40", new),
        ]
    ):
        mod = operator_of(workload).mod
        kernels = samples.drawn(mod, device, 2, seed)
        assert len(kernels) == 2
        assert not samples.failures(pool, device, mod, kernels)
    for workload, traces in STORED.items():
        mod = operator_of(workload).mod
        kernels = {str(number): replay(mod, trace).mod for number, trace in enumerate(traces)}
        assert not samples.failures(pool, new, mod, kernels)


def test_a_missing_barrier_or_wait_and_a_read_past_an_edge_are_found(gpus, monkeypatch):
    pool, _, device = gpus
    mod, trace = operator_of(workload := "gemm:37x56x72").mod, STORED[workload][0]
    kernels, wait = {}, instructions.wait
    for cause, broken in {
        "a barrier is missing": (GpuCode, "barrier", lambda _: None),
        "a read past the edge": (tiles, "least", lambda index, _: index),
        "wrong output": (instructions, "wait", lambda pending: wait(pending + 9)),
    }.items():
        with monkeypatch.context() as patch:
            patch.setattr(*broken)
            kernels[cause] = replay(mod, trace).mod
    found = samples.failures(pool, device, mod, kernels)
    assert [cause for cause, reason in found.items() if cause in reason] == list(kernels), found


@pytest.mark.parametrize(
    ("workload", "typed", "forms"),
    [
        ("gemm:64x64x64", "cuda -arch=sm_90", ["simt"]),
        ("gemm:64x64x64", "cuda -arch=sm_90 -tf32", ["simt", "tf32"]),
        ("gemm:64x64x64", "cuda -arch=sm_75 -tf32", ["simt"]),
        ("gemm:1x64x64,dtype=float16", "cuda -arch=sm_75", ["mma", "rows"]),
        ("gemm:64x64x64,dtype=bfloat16", "cuda -arch=sm_75", ["rows"]),
        ("gemm:1x1x2", "cuda -arch=sm_53", ["simt", "rows"]),
        ("layer_norm:3x70000", "cuda -arch=sm_62", ["rows"]),
    ],
)
def test_a_gpu_is_offered_what_it_can_run_and_a_trace_brings_that_back(workload, typed, forms):
    found, hardware = sketches(workload, typed)
    assert list(found) == forms
    for sketch in found.values():
        rows = Space(sketch.description).sample(32, np.random.default_rng(0))
        described = Featuriser(sketch.description, hardware)(rows)
        assert np.isfinite(described.features).all()
        assert np.isfinite(described.prior).all()
        trace = to_json((made := sketch.realise(rows[0]).candidate).trace)
        assert sketch.recover(trace).tolist() == rows[0].tolist()
        tvm.ir.assert_structural_equal(replay(operator_of(workload).mod, trace).mod, made.mod)


def test_a_winner_in_tf32_is_no_candidate_for_an_exact_target():
    exact, rounding = (
        json.loads(str(cuda_target(expanded(f"cuda -arch=sm_90{flag}"), None)))
        for flag in ("", " -tf32")
    )
    assert same_device(rounding, rounding)
    assert not same_device(exact, rounding)


def test_stages_that_read_other_rows_reductions_get_no_kernel_of_rows():
    x, k = te.placeholder((8, 8), name="x"), te.reduce_axis((0, 8), "k")
    total = te.compute((8,), lambda i: te.sum(x[i, k], k), "total")
    for place, forms in (
        (lambda i, _: total[i], ["rows"]),
        (lambda _, j: total[j], ["rows"]),
        (lambda i, _: total[7 - i], []),
        (lambda i, j: total[i] + total[j], []),
    ):
        assert list(sketches([x, te.compute((8, 8), place, "y")])[0]) == forms


@pytest.mark.parametrize(
    "change",
    [{"version": 2}, {"form": "mma"}, {"capability": 75}, {"rows": 5}, {"row_threads": 1}],
)
def test_a_trace_that_describes_no_right_kernel_is_refused(change):
    trace = json.loads(json.dumps(STORED[workload := "gemm:37x56x72"][0]))
    stored = json.loads(generated_text(trace))
    (stored if change.keys() <= stored.keys() else stored["knobs"]).update(change)
    trace[0][1][1][1] = f'"{json.dumps(stored)}"'
    with pytest.raises(TraceError, match="describes no kernel"):
        replay(operator_of(workload).mod, trace)
