import functools

import numpy as np
import pytest
import tvm
from hypothesis import given, settings
from hypothesis import strategies as st
from tvm import auto_scheduler, te
from tvm.testing import auto_scheduler as stock

import harl
from harl.core.sketch import Head
from harl.search_policies.ansor import targets
from harl.search_policies.ansor.statements import Program
from harl.search_policies.ansor.steps import Annotation, Steps, state_of, steps_of
from harl.search_policies.engine.space import NO_MOVE, Space
from tests.search_policies.ansor.support import (
    GPU,
    assert_state_right,
    conv_relu,
    sketches_of,
    task_of,
)
from tests.search_policies.contract import PROGRAMS, HostContract


@functools.cache
def _task(program):
    task = {
        "padded_conv_relu": lambda: task_of(conv_relu()),
        "softmax": lambda: task_of("softmax:24x96"),
        "split_reduction": lambda: task_of(stock.min_nm_auto_scheduler_test(6, 1536)),
        "cuda_gemm": lambda: task_of("gemm:128x192x256", GPU),
        "gemm": lambda: task_of("gemm:24x40x36"),
        "fused": lambda: task_of("dense:12x32x20,activation=gelu"),
        "layer_norm": lambda: task_of("layer_norm:12x48"),
    }[program]()
    return task, sketches_of(task)


def lowered_for_gpu(task, state):
    mod = tvm.lower(*task.compute_dag.apply_steps_from_state(state))
    limits = {"max_threads_per_block": 1024, "max_shared_memory_per_block": 49152}
    assert tvm.tir.analysis.verify_gpu_code(mod["main"], limits)
    return mod.script()


class TestAnsor(HostContract):
    def task(self, program):
        task, sketches = _task(program)
        return sketches, targets.hardware_of(task)

    def loop_extents(self, program, candidate):
        task = _task(program)[0]
        steps = Steps(len(task.compute_dag.ops), steps_of(task, candidate))
        return {
            each.name: each.extents for each in Program(candidate, steps, packs=False).statements
        }

    def assert_right(self, program, candidate):
        if program == "cuda_gemm":
            assert "threadIdx.x" in lowered_for_gpu(_task(program)[0], candidate)
        else:
            assert_state_right(_task(program)[0], candidate)


@pytest.mark.parametrize("program", PROGRAMS)
def test_stored_steps_give_back_their_sketch_and_decisions(program):
    task = _task(program)[0]
    for sketch, realised in TestAnsor().realised(program):
        steps = steps_of(task, realised.candidate)
        assert sketch.template.matches(steps)
        recovered, wanted = sketch.recover(steps), realised.decisions.copy()
        # Where the stage that it counts has moved into another, the steps don't show the count.
        if any(
            stage.attach and stage.attach.slot is not None and any(x.reduction for x in stage.loops)
            for stage in sketch.description.stages
        ):
            wanted[-1] = recovered[-1]
        assert recovered.tolist() == wanted.tolist()


@pytest.mark.parametrize("program", ["gemm", "padded_conv_relu", "softmax", "fused", "layer_norm"])
@settings(max_examples=12)
@given(seed=st.integers(0, 2**32 - 1))
def test_after_any_actions_a_state_replays_builds_and_is_right(program, seed):
    (task, sketches), rng = _task(program), np.random.default_rng(seed)
    sketch = sketches[rng.integers(len(sketches))]
    space = Space(sketch.description)
    rows = space.sample(1, rng)
    for _ in range(rng.integers(30)):
        after, legal = space.neighbours(rows)
        moves = np.array([[rng.choice(options) for options in space.heads]])
        rows = space.step(rows, after, np.where(legal[0, moves], moves, NO_MOVE))
    realised = sketch.realise(space.canonical(rows)[0])
    state = state_of(task, steps_of(task, realised.candidate))
    assert_state_right(task, state)
    for stage in state.stages:
        for position, loop in enumerate(stage.iters):
            if loop.annotation == Annotation.PARALLEL:
                assert (position, int(loop.iter_kind)) == (0, 0)
            if loop.annotation == Annotation.VECTORIZE:
                assert (position, int(loop.iter_kind)) == (len(stage.iters) - 1, 0)


def test_the_parallel_count_sets_the_fused_extent():
    extents = set()
    for sketch, realised in TestAnsor().realised("padded_conv_relu", count=16):
        (knob,) = (c for c in sketch.description.choices if c.head is Head.PARALLEL)
        (stage,) = (s for s in sketch.description.stages if s.name.startswith("conv"))
        depths = range(realised.decisions[knob.slot])
        wanted = np.prod([stage.loop_extent(depth)(realised.decisions) for depth in depths])
        attached = sketch.description.stages[-1].fixed_guest
        outermost = realised.candidate.stages[-1 if attached else -2].iters[0]
        parallel = outermost.annotation == Annotation.PARALLEL
        assert (int(outermost.range.extent) if parallel else 1) == wanted
        extents.add(wanted)
    assert len(extents) > 4


@pytest.mark.parametrize("workload", ["conv2d:14x14x32x64", "softmax:64x256", "dense:64x96x128"])
@pytest.mark.slow(after=1)
def test_cuda_proposals_lower_within_the_limits(workload):
    task = task_of(workload, GPU)
    policy = harl.HarlPolicy(task, plans=False, seed=1, verbose=0)
    proposals = policy._started().search.propose(6)
    assert len(proposals) == 6
    for proposal in proposals:
        assert "threadIdx.x" in lowered_for_gpu(task, proposal.candidate)


def test_a_weight_that_layout_rewrite_packs_is_described_as_packed():
    x, w = te.placeholder((1, 6, 6, 8), name="x"), te.placeholder((3, 3, 8, 16), name="w")
    task = task_of([x, w, tvm.topi.nn.conv2d_nhwc(x, w, 1, 1, 1)])
    assert task.layout_rewrite_option != auto_scheduler.LayoutRewriteOption.NO_REWRITE
    for sketch in sketches_of(task):
        packed = [a.buffer for s in sketch.description.stages for a in s.accesses if a.packed]
        assert [each.partition("#")[0] for each in packed] == ["w"]


@pytest.mark.parametrize("asks_llvm", [True, False])
@pytest.mark.parametrize(
    ("flags", "vector_bytes"), [("", 16), (" -mcpu=core-avx2", 32), (" -mcpu=skylake-avx512", 64)]
)
def test_the_vector_width_follows_the_target(flags, vector_bytes, asks_llvm, monkeypatch):
    task = task_of("gemm:8x8x8", f"llvm -mtriple=x86_64-linux-gnu{flags}")
    if not asks_llvm:
        monkeypatch.delattr(tvm.target.codegen, "llvm_get_cpu_features")
    assert targets.hardware_of(task).vector_bytes == vector_bytes
