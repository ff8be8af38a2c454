"""A tuned kernel or network as an operator of `torch.library`."""

import hashlib
import keyword
import re
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch

from harl.core.errors import HarlError
from harl.runtime.network import Network
from harl.runtime.signature import Input
from harl.sizes.shapes import Shapes, sizes_in, sources_of
from harl.sizes.symbolic import value_of, varies

_REGISTERED = Counter[str]()


def torch_op(network: Network, name: str, shapes: Shapes, backward: object) -> Callable[..., Any]:
    """`shapes` are the outputs'."""
    inputs, outputs = network._signature.inputs, network._signature.outputs or []
    if backward is not None and not callable(backward):
        raise HarlError(f"backward must be a function or another result, not {backward!r}.")
    taken = ", ".join(f"Tensor {each}" for each in _names(inputs))
    schema = f"({taken}) -> ({', '.join(['Tensor'] * len(outputs))})"

    def run(*tensors: torch.Tensor) -> Any:
        found = network._called(tensors)
        return tuple(found) if len(outputs) > 1 else found

    def fake(*tensors: torch.Tensor) -> Any:
        sizes = _sizes(inputs, tensors)
        found = tuple(
            tensors[0].new_empty(_shape(shape, sizes), dtype=getattr(torch, each.dtype))
            for shape, each in zip(shapes, outputs, strict=True)
        )
        return found if len(outputs) > 1 else found[0]

    # Inductor's caches know an operator only by its name.
    code = getattr(getattr(backward, "__code__", None), "co_code", backward is None)
    digest = hashlib.sha256(repr((inputs, outputs, shapes, code)).encode()).hexdigest()[:8]
    name = "harl::tuned_" + re.sub(r"\W+", "_", name, flags=re.ASCII)[:40] + f"_{digest}"
    _REGISTERED[name] += 1
    name += f"_{_REGISTERED[name]}" * (_REGISTERED[name] > 1)
    op = torch.library.custom_op(name, run, mutates_args=(), schema=schema)
    op.register_fake(fake)
    if backward is not None:
        op.register_autograd(_derivative(backward, inputs), setup_context=_save_inputs)
    return op


def _names(inputs: Sequence[Input]) -> list[str]:
    """Their own, if a schema can hold them all."""
    names = [each.name for each in inputs]
    fit = all(re.fullmatch(r"[A-Za-z]\w*", x, re.ASCII) and not keyword.iskeyword(x) for x in names)
    return names if fit and len({*names}) == len(names) else [f"x{n}" for n in range(len(names))]


def _shape(shape: Sequence[int], sizes: dict[str, Any]) -> list[Any]:
    return [value_of(each, sizes, torch.sym_min) if varies(each) else each for each in shape]


def _sizes(inputs: Sequence[Input], tensors: Sequence[torch.Tensor]) -> dict[str, Any]:
    """Of a trace, in which they may be symbols. The ranges are left to the real call."""

    def require(holds: bool, wanted: Input, given: torch.Tensor) -> None:
        if not holds:
            raise HarlError(
                f"The input for {wanted.name} is {given.dtype} of shape {tuple(given.shape)}. "
                f"Give {wanted.dtype} of shape {tuple(wanted.shape)}."
            )

    for wanted, given in zip(inputs, tensors, strict=True):
        kind = getattr(torch, wanted.dtype), len(wanted.shape)
        require((given.dtype, given.dim()) == kind, wanted, given)
    sizes = sizes_in(sources_of([x.shape for x in inputs]), [x.shape for x in tensors])
    for wanted, given in zip(inputs, tensors, strict=True):
        require(list(given.shape) == _shape(wanted.shape, sizes), wanted, given)
    return sizes


def _save_inputs(ctx: Any, inputs: Sequence[torch.Tensor], output: object) -> None:
    ctx.save_for_backward(*inputs)


def _derivative(backward: Any, inputs: Sequence[Input]) -> Callable[..., object]:
    """It takes the gradients of the outputs of floats and then the inputs."""
    backward = backward.as_torch_op() if hasattr(backward, "as_torch_op") else backward
    floats = [n for n, each in enumerate(inputs) if re.search("float|complex", each.dtype)]

    def derivative(context: Any, *gradients: torch.Tensor | None) -> tuple[object, ...]:
        given = [
            x for x in gradients if x is not None and (x.is_floating_point() or x.is_complex())
        ]
        found = backward(*given, *context.saved_tensors)
        found = found if isinstance(found, list | tuple) else [found]
        places = range(len(inputs)) if len(found) == len(inputs) else floats
        if len(found) != len(places):
            names = ", ".join(inputs[n].name for n in floats)
            raise HarlError(f"backward gives {len(found)} gradient(s). Give those of {names}.")
        by_place = dict(zip(places, found, strict=True))
        for number, (each, is_needed) in enumerate(
            zip(inputs, context.needs_input_grad, strict=True)
        ):
            if is_needed and by_place[number] is None:
                raise HarlError(f"backward gives None for {each.name}, which needs a gradient.")
        return tuple(by_place[n] if n in floats else None for n in range(len(inputs)))

    return derivative
