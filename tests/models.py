"""Networks that are small enough to tune in a test."""

import torch
import transformers
from torch import nn


def transformer(seed=0, **options):
    """With its default attention, and a mask that hides the last tokens."""
    torch.manual_seed(seed)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=99, num_hidden_layers=2, **sizes, **options)
    tokens = torch.randint(99, (1, 16))
    return transformers.BertModel(config).eval(), (tokens, (torch.arange(16) < 13).long()[None])


class Cnn(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(
            nn.ZeroPad2d((0, 1, 0, 1)),
            nn.Conv2d(3, 32, 3, 2),
            nn.BatchNorm2d(32),
            nn.ReLU6(inplace=True),
            nn.MaxPool2d(3, 2, 1),
        )
        self.wide = nn.Sequential(nn.Conv2d(32, 32, 3, padding=1, bias=False), nn.BatchNorm2d(32))
        self.narrow = nn.Sequential(
            nn.Conv2d(32, 32, 3, padding=1, groups=32), nn.Conv2d(32, 24, 1)
        )
        self.head = nn.Linear(24, 10)

    def forward(self, image):
        x = self.stem(image)
        x = self.narrow((self.wide(x) + x).relu())
        return self.head(x.mean((2, 3)))


def cnn(seed=0):
    torch.manual_seed(seed)
    model = Cnn()
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            for values in (module.weight, module.bias, module.running_mean, module.running_var):
                nn.init.uniform_(values, 0.5, 1.5)
    return model.eval(), (torch.randn(1, 3, 56, 56),)


def mlp(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(16, 32), nn.GELU()).eval(), (torch.randn(8, 16),)


def assert_same(actual, model, inputs):
    with torch.no_grad():
        expected = torch.utils._pytree.tree_leaves(model(*inputs))
    expected = [each for each in expected if isinstance(each, torch.Tensor)]
    actual = actual if isinstance(actual, tuple | list) else [actual]
    assert len(actual) == len(expected)
    for ours, theirs in zip(actual, expected, strict=True):
        scale = float(theirs.abs().max())
        torch.testing.assert_close(torch.as_tensor(ours), theirs, rtol=1e-4, atol=1e-4 * scale)


class Function(nn.Module):
    """The parts are passed after the inputs."""

    def __init__(self, function, *parts):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(parts)
        self.eval()

    def forward(self, *inputs):
        return self.function(*inputs, *self.parts)
