"""A tuned network in a C program, without Python or TVM. Usage: python standalone.py [SECONDS]"""

import subprocess
import sys
from pathlib import Path

import numpy as np
import torch
from torch import nn

import harl

SECONDS = float(sys.argv[1]) if len(sys.argv) > 1 else 30

model = nn.Sequential(nn.Linear(32, 256), nn.GELU(), nn.Linear(256, 10), nn.Softmax(1)).eval()
rows = torch.randn(5, 32)
shapes = ({0: torch.export.Dim("rows", max=16)},)
net = harl.tune_network(model, rows, dynamic_shapes=shapes, time_limit_s=SECONDS)
net.export("classifier.so", standalone=True)  # It also writes classifier.h.

source = Path(__file__).with_name("serve.c")
subprocess.run(["cc", source, "-I.", "./classifier.so", "-o", "serve"], check=True)
printed = subprocess.check_output(
    "./serve", input=" ".join(map(str, rows.flatten().tolist())), text=True
)
scores = np.loadtxt(printed.splitlines(), np.float32)

np.testing.assert_array_equal(scores, harl.load("classifier.so")(rows.numpy()))
np.testing.assert_allclose(scores, model(rows).detach(), atol=1e-6)
print(f"The C program picks the classes {scores.argmax(1)}, as PyTorch does.")
