"""A network beside a busy process on one of its cores: `python -m benchmarks.contention`."""

import os
import signal
import subprocess
import sys
from functools import partial

import click
import torch

import harl
from benchmarks.architectures.suite import MODELS, case_of
from benchmarks.turns import paired, table, warmed_turn_s
from harl.core.hardware import allowed_cpus

_CALLS = 20
"""In one timing, so that it spans many of the system's time slices."""


@click.command()
@click.argument("names", nargs=-1, type=click.Choice(list(MODELS)))
@click.option("--rounds", default=9, show_default=True)
def main(names: tuple[str, ...], rounds: int) -> None:
    """The system gives that process half of the core. It sits on the first, then on the last."""
    torch.set_grad_enabled(False)
    rows, cpus = [], sorted(allowed_cpus())
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
        try:
            for name in names or ("roberta", "resnet", "efficientnet", "lstm"):
                busy.send_signal(signal.SIGSTOP)
                model, inputs = case_of(name)
                net = harl.tune_network(model, inputs, max_trials=0, verbose=False)
                call = partial(net, *inputs)
                rows.append(
                    [name, *(f"{_share(call, busy, cpus[n], rounds):.2f}" for n in (0, -1))]
                )
        finally:
            busy.kill()
    click.echo(table(["Share of the quiet speed", "On the first core", "On the last"], rows))


def _share(call: partial[object], busy: subprocess.Popen[bytes], cpu: int, rounds: int) -> float:
    os.sched_setaffinity(busy.pid, {cpu})
    times = {signal.SIGCONT: list[float](), signal.SIGSTOP: list[float]()}
    for state in [*times] * rounds:
        busy.send_signal(state)
        times[state].append(warmed_turn_s(lambda: [call() for _ in range(_CALLS)], 0))
    return paired(times[signal.SIGSTOP], times[signal.SIGCONT])


if __name__ == "__main__":
    main()
