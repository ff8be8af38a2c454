"""Random candidates of our sketches lower, for odd shapes, ranges and counts of threads."""

import numpy as np
import pytest
import tvm
from tvm import tirx

from harl.search_policies.engine.space import Space
from harl.search_policies.meta_schedule.spaces import all_our_sketches
from harl.targets.hardware import hardware_of
from harl.tir.operator import operator_of

AS_IN_A_TRIAL = ["s_tir.CompactBufferAllocation"]


def lower(mod, target):
    """All of a build but LLVM's part."""
    pipeline, for_host, _ = tirx.get_default_tir_pipeline(target)
    generated = mod["main"].body.block.annotations.get("harl.generated")
    with tvm.transform.PassContext(disabled_pass=AS_IN_A_TRIAL if generated else []), target:
        for_host()(pipeline(tirx.transform.BindTarget(target.with_host(target))(mod)))


@pytest.mark.parametrize(
    ("workload", "threads", "count"),
    [
        ("dense:1..2048x4096x4096", 3, 12),
        ("gemm:1..9x1..997x1", 7, 4),
        ("batch_matmul:1..5x1x131x1..67", 64, 4),
        ("conv2d:1..61x1x17x1", 5, 4),
        ("conv2d_transpose:2x17x67x1", 16, 4),
        ("conv3d:1x2x13x8x3", 48, 4),
        ("gemm:1x1031x12,dtype=int8", 12, 3),
        ("layer_norm:1..997x1..3", 3, 2),
    ],
)
@pytest.mark.slow
def test_each_candidate_lowers(workload, threads, count):
    target = tvm.target.Target({"kind": "llvm", "mcpu": "haswell", "num-cores": threads})
    operator, rng = operator_of(workload), np.random.default_rng(0)
    mod = operator.variants()[-1].mod if operator.ranges else operator.mod
    sketches = all_our_sketches(mod, target, hardware_of(target))
    for number in rng.integers(len(sketches), size=count):
        (decisions,) = Space(sketches[number].description).sample(1, rng)
        lower(sketches[number].realise(decisions).candidate.mod, target)
