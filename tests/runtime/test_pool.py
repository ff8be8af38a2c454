"""The pool's hand-out of a loop's tasks, with more threads than this machine has cores."""

import subprocess
from pathlib import Path

from harl.runtime.toolchain import SOURCES


def test_each_iteration_runs_once_and_others_take_over_from_a_stuck_thread():
    source = Path(__file__).with_name("pool_main.c")
    subprocess.run(
        ["gcc", "-O2", f"-I{SOURCES}", source, "-pthread", "-ldl", "-o", "main"], check=True
    )
    assert (
        subprocess.run(["./main"], capture_output=True, text=True, timeout=200).stdout == "right\n"
    )
