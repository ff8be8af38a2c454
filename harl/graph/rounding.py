"""How far rounding alone moves a graph's results, from NumPy runs with noise in each inexact step.

It moves them far where terms cancel, and where a value lies at the edge of a quantisation step.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

import ml_dtypes
import numpy as np

from harl.core.dtypes import HALVES, Array, computed_as, is_float
from harl.graph.ops.primitives import Argsort, Contract, Map, Permute, Reduce, Reshape, Scan
from harl.graph.ops.recurrent import Recurrence
from harl.graph.ops.scalars import APPROXIMATE
from harl.graph.ops.tensor import Tensor, compute, evaluate, evaluate_in_turn
from harl.graph.settings import GRAPH, TOLERANCE
from harl.graph.tolerance import sample_of, scale_of


class Rounding:
    """The runs for one set of inputs. With `ties`, equal values are also sorted in other orders."""

    def __init__(
        self, results: Sequence[Tensor], inputs: Mapping[Tensor, Array], *, ties: bool
    ) -> None:
        self._results, self._inputs, self._ties = results, inputs, ties
        self._plain: dict[Tensor, Array] = {}
        self._moves: dict[Tensor, Array] = {}
        self.runs = 0
        """The noisy ones so far."""

    def add_run(self) -> None:
        """No spread shrinks by it, so an error that the runs so far explain needs no further."""
        self._plain = self._plain or evaluate(self._results, self._inputs)
        for t, value in self._noisy_run(self.runs):
            self._moves[t] = np.maximum(self._moves.get(t, 0), _moves(self._plain[t], value))
        self.runs += 1

    def spread(self, result: Tensor) -> Array | float:
        return _spread(self._moves[result]) if self.runs else 0

    def side_by_side(self) -> Iterator[tuple[Tensor, Array, Array]]:
        """Each result with its value and its spread over all the runs. None of them is kept."""
        noisy = map(self._noisy_run, range(TOLERANCE.noisy_runs))
        exact = evaluate_in_turn(self._results, self._inputs)
        for (t, plain), *others in zip(exact, *noisy, strict=True):
            yield t, plain, _spread(np.max([_moves(plain, value) for _, value in others], 0))

    def _noisy_run(self, seed: int) -> Iterator[tuple[Tensor, Array]]:
        step = partial(_noisy, random=np.random.default_rng(seed), ties=self._ties)
        return evaluate_in_turn(self._results, self._inputs, step)


@np.errstate(all="ignore")
def _noisy(
    t: Tensor, operands: Sequence[Array], *, random: np.random.Generator, ties: bool
) -> Array:
    if ties and isinstance(t.op, Argsort):
        return np.lexsort((random.random(t.shape), operands[0]))
    if isinstance(t.op, Recurrence):
        return t.op.evaluate_with(operands, partial(_noisy, random=random, ties=ties))
    if t.op == Map("rint"):
        return compute(t, [operands[0] + np.float32(TOLERANCE.edge / 128) * _bytes(t, random)])
    value = compute(t, operands)
    if not _is_inexact(t):
        return value
    noise = np.abs(value, out=np.empty(t.shape, computed_as(t.dtype)))
    if not isinstance(t.op, Map):
        noise += scale_of(sample_of(value if isinstance(t.op, Contract) else operands[0]))
    noise *= _epsilon(t.dtype) * (1 if t.dtype in HALVES else TOLERANCE.noise_epsilons)
    if isinstance(t.op, Contract) or (isinstance(t.op, Reduce | Scan) and t.op.function == "add"):
        noise += _error_of_sum(t, operands)
    np.copyto(noise, 0, where=~np.isfinite(noise))
    noise /= 128
    noise *= _bytes(t, random)
    noise += value
    return noise.astype(value.dtype, copy=False)


def _error_of_sum(t: Tensor, operands: Sequence[Array]) -> Array:
    """It is in proportion to the sum of the terms' magnitudes, however small their sum is.

    Where the terms of one sign come first, it also grows with the root of their count.
    """
    magnitudes, source = list(map(np.abs, operands)), t
    if isinstance(t.op, Contract):
        if t.op.bytes_of is not None:  # A word has two signs.
            magnitudes = [each & 0x7FFF7FFF for each in operands]
        magnitudes[0] = magnitudes[0] if t.op.softmax is None else operands[0]
        terms = math.prod(operands[0].shape[t.op.left.index(label)] for label in t.op.terms)
    else:
        length = t.shape[1] if isinstance(t.op, Scan) else operands[0].size // t.size
        terms = min(length, GRAPH.long_sum)
        # We keep a long sum in float64, but the original rounds it in the type of its terms.
        while isinstance(source.op, Reduce | Scan | Reshape | Permute) or source.op == Map("cast"):
            source = source.operands[0]
    types = [computed_as(each.dtype) for each in (t, source) if is_float(each.dtype)]
    epsilons = max(TOLERANCE.sum_epsilons, TOLERANCE.sum_growth * math.sqrt(terms))
    error = compute(replace(t, dtype=types[0]), magnitudes)
    error *= epsilons * max(map(_epsilon, types))
    return error


def _epsilon(dtype: str) -> float:
    return float(ml_dtypes.finfo(dtype).eps)


def _bytes(t: Tensor, random: np.random.Generator) -> Array:
    """From -128 to 127. They are fine enough, and several times as quick as random floats."""
    codes = random.bit_generator.random_raw(t.size // 8 + 1).view(np.int8)
    return np.asarray(codes[: t.size]).reshape(t.shape)


def _is_inexact(t: Tensor) -> bool:
    if isinstance(t.op, Map | Reduce | Scan):
        rounded = t.op.function in (*APPROXIMATE, "multiply", "divide")
        return is_float(t.dtype) and (rounded or (t.op.function == "add" and t.op != Map("add")))
    return is_float(t.dtype) and isinstance(t.op, Contract)


@np.errstate(all="ignore")
def _moves(plain: Array, noisy: Array) -> Array:
    plain, noisy = plain.astype(np.float64), noisy.astype(np.float64)
    return np.where((plain == noisy) | (np.isnan(plain) & np.isnan(noisy)), 0, abs(noisy - plain))


def _spread(moves: Array) -> Array:
    """One flipped step moves all that follows it, so no element's spread is below the mean."""
    return np.where(np.isfinite(moves), np.maximum(moves, scale_of(moves)), np.inf)
