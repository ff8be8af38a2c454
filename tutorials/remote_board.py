"""Tunes a GEMM on a remote board, then runs the winner there with plain TVM.

Usage: python remote_board.py HOST PORT KEY [TARGET [TRIALS]]

On this machine:  python -m tvm.exec.rpc_tracker --host HOST --port PORT
On each board:    python -m tvm.exec.rpc_server --tracker HOST:PORT --key KEY

TARGET is `llvm` for the board's CPU, or `cuda` for its GPU. TVM's RPC runs whatever it is sent, so
keep it on a trusted network. docs/rpc.md says what to install where.
"""

import sys

import numpy as np
import tvm

import harl

HOST, PORT, KEY = sys.argv[1], int(sys.argv[2]), sys.argv[3]
TARGET = sys.argv[4] if len(sys.argv) > 4 else "llvm"
TRIALS = int(sys.argv[5]) if len(sys.argv) > 5 else 64
SIZE = 256

boards = harl.Rpc(HOST, PORT, KEY)
result = harl.tune(f"gemm:{SIZE}x{SIZE}x{SIZE}", TARGET, rpc=boards, max_trials=TRIALS)
print("Measured on", ", ".join(sorted({trial.device for trial in result.trials})))

# The board links the archive itself. For a `.so`, pass your cross compiler as `cc=`.
result.build().export_library("gemm.tar")
board = tvm.rpc.connect_tracker(HOST, PORT).request(KEY, session_timeout=120)
board.upload("gemm.tar")
kernel = board.load_module("gemm.tar")["main"]

device = board.cuda() if result.target.kind.name == "cuda" else board.cpu()
a, b = np.random.default_rng(0).standard_normal((2, SIZE, SIZE), np.float32)
tensors = [tvm.runtime.tensor(each, device) for each in (a, b, np.zeros_like(a))]
kernel(*tensors)
np.testing.assert_allclose(tensors[2].numpy(), a @ b, atol=1e-3)
print("Right, on the board too")
