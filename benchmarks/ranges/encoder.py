"""all-MiniLM-L6-v2 for any batch and length: `python -m benchmarks.ranges.encoder`."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import click
import numpy as np
import torch
import transformers
from huggingface_hub import hf_hub_download

import harl
from benchmarks.engines import engines_for
from benchmarks.networks.hub import MINI
from benchmarks.race import this_cpu
from benchmarks.ranges.sizes import drawn, over_fastest, summed_up, timed
from benchmarks.resuming import race_folder
from benchmarks.turns import table

RANGES = {"batch_size": (1, 8), "sequence_length": (1, 256)}
INPUTS = ("input_ids", "attention_mask", "token_type_ids")
FORMS = ("PyTorch", "ONNX")


@click.command()
@click.option("--seconds", default=600, show_default=True, help="For each form. 0 is no trial.")
@click.option("--rounds", default=9, show_default=True)
@click.option("--seed", default=1, show_default=True, help="Of the sizes.")
@click.option("--folder", type=Path, help="Where results are kept. Name it again to continue.")
def main(seconds: int, rounds: int, seed: int, folder: Path | None) -> None:
    threads, folder = this_cpu()["num-cores"], race_folder(folder)
    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    for form in FORMS:
        if not (folder / f"{form}.so").exists():
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                pool.submit(_tune, form, path, seconds, folder).result()
    networks = {form: harl.load(folder / f"{form}.so") for form in FORMS}
    engines, random, heats = engines_for(path, threads), np.random.default_rng(seed), []
    for sizes in (points := drawn(RANGES, seed)):
        tokens = random.integers(1000, 30000, list(sizes.values()))
        feed = dict(zip(INPUTS, (tokens, np.ones_like(tokens), 0 * tokens), strict=True))
        heats.append({form: partial(net, **feed) for form, net in networks.items()})
        heats[-1] |= {
            name: partial(engine, list(feed.values())) for name, engine in engines.items()
        }
        (expected,) = engines["ONNX Runtime"](list(feed.values()))
        for call in heats[-1].values():
            first = result[0] if isinstance(result := call(), list | tuple) else result
            np.testing.assert_allclose(first, expected, atol=1e-4)
    times = timed(heats, rounds)
    ratios = {form: [over_fastest(each, form, list(engines)) for each in times] for form in FORMS}
    for sizes, *each in zip(points, *ratios.values(), strict=True):
        click.echo(f"{list(sizes.values())} {np.round(each, 2)}", err=True)
    rows = [
        [form, summed_up(each), f"{(folder / f'{form}.so').stat().st_size / 1e6:.1f} MB"]
        for form, each in ratios.items()
    ]
    click.echo(table(["From", "Over the faster of ONNX Runtime and OpenVINO", "Export"], rows))


def _tune(form: str, path: str, seconds: int, folder: Path) -> None:
    tune = partial(harl.tune_network, work_dir=folder / form, seed=1)
    tune = partial(tune, time_limit_s=seconds) if seconds else partial(tune, max_trials=0)
    if form == "ONNX":
        network = tune(path, ranges=RANGES)
    else:
        example = transformers.AutoTokenizer.from_pretrained(MINI)(["A cat."], return_tensors="pt")
        axes = {a: torch.export.Dim(n, max=ends[1]) for a, (n, ends) in enumerate(RANGES.items())}
        model = transformers.AutoModel.from_pretrained(MINI).eval()
        network = tune(model, dict(example), dynamic_shapes=dict.fromkeys(example, axes))
    network.export(folder / f"{form}.so")


if __name__ == "__main__":
    main()
