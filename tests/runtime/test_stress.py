import subprocess
import sys
from pathlib import Path

import numpy as np
import torch
from torch import nn

from tests.helpers import ENVIRONMENT


@torch.no_grad()
def test_loads_calls_forks_signals_and_collections_leave_each_other_alone(tune, request):
    """For a long run: pytest -s tests/runtime/test_stress.py --stress-seconds 600"""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(8, 24, 3), nn.ReLU(), nn.Conv2d(24, 24, 3)).eval()
    inputs = torch.randn(4, 2, 8, 20, 20)
    net = tune(model, inputs[0], "llvm -num-cores=2")
    outputs = torch.stack([net(each) for each in inputs])
    torch.testing.assert_close(outputs, torch.stack([model(each) for each in inputs]))
    np.savez("cases.npz", inputs, outputs)
    files = [net.export("usual.so"), net.export("alone.so", standalone=True)]
    subprocess.run(["strip", "-o", "stripped.so", "usual.so"], check=True)  # TVM then runs it.
    files.append("stripped.so")
    seconds = str(request.config.getoption("--stress-seconds"))
    command = [sys.executable, Path(__file__).with_name("stress.py"), seconds, *files]
    subprocess.run(command, env=ENVIRONMENT, check=True)
