"""From a PyTorch function to a faster training step. Usage: python training_step.py [SECONDS]"""

import statistics
import sys
import time

import torch

import harl

SECONDS = float(sys.argv[1]) if len(sys.argv) > 1 else 30
x, wanted = torch.randn(2, 1024, 1024)
gain, bias = torch.ones(1024, requires_grad=True), torch.zeros(1024, requires_grad=True)


def loss_of(x, wanted):
    """An RMS norm, a gate and a loss. It reads the parameters where they are, at each call."""
    y = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6) * gain + bias
    return (y * torch.sigmoid(y) - wanted).square().mean()


# `@harl.jit` above the function does the same. The first call tunes both passes, and a second run
# of this script finds them compiled.
fast = harl.jit(time_limit_s=SECONDS)(loss_of)
ours, theirs = (torch.autograd.grad(f(x, wanted), [gain, bias]) for f in (fast, loss_of))
torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-7)

optimiser = torch.optim.SGD([gain, bias], lr=10)
for name, function in (("PyTorch", loss_of), ("HARL", fast)):
    samples = []
    for _ in range(20):
        began = time.perf_counter()
        optimiser.zero_grad()
        (loss := function(x, wanted)).backward()
        optimiser.step()
        samples.append(time.perf_counter() - began)
    print(
        f"{name}: {statistics.median(samples) * 1e3:.2f} ms a step, to a loss of {loss.item():.4f}"
    )
