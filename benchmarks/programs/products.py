"""Chains of products, and tensor contractions."""

from collections.abc import Callable
from functools import partial

import torch
from torch.nn import functional
from tvm import te, topi

from benchmarks.programs.program import Program, Size, dense, einsum, mapped, placeholders

_PRODUCT = "ik,kj->ij"


def two_products(size: Size = int) -> Program:
    inputs = x, first, second = placeholders((1024, 64), (64, 256), (256, 64), size=size)
    output = einsum(_PRODUCT, topi.nn.relu(einsum(_PRODUCT, x, first)), second)
    return dense([*inputs, output], lambda x, a, b: (x @ a).relu() @ b)


def three_products(size: Size = int) -> Program:
    inputs = placeholders((2048, 32), (32, 128), (128, 128), (128, 16), size=size)
    hidden = topi.tanh(einsum(_PRODUCT, *inputs[:2]))
    output = einsum(_PRODUCT, topi.nn.relu(einsum(_PRODUCT, hidden, inputs[2])), inputs[3])
    return dense([*inputs, output], lambda x, a, b, c: ((x @ a).tanh() @ b).relu() @ c)


def gated_mlp(size: Size = int) -> Program:
    inputs = x, *weights, down = placeholders(
        (256, 256), (256, 768), (256, 768), (768, 256), size=size
    )
    gate, up = (einsum(_PRODUCT, x, each) for each in weights)
    output = einsum(_PRODUCT, mapped(lambda g, u: g * te.sigmoid(g) * u, gate, up), down)
    return dense([*inputs, output], lambda x, g, u, d: (functional.silu(x @ g) * (x @ u)) @ d)


def attention(size: Size = int) -> Program:
    inputs = q, k, v = placeholders(*[(1, 8, 512, 64)] * 3, size=size)
    shares = topi.nn.softmax(einsum("bhqd,bhkd->bhqk", q, k) * 0.125)
    output = einsum("bhqk,bhkd->bhqd", shares, v)
    return dense([*inputs, output], partial(functional.scaled_dot_product_attention, scale=0.125))


def _contraction(formula: str, size: Size = int, **sizes: int) -> Program:
    labels = formula.partition("->")[0].split(",")
    inputs = placeholders(*([sizes[label] for label in each] for each in labels), size=size)
    return dense([*inputs, einsum(formula, *inputs)], partial(torch.einsum, formula))


PROGRAMS: dict[str, Callable[..., Program]] = {
    **{each.__name__: each for each in (two_products, three_products, gated_mlp, attention)},
    "three_operands": partial(_contraction, "bi,oij,bj->bo", b=256, i=64, j=64, o=32),
    "contraction1": partial(_contraction, "bda,dc->abc", a=96, b=96, c=48, d=96),
    "contraction2": partial(_contraction, "dbea,ec->abcd", a=32, b=24, c=24, d=32, e=48),
    "contraction3": partial(_contraction, "aebf,fdec->abcd", a=24, b=24, c=24, d=24, e=24, f=24),
    "contraction4": partial(
        _contraction, "dega,gfbc->abcdef", a=12, b=8, c=8, d=12, e=8, f=16, g=24
    ),
}
