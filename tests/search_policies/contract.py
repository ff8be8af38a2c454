"""What every host promises the engine. A host's tests subclass `HostContract`."""

import functools
import math

import numpy as np
import pytest

from harl.core.sketch import ROOT, Head, Kind
from harl.cost_models.cpu.prior import Prior
from harl.cost_models.features import WIDTH, Featuriser
from harl.search_policies.engine.learners import Learners
from harl.search_policies.engine.search import Search
from harl.search_policies.engine.space import Space

PROGRAMS = ("padded_conv_relu", "softmax", "split_reduction", "cuda_gemm")


@pytest.mark.parametrize("program", PROGRAMS)
class HostContract:
    def task(self, program):
        """The program's sketches, and their hardware."""
        raise NotImplementedError

    def loop_extents(self, program, candidate):
        """For each stage, by name, the extents of the loops around it in the realised program."""
        raise NotImplementedError

    def assert_right(self, program, candidate):
        """It computes the right answer; on a GPU, it lowers within the device's limits."""
        raise NotImplementedError

    @classmethod
    @functools.cache
    def realised(cls, program, count=6):
        found = []
        for sketch in cls().task(program)[0]:
            space = Space(sketch.description)
            for row in space.canonical(space.sample(count, np.random.default_rng(0))):
                if realised := sketch.realise(row):
                    found.append((sketch, realised))
        assert len(found) >= count
        return found

    def test_each_slot_belongs_to_one_knob(self, program):
        for sketch in self.task(program)[0]:
            described = sketch.description
            slots = [slot for tiling in described.tilings for slot in tiling.slots]
            slots += [choice.slot for choice in described.choices]
            assert sorted(slots) == list(range(described.width))

    def test_the_heads_that_the_program_calls_for_have_knobs(self, program):
        heads = set()
        for sketch in self.task(program)[0]:
            heads |= set(Space(sketch.description).head.tolist())
        on_cpu = {Head.COMPUTE_AT, Head.PARALLEL, Head.UNROLL}
        wanted = {
            "softmax": on_cpu,
            "cuda_gemm": {Head.TILING, Head.UNROLL, Head.OTHER},
        }.get(program, {Head.TILING, *on_cpu})
        assert wanted <= heads

    def test_described_extents_are_the_realised_ones(self, program):
        compared = 0
        for sketch, realised in self.realised(program):
            actual, decisions = self.loop_extents(program, realised.candidate), realised.decisions
            for stage in sketch.description.stages:
                attach = stage.attach
                if attach and (attach.slot is None or decisions[attach.slot] != ROOT):
                    continue
                depths = sorted({loop.depth for loop in stage.loops})
                described = [int(stage.loop_extent(depth)(decisions)) for depth in depths]
                assert _same_but_for_fusion(described, actual[stage.name]), stage.name
                compared += 1
        assert compared

    def test_an_attached_stage_runs_as_often_as_described(self, program):
        hardware = self.task(program)[1]
        for sketch, realised in self.realised(program):
            actual, stages = (
                self.loop_extents(program, realised.candidate),
                sketch.description.stages,
            )
            costs = Prior(sketch.description, hardware).stage_costs(realised.decisions[None])
            for stage, cost in zip(stages, costs, strict=True):
                if program == "padded_conv_relu" and cost.location[0] >= 0:
                    described = cost.nest.iterations[0, 0] * cost.recompute[0]
                    assert described == pytest.approx(math.prod(actual[stage.name]), rel=1e-3)
                assert cost.recompute[0] >= 1

    def test_applied_decisions_give_the_same_program_again(self, program):
        for sketch, realised in self.realised(program):
            again = sketch.realise(realised.decisions)
            assert again.program == realised.program
            assert again.decisions.tolist() == realised.decisions.tolist()

    def test_a_factor_that_does_not_fit_comes_back_as_applied_or_is_refused(self, program):
        for sketch, realised in self.realised(program):
            for tiling in sketch.description.tilings:
                asked = realised.decisions.copy()
                asked[tiling.slots[-1]] = 61
                if applied := sketch.realise(asked):
                    assert applied.decisions[list(tiling.slots)].prod() == tiling.extent

    def test_realised_candidates_are_right(self, program):
        found = self.realised(program)
        for _, realised in found[:: max(len(found) // 3, 1)]:
            self.assert_right(program, realised.candidate)

    def test_features_are_finite(self, program):
        sketches, hardware = self.task(program)
        for sketch in sketches:
            rows = Space(sketch.description).sample(64, np.random.default_rng(0))
            described = Featuriser(sketch.description, hardware)(rows)
            assert described.features.shape == (len(rows), WIDTH)
            assert np.isfinite(described.features).all()
            assert np.isfinite(described.prior).all()

    def test_the_engine_proposes_distinct_programs(self, program):
        search = Search(*self.task(program), Learners(0))
        first = search.propose(6)
        search.observe((proposal, 1e-3 * (1 + i)) for i, proposal in enumerate(first))
        assert len({proposal.program for proposal in first + search.propose(6)}) == 12

    def test_only_a_gpu_has_bound_loops_and_limits(self, program):
        for sketch in self.task(program)[0]:
            kinds = {loop.kind for stage in sketch.description.stages for loop in stage.loops}
            limits = {limit.name for limit in sketch.description.limits}
            if program == "cuda_gemm":
                assert {Kind.GPU_BLOCK, Kind.GPU_VIRTUAL_THREAD, Kind.GPU_THREAD} <= kinds
                assert limits == {
                    "threads per block",
                    "a whole warp",
                    "virtual threads",
                    "shared memory",
                    "vector width",
                    "registers per thread",
                    "registers per block",
                }
            else:
                assert kinds <= {Kind.SERIAL, Kind.PARALLEL, Kind.VECTOR}
                assert not limits


def _same_but_for_fusion(described, actual):
    """Parallelising and vectorising fuse neighbours; a stage that is all spatial is split anew."""
    products = [set(np.cumprod([1, *extents]).tolist()) for extents in (described, actual)]
    resplit = len([extent for extent in actual if extent > 1]) <= 2
    if resplit and math.prod(described) <= math.prod(actual) < math.prod(described) + 64:
        return True
    return products[1] <= products[0] and math.prod(described) == math.prod(actual)
