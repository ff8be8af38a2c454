"""The cost of a call, and of a second process: `python -m benchmarks.functions.calls`."""

import os
import subprocess
import sys
import tempfile
import timeit
from functools import partial

import click
import torch
from tvm import te

import harl
from benchmarks.programs.program import mapped
from benchmarks.turns import table

_SCRIPT = """
import sys, time, torch
began = time.monotonic()
import harl
from benchmarks.functions.layers import rms_rope
function, inputs = rms_rope()
with torch.set_grad_enabled(sys.argv[1] == "True"):
    y = harl.jit(function, time_limit_s=10, verbose=False)(*inputs)
if y.requires_grad:
    y.backward(torch.ones_like(y))
print(time.monotonic() - began)
"""


@click.command()
def main() -> None:
    """The kernels add vectors of eight floats, so their own time is next to nothing."""
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        os.environ["XDG_CACHE_HOME"] = folder
        for count in (1, 4):
            inputs = [torch.randn(8) for _ in range(count)]
            terms = [te.placeholder([8], name=f"x{number}") for number in range(count)]
            total = mapped(lambda *x: sum(x, 1.0), *terms)
            result = harl.tune([*terms, total], max_trials=0, work_dir=folder, verbose=False)
            function = harl.jit(lambda *x: sum(x, 1.0), max_trials=0, verbose=False)
            calls = [partial(each, *inputs) for each in (result, function)]
            seconds = [min(timeit.repeat(call, number=2000, repeat=15)) / 2000 for call in calls]
            rows.append([str(count), *(f"{each * 1e6:.1f} µs" for each in seconds)])
        click.echo(table(["Inputs", "`result(x)`", "`harl.jit`"], rows))
        for trains in (False, True):
            command = [sys.executable, "-c", _SCRIPT, str(trains)]
            first_s, second_s = (float(subprocess.check_output(command)) for _ in range(2))
            what = "with its gradients" if trains else "with no gradient"
            click.echo(f"A first answer {what}: {first_s:.1f} s, and then {second_s:.1f} s.")


if __name__ == "__main__":
    main()
