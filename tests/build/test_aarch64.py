import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from harl.build.pool import BuildPool
from harl.measure.rpc.visits import compile_guard
from harl.targets.boards import board_target, cross_compiler
from harl.targets.device import DeviceSpec
from harl.targets.device_info import BoardInfo
from harl.targets.hardware import hardware_of
from harl.tir.operator import operator_of
from tests.helpers import proposed

TRIPLE, SIZE = "aarch64-linux-gnu", 50


@pytest.mark.skipif(
    not (shutil.which("qemu-aarch64") and shutil.which(f"{TRIPLE}-gcc")),
    reason=f"needs qemu-user and gcc-{TRIPLE}",
)
def test_kernels_that_are_cross_built_for_an_arm_board_are_right(server):
    facts = BoardInfo(threads=4, cpu="cortex-a72", flags=frozenset({"fp", "asimd"}), gpu=None)
    target, linker = board_target({"kind": "llvm"}, TRIPLE, facts), cross_compiler(TRIPLE)
    assert (hardware_of(target).vector_bytes, hardware_of(target).registers) == (16, 32)
    mods = proposed(operator_of(f"gemm:{SIZE}x{SIZE}x{SIZE}").mod, target, 2)
    guard = compile_guard(linker, server.new_path(".so"))
    subprocess.run([linker, Path(__file__).with_name("aarch64_main.c"), "-o", "main"], check=True)

    arrays = np.random.default_rng(0).standard_normal((3, SIZE, SIZE), np.float32)
    for built in BuildPool(server, 1).build(mods, DeviceSpec(target, linker), 60):
        assert built.failure is None
        command = ["qemu-aarch64", "-L", f"/usr/{TRIPLE}", "main", guard, built.path, str(SIZE)]
        output = subprocess.run(command, input=arrays.tobytes(), stdout=subprocess.PIPE, check=True)
        actual = np.frombuffer(output.stdout, np.float32).reshape(SIZE, SIZE)
        np.testing.assert_allclose(actual, arrays[0] @ arrays[1], atol=1e-4)
