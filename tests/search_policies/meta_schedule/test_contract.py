import functools
import re

import numpy as np
import pytest
import tvm
from tvm import te
from tvm.s_tir import meta_schedule as ms
from tvm.s_tir.meta_schedule.testing import te_workload

from harl.core.sketch import Head
from harl.search_policies.engine.space import Space
from harl.search_policies.meta_schedule.spaces import sketches_of, stock_contexts
from harl.targets.hardware import hardware_of
from harl.tir.blocks import blocks_of
from harl.tir.intrinsics import import_intrinsics
from harl.tir.operator import operator_of
from harl.tir.traces import replay, to_json
from harl.workloads.names import parse
from tests.helpers import assert_same_output, this_machine
from tests.search_policies.contract import PROGRAMS, HostContract

GPU = tvm.target.Target("nvidia/geforce-rtx-3090", host="llvm")


def _conv_relu():
    data, weight, conv = parse("conv2d:12x12x8x24").tensors()
    return [data, weight, te.compute(conv.shape, lambda *i: te.max(conv(*i), 0.0), "relu")]


@functools.cache
def _task(program):
    workload = {
        "padded_conv_relu": _conv_relu(),
        "softmax": "softmax:24x96",
        "split_reduction": te_workload.norm_bmn(2, 48, 64),
        "cuda_gemm": "gemm:128x192x256",
    }[program]
    mod, target = operator_of(workload).mod, GPU if program == "cuda_gemm" else this_machine()
    (context,), hardware = stock_contexts(mod, target), hardware_of(target)
    return mod, sketches_of(context, context.generate_design_space(), hardware), hardware


class TestMetaSchedule(HostContract):
    def task(self, program):
        return _task(program)[1:]

    def loop_extents(self, program, candidate):
        return {b.name.removesuffix("_update"): b.extents for b in blocks_of(candidate.mod)}

    def assert_right(self, program, candidate):
        if program == "cuda_gemm":
            source = tvm.tirx.build(candidate.mod, target=GPU).imports[0].inspect_source("cuda")
            assert "__shared__" in source
        else:
            assert_same_output(candidate.mod, _task(program)[0])


def _realised(program):
    return TestMetaSchedule().realised(program, count=10)


@pytest.mark.parametrize("program", PROGRAMS)
def test_a_stored_trace_gives_back_its_sketch_decisions_and_program(program):
    mod, sketches, _ = _task(program)
    for sketch, realised in _realised(program):
        stored = to_json(realised.candidate.trace)
        assert [each for each in sketches if each.recover(stored) is not None] == [sketch]
        assert sketch.recover(stored).tolist() == realised.decisions.tolist()
        tvm.ir.assert_structural_equal(replay(mod, stored).mod, realised.candidate.mod)


def test_the_parallel_count_sets_the_fused_extent():
    extents = set()
    for sketch, realised in _realised("padded_conv_relu"):
        (knob,) = (c for c in sketch.description.choices if c.head is Head.PARALLEL)
        (stage,) = (s for s in sketch.description.stages if s.name == "conv")
        depths = range(realised.decisions[knob.slot])
        wanted = np.prod([stage.loop_extent(depth)(realised.decisions) for depth in depths])
        (block,) = (b for b in blocks_of(realised.candidate.mod) if b.name == "conv_update")
        parallel = block.loops[0].kind == tvm.tirx.ForKind.PARALLEL
        assert (block.extents[0] if parallel else 1) == wanted
        extents.add(wanted)
    assert len(extents) > 4


def test_the_shared_memory_limit_counts_what_the_kernel_allocates():
    for sketch, realised in _realised("cuda_gemm"):
        (limit,) = (x for x in sketch.description.limits if x.name == "shared memory")
        if "software_pipeline" not in str(realised.candidate.trace):
            source = tvm.tirx.build(realised.candidate.mod, GPU).imports[0].inspect_source("cuda")
            allocated = 4 * sum(map(int, re.findall(r"__shared__ .*float \w+\[(\d+)\]", source)))
            assert sum(term(realised.decisions) for term in limit.terms) == allocated


def test_a_decision_of_an_unknown_kind_is_a_plain_choice():
    def rule(schedule):
        loop = schedule.get_loops(schedule.get_sblock("C"))[0]
        schedule.split(loop, schedule.sample_partitioned_tile(loop, 3, 1, 2))

    mod = operator_of("gemm:48x8x8").mod
    generator = ms.space_generator.ScheduleFn(rule, [], [], {})
    import_intrinsics()  # A TuneContext would do that slowly.
    context = ms.TuneContext(mod, target=this_machine(), space_generator=generator)
    (sketch,) = sketches_of(context, context.generate_design_space(), hardware_of(this_machine()))
    assert [choice.head for choice in sketch.description.choices] == [Head.OTHER]
    rows = Space(sketch.description).everything()
    assert len({sketch.realise(row).program for row in rows}) == len(rows) > 3
