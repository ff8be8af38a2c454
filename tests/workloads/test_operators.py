import numpy as np
import pytest
import torch
import tvm
from torch.nn import functional as F
from tvm import te, topi
from tvm.s_tir.meta_schedule.testing import te_workload

import harl
from harl.tir.operator import operator_of
from harl.workloads.catalogue import FAMILIES
from tests.helpers import assert_same_output, call, random_inputs, this_machine

pytestmark = pytest.mark.usefixtures("shared_server")


def conv(function, weight_order=(-1, -2), **options):
    def reference(data, weight):
        weight = weight.movedim(weight_order, (0, 1))
        return function(data.movedim(-1, 1), weight, **options).movedim(1, -1)

    return reference


def dense(activation):
    return lambda x, w, bias: activation(F.linear(x, w, bias))


def layer_norm(x, gain, bias):
    return F.layer_norm(x, x.shape[1:], gain, bias)


REFERENCES = {
    "gemm:24x40x17": torch.mm,
    "gemm:1x1x1": torch.mm,
    "gemm:16x32x24,dtype=float16": torch.mm,
    "gemm:16x32x8,dtype=bfloat16": torch.mm,
    "gemm:16x32x24,dtype=float64": torch.mm,
    "gemm:16x32x24,dtype=int8": torch.mm,
    "dense:12x32x20,dtype=int32": dense(F.relu),
    "dense:12x32x20,activation=gelu": dense(F.gelu),
    "dense:12x32x20,activation=sigmoid": dense(torch.sigmoid),
    "dense:12x32x20,activation=tanh": dense(torch.tanh),
    "dense:12x32x20,dtype=bfloat16": dense(F.relu),
    "dense:12x32x20,dtype=int8": dense(F.relu),
    "conv2d:6x6x4x16,dtype=bfloat16": conv(F.conv2d, padding=1),
    "dense:1x32x200,activation=none": dense(lambda x: x),
    "batch_matmul:3x8x16x12": torch.bmm,
    "conv1d:20x6x16,kernel=5,stride=2,batch=2": conv(F.conv1d, stride=2, padding=2),
    "conv2d:9x12x5x16": conv(F.conv2d, padding=1),
    "conv2d:9x12x5x16,kernel=2,stride=3,padding=0": conv(F.conv2d, stride=3),
    "conv3d:4x6x5x3x8": conv(F.conv3d, padding=1),
    "depthwise_conv2d:10x8x16,stride=2": lambda data, weight: conv(
        F.conv2d, stride=2, padding=1, groups=16
    )(data, weight[:, :, None]),
    "conv2d_transpose:4x5x6x8": conv(F.conv_transpose2d, (-2, -1), stride=2, padding=1),
    "conv2d_transpose:4x5x6x8,kernel=5,stride=3,padding=0": conv(
        F.conv_transpose2d, (-2, -1), stride=3
    ),
    "softmax:12x50": lambda x: x.softmax(1),
    "softmax:12x50,dtype=float16": lambda x: x.softmax(1),
    "layer_norm:12x48": layer_norm,
    "layer_norm:12x48,dtype=bfloat16": layer_norm,
}
TOLERANCES = {"float16": 2e-2, "bfloat16": 8e-2, "float64": 1e-12, "float32": 1e-5}

# One small shape of each family, with the options that set it apart.
TVM_FAMILIES = {
    "C1D": (1, 32, 8, 16, 3, 2, 1),
    "C2D": (1, 14, 14, 3, 16, 7, 2, 3),
    "C3D": (1, 4, 8, 8, 4, 8, 3, 1, 1),
    "GMM": (1, 32, 16, 32),
    "GRP": (1, 8, 8, 16, 32, 3, 2, 1, 1, 4),
    "DIL": (1, 14, 14, 4, 16, 3, 1, 1, 2),
    "DEP": (1, 14, 14, 32, 3, 2, 1),
    "T2D": (1, 4, 4, 16, 8, 4, 2, 1),
    "CAP": (1, 4, 4, 4, 4, 3, 2, 1),
    "NRM": (1, 256, 256),
    "SFM": (256, 256),
    "CBR": (1, 8, 8, 4, 16, 3, 2, 1),
    "TBG": (1, 16, 3, 8),
    "C2D_WIN_NHWC": (1, 6, 6, 4, 4),
}


def winograd(n, h, w, c_in, c_out):
    """In TVM 0.27 `te_workload`'s own function raises, for asking this one for packed weights."""
    data, weight = te.placeholder((n, h, w, c_in)), te.placeholder((3, 3, c_in, c_out))
    return [data, weight, topi.nn.conv2d_winograd_nhwc(data, weight, 1, 0, 1, "float32")]


def test_no_family_is_left_out():
    assert {name.partition(":")[0] for name in REFERENCES} == set(FAMILIES)
    assert set(TVM_FAMILIES) == set(te_workload.CONFIGS)


@pytest.mark.parametrize("name", REFERENCES)
def test_a_named_workload_matches_torch(name):
    func = operator_of(name).mod["main"]
    inputs = random_inputs(func)
    actual = call(tvm.tirx.build(func, this_machine()), func, inputs)
    expected = REFERENCES[name](*(torch.from_numpy(x.astype("float64")) for x in inputs)).numpy()
    tolerance = TOLERANCES.get(str(actual.dtype), 0) * abs(expected).max()
    np.testing.assert_allclose(actual.astype("float64"), expected, atol=tolerance, rtol=0)


@pytest.mark.parametrize("family", TVM_FAMILIES)
@pytest.mark.slow(after=2)
def test_each_of_tvms_families_tunes_and_is_right(family):
    define = winograd if family == "C2D_WIN_NHWC" else te_workload.CONFIGS[family][0]
    tensors = define(*TVM_FAMILIES[family])
    result = harl.tune(tensors, max_trials=1, seed=0, verbose=False)
    assert [trial.error for trial in result.trials] == [None]
    assert_same_output(result.schedule.mod, result._operator.mod)


@pytest.mark.parametrize("name", ["conv2d_transpose:4x5x6x8", "layer_norm:12x48,dtype=bfloat16"])
@pytest.mark.slow
def test_our_families_that_tvm_lacks_tune(name):
    assert harl.tune(name, max_trials=1, seed=0, verbose=False).trials[0].error is None


@pytest.mark.parametrize(("kernel", "stride", "padding"), [(3, 2, 1), (1, 2, 0), (5, 3, 2)])
def test_a_nan_reaches_only_its_windows_in_a_transposed_convolution(kernel, stride, padding):
    name = f"conv2d_transpose:5x6x3x4,kernel={kernel},stride={stride},padding={padding}"
    func = operator_of(name).mod["main"]
    x, weight = random_inputs(func)
    x[0, 2, 3, 1] = np.nan
    given = torch.tensor(x).permute(0, 3, 1, 2), torch.tensor(weight).permute(2, 3, 0, 1)
    wanted = F.conv_transpose2d(*given, None, stride, padding).permute(0, 2, 3, 1)
    actual = call(tvm.tirx.build(func, this_machine()), func, [x, weight])
    np.testing.assert_allclose(actual, wanted, atol=1e-5)
