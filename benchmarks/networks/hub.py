"""Pretrained models against their originals: `python -m benchmarks.networks.hub`."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

import click
import numpy as np
import onnxruntime
import torch
import transformers
from huggingface_hub import hf_hub_download
from torch.utils import _pytree as pytree

import harl
from benchmarks.turns import table
from harl.runtime import arrays

TEXTS = (
    ["The tuner searches for a schedule while the kettle boils.", "Short."],
    ["Rain.", "A stranger brought a model that nobody here had ever seen, and it ran."],
)
MINI = "sentence-transformers/all-MiniLM-L6-v2"
Inputs = dict[str, torch.Tensor]


def _tokens(name: str, seed: int) -> Inputs:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return dict(tokenizer(TEXTS[seed], padding="max_length", max_length=24, return_tensors="pt"))


def _noise(seed: int, *shape: int) -> torch.Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def _prompt(seed: int, batch: int) -> Inputs:
    return {"decoder_input_ids": (_noise(seed, batch, 6).abs() * 999).long()}


MODELS: dict[str, tuple[str, Callable[[str, int], Inputs]]] = {
    MINI: ("AutoModel", _tokens),
    "distilbert/distilgpt2": ("AutoModelForCausalLM", _tokens),
    "google-t5/t5-small": (
        "AutoModelForSeq2SeqLM",
        lambda name, s: _tokens(name, s) | _prompt(s, 2),
    ),
    "openai/whisper-tiny": (
        "AutoModelForSpeechSeq2Seq",
        lambda _, s: {"input_features": _noise(s, 1, 80, 3000) / 2, **_prompt(s, 1)},
    ),
    "facebook/dinov2-small": (
        "AutoModel",
        lambda _, s: {"pixel_values": _noise(s, 1, 3, 224, 224)},
    ),
    "facebook/wav2vec2-base-960h": (
        "AutoModelForCTC",
        lambda _, s: {"input_values": _noise(s, 1, 16000)},
    ),
}
ONNX_FILES = ("model.onnx", "model_quantized.onnx")


def _case(name: str) -> tuple[Any, Callable[[Inputs], Any], list[Inputs]]:
    """What HARL is given, the original, and two sets of inputs."""
    if name in ONNX_FILES:
        path = hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{name}")
        session = onnxruntime.InferenceSession(path)
        inputs = [_tokens(MINI, seed) for seed in range(2)]
        return path, lambda x: session.run(None, {k: v.numpy() for k, v in x.items()}), inputs
    kind, make = MODELS[name]
    model = getattr(transformers, kind).from_pretrained(name).eval()
    return model, lambda x: model(**x), [make(name, seed) for seed in range(2)]


@click.command()
@click.argument("names", nargs=-1)
def main(names: tuple[str, ...]) -> None:
    """Each is compiled with no trial on one set of inputs, and compared on another."""
    torch.set_grad_enabled(False)
    rows = []
    for name in names or (*MODELS, *ONNX_FILES):
        (model, original, (example, other)), began = _case(name), time.monotonic()
        net = harl.tune_network(model, example, max_trials=0, verbose=False)
        seconds, outputs = time.monotonic() - began, net(**other)
        expected = [
            arrays.to_numpy(x, name)
            for x in pytree.tree_leaves(original(other))
            if hasattr(x, "shape")
        ]
        pairs = zip(arrays.flattened(outputs), expected, strict=True)
        error = max(abs(ours.numpy() - x).max() / np.sqrt(np.mean(x**2)) for ours, x in pairs)
        rows.append([f"`{name}`", f"{error:.1e}", f"{seconds:.0f} s"])
        click.echo(rows[-1], err=True)
    click.echo(
        table(
            ["Model", "Largest error, over the root mean square", "Import, compile and check"], rows
        )
    )


if __name__ == "__main__":
    main()
