"""BERT's attention on 2,048 tokens: `python -m benchmarks.architectures.attention`."""

import statistics
import tempfile

import click
import torch
from torch.nn import functional

import harl
from benchmarks.race import this_cpu
from benchmarks.turns import in_turn, paired

HEADS, WIDTH = 12, 64


class _Attention(torch.nn.Module):
    def forward(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: torch.Tensor
    ) -> torch.Tensor:
        q, k, v = (each.view(1, -1, HEADS, WIDTH).transpose(1, 2) for each in (q, k, v))
        result = functional.scaled_dot_product_attention(q, k, v, mask[:, None, None])
        return result.transpose(1, 2).flatten(2)


@click.command()
@click.option("--length", default=2048, show_default=True)
def main(length: int) -> None:
    """With no trial. One key in the last thirty is padding."""
    torch.set_num_threads(this_cpu()["num-cores"])
    inputs = [torch.randn(1, length, HEADS * WIDTH) for _ in range(3)]
    model, inputs = _Attention().eval(), [*inputs, torch.arange(length)[None] != length - 30]
    with tempfile.TemporaryDirectory() as folder:
        net = harl.tune_network(model, inputs, max_trials=0, work_dir=folder)
    ours, theirs = in_turn(
        {"HARL": lambda: net(*inputs), "PyTorch": lambda: model(*inputs)}, 9
    ).values()
    click.echo(
        f"{statistics.median(ours) * 1e3:.3g} ms, {paired(theirs, ours):.2f} of PyTorch's speed"
    )


if __name__ == "__main__":
    main()
