"""Sums, extremes, running results and sorting."""

from collections.abc import Callable

from harl.core.dtypes import is_float
from harl.graph.importers.onnx.registry import ONNX, Given, in_float32, number, numbers
from harl.graph.ops import indexing, reductions
from harl.graph.ops.reductions import Axes
from harl.graph.ops.tensor import Tensor

Reduction = Callable[[Tensor, Axes], Tensor]


def _real(x: Tensor) -> Tensor:
    return x if is_float(x.dtype) else x.astype("float64")


def _reduces(name: str, reduction: Reduction) -> None:
    @ONNX.add(f"Reduce{name}")
    @in_float32
    def convert(x: Tensor, axes: Given, *, keepdims: int, noop_with_empty_axes: int = 0) -> Tensor:
        chosen = numbers(axes) or ([] if noop_with_empty_axes else None)
        result = reduction(x, chosen)
        return result if keepdims else reductions.dropped(result, chosen)


_REDUCTIONS: dict[str, Reduction] = {
    "Sum": reductions.total,
    "Mean": lambda x, axes: reductions.mean(_real(x), axes),
    "Max": reductions.amax,
    "Min": reductions.amin,
    "Prod": lambda x, axes: reductions.reduce("multiply", x, axes),
    "L1": lambda x, axes: reductions.total(abs(x), axes),
    "L2": lambda x, axes: reductions.norm(_real(x), 2, axes),
    "SumSquare": lambda x, axes: reductions.total(x * x, axes),
    "LogSum": lambda x, axes: reductions.total(_real(x), axes).map("log"),
    "LogSumExp": lambda x, axes: reductions.logsumexp(_real(x), axes),
}
for _name, _reduction in _REDUCTIONS.items():
    _reduces(_name, _reduction)


def _finds(name: str, extreme: Reduction) -> None:
    @ONNX.add(name)
    def convert(x: Tensor, *, axis: int, keepdims: int, select_last_index: int = 0) -> Tensor:
        found = reductions.position(x, extreme(x, [axis]), axis, last=bool(select_last_index))
        return found if keepdims else found.squeeze(axis)


_finds("ArgMax", reductions.amax)
_finds("ArgMin", reductions.amin)


def _scans(name: str, function: str, first: int) -> None:
    @ONNX.add(name)
    def convert(x: Tensor, axis: Tensor, *, exclusive: int, reverse: int) -> Tensor:
        along, step = x.axis(number(axis)), -1 if reverse else 1
        x, widths = x.slice(along, None, None, step), [0] * (x.rank - along - 1)
        x = indexing.pad(x, [exclusive, *widths], [-exclusive, *widths], first)
        return reductions.scan(function, x, along).slice(along, None, None, step)


_scans("CumSum", "add", 0)
_scans("CumProd", "multiply", 1)
ONNX.add("LogCumSumExp")(lambda x, *, axis: reductions.scan("logaddexp", x, axis))


@ONNX.add("TopK", "sorted")
def _top(x: Tensor, k: Given, *, axis: int, largest: int = 1) -> tuple[Tensor, Tensor]:
    return reductions.top(x, number(k), axis, descending=bool(largest))
