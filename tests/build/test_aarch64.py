import numpy as np

from harl.build.pool import BuildPool
from harl.measure.rpc.visits import compile_guard
from harl.targets.boards import board_target, cross_compiler
from harl.targets.device import DeviceSpec
from harl.targets.device_info import BoardInfo
from harl.targets.hardware import hardware_of
from harl.tir.operator import operator_of
from tests import foreign
from tests.foreign import TRIPLE
from tests.helpers import proposed

SIZE = 50


@foreign.needs_arm
def test_kernels_that_are_cross_built_for_an_arm_board_are_right(server):
    facts = BoardInfo(threads=4, cpu="cortex-a72", flags=frozenset({"fp", "asimd"}), gpu=None)
    target, linker = board_target({"kind": "llvm"}, TRIPLE, facts), cross_compiler(TRIPLE)
    assert (hardware_of(target).vector_bytes, hardware_of(target).registers) == (16, 32)
    mods = proposed(operator_of(f"gemm:{SIZE}x{SIZE}x{SIZE}").mod, target, 2)
    guard = compile_guard(linker, server.new_path(".so"))
    command = foreign.on_arm()

    arrays = np.random.default_rng(0).standard_normal((3, SIZE, SIZE), np.float32)
    for built in BuildPool(server, 1).build(mods, DeviceSpec(target, linker), 60):
        assert built.failure is None
        actual, _ = foreign.called([*command, built.path, guard], arrays)
        np.testing.assert_allclose(actual, arrays[0] @ arrays[1], atol=1e-4)
