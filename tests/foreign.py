"""Calls kernels that this CPU can't run: Arm's under QEMU, and AMX's in an emulation."""

import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import tvm

TRIPLE, HERE = "aarch64-linux-gnu", Path(__file__).parent
needs_arm = pytest.mark.skipif(
    not (shutil.which("qemu-aarch64") and shutil.which(f"{TRIPLE}-gcc")),
    reason=f"needs qemu-user and gcc-{TRIPLE}",
)


def on_arm():
    """The command to which a library's path is added. It is built in the current folder."""
    subprocess.run([f"{TRIPLE}-gcc", HERE / "foreign_main.c", "-o", "main"], check=True)
    return ["qemu-aarch64", "-cpu", "max", "-L", f"/usr/{TRIPLE}", "main"]


def with_amx():
    """The same. It prints the count of the products that it has emulated."""
    sources = HERE / "foreign_main.c", HERE / "amx_emulator.c"
    subprocess.run(["gcc", "-O1", "-rdynamic", *sources, "-o", "main"], check=True)
    return ["./main"]


def called(command, arrays):
    """The last array after the call, and what the program has printed."""
    given = b""
    for each in arrays:
        dtype = tvm.DataType(str(each.dtype))
        head = dtype.type_code, dtype.bits, each.ndim, *each.shape
        given += np.array(head, np.int64).tobytes() + each.tobytes()
    done = subprocess.run(command, input=given, capture_output=True)
    assert not done.returncode, done.stderr
    return np.frombuffer(done.stdout, each.dtype).reshape(each.shape), done.stderr.decode()
