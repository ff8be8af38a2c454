"""A functional graph of ATen's operators as a graph of ours."""

import math
import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch._ops import OpOverload
from torch.fx import GraphModule, Node
from torch.utils import _pytree as pytree

from harl.core.dtypes import Array, is_narrow
from harl.graph.importers.converters import (
    DATA_DEPENDENT,
    MISUSES,
    OUT_OF_SCOPE,
    Argument,
    Converter,
    Refusal,
    Value,
)
from harl.graph.importers.pytorch import (  # noqa: F401  Importing registers their converters.
    fourier,
    images,
    indexing,
    layers,
    linalg,
    pointwise,
    reductions,
    shapes,
    special,
    varying,
)
from harl.graph.importers.pytorch.registry import ATEN, COMPLEX, VARYING, Call, dtype_name, traced
from harl.graph.importers.pytorch.symbols import NUMBERS, Symbols
from harl.graph.ops.checks import only_if
from harl.graph.ops.fourier import Complex
from harl.graph.ops.tensor import (
    Origin,
    Tensor,
    UnsupportedError,
    constant,
    full,
    made_for,
    placeholder,
    where,
)
from harl.runtime import arrays
from harl.sizes.symbolic import VaryingError, varies

_CONSTANT = ("arange", "eye", "linspace.default", "logspace.default")
"""PyTorch computes these for us, and its decompositions of them round otherwise."""


def decompositions() -> Any:
    """To core ATen. An operator that is made of others stays only if named with its overload."""
    table: Any = torch.export.default_decompositions()
    whole = table[einsum := torch.ops.aten.einsum.default]
    for target in list(table):
        exact, general = _names(target)
        composite = target._can_decompose()
        if any(exact in each or (general in each and not composite) for each in (ATEN, _CONSTANT)):
            del table[target]
    # Of one operand it may be a view, such as a diagonal, through which the model may write.
    table[einsum] = lambda equation, operands, **more: (
        whole(equation, operands, **more) if len(operands) == 1 else NotImplemented
    )
    return table


def has_converter(target: OpOverload) -> bool:
    return _found(ATEN, target) is not None


def _names(target: OpOverload) -> tuple[str, str]:
    name = target._opname if target.namespace == "aten" else f"{target.namespace}::{target._opname}"
    name = name.removesuffix("_copy") if torch.Tag.view_copy in target.tags else name
    return f"{name}.{target._overloadname}", name


def origin_of(node: Node) -> Origin:
    """With the path of its module, such as `encoder.layer.0 (node add_3)`."""
    target: Any = node.target
    name = _names(target)[1] if hasattr(target, "_opname") else getattr(target, "__name__", target)
    paths = [path for path, _ in (node.meta.get("nn_module_stack") or {}).values() if path]
    return Origin(str(name), f"{paths[-1]} (node {node.name})" if paths else f"node {node.name}")


def value_of(tensor: torch.Tensor) -> Tensor | Complex:
    """A constant. It is a copy, since the model's may change."""
    array = arrays.to_numpy(tensor, "A weight").copy()
    if tensor.is_complex():
        return Complex(constant(array.real), constant(array.imag))
    return constant(array)


def stand_in(name: str, like: object, symbols: Symbols) -> Value:
    """Inputs of the shapes and types that PyTorch has inferred."""
    if isinstance(like, list | tuple):
        return [stand_in(name, each, symbols) for each in like]
    if not isinstance(like, torch.Tensor):
        return symbols.number(like) if isinstance(like, NUMBERS) else like
    if like.is_complex():
        pairs = placeholder(name, (*symbols.shape(like), 2), dtype_name(like.dtype.to_real()))
        return Complex.of_pairs(pairs)
    return placeholder(name, symbols.shape(like), dtype_name(like.dtype))


class Translator:
    """It goes on after an operator that it can't take, so that all of them are found."""

    def __init__(self, symbols: Symbols) -> None:
        self.symbols = symbols
        self.values: dict[Node, Value] = {}
        self.refusals: dict[Node, Refusal] = {}

    def translate(self, module: GraphModule, inputs: Sequence[Value]) -> list[Value]:
        self.values |= zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True)
        for node in module.graph.nodes:
            if node.op == "get_attr":
                held = operator.attrgetter(node.target)(module)
                self.values[node] = value_of(held) if isinstance(held, torch.Tensor) else held
            elif node.op == "call_function":
                self.values[node] = self._tried(node)
        return pytree.tree_leaves(self._given(module.graph.output_node().args))

    def _given(self, arguments: Value) -> Value:
        return pytree.tree_map_only(Node, self.values.__getitem__, _plain(arguments))

    def _tried(self, node: Node) -> Value:
        origin, known = origin_of(node), self.symbols.knows(node)
        follows = not all(map(self.symbols.knows, node.all_input_nodes))
        number = isinstance(traced(node), NUMBERS)
        try:
            if known and number:
                with made_for(origin):
                    self.symbols.forbid_division_by_zero(traced(node).node.expr)
                    return self.symbols.number(traced(node))
            if not known and not follows:
                raise UnsupportedError(
                    "turns data into a Python number" if number else DATA_DEPENDENT
                )
            if not follows:
                with made_for(origin):
                    return self._converted(node)
        except (UnsupportedError, *MISUSES) as error:
            self.refusals[node] = Refusal.of(origin, error)
        return stand_in(node.name, traced(node), self.symbols) if known else None

    def _converted(self, node: Node) -> Value:
        target: Any = node.target
        if target is operator.getitem:
            whole, number = self._given(node.args)
            if whole[number] is None and node.users:
                source: Any = node.args[0]
                reason = f"has its result {number} used, which is not implemented"
                self.refusals[source] = Refusal(origin_of(source), reason)
                return stand_in(node.name, traced(node), self.symbols)
            return whole[number]
        if target is torch.ops.higher_order.cond:
            return self._branches(*self._given(node.args))
        if target is torch.ops.higher_order.with_effects:
            return self._effect(node)
        if not hasattr(target, "_schema"):
            raise UnsupportedError("is not implemented")
        results = pytree.tree_leaves(traced(node))
        for each in pytree.tree_leaves([results, list(map(traced, node.all_input_nodes))]):
            _require_plain(each)
        arguments, call = (
            self._arguments(target, node.args, node.kwargs),
            Call(node, self.values.__getitem__, self.symbols),
        )
        leaves = pytree.tree_leaves([each.value for each in arguments])
        tensors = list(filter(_is_tensor, leaves))
        made = [self.symbols.shape(each) for each in results if isinstance(each, torch.Tensor)]
        fixed = not varies(*leaves, *(size for shape in made for size in shape))
        converter = (None if fixed else _found(VARYING, target)) or _found(ATEN, target)
        if converter is None and "backward" in target._opname:
            raise UnsupportedError(f"is for training and has no kernel, which {OUT_OF_SCOPE}")
        if converter is None and torch.Tag.nondeterministic_seeded in target.tags:
            raise UnsupportedError(f"draws random numbers, which {OUT_OF_SCOPE}")
        if results and len(made) == len(results) and not any(map(math.prod, made)):
            return _fitted(None, traced(node), self.symbols)
        if converter is None and fixed and all(_array(each) is not None for each in tensors):
            return self._computed(node)
        numbers = [a.value for a in arguments if isinstance(a.value, complex)]
        if numbers or any(isinstance(each, Complex) for each in tensors):
            return _fitted(_of_complex(target, arguments, call), traced(node), self.symbols)
        if converter is None:
            raise UnsupportedError("is not implemented")
        return _fitted(converter(arguments, call), traced(node), self.symbols)

    def _effect(self, node: Node) -> list[Value]:
        """A token goes in and comes out. Only checks have a converter, and they need no order."""
        target: Any = node.args[1]
        if (converter := _found(ATEN, target)) is None:
            raise UnsupportedError(f"runs {target} for its side effects, which is not implemented")
        converter(self._arguments(target, node.args[2:], node.kwargs), None)
        return [full((0,), 0, "float32"), None]

    def _arguments(
        self, target: OpOverload, args: Sequence[Value], kwargs: Value
    ) -> list[Argument]:
        declared = target._schema.arguments
        given = dict(zip((each.name for each in declared), args, strict=False)) | kwargs
        arguments = []
        for each in declared:
            value = self._given(given.get(each.name, each.default_value))
            is_default = value is None or (each.has_default_value() and value == each.default_value)
            arguments.append(Argument(each.name.lower(), value, is_default, not each.kwarg_only))
        return arguments

    def _computed(self, node: Node) -> Value:
        """PyTorch computes whatever depends on no input."""
        target: Any = node.target
        args, kwargs = pytree.tree_map(
            lambda x: arrays.to_torch(_array(x)) if _is_tensor(x) else x,
            self._given((node.args, node.kwargs)),
        )
        kwargs |= {"device": "cpu"} if "device" in kwargs else {}
        return pytree.tree_map_only(torch.Tensor, value_of, target(*args, **kwargs))

    def _branches(self, condition: Value, *rest: Value) -> list[Tensor]:
        *branches, operands = rest
        taken = constant(condition) if isinstance(condition, bool) else condition.astype("bool")
        sides = []
        for branch, chosen in zip(branches, (taken, ~taken), strict=True):
            with only_if(chosen):
                sides.append(self.translate(branch, operands))
        return [where(taken.reshape(()), *pair) for pair in zip(*sides, strict=True)]


def _plain(arguments: Value) -> Value:
    """Without the immutable containers of `torch.fx`."""
    if isinstance(arguments, dict):
        return {name: _plain(each) for name, each in arguments.items()}
    return list(map(_plain, arguments)) if isinstance(arguments, list | tuple) else arguments


def _is_tensor(value: object) -> bool:
    return isinstance(value, Tensor | Complex)


def _array(x: Tensor | Complex) -> Array | None:
    if isinstance(x, Tensor):
        return x.value
    return (
        None if x.real.value is None or x.imag.value is None else x.real.value + 1j * x.imag.value
    )


def _require_plain(like: object) -> None:
    if isinstance(like, torch.Tensor):
        dtype = dtype_name(like.dtype)
        if like.layout != torch.strided or like.is_nested:
            raise UnsupportedError(f"has a sparse or nested tensor, which {OUT_OF_SCOPE}")
        if is_narrow(dtype) or like.is_quantized or dtype == "complex32":
            raise UnsupportedError(f"has a tensor of {dtype}, which is not implemented")


def _found(converters: dict[str, Converter], target: OpOverload) -> Converter | None:
    exact, general = _names(target)
    return converters.get(exact) or converters.get(general)


def _of_complex(target: OpOverload, arguments: list[Argument], call: Call) -> Value:
    if (converter := _found(COMPLEX, target)) is not None:
        return converter(arguments, call)
    if _names(target)[1] not in fourier.PARTWISE or (converter := _found(ATEN, target)) is None:
        raise UnsupportedError("is not implemented for complex numbers")

    def part(name: str) -> Value:
        def of(x: Value) -> Value:
            number = isinstance(x, Complex) or (isinstance(x, Tensor) and "float" in x.dtype)
            return getattr(Complex.of(x), name) if number else x

        return converter([replace(a, value=pytree.tree_map(of, a.value)) for a in arguments], call)

    return Complex(part("real"), part("imag"))


def _fitted(result: Value, like: object, symbols: Symbols) -> Value:
    """With the type and the shape that PyTorch has inferred. Only axes of one may differ."""
    if isinstance(like, list | tuple):
        results = [*(result or ()), *[None] * len(like)]
        return [_fitted(*pair, symbols) for pair in zip(results, like, strict=False)]
    if not isinstance(like, torch.Tensor):
        return symbols.number(like) if isinstance(like, NUMBERS) else None
    if math.prod(shape := symbols.shape(like)) and result is None:
        return None
    dtype = dtype_name(like.dtype.to_real() if like.is_complex() else like.dtype)

    def fitted(x: Tensor) -> Tensor:
        if [size for size in x.shape if size != 1] != [size for size in shape if size != 1]:
            if varies(*x.shape, *shape):
                raise VaryingError(f"gives the shape {x.shape}, which may not be {shape}")
            raise ValueError(f"its converter gives the shape {x.shape}, not {tuple(shape)}")
        return x.astype(dtype).reshape(shape)

    result = result if math.prod(shape) else full(shape, 0, dtype)
    return Complex.of(result).each(fitted) if like.is_complex() else fitted(result)
