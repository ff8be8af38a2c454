"""`torch.compile` with live and with frozen weights: `python -m benchmarks.networks.freezing`."""

import statistics
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import click
import torch
import transformers
from torch._inductor import config as inductor

from benchmarks.race import this_cpu
from benchmarks.resuming import race_folder
from benchmarks.turns import in_turn, table
from harl.torch_backend import backend


def _encoder() -> tuple[Any, torch.Tensor]:
    config = transformers.BertConfig(num_hidden_layers=2)
    return transformers.BertModel(config), torch.randint(config.vocab_size, (1, 128))


def _resnet() -> tuple[Any, torch.Tensor]:
    sizes: Any = {"depths": [1, 1, 1, 1], "hidden_sizes": [64, 128, 256, 512]}
    config = transformers.ResNetConfig(layer_type="basic", **sizes)
    return transformers.ResNetModel(config), torch.randn(1, 3, 224, 224)


MODELS = {"bert-2": _encoder, "resnet-10": _resnet}
"""Two layers of BERT-base at 128 tokens, and ResNet-18 with one block in each stage."""


@click.command()
@click.option("--only", type=click.Choice(list(MODELS)), multiple=True, help="Else all models.")
@click.option("--seconds", default=30, show_default=True, help="For each tuning. 0 is no trial.")
@click.option("--rounds", default=7, show_default=True)
@click.option("--folder", type=Path, help="Where results are kept. Name it again to continue.")
def main(only: tuple[str, ...], seconds: int, rounds: int, folder: Path | None) -> None:
    torch.set_num_threads(this_cpu()["num-cores"])
    torch.set_grad_enabled(False)
    limit = {"time_limit_s": seconds} if seconds else {"max_trials": 0}
    options = {"work_dir": str(race_folder(folder)), "cache": False, **limit}
    rows = []
    for name in only or MODELS:
        times = in_turn(_sides(name, options), rounds)
        rows.append([name, *(f"{statistics.median(each) * 1e3:.3g} ms" for each in times.values())])
        click.echo(" ".join(rows[-1]), err=True)
    click.echo(table(["", *times], rows))


def _sides(name: str, options: dict[str, Any]) -> dict[str, Callable[[], object]]:
    """Each is compiled, and checked against eager."""
    torch.compiler.reset()
    torch.manual_seed(0)
    model, x = MODELS[name]()
    expected = model.eval()(x)[0]
    ways: dict[str, dict[str, Any]] = {
        "HARL, live": {"backend": backend, "options": options},
        "HARL, frozen": {"backend": backend, "options": {**options, "freeze": True}},
        "Inductor": {},
        "Inductor, frozen": {"options": {"freezing": True}},
    }
    calls: dict[str, Callable[[], object]] = {"Eager": partial(model, x)}
    for side, way in ways.items():
        calls[side] = call = partial(torch.compile(model, **way), x)
        # Dynamo reads this setting too, before it applies the backend's options.
        with inductor.patch(freezing=side == "Inductor, frozen"):
            error = (call()[0] - expected).abs().max() / expected.std()
        assert error < 5e-3, f"{side} is off by {error} standard deviations"
    return calls


if __name__ == "__main__":
    main()
