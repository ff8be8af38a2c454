"""Whether two results agree, and how far rounding alone moves a graph's."""

from collections.abc import Mapping, Sequence

import ml_dtypes
import numpy as np

from harl.core.dtypes import HALVES, Array, carried, is_float
from harl.graph.ops.primitives import Argsort, Contract, Map, Reduce, Scan
from harl.graph.ops.scalars import APPROXIMATE
from harl.graph.ops.tensor import Tensor, compute, evaluate
from harl.graph.settings import TOLERANCE


def mismatch(ours: Array, theirs: Array, share: float, spread: Array | float = 0) -> str | None:
    """Each result is judged on its own scale, however small that is. None if they agree."""
    if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
        return f"it is {ours.dtype} of shape {ours.shape}, not {theirs.dtype} of {theirs.shape}"
    if theirs.dtype.kind == "c":
        ours, theirs = carried(ours), carried(theirs)
    actual, exact = ours.astype(np.float64), theirs.astype(np.float64)
    allowed = TOLERANCE.spreads * np.asarray(spread)
    with np.errstate(all="ignore"):
        if is_float(theirs.dtype.name):
            halves = theirs.dtype.name in HALVES
            share = max(
                share, halves * TOLERANCE.roundings * float(ml_dtypes.finfo(theirs.dtype).eps)
            )
            allowed = allowed + share * (abs(exact) + _scale(theirs))
        near = np.isinf(spread) | (np.isfinite(exact) & (abs(actual - exact) < allowed))
        wrong = ~((ours == theirs) | near | (np.isnan(actual) & np.isnan(exact)))
    if not wrong.any():
        return None
    first = np.unravel_index(np.argmax(wrong), wrong.shape)
    place = [int(index) for index in first]
    count = f"{wrong.sum()} of the {wrong.size} elements are wrong"
    return f"{count}; {place} is {ours[first]}, not {theirs[first]}"


def _scale(values: Array) -> float:
    """A masked score's stand-in for minus infinity says nothing of the others' size."""
    sizes = abs(values.astype(np.float64))
    ordinary = sizes[sizes < min(float(ml_dtypes.finfo(values.dtype).max) / 4, 1e150)]
    return float(np.sqrt(np.mean(ordinary**2))) if ordinary.size else 0.0


def spreads(
    results: Sequence[Tensor], inputs: Mapping[Tensor, Array], *, ties: bool
) -> list[Array]:
    """How far each element moves if every inexact step is rounded otherwise.

    It is far where a value lies at the edge of a quantisation step, and where terms cancel. One
    such step moves all that follows it, so no element's is below the mean. With `ties`, equal
    values are also sorted otherwise.
    """
    random = np.random.default_rng(0)

    def noisy(t: Tensor, operands: Sequence[Array]) -> Array:
        if ties and isinstance(t.op, Argsort):
            return np.lexsort((random.random(t.shape), operands[0]))
        if t.op == Map("rint"):
            return compute(
                t, [operands[0] + random.uniform(-TOLERANCE.edge, TOLERANCE.edge, t.shape)]
            )
        value = compute(t, operands)
        if not _is_inexact(t):
            return value
        epsilon = ml_dtypes.finfo(value.dtype).eps * (
            1 if t.dtype in HALVES else TOLERANCE.noise_epsilons
        )
        floor = _scale(value if isinstance(t.op, Contract) else operands[0])
        sizes = abs(value.astype(np.float64)) + floor * (not isinstance(t.op, Map))
        noise = np.nan_to_num(sizes, posinf=0) * float(epsilon) * random.uniform(-1, 1, t.shape)
        return np.asarray(value + noise).astype(value.dtype)

    with np.errstate(all="ignore"):
        runs = []
        for step in [compute, *[noisy] * TOLERANCE.noisy_runs]:
            values = evaluate(results, inputs, step)
            runs.append([values[t].astype(np.float64) for t in results])
        return [_spread(np.stack(each)) for each in zip(*runs, strict=True)]


def _is_inexact(t: Tensor) -> bool:
    if isinstance(t.op, Map | Reduce | Scan):
        rounded = t.op.function in (*APPROXIMATE, "multiply", "divide")
        return is_float(t.dtype) and (rounded or (t.op.function == "add" and t.op != Map("add")))
    return is_float(t.dtype) and isinstance(t.op, Contract)


def _spread(runs: Array) -> Array:
    same = (runs == runs[0]) | (np.isnan(runs) & np.isnan(runs[0]))
    moves = np.where(same, 0, abs(runs - runs[0])).max(0)
    finite = np.isfinite(moves)
    return np.where(finite, np.maximum(moves, _scale(moves)), np.inf)
