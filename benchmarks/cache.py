"""A second model, from the first one's winners alone: `python -m benchmarks.cache`."""

import os
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

import click
import torch

import harl
from benchmarks.architectures.suite import SUITE, case_of
from benchmarks.turns import in_turn, paired, table
from harl.store.cache import VARIABLE, Cache


@click.command()
@click.argument("name", default="resnet", type=click.Choice(list(SUITE)))
@click.option("--seconds", default=60, show_default=True, help="For the first model.")
def main(name: str, seconds: int) -> None:
    torch.set_grad_enabled(False)
    (model, inputs), networks, ready_s = case_of(name), dict[str, Any](), {}
    with tempfile.TemporaryDirectory() as folder:
        for side in ("Tuned", "From the cache", "From an imported cache", "With no cache"):
            if "imported" in side:
                Cache().export_to(shared := Path(folder, "team.jsonl"))
                os.environ[VARIABLE] = str(Path(folder, "theirs"))
                Cache().import_from(shared)
            else:
                os.environ[VARIABLE] = "off" if "no cache" in side else str(Path(folder, "mine"))
            tune = partial(harl.tune_network, model, inputs, work_dir=Path(folder, side))
            began = time.monotonic()
            networks[side] = tune(max_trials=0) if networks else tune(time_limit_s=seconds)
            ready_s[side] = time.monotonic() - began
            for weight in model.parameters():
                weight.mul_(0.99)
    times = in_turn({side: partial(net, *inputs) for side, net in networks.items()}, 15)
    rows = [
        [side, f"{ready_s[side]:.0f} s", f"{paired(times['Tuned'], each):.2f}"]
        for side, each in times.items()
    ]
    click.echo(table(["", "Ready in", "Of the tuned speed"], rows))


if __name__ == "__main__":
    main()
