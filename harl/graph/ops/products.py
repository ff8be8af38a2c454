"""Matrix products and `einsum`."""

import string
from collections import Counter
from collections.abc import Sequence

from harl.core.dtypes import bits, is_float
from harl.graph.ops import indexing, reductions
from harl.graph.ops.primitives import Contract
from harl.graph.ops.tensor import Tensor, UnsupportedError, broadcast_shape, full, node

Labels = Sequence[int]


def contract(
    a: Tensor, left: Labels, b: Tensor, right: Labels, result: Labels, *, windowed: bool = False
) -> Tensor:
    """As `Contract` defines it. Each label that is summed over is in both operands."""
    if a.dtype != b.dtype:
        raise UnsupportedError(f"multiplies {a.dtype} by {b.dtype}")
    sizes: dict[int, int] = {}
    for label, size in zip((*left, *right), a.shape + b.shape, strict=True):
        (sizes[label],) = broadcast_shape((sizes.get(label, 1),), (size,))
    shape = [sizes[label] for label in result]
    if not a.size or not b.size:
        return full(shape, 0, a.dtype)
    if not is_float(a.dtype) and bits(a.dtype) < 32:
        wide = a.astype("int32"), left, b.astype("int32"), right, result
        return contract(*wide, windowed=windowed).astype(a.dtype)
    if all(size == 1 for label, size in sizes.items() if label not in result):
        return _aligned(a, left, result) * _aligned(b, right, result)
    numbers = {label: number for number, label in enumerate(sizes)}
    first, second, third = (tuple(numbers[x] for x in each) for each in (left, right, result))
    return node(Contract(first, second, third, windowed), [a, b], shape, a.dtype)


def _aligned(x: Tensor, labels: Labels, result: Labels) -> Tensor:
    """With an axis for each label of the result. Its other axes have a size of one."""
    x = x.squeeze(*(axis for axis, label in enumerate(labels) if label not in result))
    kept = [label for label in labels if label in result]
    x = x.permute([kept.index(label) for label in result if label in kept])
    sizes = iter(x.shape)
    return x.reshape([next(sizes) if label in kept else 1 for label in result])


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """As in NumPy."""
    if not a.rank or not b.rank or a.shape[-1] != b.shape[max(b.rank - 2, 0)]:
        raise UnsupportedError(f"multiplies matrices of the shapes {a.shape} and {b.shape}")
    rows, terms, columns = -1, -2, -3
    batch = list(range(max(a.rank, b.rank, 2) - 2))
    left = [*batch, rows, terms][-a.rank :]
    right = [*batch, terms, columns][-b.rank :] if b.rank > 1 else [terms]
    return contract(a, left, b, right, [*batch, *[rows] * (a.rank > 1), *[columns] * (b.rank > 1)])


def transposed(x: Tensor) -> Tensor:
    return x.move(-1, -2) if x.rank > 1 else x


def flipped(x: Tensor, flip: int) -> Tensor:
    return transposed(x) if flip else x


def einsum(equation: str, operands: Sequence[Tensor]) -> Tensor:
    """The operands are contracted from left to right."""
    terms, result = _parsed(equation, operands)
    x, ours = _reduced(operands[0], terms[0], {*result}.union(*terms[1:]))
    for number in range(1, len(operands)):
        needed = {*result}.union(*terms[number + 1 :])
        y, theirs = _reduced(operands[number], terms[number], needed | {*ours})
        labels = [label for label in dict.fromkeys([*ours, *theirs]) if label in needed]
        x, ours = contract(x, ours, y, theirs, labels), labels
    return _aligned(x, ours, result)


def _parsed(equation: str, operands: Sequence[Tensor]) -> tuple[list[list[int]], list[int]]:
    """Letters become their codes, and the axes of an ellipsis negative numbers."""
    given, arrow, wanted = "".join(equation.split()).partition("->")
    texts = given.split(",")
    if len(texts) != len(operands) or set(given + wanted) - {*string.ascii_letters, ".", ","}:
        raise UnsupportedError(f"has the equation {equation!r}")

    def labels(text: str, hidden: int) -> list[int]:
        before, dots, after = text.partition("...")
        return [*map(ord, before), *range(-hidden if dots else 0, 0), *map(ord, after)]

    pairs = zip(texts, operands, strict=True)
    terms = [labels(text, x.rank - len(text.replace("...", ""))) for text, x in pairs]
    counts = Counter(label for term in terms for label in term)
    if arrow:
        return terms, labels(wanted, -min(0, *counts, 0))
    return terms, sorted(label for label, times in counts.items() if times == 1 or label < 0)


def _reduced(x: Tensor, labels: list[int], needed: set[int]) -> tuple[Tensor, list[int]]:
    """A repeated label takes a diagonal, and one that nothing else has is summed over."""
    for label, times in Counter(labels).items():
        for _ in range(times - 1):
            first, second = [axis for axis, each in enumerate(labels) if each == label][:2]
            x = indexing.diagonal(x, 0, first, second)
            labels = [*(each for a, each in enumerate(labels) if a not in (first, second)), label]
    axes = [axis for axis, label in enumerate(labels) if label not in needed]
    return reductions.total(x, axes).squeeze(*axes), [each for each in labels if each in needed]
