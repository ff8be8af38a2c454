"""Everything that needs a GPU: `python -m benchmarks.cuda.all`."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import click

from benchmarks.cuda import checks, races
from benchmarks.cuda.proposals import WORKLOADS
from benchmarks.peers import ROOT
from benchmarks.resuming import race_folder, result_path
from harl.build.cuda import find_nvcc
from harl.core.hardware import usable_cores
from harl.runtime.cuda import toolkits
from tests import emulator
from training.cost_model.collect import collect

STEPS = "correct", "float32", "fused", "float16", "entrances", "bert", "timings"
"""In the order of their worth, since a GPU may not be at hand for all of them."""
STEP_S = 9.5 * 60
RACE_S = 60
SMALL = "gemm:32x48x64", "conv2d:6x6x8x16"
"""What the emulator races on."""


def items(step: str, folder: Path, *, emulated: bool) -> dict[str, Callable[[], object]]:
    """A step's parts. In the emulator they are as small as they can be."""
    workloads, seconds = (SMALL, 1) if emulated else (WORKLOADS, RACE_S)
    if step in checks.CHECKS:
        return {each.__name__: partial(each, 2 if emulated else 12) for each in checks.CHECKS[step]}
    if step == "fused":
        return {x: partial(races.fused, x, seconds, folder, small=emulated) for x in races.FUSED}
    if step == "bert":
        return {"bert": partial(races.network, None if emulated else "bert", 5 * seconds, folder)}
    if step == "timings":
        return {"timings": partial(collect, seconds / 10, "cuda", folder, SMALL[:emulated])}
    race = partial(races.operator, seconds=seconds, folder=folder)
    peers = workloads[: 1 if emulated else None] if step == "float32" else ()
    return {name: partial(race, f"{name},dtype={step}", peer=name in peers) for name in workloads}


@click.command()
@click.argument("steps", nargs=-1, type=click.Choice(STEPS))
@click.option("--folder", type=Path, help="Where results are kept. Name it again to continue.")
@click.option("--emulate", is_flag=True, help="Rehearse on this CPU. The speeds then mean nothing.")
@click.option("--item", hidden=True)
def main(steps: tuple[str, ...], folder: Path | None, emulate: bool, item: str | None) -> None:
    """Run the STEPS, or all of them. Each ends within 10 minutes, and saves each part at once."""
    if item is not None and folder is not None:
        result = items(steps[0], folder, emulated=emulate)[item]()
        result_path(folder, steps[0], item).write_text(json.dumps(result))
        return
    folder, failed = race_folder(folder).absolute(), 0
    with tempfile.TemporaryDirectory() as scratch:
        environment = _with_toolkit()
        environment |= emulator.environment(Path(scratch), 90) if emulate else {}
        for step in steps or STEPS:
            ends_at = time.monotonic() + STEP_S
            part = partial(_part, step, folder, environment, ends_at, emulate)
            # The checks time nothing, so they run side by side.
            with ThreadPoolExecutor(
                max(usable_cores() // 2, 1) if step in checks.CHECKS else 1
            ) as pool:
                failed += list(pool.map(part, items(step, folder, emulated=emulate))).count(False)
    if failed:
        raise click.ClickException(f"{failed} part(s) failed. Their logs are in {folder}.")


def _part(
    step: str, folder: Path, environment: dict[str, str], ends_at: float, emulate: bool, name: str
) -> bool:
    """Run it unless its result is there. Print the result, and say whether there is one."""
    path, began = result_path(folder, step, name), time.monotonic()
    log = path.with_suffix(".log")
    if not path.exists():
        arguments = [step, f"--folder={folder}", f"--item={name}", *["--emulate"] * emulate]
        _run(arguments, environment, log, ends_at - began)
    outcome = path.read_text() if path.exists() else f"FAILED\n{log.read_text()[-1500:]}"
    click.echo(f"{step}, {name} ({time.monotonic() - began:.0f} s): {outcome}")
    return path.exists()


def _with_toolkit() -> dict[str, str]:
    """MetaSchedule and TVM's RPC server are to find the compiler and the runtime that HARL does."""
    runtimes = (each for home in toolkits() for each in home.glob("lib*/libcudart.so.*"))
    environment = {**os.environ, "TVM_CUDA_COMPILE_MODE": "nvcc"}
    for name, file in (("PATH", find_nvcc()), ("LD_LIBRARY_PATH", next(runtimes, None))):
        if file is not None:
            environment[name] = f"{os.environ.get(name, '')}:{Path(file).parent}".lstrip(":")
    return environment


def _run(arguments: list[str], environment: dict[str, str], log: Path, timeout_s: float) -> None:
    """In a process of its own, since a fault spoils a process for every later kernel."""
    command = [sys.executable, "-um", "benchmarks.cuda.all", *arguments]
    with log.open("w") as output:
        process = subprocess.Popen(
            command, stdout=output, stderr=output, env=environment, cwd=ROOT, start_new_session=True
        )
        try:
            process.wait(timeout_s)
        except subprocess.TimeoutExpired:
            output.write("The step ran out of time. Name the folder again to continue.\n")
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)


if __name__ == "__main__":
    main()
