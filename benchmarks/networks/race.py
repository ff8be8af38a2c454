"""The named networks after ten minutes each: `python -m benchmarks.networks.race`."""

from __future__ import annotations

import json
import multiprocessing
import statistics
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import click

from benchmarks.harl_run import watched
from benchmarks.peers import ROOT, machine_name
from benchmarks.race import this_cpu
from benchmarks.resuming import race_folder
from benchmarks.turns import in_turn, paired, table
from harl.workloads import models

ROUNDS = 15
WARM_UP_S = 0.4


@click.command()
@click.argument("names", nargs=-1)
@click.option("--seconds", default=600, show_default=True, help="For each tuner and network.")
@click.option("--folder", type=Path, help="Where results are kept. Name it again to continue.")
@click.option("--peer/--no-peer", default=True, help="Whether to race MetaSchedule too.")
def main(names: tuple[str, ...], seconds: int, folder: Path | None, peer: bool) -> None:
    """MetaSchedule runs once for a CPU, and is stored. Every side is checked, and timed in turn."""
    target, folder = this_cpu(), race_folder(folder)
    rows = []
    for name in names or models.MODELS:
        runs = [_harl(name, seconds, folder)]
        runs += [_metaschedule(name, seconds, folder, target)] if peer else []
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            times = pool.submit(_judge, name, folder, target["num-cores"]).result()
        ours = times.pop("HARL")
        rows.append(
            [
                f"`{name}`",
                f"{statistics.median(ours) * 1e3:.3g} ms",
                *(f"{paired(theirs, ours):.2f}" for theirs in times.values()),
                "; ".join(f"{run['wall_s']:.0f} s ({run['trials']})" for run in runs),
                f"{runs[0]['peak_bytes'] / 1e9:.1f} GB",
            ]
        )
        click.echo(" ".join(rows[-1]), err=True)
    header = ["", "HARL", *(f"Over {side}" for side in times), "Wall time (trials)", "Memory"]
    click.echo(f"{machine_name(target)}\n\n{table(header, rows)}")


def _metaschedule(name: str, seconds: int, folder: Path, target: dict[str, Any]) -> dict[str, Any]:
    stored = ROOT / "benchmarks" / "peer_runs" / f"{machine_name(target)}-{name}-{seconds}s.json"
    if not (library := folder / f"{name}-peer.so").exists():
        arguments = [name, json.dumps(target), str(seconds), str(stored), str(library)]
        command = [sys.executable, "-m", "benchmarks.networks.metaschedule", *arguments]
        subprocess.run(command, cwd=ROOT, stdout=subprocess.DEVNULL, check=True)
    run: dict[str, Any] = json.loads(stored.read_text())
    return run


def _harl(name: str, seconds: int, folder: Path) -> dict[str, Any]:
    """The export is a second run, so that the first's wall time ends at a usable network."""
    path, tune = folder / f"{name}.json", ["tune", name, "--work-dir", str(folder / name)]
    if not path.exists():
        if (folder / name).exists():
            raise click.ClickException(f"HARL must start from nothing. Delete {folder / name}.")
        wall_s, peak_bytes, printed = watched(
            [*tune, "--time", str(seconds), "--seed", "1", "--json"]
        )
        path.write_text(
            json.dumps({**json.loads(printed), "wall_s": wall_s, "peak_bytes": peak_bytes})
        )
    if not (library := folder / f"{name}.so").exists():
        watched([*tune, "--max-trials", "0", "--export", str(library)])
    run: dict[str, Any] = json.loads(path.read_text())
    return run


def _judge(name: str, folder: Path, threads: int) -> dict[str, list[float]]:
    import onnxruntime
    import torch
    import tvm

    import harl
    from benchmarks.networks.exports import write_onnx
    from harl.runtime import arrays

    torch.set_num_threads(threads)
    torch.set_grad_enabled(False)
    model, inputs = models.parse(name).build()
    model.config.return_dict = False  # type: ignore[union-attr]
    if not (path := folder / f"{name}.onnx").exists():
        write_onnx(model, inputs, path)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    feed = {each.name: x.numpy() for each, x in zip(session.get_inputs(), inputs, strict=True)}
    ours = harl.load(folder / f"{name}.so")
    calls: dict[str, Callable[[], Any]] = {
        "HARL": lambda: ours(*inputs),
        "PyTorch eager": lambda: model(*inputs),
        "ONNX Runtime": lambda: session.run(None, feed),
    }
    if (library := folder / f"{name}-peer.so").exists():
        peer = tvm.relax.VirtualMachine(tvm.runtime.load_module(str(library)), tvm.cpu())["main"]
        tensors = [tvm.runtime.tensor(each.numpy()) for each in inputs]
        calls["MetaSchedule"] = lambda: peer(*tensors)
    expected = list(arrays.flattened(model(*inputs)))
    for side, call in calls.items():
        for actual, wanted in zip(arrays.flattened(call()), expected, strict=True):
            error = (arrays.to_torch(actual) - wanted).abs().max() / wanted.std()
            assert error < 1e-3, f"{side} is off by {error} standard deviations"
    return in_turn(calls, ROUNDS, WARM_UP_S)


if __name__ == "__main__":
    main()
