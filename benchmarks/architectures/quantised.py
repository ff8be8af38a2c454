"""int8 files beside ONNX Runtime: `python -m benchmarks.architectures.quantised`."""

import statistics
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import click
import numpy as np
import onnxruntime
import torch
import transformers
from huggingface_hub import hf_hub_download
from onnxruntime import quantization

import harl
from benchmarks.architectures.suite import SUITE, TOKENS, VOCABULARY, case_of
from benchmarks.networks.exports import write_onnx
from benchmarks.networks.hub import MINI
from benchmarks.race import this_cpu
from benchmarks.ranges.decoder import TEXT
from benchmarks.resuming import race_folder
from benchmarks.turns import in_turn, paired, table
from harl.workloads import models

Case = tuple[str, str, dict[str, Any]]
"""The file of floats, the quantised one, and inputs."""


def _minilm(_: Path) -> Case:
    names = "model.onnx", "model_quantized.onnx"
    floats, quantised = (hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{n}") for n in names)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MINI)
    return (
        floats,
        quantised,
        dict(tokenizer([TEXT * 2], truncation=True, max_length=128, return_tensors="np")),
    )


def _seeded(name: str, kind: str, folder: Path) -> Case:
    """With seeded weights, quantised by ONNX Runtime as it advises for x86."""
    floats, ready, quantised = (str(folder / f"{name}{n}.onnx") for n in ("", "-ready", f"-{kind}"))
    random = np.random.default_rng(0)
    if name in SUITE:
        tokens = random.integers(VOCABULARY, size=(5, 1, TOKENS))
        feeds = [{"tokens": each, "mask": np.ones_like(each)} for each in tokens]
    else:
        feeds = [{"x": each} for each in random.standard_normal((5, 1, 3, 224, 224), np.float32)]
    if not Path(ready).exists():
        model: Any = case_of(name)[0] if name in SUITE else models.parse(name).build()[0]
        example = list(map(torch.from_numpy, feeds[0].values()))
        write_onnx(model, example, floats, input_names=list(feeds[0]))
        quantization.quant_pre_process(floats, ready, skip_symbolic_shape=True)
    if not Path(quantised).exists() and kind == "static":
        left = iter(feeds[1:])
        reader = type("Reader", (), {"get_next": lambda _: next(left, None)})()
        kinds = {"activation_type": quantization.QuantType.QUInt8, "per_channel": True}
        # A mask's huge numbers would leave attention's scores no steps.
        only = {"op_types_to_quantize": ["MatMul", "Gemm"]} if name in SUITE else {}
        quantization.quantize_static(ready, quantised, reader, **kinds, **only)
    elif not Path(quantised).exists():
        weights = quantization.QuantType.QInt8 if name in SUITE else quantization.QuantType.QUInt8
        quantization.quantize_dynamic(ready, quantised, weight_type=weights)
    return floats, quantised, feeds[0]


CASES: dict[str, Callable[[Path], Case]] = {
    "minilm-dynamic": _minilm,
    **{
        f"{name}-{kind}": partial(_seeded, name, kind)
        for name in ("roberta", "resnet50", "mobilenet_v2")
        for kind in ("dynamic", "static")
    },
}


@click.command()
@click.argument("names", nargs=-1, type=click.Choice(list(CASES)))
@click.option("--seconds", default=300, show_default=True, help="For each file. 0 is no trial.")
@click.option("--folder", type=Path, help="Where results are kept. Name it again to continue.")
def main(names: tuple[str, ...], seconds: int, folder: Path | None) -> None:
    options, folder, rows = onnxruntime.SessionOptions(), race_folder(folder), []
    options.intra_op_num_threads = this_cpu()["num-cores"]
    limit: Any = {"time_limit_s": seconds} if seconds else {"max_trials": 0}
    for name in names or CASES:
        floats, quantised, feed = CASES[name](folder)
        net = harl.tune_network(
            quantised, feed, work_dir=folder / f"{name}-{seconds}", seed=1, **limit
        )
        exact, theirs = (
            onnxruntime.InferenceSession(each, options) for each in (floats, quantised)
        )
        calls: dict[str, Any] = {
            "HARL": lambda net=net, feed=feed: [net(**feed)],
            "ONNX Runtime": partial(theirs.run, None, feed),
        }
        (expected,) = exact.run(None, feed)
        errors = [np.std(call()[0] - expected) / expected.std() for call in calls.values()]
        ours, others = in_turn(calls, 9).values()
        figures = f"{statistics.median(ours) * 1e3:.3g} ms", f"{paired(others, ours):.2f}"
        rows.append([name, *figures, " and ".join(f"{each:.3f}" for each in errors)])
    click.echo(table(["", "HARL", "Over ONNX Runtime", "Both sides' error against floats"], rows))


if __name__ == "__main__":
    main()
