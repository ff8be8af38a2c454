"""`HarlPolicy` beside `SketchPolicy`, under an old TVM: `python -m benchmarks.ansor_race`."""

from __future__ import annotations

import json
import multiprocessing
import os
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import click
import numpy as np
import torch
import tvm

from benchmarks.peers import PeerRun, fresh_run, machine_name, peer_run
from benchmarks.resuming import race_folder, result_path
from benchmarks.suites import EARLY_TRIALS, REGULAR, TRIALS
from benchmarks.turns import PAUSE_S, ROUNDS, gflops, paired, table
from harl.runtime.threads import claim_threads
from harl.search_policies.ansor.steps import state_of
from harl.search_policies.ansor.tasks import ansor_tasks
from harl.workloads.names import parse

WORKLOADS = REGULAR[:-1]
"""On the 7x7 convolution, `SketchPolicy` fails a bounds check in C++, with seeds 1 to 3."""


@click.command()
@click.argument("workloads", nargs=-1)
@click.option("--folder", type=Path, help="Where results are kept. Name it again to continue.")
def main(workloads: tuple[str, ...], folder: Path | None) -> None:
    """Give each policy 256 trials, and compare their best after 64 and after 256.

    Leave the machine to it. On a new CPU, the peer's runs come first, and take about an hour.
    """
    target, folder = this_cpu(), race_folder(folder)
    figures = {name: _heat(name, target, folder) for name in workloads or WORKLOADS}
    rows = [
        [f"`{workload}`", f"{theirs_s:.0f} s", f"{ours_s:.0f} s", *(f"{x:.2f}" for x in ratios)]
        for workload, (theirs_s, ours_s, *ratios) in figures.items()
    ]
    means = [statistics.geometric_mean(column) for column in zip(*figures.values(), strict=True)]
    rows.append(["Geometric mean", "", "", *(f"**{mean:.2f}**" for mean in means[2:])])
    few, many = EARLY_TRIALS, TRIALS
    header = ["", f"`SketchPolicy`, {many} trials", f"`HarlPolicy`, {few} trials", "Times sooner"]
    header += [f"Speed, {a} trials over {b}" for a, b in ((few, many), (few, few), (many, many))]
    click.echo(f"{machine_name(target)}\n\n{table(header, rows)}")


def this_cpu() -> dict[str, Any]:
    os.environ.setdefault("TOPHUB_LOCATION", "NONE")
    cpu = tvm.target.codegen.llvm_get_system_cpu()
    return {"kind": "llvm", "mcpu": cpu, "num-cores": claim_threads(None)}


def _heat(workload: str, target: dict[str, Any], folder: Path) -> list[float]:
    theirs, path = peer_run(workload, target, "ansor"), result_path(folder, workload, "ansor")
    if not path.exists():
        path.write_text(json.dumps(asdict(fresh_run(workload, target, "harl"))))
    ours = PeerRun(**json.loads(path.read_text()))
    early = ours.after(EARLY_TRIALS)
    winners = [early.trace, ours.trace, theirs.after(EARLY_TRIALS).trace, theirs.trace]
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        our_early, our_last, their_early, their_last, _ = pool.submit(
            speeds, workload, target, winners
        ).result()
    ratios = (
        paired(our_early, their_last),
        paired(our_early, their_early),
        paired(our_last, their_last),
    )
    click.echo(f"{workload}: {ratios[0]:.2f} of SketchPolicy's speed", err=True)
    return [theirs.wall_s, early.wall_s, theirs.wall_s / early.wall_s, *ratios]


def speeds(workload: str, target: dict[str, Any], winners: list[Any]) -> list[list[float]]:
    """Check each winner against torch, then time them in turn. The last is torch's own."""
    (task,), _ = ansor_tasks(workload, f"llvm -mcpu={target['mcpu']}")
    rng, named = np.random.default_rng(0), parse(workload)
    a, b = (rng.standard_normal([int(e) for e in t.shape], np.float32) for t in named.tensors()[:2])
    x, y = torch.from_numpy(a), torch.from_numpy(b)
    if named.family == "conv2d":
        window = named.options["stride"], named.options["padding"]
        y = y.permute(3, 2, 0, 1).contiguous(memory_format=torch.channels_last)
        library = partial(torch.conv2d, x.permute(0, 3, 1, 2), y, None, *window)
        expected = library().permute(0, 2, 3, 1).contiguous()
    else:
        expected = (library := partial(torch.matmul, x, y))()
    arrays = [tvm.nd.array(each) for each in (a, b, expected.numpy())]

    def kernel(steps: Any) -> Callable[[], object]:
        built = tvm.build(
            *task.compute_dag.apply_steps_from_state(state_of(task, steps)), task.target
        )
        arrays[2].copyfrom(np.full(expected.shape, np.nan, np.float32))
        built(*arrays)
        np.testing.assert_allclose(arrays[2].numpy(), expected, 1e-4, 1e-4 * float(expected.std()))
        return lambda: built(*arrays)

    kernels = list(enumerate(map(kernel, winners)))
    found: list[list[float]] = [[] for _ in range(len(kernels) + 1)]
    for number in range(ROUNDS):
        for index, call in kernels[:: -1 if number % 2 else 1]:
            found[index].append(gflops(call, task.compute_dag.flop_ct))
        time.sleep(PAUSE_S)
        found[-1].append(gflops(library, task.compute_dag.flop_ct))
        time.sleep(PAUSE_S)
    return found


if __name__ == "__main__":
    main()
