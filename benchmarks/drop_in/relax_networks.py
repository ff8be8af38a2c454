"""`relax_pipeline` beside `tune_network`: `python -m benchmarks.drop_in.relax_networks`."""

import statistics
import tempfile
from collections.abc import Callable
from functools import partial
from typing import Any

import click
import torch
import transformers
import tvm
from tvm import relax
from tvm.relax.frontend.torch import from_exported_program

import harl
from benchmarks.heats import check
from benchmarks.peers import machine_name
from benchmarks.race import this_cpu
from benchmarks.turns import ROUNDS, in_turn, paired, table


class _First(torch.nn.Module):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: torch.Tensor) -> Any:
        return self.model(x)[0]


def _resnet18() -> tuple[torch.nn.Module, torch.Tensor]:
    widths = [64, 128, 256, 512]
    config = transformers.ResNetConfig(depths=[2] * 4, layer_type="basic", hidden_sizes=widths)
    return transformers.ResNetForImageClassification(config), torch.randn(1, 3, 224, 224)


def _bert() -> tuple[torch.nn.Module, torch.Tensor]:
    config = transformers.BertConfig(num_hidden_layers=2)
    return transformers.BertModel(config), torch.randint(30_000, (1, 128))


NETWORKS = {"resnet18": _resnet18, "bert2": _bert}


@click.command()
@click.argument("names", nargs=-1, type=click.Choice(list(NETWORKS)))
@click.option("--seconds", default=60.0, show_default=True, help="For each side. 0 is no trial.")
def main(names: tuple[str, ...], seconds: float) -> None:
    """The pass gets TVM's own import of the model, and `tune_network` the PyTorch module."""
    torch.set_grad_enabled(False)
    rows = []
    for name in names or NETWORKS:
        torch.manual_seed(0)
        model, x = NETWORKS[name]()
        calls = _calls(model := _First(model).eval(), x, seconds)
        for side, call in calls.items():
            check(side, call().numpy(), model(x))
        ours, *others = in_turn(calls, ROUNDS).values()
        ratios = [f"{paired(ours, each):.2f}" for each in others]
        rows.append([name, f"{1e3 * statistics.median(ours):.1f} ms", *ratios])
        click.echo(" ".join(rows[-1]), err=True)
    header = ["", "`tune_network`", "The pass, over it", "With the weights as inputs"]
    click.echo(f"{machine_name(this_cpu())}\n\n{table(header, rows)}")


def _calls(model: torch.nn.Module, x: torch.Tensor, seconds: float) -> dict[str, Callable[[], Any]]:
    target, given = tvm.target.Target(this_cpu()), tvm.runtime.tensor(x.numpy())
    mod = from_exported_program(torch.export.export(model, (x,)), keep_params_as_input=True)
    mod, params = relax.frontend.detach_params(mod)

    def options(folder: str) -> dict[str, Any]:
        if not seconds:
            return {"max_trials": 0, "verbose": False}
        return {"time_limit_s": seconds, "work_dir": folder, "seed": 1, "verbose": False}

    def through_the_pass(*, packed: bool) -> Callable[[], Any]:
        with tempfile.TemporaryDirectory() as folder:
            tuning = harl.relax_pipeline(
                target, params=params if packed else None, **options(folder)
            )
            main = relax.VirtualMachine(tvm.compile(tuning(mod), target), tvm.cpu())["main"]
        weights = [] if packed else params["main"]
        return lambda: main(given, *weights)[0]

    with tempfile.TemporaryDirectory() as folder:
        network = harl.tune_network(model, x, **options(folder))
    return {
        "tune_network": partial(network, x),
        "packed": through_the_pass(packed=True),
        "inputs": through_the_pass(packed=False),
    }


if __name__ == "__main__":
    main()
