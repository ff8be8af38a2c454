"""One problem: tuned, checked against eager PyTorch, and timed in turn with the engines."""

import json
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import click
import psutil
import torch
from torch._inductor import config as inductor

import harl
from benchmarks.engines import onnx_runtime
from benchmarks.heats import check, limits
from benchmarks.kernelbench.problems import load
from benchmarks.networks.exports import write_onnx
from benchmarks.race import this_cpu
from benchmarks.turns import ROUNDS, in_turn
from harl.core.errors import brief

Call = Callable[[], Any]


def _eager(model: torch.nn.Module, inputs: tuple[Any, ...]) -> Call:
    return partial(model, *inputs)


def _inductor(model: torch.nn.Module, inputs: tuple[Any, ...]) -> Call:
    inductor.freezing = True
    return partial(torch.compile(model, mode="max-autotune", dynamic=False), *inputs)


def _onnx_runtime(model: torch.nn.Module, inputs: tuple[Any, ...]) -> Call:
    with tempfile.TemporaryDirectory() as folder:
        write_onnx(model, inputs, path := Path(folder, "model.onnx"))
        engine = onnx_runtime(path, torch.get_num_threads())
    feed = [each.numpy() for each in inputs]
    return lambda: engine(feed)[0]


ENGINES = {"Eager": _eager, "Inductor": _inductor, "ONNX Runtime": _onnx_runtime}


@click.command()
@click.argument("problem", type=Path)
@click.argument("seconds", type=float)
@click.argument("output", type=Path)
def main(problem: Path, seconds: float, output: Path) -> None:
    """Race on the PROBLEM's file, and write each side's timings to OUTPUT."""
    torch.set_num_threads(this_cpu()["num-cores"])
    torch.set_grad_enabled(False)
    model, inputs = load(problem)
    with tempfile.TemporaryDirectory() as folder:
        try:
            network = harl.tune_network(model, inputs, work_dir=folder, **limits(seconds))
        except harl.HarlError as error:
            output.write_text(json.dumps({"failure": f"Refused: {str(error).partition('. ')[0]}"}))
            return
    ready_s = time.time() - psutil.Process().create_time()
    calls: dict[str, Call] = {"HARL": partial(network, *inputs)}
    expected, absent = model(*inputs), {}
    check("HARL", calls["HARL"](), expected)
    for side, prepare in ENGINES.items():
        try:
            check(side, (call := prepare(model, inputs))(), expected)
            calls[side] = call
        except Exception as error:  # The engines' errors have no common base.
            absent[side] = brief(error)
    kernels = [f"{each.name} {each.share:.0%}" for each in network.profile()]
    search = {"ready_s": ready_s, "trials": len(network.trials), "kernels": kernels}
    output.write_text(json.dumps({"seconds": in_turn(calls, ROUNDS), "absent": absent, **search}))


if __name__ == "__main__":
    main()
