"""A network is outside of PyTorch's autograd, so a call that would lose a derivative is refused."""

import sys
from collections.abc import Sequence
from typing import Any

from harl.core.errors import HarlError
from harl.runtime import arrays
from harl.runtime.signature import Signature

_WAY_OUT = 'To differentiate the model, use torch.compile(model, backend="harl").'


def require_untracked(values: Sequence[object], signature: Signature) -> None:
    for number, value in enumerate(values):
        if arrays.is_torch(value) and (fault := _fault(value, signature)):
            raise HarlError(f"The input for {signature.inputs[number].name} {fault} {_WAY_OUT}")


def _fault(tensor: Any, signature: Signature) -> str | None:
    torch = sys.modules["torch"]
    if torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        return "is in a transform of torch.func, such as grad or vmap. Call the network outside."
    dual = torch.autograd.forward_ad
    if tensor.requires_grad and torch.is_grad_enabled():
        fault = "requires a gradient, and a network computes none. Call it under torch.no_grad()"
    elif dual._current_level >= 0 and dual.unpack_dual(tensor).tangent is not None:
        fault = "has a forward-mode tangent, and a network computes none. Pass its primal"
    else:
        return None
    dtypes = [each.dtype for each in signature.outputs or ()] or ["float"]
    differentiable = any("float" in each or "complex" in each for each in dtypes)
    return f"{fault}, or pass the tensor's detach()." if differentiable else None
