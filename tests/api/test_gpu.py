"""What only a real GPU can show. `python -m benchmarks.cuda.race` runs these."""

import contextlib

import numpy as np
import pytest
import tvm

import harl
from benchmarks.rack import Rack
from tests.helpers import call, random_inputs, this_machine

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not tvm.cuda().exist, reason="needs a GPU")]


@pytest.mark.parametrize(
    "workload",
    [
        "gemm:256x384x512",
        "gemm:256x256x256,dtype=float16",
        "dense:1x512x512,activation=gelu,dtype=float16",
        "conv2d:28x28x32x64",
        "softmax:128x1000",
    ],
)
def test_the_winner_is_right_on_the_gpu(workload):
    result = harl.tune(workload, "cuda", max_trials=12, verbose=False)
    assert not [trial.error for trial in result.trials if "wrong" in (trial.error or "")]
    func = result._operator.mod["main"]
    inputs = random_inputs(func)
    expected = call(tvm.tirx.build(result._operator.mod, target=this_machine()), func, inputs)
    tensors = [tvm.runtime.tensor(x, tvm.cuda()) for x in (*inputs, np.zeros_like(expected))]
    result.build()["main"](*tensors)
    tolerance = 5e-2 if expected.dtype == np.float16 else 1e-3
    np.testing.assert_allclose(tensors[-1].numpy(), expected, atol=tolerance * abs(expected).max())


def test_the_gpu_is_tuned_over_rpc(server):
    with contextlib.closing(Rack(server)) as rack:
        board = rack.add()
        result = harl.tune("gemm:256x256x256", "cuda", rpc=rack.rpc, max_trials=8, verbose=False)
    assert {trial.device for trial in result.trials if trial.latency_s} == {board.name}
