"""TVM's refusal of a schedule is ordinary. A bug of ours is not."""

import pytest
import tvm
import tvm_ffi
from tvm import s_tir

from harl.core.hardware import Hardware
from harl.search_policies.sketches.cpu import catalogue
from harl.tir.blocks import identity
from harl.tir.operator import operator_of
from harl.tir.traces import ignoring_schedule_errors

MOD = operator_of("gemm:32x32x32").mod


def test_what_tvm_refuses_is_ignored():
    schedule = s_tir.Schedule(MOD)
    with ignoring_schedule_errors():
        schedule.parallel(schedule.get_loops("C")[2])
    assert "parallel" not in schedule.mod.script()


@pytest.mark.parametrize("kind", [ValueError, RuntimeError])
def test_a_bug_in_a_rule_surfaces(kind, monkeypatch):
    def rule(*_):
        raise kind("ours")

    monkeypatch.setattr(catalogue, "register_tiled", rule)
    with pytest.raises(kind, match="ours"):
        catalogue.our_spaces(MOD, Hardware())


def test_so_do_a_misuse_of_tvm_and_a_bug_that_tvm_passes_on():
    with pytest.raises(TypeError, match="wrong type"), ignoring_schedule_errors():
        s_tir.Schedule(MOD).split(3, [1])
    with pytest.raises(AttributeError, match="chandle"), ignoring_schedule_errors():
        tvm_ffi.structural_walk(MOD["main"].body, (tvm.tirx.For, lambda _: identity(None)))
