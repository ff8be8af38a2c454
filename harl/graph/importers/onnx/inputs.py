"""An ONNX file's inputs: their sizes, fixed or varying, and an example of each."""

import math
from collections.abc import Mapping, Sequence

from onnx import TypeProto

from harl.core.dtypes import Array
from harl.core.errors import HarlError
from harl.graph.importers.model import made_up
from harl.graph.importers.onnx.registry import dtype_of
from harl.runtime.signature import Input, sizes_of
from harl.sizes.ranges import Ranges, require_known
from harl.sizes.shapes import shape_at
from harl.sizes.symbolic import symbol


def inputs_of(
    declared: Mapping[str, TypeProto.Tensor],
    given: Sequence[Array] | None,
    shapes: Mapping[str, Sequence[int]],
    ranges: Ranges,
) -> tuple[list[Input], dict[str, Array]]:
    """A dimension with no range is fixed, by the `given` examples or by the typed `shapes`."""
    if unknown := sorted(shapes.keys() - declared.keys()):
        raise HarlError(f"The model has no input {unknown[0]!r}, only {', '.join(declared)}.")
    labels = [each for name, kind in declared.items() for each in _dimensions(name, kind)]
    require_known(ranges, list(dict.fromkeys(each for each in labels if isinstance(each, str))))
    symbols = {name: symbol(name, *ends) for name, ends in ranges.items()}
    usual = {name: math.isqrt(low * high) for name, (low, high) in ranges.items()}
    inputs, example = [], {}
    for number, (name, kind) in enumerate(declared.items()):
        sizes = [_resolved(each, symbols) for each in _dimensions(name, kind)]
        dtype = dtype_of(kind.elem_type)
        if given:
            array = given[number]
        else:
            array = made_up(shapes.get(name) or shape_at(_known(name, sizes), usual), dtype)
        sizes = sizes if kind.HasField("shape") else list(array.shape)
        if len(sizes) != array.ndim or array.dtype.name != dtype or not _fits(sizes, array):
            raise HarlError(
                f"The input {name} is {array.dtype} of shape {array.shape}. "
                f"Give {dtype} of shape {tuple(sizes)}."
            )
        pairs = zip(sizes, array.shape, strict=True)
        inputs.append(Input(name, [seen if isinstance(n, str) else n for n, seen in pairs], dtype))
        example[name] = array
    sizes_of(inputs, list(example.values()))
    return inputs, example


def _dimensions(name: str, kind: TypeProto.Tensor) -> list[int | str]:
    return [
        dim.dim_value if dim.dim_value > 0 else dim.dim_param or f"{name}_dim{axis}"
        for axis, dim in enumerate(kind.shape.dim)
    ]


def _resolved(size: int | str, symbols: Mapping[str, int]) -> int | str:
    """Exporters name a sum of dimensions by its terms, as in `past_length + 1`."""
    if not isinstance(size, str) or size in symbols:
        return symbols[size] if isinstance(size, str) else size
    terms = [each.strip() for each in size.split("+")]
    if len(terms) > 1 and all(each in symbols or each.isdecimal() for each in terms):
        return sum(symbols[each] if each in symbols else int(each) for each in terms)
    return size


def _fits(sizes: Sequence[int | str], array: Array) -> bool:
    return all(n == seen for n, seen in zip(sizes, array.shape, strict=True) if isinstance(n, int))


def _known(name: str, sizes: Sequence[int | str]) -> list[int]:
    if open_ended := [size for size in sizes if isinstance(size, str)]:
        ones = "x".join(str(size if isinstance(size, int) else 1) for size in sizes)
        raise HarlError(
            f"The input {name} has a dynamic dimension: {'x'.join(map(str, sizes))}. Give its "
            f"range, as in ranges={dict.fromkeys(open_ended, (1, 64))} or --range "
            f"{open_ended[0]}=1..64. Or fix it, by example inputs or as in --shape {name}={ones}."
        )
    return [size for size in sizes if not isinstance(size, str)]
