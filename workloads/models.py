"""The named networks, such as `bert:batch=2,sequence=64`. Their weights are seeded, not trained."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from harl.core.errors import HarlError, extra, suggestion
from harl.sizes.ranges import Ranges, parse_range, require_known, text_of

if TYPE_CHECKING:
    import torch

MODELS = {
    "bert": {"batch": 1, "sequence": 128},
    "resnet50": {"batch": 1},
    "mobilenet_v2": {"batch": 1},
}
MOST = {"batch": 1024, "sequence": 512}
IMAGE = (3, 224, 224)
CLASSES = 1000


@dataclass(frozen=True)
class NamedModel:
    family: str
    options: dict[str, int]
    """For one that varies, the example's size."""
    ranges: Ranges = field(default_factory=dict)

    def __str__(self) -> str:
        typed = (
            text_of({k: self.ranges[k]}) if k in self.ranges else f"{k}={v}"
            for k, v in self.options.items()
        )
        return f"{self.family}:{','.join(typed)}"

    def dynamic_shapes(self, inputs: int) -> object:
        """The options are each input's first axes."""
        from torch.export import Dim

        dims = {name: Dim(name, min=low, max=high) for name, (low, high) in self.ranges.items()}
        axes = {axis: dims[name] for axis, name in enumerate(self.options) if name in dims}
        return (axes,) * inputs if axes else None

    def build(self) -> tuple[torch.nn.Module, list[torch.Tensor]]:
        """The PyTorch module, and inputs for it."""
        import torch

        transformers = extra("transformers", "transformers", f"The network {self.family}")
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            if self.family == "bert":
                config = transformers.BertConfig()
                shape = self.options["batch"], self.options["sequence"]
                tokens = torch.randint(config.vocab_size, shape)
                return transformers.BertModel(config).eval(), [tokens, torch.ones_like(tokens)]
            if self.family == "resnet50":
                config = transformers.ResNetConfig(num_labels=CLASSES)
                model = transformers.ResNetForImageClassification(config)
            else:
                config = transformers.MobileNetV2Config(num_labels=CLASSES)
                model = transformers.MobileNetV2ForImageClassification(config)
            return _calibrated(model), [torch.randn(self.options["batch"], *IMAGE)]


def is_name(text: str) -> bool:
    return _family(text) is not None


def parse(text: str, ranges: Ranges | None = None) -> NamedModel:
    if (family := _family(text)) is None:
        raise HarlError(f"Unknown network {text!r}.{suggestion(text.lower(), MODELS)}")
    options, typed = dict(MODELS[family]), Ranges()
    rest = re.sub(
        r"\s*(=|\.\.)\s*", r"\1", "".join(re.split(r"[:,]", text.lower(), maxsplit=1)[1:])
    )
    for option in rest.replace(",", " ").split():
        key, _, value = option.partition("=")
        if key not in options or not re.fullmatch(r"[0-9]{1,4}(\.\.[0-9]{1,4})?", value):
            raise HarlError(
                f"Can't read {option!r} in {text!r}.{suggestion(key, options.keys() - {key})} "
                f"Type it as {NamedModel(family, MODELS[family])}."
            )
        typed[key] = parse_range(key, value) if ".." in value else (int(value), int(value))
    require_known(ranges or {}, list(options))
    for key, (low, high) in (typed := typed | (ranges or {})).items():
        if not 1 <= low <= high <= MOST[key]:
            raise HarlError(f"The {key} of {family} is from 1 to {MOST[key]}, not {low and high}.")
        options[key] = min(max(options[key], low), high)
    return NamedModel(family, options, {k: ends for k, ends in typed.items() if ends[0] < ends[1]})


def _family(text: str) -> str | None:
    typed = re.sub(r"[-_\s]", "", re.split(r"[:,]", text.lower())[0])
    return next((family for family in MODELS if family.replace("_", "") == typed), None)


def _calibrated(model: torch.nn.Module) -> torch.nn.Module:
    """With the statistics of one batch. Left alone, MobileNet's outputs are near 1e-20."""
    import torch

    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1.0
            # As in a trained network, most units are active. Else rounding errors would grow.
            torch.nn.init.uniform_(module.bias, 0.5, 1.5)
    with torch.no_grad():
        model.train()(torch.randn(2, *IMAGE))
    return model.eval()
