"""What the races share whose every entry, or heat, runs in a process of its own.

A process of its own leaves no peer's threads to the next heat, and its crash ends no race.
"""

import json
import statistics
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import click
import psutil
import torch

from benchmarks.turns import paired

TOLERANCE, HALF_TOLERANCE = 1e-3, 5e-3
"""Of an element, plus the output's root mean square."""
ALLOWANCE_S = 900
"""Beyond HARL's budget, for the peers' compilation and the timing."""
Times = Mapping[str, list[float]]
"""The seconds of a call, for each side in each round."""


def heat_result(module: str, *arguments: object, seconds: float, path: Path) -> Any:
    """The result in `path`. If there is none, a module's command is run to write it.

    Its last arguments are HARL's `seconds` and the path. A command that fails or hangs stores
    nothing, so a race that is continued runs it again.
    """
    command = [sys.executable, "-m", module, *map(str, (*arguments, seconds, path))]
    try:
        if not path.exists():
            subprocess.run(command, check=True, timeout=seconds + ALLOWANCE_S)
    except subprocess.CalledProcessError as error:
        return {"failure": f"Failed with exit status {error.returncode}"}
    except subprocess.TimeoutExpired as error:
        return {"failure": f"Stopped after {error.timeout:.0f} s"}
    return json.loads(path.read_text())


def limits(seconds: float) -> dict[str, Any]:
    """HARL's options for so many seconds from the start of this process. 0 is no trial."""
    left_s = seconds - (time.time() - psutil.Process().create_time())
    budget = {"time_limit_s": max(left_s, 1e-3)} if seconds else {"max_trials": 0}
    return {**budget, "seed": 1, "verbose": False}


def check(side: str, output: Any, wanted: torch.Tensor) -> None:
    """Raise an AssertionError if a side's output is wrong. Integers must be equal."""
    is_half = torch.as_tensor(output).dtype == torch.float16
    tolerance = (HALF_TOLERANCE if is_half else TOLERANCE) * wanted.is_floating_point()
    floor = tolerance * float(wanted.double().square().mean().sqrt())
    torch.testing.assert_close(
        torch.as_tensor(output),
        wanted,
        rtol=tolerance,
        atol=floor,
        check_dtype=False,
        msg=lambda text: f"The output of {side} is wrong. {text}",
    )


def speed_over(times: Times, peers: Sequence[str]) -> float | None:
    """HARL's speed over that of the fastest of these peers. None if none of them was timed."""
    ratios = (paired(times[peer], times["HARL"]) for peer in peers if peer in times)
    return min(ratios, default=None)


def ratio_cell(ratio: float | None) -> str:
    return "" if ratio is None else f"{ratio:.2f}"


def time_cell(times: Times, side: str) -> str:
    return f"{statistics.median(times[side]) * 1e3:.3g} ms" if side in times else ""


def mean_cell(ratios: Sequence[float | None]) -> str:
    """The geometric mean and the least, with a count that shows how many are left out."""
    known = [each for each in ratios if each is not None]
    if not known:
        return ""
    mean = statistics.geometric_mean(known)
    return f"{mean:.2f} (least {min(known):.2f}, {len(known)} of {len(ratios)})"


def report_failures(results: Mapping[str, Any]) -> None:
    """List the heats and the peers that have no timing. Exit with 1 if HARL lacks one."""
    for name, result in results.items():
        for side, reason in result.get("absent", {}).items():
            click.echo(f"{name}, without {side}: {reason}")
    failed = {name: result["failure"] for name, result in results.items() if "failure" in result}
    for name, reason in failed.items():
        click.echo(f"{name}: {reason}")
    if failed:
        raise click.ClickException(f"The means leave out {', '.join(failed)}.")
