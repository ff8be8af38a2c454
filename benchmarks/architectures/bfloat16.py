"""`bfloat16` beside PyTorch with oneDNN: `python -m benchmarks.architectures.bfloat16`."""

import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
import torch
import tvm

import harl
from benchmarks.architectures.suite import case_of
from benchmarks.race import this_cpu
from benchmarks.resuming import race_folder
from benchmarks.turns import in_turn, paired, table

Calls = dict[str, Callable[[], Any]]
GEMMS = "1024x1024x1024", "128x3072x768"


def _gemm(sizes: str, options: dict[str, Any]) -> tuple[Calls, torch.Tensor]:
    """Both operands are given at each call."""
    m, n, k = map(int, sizes.split("x"))
    a, b, out = (torch.randn(shape).bfloat16() for shape in ((m, k), (k, n), (m, n)))
    kernel = harl.tune(f"gemm:{sizes},dtype=bfloat16", **options).build().main
    tensors, turned = list(map(tvm.runtime.from_dlpack, (a, b, out))), b.T.contiguous()
    calls: Calls = {
        "HARL": lambda: kernel(*tensors) or out,
        "mm": lambda: torch.mm(a, b),
        "linear": lambda: torch.nn.functional.linear(a, turned),
    }
    return calls, a.float() @ b.float()


def _network(name: str, options: dict[str, Any]) -> tuple[Calls, torch.Tensor]:
    """Inductor's freezing packs the weights for oneDNN once."""
    model, inputs = case_of(name)
    expected = model.bfloat16().float()(*inputs)
    inputs = [x.bfloat16() if x.is_floating_point() else x for x in inputs]
    net = harl.tune_network(model.bfloat16(), inputs, **options)
    torch._inductor.config.freezing = True
    compiled = torch.compile(model)
    calls: Calls = {
        "HARL": lambda: net(*inputs),
        "eager": lambda: model(*inputs),
        "Inductor": lambda: compiled(*inputs),
    }
    return calls, expected


@click.command()
@click.argument("names", nargs=-1)
@click.option("--seconds", default=60, show_default=True, help="For each. 0 is no trial.")
@click.option("--folder", type=Path, help="Where trials are kept.")
def main(names: tuple[str, ...], seconds: int, folder: Path | None) -> None:
    """Each name is a GEMM's sizes, or an architecture of the suite."""
    torch.set_num_threads(this_cpu()["num-cores"])
    torch.set_grad_enabled(False)
    folder, rows = race_folder(folder), []
    for name in names or (*GEMMS, "roberta"):
        options: dict[str, Any] = {"time_limit_s": seconds} if seconds else {"max_trials": 0}
        options |= {"work_dir": folder / f"{name}-{seconds}", "seed": 1}
        calls, expected = (_gemm if name[0].isdigit() else _network)(name, options)
        ours, *theirs = (
            float((x().float() - expected).std() / expected.std()) for x in calls.values()
        )
        assert ours < 1.5 * max(theirs), f"HARL's error is {ours}, and PyTorch's {max(theirs)}"
        own, *others = in_turn(calls, 9).values()
        lead = min(paired(each, own) for each in others)
        rows.append([name, f"{statistics.median(own) * 1e3:.3g} ms", f"{lead:.2f}"])
    click.echo(table(["", "HARL", "Over PyTorch's fastest"], rows))


if __name__ == "__main__":
    main()
