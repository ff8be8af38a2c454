"""`dynamic_shapes`, as `torch.export` takes it, and the ranges that an exported program has."""

import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.dynamic_shapes import Dim, _combine_args, _tree_map_with_path
from torch.utils import _pytree as pytree

from harl.core.errors import HarlError, brief
from harl.graph.importers.pytorch.registry import traced
from harl.graph.importers.pytorch.symbols import Symbols, bounds_of
from harl.sizes.ranges import Ranges, require_known
from harl.sizes.symbolic import UNBOUNDED, symbol

Arguments = tuple[tuple[object, ...], dict[str, object]]
Axes = Mapping[int, Any]
"""Those of a tensor that vary, each with its `Dim`."""


def by_name(module: torch.nn.Module, arguments: Arguments, dynamic_shapes: Any) -> dict[str, Any]:
    """A dict of shapes may name the keywords that `forward` takes as `**kwargs` directly."""
    given: dict[str, Any] = _combine_args(module, *arguments)
    for name, each in inspect.signature(module.forward).parameters.items():
        is_left_out = isinstance(dynamic_shapes, dict) and name not in dynamic_shapes
        if each.kind is each.VAR_KEYWORD and is_left_out:
            given |= given.pop(name, {})
    return given


def axes_of(module: torch.nn.Module, arguments: Arguments, dynamic_shapes: Any) -> list[Axes]:
    """For each tensor among the arguments. No tensor may be among them twice."""
    found: dict[int, Axes] = {}

    def note(_: object, value: object, dims: Any) -> None:
        if isinstance(value, torch.Tensor) and dims is not None:
            pairs = dims.items() if isinstance(dims, dict) else enumerate(dims)
            found[id(value)] = {
                range(value.dim())[axis]: dim for axis, dim in pairs if _varies(dim)
            }

    try:
        given: Any = by_name(module, arguments, dynamic_shapes)
        if isinstance(dynamic_shapes, list | tuple):
            given = type(dynamic_shapes)(given.values())
        _tree_map_with_path(note, given, dynamic_shapes, tree_name="inputs")
    except (RuntimeError, TypeError, ValueError, LookupError) as error:
        raise HarlError(
            f"dynamic_shapes doesn't fit the example ({brief(error)}). Give an entry for each "
            "input, as in ({0: Dim('batch', max=8), 1: Dim('length', max=256)},)."
        ) from None
    tensors = [each for each in pytree.tree_leaves(arguments) if isinstance(each, torch.Tensor)]
    return [found.get(id(each), {}) for each in tensors]


def for_tracing(arguments: Arguments, axes: list[Axes]) -> tuple[Arguments, Any]:
    """With their `dynamic_shapes`. `torch.export` would fix a size of one, so that is doubled."""
    left, shapes = iter(axes), torch.export.ShapesCollection()  # type: ignore[no-untyped-call]

    def widened(tensor: torch.Tensor) -> torch.Tensor:
        for axis, dim in (dims := next(left)).items():
            if isinstance(dim, Dim) and not dim.min <= tensor.shape[axis] <= dim.max:
                raise HarlError(
                    f"The example has {dim.__name__}={tensor.shape[axis]}, outside of its range, "
                    f"{max(dim.min, 1)}..{dim.max}."
                )
            tensor = torch.cat([tensor, tensor], axis) if tensor.shape[axis] == 1 else tensor
        shapes[tensor] = dict(dims)
        return tensor

    return pytree.tree_map_only(torch.Tensor, widened, arguments), shapes


def symbols_in(program: ExportedProgram, axes: list[Axes], ranges: Ranges) -> Symbols:
    """`ranges` may narrow the program's own, and take in the size 1, which it is checked at."""
    names: dict[Any, tuple[str, int, int]] = {}
    for label, size, dim in _dynamic_axes(program, axes):
        for formula in size.node.expr.free_symbols:
            root = getattr(dim, "root", dim)
            low, high = bounds_of(program.range_constraints[formula])
            if isinstance(root, Dim):
                names[formula] = root.__name__, max(root.min, low if low > 2 else 1), high
            else:
                names.setdefault(formula, (label, max(low, 1), high))
    require_known(ranges, [name for name, *_ in names.values()])
    known = {}
    for formula, (name, low, high) in names.items():
        first, last = ranges.get(name, (low, high))
        if last == UNBOUNDED:
            raise HarlError(
                f"The dynamic dimension {name} has no upper bound. Give it one, as in "
                f"Dim({name!r}, max=512), or pass ranges={{{name!r}: (1, 512)}}."
            )
        if last > high or first < low > 2:
            raise HarlError(f"The model takes only {name}={low}..{high}, not {first}..{last}.")
        known[formula] = symbol(name, first, last)
    return Symbols(known)


def _dynamic_axes(program: ExportedProgram, axes: list[Axes]) -> Iterator[tuple[str, Any, Any]]:
    """A name for each, its size, and its `Dim` if that is known."""
    given, left = set(program.graph_signature.user_inputs), iter(axes)
    for node in program.graph.find_nodes(op="placeholder"):
        if node.name in given and isinstance(like := traced(node), torch.Tensor):
            dims = next(left, {})
            for axis, size in enumerate(like.shape):
                if isinstance(size, torch.SymInt):
                    yield f"{node.name}_dim{axis}", size, dims.get(axis)
        elif isinstance(traced(node), torch.SymInt):
            raise HarlError(f"The input {node.name} is a number that varies. Pass it as a tensor.")


def _varies(dim: object) -> bool:
    return dim is not None and not isinstance(dim, int) and dim != Dim.STATIC
