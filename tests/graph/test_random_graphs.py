"""Random small graphs against eager PyTorch. They exercise the passes, and the fusion."""

import os
import random
from functools import partial

import pytest
import torch
from hypothesis import Phase, assume, given, settings
from hypothesis import strategies as st
from torch.export import Dim
from torch.nn import functional as F

import harl
from benchmarks.operators.cases import network_of
from harl import HarlError
from tests.graph.support import assert_as_eager


def weights(*shape):
    return torch.linspace(-9, 9, torch.Size(shape).numel()).sin().reshape(shape) / 2


def like(y, x):
    return y.flatten().repeat(x.numel() // y.numel() + 1)[: x.numel()].reshape(x.shape)


def convolved(x, _, n):
    channels, size = x.shape[1], 1 + 2 * (n % 2)
    groups = channels if n % 3 == 0 else 1
    kernel = weights(channels if groups > 1 else 4, channels // groups, size, size)
    return F.conv2d(x, kernel, weights(len(kernel)), 1 + n // 6 % 2, size // 2, groups=groups)


def normed(x, _, n):
    vector = weights(x.shape[1])
    return F.batch_norm(x, vector, vector + 1, vector + n, -vector)


# Each takes the latest tensor, an earlier one and a number, and gives a tensor of four axes.
STEPS = [
    convolved,
    normed,
    lambda x, y, n: x.transpose(n % 4, n // 4 % 4),
    lambda x, y, n: x.reshape(x.shape[n % 4 :] + x.shape[: n % 4]),
    lambda x, y, n: x.flatten(n % 3, n % 3 + 1).unsqueeze(n // 3 % 4),
    lambda x, y, n: x.flip(n % 4)[..., :: 1 + n % 2, :],
    lambda x, y, n: x.narrow(n % 4, -1, 1).expand(x.shape),
    lambda x, y, n: F.pad(x, (n % 2, 1, n % 3, 0), value=n // 8),
    lambda x, y, n: torch.cat([x, like(y, x)], n % 4),
    lambda x, y, n: x.index_select(n % 4, torch.tensor([0, x.shape[n % 4] - 1, 0])),
    lambda x, y, n: x + (y if y.shape == x.shape else like(y, x)),
    lambda x, y, n: x * weights(*(size if n >> a & 1 else 1 for a, size in enumerate(x.shape))),
    lambda x, y, n: [F.relu, F.gelu, torch.tanh, F.hardswish][n % 4](x),
    lambda x, y, n: x - x.mean(n % 4, keepdim=True),
    lambda x, y, n: x.amax([n % 4, n // 4 % 4][: 1 + (n % 4 != n // 4 % 4)], keepdim=True),
    lambda x, y, n: x.softmax(n % 4),
    lambda x, y, n: F.layer_norm(x, x.shape[-1 - n % 2 :], eps=0.1),
    lambda x, y, n: F.linear(x, weights(3 + n, x.shape[-1]), weights(3 + n)),
    lambda x, y, n: x @ like(y, x).mT / 4,
    lambda x, y, n: (F.max_pool2d if n % 2 else F.avg_pool2d)(x, 3, 1 + n // 8, 1),
    lambda x, y, n: x.cumsum(n % 4) / 4,
]
NUMBERS = st.integers(0, 15)


@settings(
    max_examples=int(os.environ.get("HARL_RANDOM_GRAPHS", "8")), derandomize=True, deadline=None
)
@given(
    shape=st.tuples(*[st.sampled_from([1, 2, 3, 4, 6])] * 4),
    steps=st.lists(
        st.tuples(st.sampled_from(range(len(STEPS))), NUMBERS, NUMBERS), min_size=4, max_size=10
    ),
    also=NUMBERS,
)
def test_a_random_graph_computes_what_eager_does(shape, steps, also):
    def model(x):
        values = [x]
        for step, earlier, number in steps:
            values.append(STEPS[step](values[-1], values[earlier % len(values)], number))
        return values[-1], values[also % len(values)]

    x = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    scale = max(float(each.abs().max()) for each in model(x))
    assert_as_eager(model, [x], atol=1e-4 * max(scale, 1))


@pytest.mark.usefixtures("shared_server")
@pytest.mark.filterwarnings("ignore:.*(holds no trial|allowance for rounding)")
@pytest.mark.slow(after=1)
@pytest.mark.parametrize("seed", range(int(os.environ.get("HARL_RANDOM_GRAPHS", "8"))))
def test_a_random_function_of_several_results_has_eagers_gradients(seed):
    draw = random.Random(seed).randrange
    steps = [(STEPS[draw(len(STEPS))], draw(n + 1), draw(16)) for n in range(2 + draw(5))]

    def function(x, gain):
        values = [x * gain]
        for step, earlier, number in steps:
            values.append(step(values[-1], values[earlier], number))
        return values[-1], values[-2], values[len(values) // 2].sum(seed % 4)

    def results(call):
        outputs = call(*inputs)
        gradients = [weights(*each.shape) for each in outputs]
        return [*outputs, *torch.autograd.grad(outputs, inputs, gradients)]

    torch.manual_seed(seed)
    shape = [[1, 2, 3, 5, 8, 20][draw(6)] for _ in range(4)]
    inputs = [torch.randn(each, requires_grad=True) for each in (shape, shape[-1:])]
    compiled = harl.jit(function, max_trials=0, work_dir="work", verbose=False)
    for ours, theirs in zip(results(compiled), results(function), strict=True):
        torch.testing.assert_close(
            ours, theirs, rtol=0, atol=3e-4 * (1 + theirs.abs().max().item())
        )


# These keep the first two axes apart, and the second fixed.
ANY_SIZE = [
    *(convolved, normed, STEPS[5], STEPS[7], STEPS[12], STEPS[13], STEPS[15], STEPS[19], STEPS[20]),
    lambda x, y, n: x.transpose(2, 3),
    lambda x, y, n: x.flatten(2).unsqueeze(2 + n % 2),
    lambda x, y, n: torch.cat([x, x[:, :, -1:].tanh()], 2),
    lambda x, y, n: x * y.mean((1, 2, 3), keepdim=True),
    lambda x, y, n: F.linear(x.movedim(1, -1), weights(4, 4), weights(4)).movedim(-1, 1),
    lambda x, y, n: (x @ x.mT / 4).tril(),
    lambda x, y, n: x.sort(n % 4).values,
    lambda x, y, n: F.interpolate(x, scale_factor=2),
]


@settings(max_examples=int(os.environ.get("HARL_RANDOM_GRAPHS", "3")), phases=[Phase.generate])
@given(
    st.lists(
        st.tuples(st.sampled_from(range(len(ANY_SIZE))), NUMBERS, NUMBERS), min_size=2, max_size=5
    )
)
def test_a_random_graph_computes_that_at_any_size(steps):
    def model(x):
        values = [x]
        for step, earlier, number in steps:
            values.append(ANY_SIZE[step](values[-1], values[earlier % len(values)], number))
        return values[-1]

    shapes = (3, 4, 13, 5), (1, 4, 9, 5), (5, 4, 18, 5)
    inputs = [[torch.randn(each, generator=torch.Generator().manual_seed(0))] for each in shapes]
    axes = {0: Dim("batch", max=5), 2: Dim("rows", min=9, max=18)}
    scale = max(float(model(*each).abs().max()) for each in inputs)
    try:
        compile = partial(network_of, dynamic_shapes=((axes,),))
        assert_as_eager(model, *inputs, atol=1e-4 * max(scale, 1), compile=compile)
    except HarlError as error:
        assume("torch.export can't trace" not in str(error))
        raise
