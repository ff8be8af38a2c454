"""The models, at batch 1, with seeded weights. None needs a download."""

from collections.abc import Callable
from typing import Any

import torch
import transformers as hf
from torch import nn
from torch.nn import functional

Case = tuple[nn.Module, list[torch.Tensor]]
TOKENS, VOCABULARY = 128, 8000


class _First(nn.Module):
    """A `transformers` model's first output, from inputs by position."""

    def __init__(self, model: nn.Module, *names: str) -> None:
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *inputs: torch.Tensor) -> Any:
        return self.model(**dict(zip(self.names, inputs, strict=True)))[0]


class _UNet(nn.Module):
    def __init__(self, widths: tuple[int, ...] = (32, 64, 128, 256)) -> None:
        super().__init__()
        self.down = nn.ModuleList(map(self._block, (3, *widths), widths))
        self.up = nn.ModuleList(nn.ConvTranspose2d(2 * n, n, 2, 2) for n in widths[-2::-1])
        self.merge = nn.ModuleList(self._block(2 * n, n) for n in widths[-2::-1])
        self.head = nn.Conv2d(widths[0], 2, 1)

    @staticmethod
    def _block(channels: int, filters: int) -> nn.Module:
        layers: list[nn.Module] = []
        for count in (channels, filters):
            layers += [nn.Conv2d(count, filters, 3, padding=1), nn.BatchNorm2d(filters), nn.ReLU()]
        return nn.Sequential(*layers)

    def forward(self, x: torch.Tensor) -> Any:
        skips: list[torch.Tensor] = []
        for block in self.down:
            skips.append(x := block(functional.max_pool2d(x, 2) if skips else x))
        for up, merge, skip in zip(self.up, self.merge, skips[-2::-1], strict=True):
            x = merge(torch.cat([skip, up(x)], 1))
        return self.head(x)


class _Lstm(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers, self.head = nn.LSTM(128, 384, 2, batch_first=True), nn.Linear(384, 64)

    def forward(self, x: torch.Tensor) -> Any:
        return self.head(self.layers(x)[0])


def _volumes() -> Case:
    layers: list[nn.Module] = []
    for channels, filters in ((3, 32), (32, 64), (64, 128), (128, 128)):
        layers += [nn.Conv3d(channels, filters, 3, padding=1), nn.BatchNorm3d(filters), nn.ReLU()]
        layers.append(nn.MaxPool3d(2))
    head = nn.AdaptiveAvgPool3d(1), nn.Flatten(), nn.Linear(128, 100)
    return nn.Sequential(*layers, *head), [torch.randn(1, 3, 16, 64, 64)]


def _tokens(count: int = TOKENS) -> torch.Tensor:
    return torch.randint(VOCABULARY, (1, count))


def _encoder() -> Case:
    sizes = {"hidden_size": 384, "intermediate_size": 1536, "num_attention_heads": 12}
    model = hf.RobertaModel(hf.RobertaConfig(vocab_size=VOCABULARY, num_hidden_layers=6, **sizes))
    mask = torch.ones(1, TOKENS, dtype=torch.long)
    return _First(model, "input_ids", "attention_mask"), [_tokens(), mask]


def _decoder() -> Case:
    sizes = {"hidden_size": 512, "intermediate_size": 1376, "num_hidden_layers": 4}
    heads = {"num_attention_heads": 8, "num_key_value_heads": 2}
    config = hf.LlamaConfig(vocab_size=VOCABULARY, use_cache=False, **sizes, **heads)
    mask = torch.ones(1, TOKENS, dtype=torch.long)
    return _First(hf.LlamaForCausalLM(config), "input_ids", "attention_mask"), [_tokens(), mask]


def _translator() -> Case:
    config = hf.T5Config(vocab_size=VOCABULARY, num_layers=3, use_cache=False)
    model = hf.T5ForConditionalGeneration(config)
    return _First(model, "input_ids", "decoder_input_ids"), [_tokens(), _tokens(32)]


def _classifier(kind: str, **options: Any) -> Callable[[], Case]:
    def make() -> Case:
        config = getattr(hf, f"{kind}Config")(num_labels=1000, **options)
        model = getattr(hf, f"{kind}ForImageClassification")(config)
        if kind == "EfficientNet":  # Its pool is wider than its image, which OpenVINO refuses.
            model.efficientnet.pooler = nn.AdaptiveAvgPool2d(1)
        return _First(model, "pixel_values"), [torch.randn(1, 3, 224, 224)]

    return make


def _speech() -> Case:
    model = hf.HubertModel(hf.HubertConfig(num_hidden_layers=4))
    return _First(model, "input_values"), [torch.randn(1, 32000)]


SUITE: dict[str, Callable[[], Case]] = {
    "roberta": _encoder,
    "llama": _decoder,
    "t5": _translator,
    "swin": _classifier("Swin"),
    "resnet": _classifier(
        "ResNet", layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512]
    ),
    "regnet": _classifier(
        "RegNet",
        layer_type="x",
        depths=[2, 4, 10, 2],
        hidden_sizes=[72, 168, 408, 912],
        groups_width=24,
    ),
    "efficientnet": _classifier(
        "EfficientNet", width_coefficient=1.0, depth_coefficient=1.0, hidden_dim=1280
    ),
    "convnext": _classifier("ConvNext", layer_scale_init_value=0.5),
    "unet": lambda: (_UNet(), [torch.randn(1, 3, 128, 128)]),
    "hubert": _speech,
    "lstm": lambda: (_Lstm(), [torch.randn(1, 64, 128)]),
    "cnn3d": _volumes,
}


def _bert() -> Case:
    mask = torch.ones(1, TOKENS, dtype=torch.long)
    return _First(hf.BertModel(hf.BertConfig()), "input_ids", "attention_mask"), [_tokens(), mask]


def _narrow() -> Case:
    """An image filter with too few channels to fill a vector."""
    layers: list[nn.Module] = []
    for channels, filters in ((3, 8), (8, 8), (8, 8), (8, 3)):
        layers += [nn.Conv2d(channels, filters, 3, padding=1), nn.ReLU()]
    return nn.Sequential(*layers[:-1]), [torch.randn(1, 3, 256, 256)]


MODELS = SUITE | {"bert": _bert, "narrow": _narrow}
"""The last two are raced only by name."""


def case_of(name: str) -> Case:
    """Batch norms get the statistics of some inputs, so that no value dwindles."""
    torch.manual_seed(0)
    model, inputs = MODELS[name]()
    model.eval().requires_grad_(False)
    norms = [each for each in model.modules() if isinstance(each, nn.modules.batchnorm._BatchNorm)]
    for each in norms:
        each.train().momentum = 1.0
        nn.init.uniform_(each.weight, 0.5, 1.0)
        nn.init.uniform_(each.bias, 0.5, 1.5)
    if norms:
        model(*(torch.cat([x, torch.randn_like(x)]) for x in inputs))
    return model.eval(), inputs
