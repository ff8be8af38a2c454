"""A plain function as a module. Tensors that it reads from elsewhere are its weights."""

import contextlib
import inspect
from collections.abc import Callable
from typing import Any

import torch


def as_module(function: Callable[..., Any]) -> torch.nn.Module:
    function = getattr(function, "__harl_original__", function)
    name = getattr(function, "__name__", type(function).__name__)

    def forward(*inputs: object, **named: object) -> object:
        return function(*inputs, **named)

    with contextlib.suppress(ValueError):  # PyTorch's own operators have none.
        forward.__signature__ = inspect.signature(function)  # type: ignore[attr-defined]
    kind = type(name.strip("<>"), (torch.nn.Module,), {"forward": staticmethod(forward)})
    module: torch.nn.Module = kind().eval()
    return module
