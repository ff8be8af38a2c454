"""A GPU's plans, in the emulator; and that it finds the faults that it is for."""

import contextlib
import json
import os
import subprocess
import sys

import numpy as np
import pytest
import tvm
from msgspec.structs import replace
from tvm import te, topi

from benchmarks.cuda import samples
from harl.build.pool import BuildPool
from harl.build.workers import ForkServer
from harl.core.trial import describing, is_outdated
from harl.cost_models.features import Featuriser
from harl.kernels.gpu import emitter, guards, instructions
from harl.measure.devices import device_for
from harl.search_policies.engine.space import Space
from harl.search_policies.sketches.generated import generated_sketches, replay
from harl.search_policies.sketches.plans.schedules import first_choice, space_of
from harl.search_policies.sketches.plans.stored import plan_of
from harl.search_policies.sketches.settings import QUICK
from harl.store import translations
from harl.targets.cpu import expanded
from harl.targets.cuda import cuda_target
from harl.targets.hardware import hardware_of
from harl.targets.text import same_device
from harl.tir.operator import operator_of
from harl.tir.traces import TraceError, to_json
from tests.helpers import FIXTURES, WITHOUT_TORCH
from tests.kernels.random_gpu_plans import GPUS

STORED = json.loads((FIXTURES / "generated_gpu_v1.json").read_text())


def hardware(typed):
    return hardware_of(cuda_target(expanded(typed), None))


def attention(dtype, queries=40, keys=150, depth=24):
    q, k, v = (te.placeholder((2, n, depth), dtype) for n in (queries, keys, keys))
    d, j = te.reduce_axis((0, depth), "d"), te.reduce_axis((0, keys), "j")

    def product(a, b):
        return a.astype("float32") * b.astype("float32")

    scores = te.compute(
        (2, queries, keys), lambda h, i, n: te.sum(product(q[h, i, d], k[h, n, d]), d)
    )
    shares = topi.nn.softmax(scores * 0.25).astype(dtype)
    sums = te.compute(q.shape, lambda h, i, e: te.sum(product(shares[h, i, j], v[h, j, e]), j))
    return operator_of([q, k, v, sums.astype(dtype)], None, "cuda").mod


@pytest.fixture
def gpus(emulated_gpus):
    """A pool, and an sm_75 and an sm_90."""
    emulated_gpus(75, 90)
    with contextlib.closing(ForkServer("tests.quick")) as server:
        devices = [device_for(expanded(f"cuda:{i} -tf32"), None, server, print) for i in range(2)]
        yield BuildPool(server), *devices


# The last has a scan in rows, over a size that varies.
@pytest.mark.parametrize("seeds", [("0", "5"), ("341", "342")])
def test_random_plans_of_random_programs_are_right(seeds, emulated_gpus):
    emulated_gpus(*GPUS)
    command = [sys.executable, "-m", "tests.kernels.random_gpu_plans", *seeds]
    subprocess.run(
        command, env={**os.environ, "PYTHONPATH": WITHOUT_TORCH["PYTHONPATH"]}, check=True
    )


@pytest.mark.slow(after=1)
def test_random_knobs_on_tensor_cores_and_over_ranges_are_right(gpus):
    pool, old, new = gpus
    for seed, (workload, device) in enumerate(
        [
            ("conv2d:7x9x5x11,stride=2,batch=2,dtype=int8", old),
            ("dense:40x36x100,activation=gelu,dtype=float16", old),
            ("batch_matmul:3x20x24x40,dtype=bfloat16", new),
            ("gemm:1..20x1..30x1..40", new),
        ]
    ):
        mod = operator_of(workload).mod
        kernels = samples.drawn(mod, device, 1, seed)
        assert len(kernels) == 1
        assert not samples.failures(pool, device, mod, kernels)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.slow(after=1)
def test_attention_is_one_kernel_on_tensor_cores(dtype, gpus):
    pool, _, device = gpus
    kernel = first_choice(mod := attention(dtype), device.hardware, QUICK)
    assert sum(each.tensor for each in plan_of(to_json(kernel.trace)).styles) == 2
    assert kernel.mod.script().count("blockIdx.x") == 1
    assert not samples.failures(pool, device, mod, {"first": kernel.mod})


def test_kernels_of_version_1_become_right_plans_with_their_blocks(gpus):
    pool, _, device = gpus
    for workload, traces in STORED.items():
        mod = operator_of(workload).mod
        assert all(map(is_outdated, traces))
        kernel = translations.replay(mod, traces[0], device.config)
        assert not samples.failures(pool, device, mod, {"translated": kernel.mod})
        if workload.startswith("gemm"):
            knobs = plan_of(to_json(kernel.trace)).knobs
            names = "tile", "tile1", "rows", "vectors", "step", "stages"
            assert [knobs[f"C:{each}"] for each in names] == [32, 32, 4, 4, 8, 3]


def test_a_missing_barrier_or_wait_and_a_read_past_an_edge_are_found(gpus, monkeypatch):
    pool, _, device = gpus
    mod = operator_of(workload := "gemm:37x56x72").mod
    trace = translations.current(mod, STORED[workload][0], device.hardware)
    kernels, wait, safe = {}, instructions.wait, guards.Guards.safe
    for cause, broken in {
        "a barrier is missing": (emitter._BlockWriter, "_barrier", lambda _: None),
        "a read past the edge": (guards.Guards, "safe", lambda own, x, *_: safe(own, x, ())),
        "wrong output": (instructions, "wait", lambda pending: wait(pending + 9)),
    }.items():
        with monkeypatch.context() as patch:
            patch.setattr(*broken)
            kernels[cause] = replay(mod, trace).mod
    found = samples.failures(pool, device, mod, kernels)
    assert [cause for cause, reason in found.items() if cause in reason] == list(kernels), found


@pytest.mark.parametrize(
    ("workload", "typed", "on_tensor_cores"),
    [
        ("gemm:512x512x512", "cuda -arch=sm_90", False),
        ("gemm:512x512x512", "cuda -arch=sm_90 -tf32", True),
        ("gemm:512x512x512", "cuda -arch=sm_75 -tf32", False),
        ("gemm:512x512x512,dtype=int8", "cuda -arch=sm_75", True),
        ("gemm:512x512x512,dtype=bfloat16", "cuda -arch=sm_75", False),
        ("gemm:1x1x2", "cuda -arch=sm_53", False),
        ("layer_norm:3x70000", "cuda -arch=sm_62", False),
    ],
)
def test_a_gpu_is_offered_what_it_can_run_and_a_trace_brings_that_back(
    workload, typed, on_tensor_cores
):
    mod, gpu = operator_of(workload).mod, hardware(typed)
    found = generated_sketches(mod, gpu, 0, QUICK)
    assert any("mma" in each.description.name for each in found) == on_tensor_cores
    sketch = found[0]
    rows = Space(sketch.description).sample(32, np.random.default_rng(0))
    described = Featuriser(sketch.description, gpu)(rows)
    assert np.isfinite(described.features).all()
    assert np.isfinite(described.prior).all()
    for plan in sketch.description.problem.plans(rows):
        assert (plan.threads <= gpu.gpu.max_threads).all()
        assert (plan.shared_bytes <= gpu.gpu.dynamic_shared_bytes).all()
    made = sketch.realise(rows[0])
    trace = to_json(made.candidate.trace)
    assert sketch.recover(trace).tolist() == made.decisions.tolist()
    tvm.ir.assert_structural_equal(replay(mod, trace).mod, made.candidate.mod)


def test_a_winner_in_tf32_is_no_candidate_for_an_exact_target():
    exact, rounding = (
        json.loads(str(cuda_target(expanded(f"cuda -arch=sm_90{flag}"), None)))
        for flag in ("", " -tf32")
    )
    assert same_device(rounding, rounding)
    assert not same_device(exact, rounding)


@pytest.mark.parametrize("change", [{"capability": 75}, {"capability": 0}, {"knobs": {}}])
def test_a_trace_that_describes_no_right_kernel_is_refused(change):
    mod = operator_of("gemm:256x256x256,dtype=bfloat16").mod
    plan = space_of(mod, hardware("cuda -arch=sm_90")).plans(QUICK)[0]
    with pytest.raises(TraceError, match="describes no kernel"):
        replay(mod, describing(replace(plan, **change)))
