"""Element-wise operators and activations."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from harl.core.dtypes import is_float
from harl.graph.importers.onnx.registry import ONNX, in_float32
from harl.graph.ops import arithmetic, layers
from harl.graph.ops.tensor import Operand, Tensor, UnsupportedError, where

_UNARY = (
    "Exp Expm1 Log Log1p Sin Cos Tan Asin Acos Atan Sinh Cosh Tanh Asinh Acosh Atanh Sigmoid Sqrt "
    "Floor Ceil"
)
Function = Callable[..., Tensor]


def _mapped(function: str) -> Function:
    return lambda x: x.map(function)


def _folded(function: str) -> Function:
    return lambda *xs: functools.reduce(lambda a, b: a.map(function, b), xs)


ACTIVATIONS: dict[str, Any] = {
    "Relu": layers.relu,
    "Softplus": layers.softplus,
    "Softsign": lambda x: x / (abs(x) + 1),
    "LeakyRelu": lambda x, *, alpha=0.01: layers.leaky_relu(x, alpha),
    "Elu": lambda x, *, alpha=1.0: layers.elu(x, alpha),
    "ThresholdedRelu": lambda x, *, alpha=1.0: where(x > alpha, x, 0),
    "HardSigmoid": lambda x, *, alpha=0.2, beta=0.5: layers.hard_sigmoid(x, alpha, beta),
    **{name: _mapped(name.lower()) for name in _UNARY.split()},
}
_OF_FLOATS: dict[str, Function] = {
    **ACTIVATIONS,
    "Round": _mapped("rint"),
    "Erf": lambda x: (x if is_float(x.dtype) else x.astype("float32")).map("erf"),
    "Reciprocal": lambda x: 1 / x,
    "Mean": lambda *xs: _folded("add")(*xs) / len(xs),
    "PRelu": layers.leaky_relu,
    "Selu": lambda x, *, alpha, gamma: layers.elu(x, alpha, gamma),
    "Celu": lambda x, *, alpha: layers.elu(x, alpha, 1, 1 / alpha),
    "Gelu": lambda x, *, approximate: layers.gelu(x, approximate),
    "com.microsoft.Gelu": lambda x: layers.gelu(x),
    "com.microsoft.BiasGelu": lambda x, bias: layers.gelu(x + bias),
    "com.microsoft.FastGelu": lambda x, bias: layers.gelu(x if bias is None else x + bias, "tanh"),
    "com.microsoft.QuickGelu": lambda x, *, alpha: x * (x * alpha).map("sigmoid"),
    "com.microsoft.BiasAdd": lambda x, bias, skip: x + bias + skip,
}
ONNX.add_all({name: in_float32(function) for name, function in _OF_FLOATS.items()})
ONNX.add_all(
    {
        "Add Sum": _folded("add"),
        "Mul": _folded("multiply"),
        "Max": _folded("maximum"),
        "Min": _folded("minimum"),
        "And BitwiseAnd": _folded("and"),
        "Or BitwiseOr": _folded("or"),
        "Xor BitwiseXor": _folded("xor"),
        "Not BitwiseNot": _mapped("not"),
        "Neg": _mapped("negative"),
        "Abs": _mapped("abs"),
        "Sub": lambda a, b: a - b,
        "Div": arithmetic.divide,
        "Mod": lambda a, b, *, fmod: (arithmetic.fmod if fmod else arithmetic.remainder)(a, b),
        "BitShift": lambda a, b, *, direction: a.map(f"shift_{direction.lower()}", b),
        "Sign": lambda x: where(x.isnan(), x, arithmetic.sign(x)),
        "Equal": Tensor.eq,
        "Less": Tensor.__lt__,
        "LessOrEqual": Tensor.__le__,
        "Greater": Tensor.__gt__,
        "GreaterOrEqual": Tensor.__ge__,
        "IsNaN": Tensor.isnan,
        "ai.onnx.ml.Binarizer": lambda x, *, threshold: (x > threshold).astype(x.dtype),
        "Where": where,
    }
)


@ONNX.add("Clip")
def _clip(x: Tensor, min: Operand | None, max: Operand | None) -> Tensor:
    return arithmetic.clamp(x, min, max)


@ONNX.add("IsInf")
def _isinf(x: Tensor, *, detect_negative: int, detect_positive: int) -> Tensor:
    return (x.eq(-math.inf) & bool(detect_negative)) | (x.eq(math.inf) & bool(detect_positive))


@ONNX.add("Pow")
def _pow(base: Tensor, exponent: Tensor) -> Tensor:
    dtype = base.widened().dtype
    dtype = "float64" if is_float(exponent.dtype) and not is_float(dtype) else dtype
    return arithmetic.power(base.astype(dtype), exponent.astype(dtype)).astype(base.dtype)


@ONNX.add("com.microsoft.BiasSplitGelu")
@in_float32
def _split_gelu(x: Tensor, bias: Tensor) -> Tensor:
    value, gate = (x + bias).chunks(-1, 2)
    return value * layers.gelu(gate)


def activated(x: Tensor, name: str | None, parameters: Sequence[float | None] = ()) -> Tensor:
    """By an activation that is an attribute, as in a fused operator."""
    if not name:
        return x
    if name == "Clip":
        return arithmetic.clamp(x, *parameters)
    function = next((f for key, f in ACTIVATIONS.items() if key.lower() == name.lower()), None)
    if function is None:
        raise UnsupportedError(f"has the activation {name}, which is not implemented")
    pairs = zip(function.__kwdefaults__ or (), parameters, strict=False)
    result: Tensor = function(x, **{key: value for key, value in pairs if value is not None})
    return result
