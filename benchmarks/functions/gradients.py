"""`harl.jit`'s gradients beside eager's, in float64: `python -m benchmarks.functions.gradients`."""

import random
import tempfile
import warnings
from collections import Counter
from typing import Any

import click
import torch
from torch.utils import _pytree as pytree

import harl
from benchmarks.operators.opinfo import database, tensors_in

RIGHT, TOLERANCE = "right", 1e-8


@click.command()
@click.argument("names", nargs=-1)
@click.option("--count", default=60, show_default=True, help="Of the operators, if none is named.")
@click.option("--seed", default=0, show_default=True)
def main(names: tuple[str, ...], count: int, seed: int) -> None:
    """NAMES are those of PyTorch's `OpInfo`. Each gets one of its samples."""
    verdicts = Counter[str]()
    for name in names or drawn(count, seed):
        with tempfile.TemporaryDirectory() as folder:
            found = verdict(name, seed, folder)
        verdicts[found.partition(":")[0]] += 1
        click.echo(f"{name}: {found}", err=True)
    click.echo(", ".join(f"{number} {kind}" for kind, number in verdicts.most_common()))
    if verdicts["wrong"]:
        raise click.ClickException("A gradient is wrong.")


def drawn(count: int, seed: int) -> list[str]:
    every = database().items()
    names = [x for x, info in every if torch.float64 in info.supported_backward_dtypes("cpu")]
    return random.Random(seed).sample([x for x in names if database()[x].supports_autograd], count)


def verdict(name: str, seed: int, folder: str) -> str:
    info = database()[name]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.manual_seed(seed)
        samples = list(info.sample_inputs("cpu", torch.float64, requires_grad=True))
        arguments = [((x.input, *x.args), x.kwargs) for x in samples]
        large = [x for x in arguments if any(t.numel() > 1 for t in tensors_in(x))]
        given = random.Random(f"{name} {seed}").choice(large or arguments)
        if not (expected := _with_gradients(info.op, given)):
            return "no gradient"
        compiled = harl.jit(info.op, max_trials=0, work_dir=folder, verbose=False)
        try:
            torch.testing.assert_close(
                _with_gradients(compiled, given),
                expected,
                rtol=TOLERANCE,
                atol=TOLERANCE,
                equal_nan=True,
            )
        except harl.HarlError as error:
            return f"refused: {' '.join(str(error).split())[:200]}"
        except AssertionError as error:
            return f"wrong: {' '.join(str(error).split())}"
    return RIGHT


def _with_gradients(function: Any, given: Any) -> list[Any]:
    """Its outputs that need a gradient, and then the inputs' gradients."""
    args, kwargs = given = pytree.tree_map_only(
        torch.Tensor, lambda x: x.detach().requires_grad_(x.requires_grad), given
    )
    if not (outputs := [x for x in tensors_in(function(*args, **kwargs)) if x.requires_grad]):
        return []
    draws = torch.Generator().manual_seed(0)
    weights = [torch.randn(x.shape, dtype=x.dtype, generator=draws) for x in outputs]
    trained = [each for each in tensors_in(given) if each.requires_grad]
    return [*outputs, *torch.autograd.grad(outputs, trained, weights, materialize_grads=True)]


if __name__ == "__main__":
    main()
