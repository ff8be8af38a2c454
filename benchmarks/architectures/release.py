"""No trial, beside a release: `python -m benchmarks.architectures.release COMMIT`."""

import statistics
import subprocess
import sys
from functools import partial
from pathlib import Path

import click
import numpy as np

import harl
from benchmarks.architectures.suite import SUITE, case_of
from benchmarks.release import ROOT, installed
from benchmarks.turns import in_turn, paired, table

_TUNE = """
import runpy, sys, tempfile, time, torch, harl

suite, name, path = sys.argv[1:]
torch.set_grad_enabled(False)
(model, inputs), began = runpy.run_path(suite)["case_of"](name), time.monotonic()
with tempfile.TemporaryDirectory() as folder:
    network = harl.tune_network(model, inputs, max_trials=0, seed=1, work_dir=folder)
    print(time.monotonic() - began)
    network.export(path)
"""


@click.command()
@click.argument("commit")
@click.argument("names", nargs=-1, type=click.Choice(list(SUITE)))
@click.option("--rounds", default=15, show_default=True)
def main(commit: str, names: tuple[str, ...], rounds: int) -> None:
    """Each side exports the network in a new process. The two files are then timed in turn."""
    rows, leads = [], []
    with installed(commit) as release:
        for name in names or SUITE:
            paths = {"now": release / "now.so", "then": release / "then.so"}
            ready_s = list(map(partial(_exported, name), paths.values(), (ROOT, release)))
            model, inputs = case_of(name)
            calls = {side: partial(harl.load(path), *inputs) for side, path in paths.items()}
            for call in calls.values():
                wanted = model(*inputs).numpy()
                np.testing.assert_allclose(call().numpy(), wanted, 0, 5e-3 * wanted.std())
            now, then = in_turn(calls, rounds).values()
            leads.append(paired(then, now))
            rows.append([name, f"{leads[-1]:.2f}", *(f"{each:.1f} s" for each in ready_s)])
            click.echo(" ".join(rows[-1]), err=True)
    click.echo(table(["", f"Over {commit}", "Ready in", f"{commit} is ready in"], rows))
    click.echo(f"Geometric mean: {statistics.geometric_mean(leads):.2f}, least {min(leads):.2f}")


def _exported(name: str, path: Path, package: Path) -> float:
    """Gives the seconds until the network was ready."""
    suite = Path(__file__).with_name("suite.py")
    command = [sys.executable, "-c", _TUNE, str(suite), name, str(path)]
    printed = subprocess.run(command, cwd=package, check=True, capture_output=True).stdout
    return float(printed.split()[-1])


if __name__ == "__main__":
    main()
