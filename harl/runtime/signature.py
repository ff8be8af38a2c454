"""What a compiled network takes and gives, and what it was made for. It travels in its file."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from harl.core.dtypes import Array
from harl.core.errors import HarlError
from harl.core.json_lines import Json
from harl.runtime.parameters import Parameter, one_for_each
from harl.sizes.ranges import Ranges, Sizes
from harl.sizes.shapes import ranges_of, shape_at, sizes_in, sources_of
from harl.sizes.symbolic import UNBOUNDED, from_json, name_of, symbol, to_json, varies

FUNCTION = "harl_signature"
VERSION = 4
"""A file gets the earliest version that can hold it: 3 brought ranges, and 4 parameters."""


@dataclasses.dataclass(frozen=True)
class Input:
    name: str
    shape: list[int]
    """Any of its sizes may be a `Size`."""
    dtype: str
    rows: int | None = None
    """In version 1, the rows of an embedding that it looks up. Its kernel takes the nearest."""

    @classmethod
    def like(cls, name: str, array: Array) -> Input:
        return cls(name, list(array.shape), array.dtype.name)


@dataclasses.dataclass(frozen=True)
class Output:
    name: str | None
    dtype: str
    nested: bool = False
    """Whether the name is that of several, such as `hidden_states`."""


@dataclasses.dataclass(frozen=True)
class Signature:
    inputs: list[Input]
    target: dict[str, Json]
    outputs: list[Output] | None = None
    """Version 1 doesn't tell."""
    parameters: list[Parameter] | None = None
    """Those of the model's `forward`. None if they are just the inputs."""

    @cached_property
    def ranges(self) -> Ranges:
        return ranges_of([each.shape for each in self.inputs])

    @property
    def is_bounded(self) -> bool:
        return all(high < UNBOUNDED for _, high in self.ranges.values())

    def to_json(self) -> str:
        inputs = [{**vars(each), "shape": list(map(to_json, each.shape))} for each in self.inputs]
        fields = dataclasses.asdict(dataclasses.replace(self, inputs=[])) | {"inputs": inputs}
        version = VERSION if self.parameters else 3 if self.ranges else 2
        later = {"parameters": fields.pop("parameters"), "ranges": self.ranges}
        return json.dumps({"version": version, **fields, **{k: v for k, v in later.items() if v}})

    @classmethod
    def parse(cls, text: str, origin: object) -> Signature:
        stored = json.loads(text)
        if stored["version"] > VERSION:
            raise HarlError(
                f"{origin} has format version {stored['version']}, and this HARL reads up to "
                f"{VERSION}. Upgrade HARL."
            )
        symbols = {name: symbol(name, *ends) for name, ends in stored.get("ranges", {}).items()}
        inputs = [
            Input(**each | {"shape": [from_json(size, symbols) for size in each["shape"]]})
            for each in stored["inputs"]
        ]
        outputs = [Output(**each) for each in stored.get("outputs", ())]
        parameters = [Parameter(**each) for each in stored.get("parameters") or ()]
        if order := stored.get("declared_order"):
            parameters = _out_of_order([each.name for each in inputs], order)
        return cls(inputs, stored["target"], outputs or None, parameters or None)


def _out_of_order(names: list[str], order: list[str]) -> list[Parameter]:
    """Up to version 3, a file's positions may not be `forward`'s. Those inputs then go by name."""
    return [
        dataclasses.replace(each, by_position=names[:end] == order[:end])
        for end, each in enumerate(one_for_each(names), 1)
    ]


def sizes_of(inputs: Sequence[Input], arrays: Sequence[Any], where: str = "") -> Sizes:
    """The symbols' values in these arrays, of any library. It raises if they don't fit."""
    for wanted, array in zip(inputs, arrays, strict=True):
        dtype, shape = str(array.dtype).removeprefix("torch."), tuple(array.shape)
        fits = all(varies(a) or a == b for a, b in zip(wanted.shape, shape, strict=False))
        if not fits or (dtype, len(shape)) != (wanted.dtype, len(wanted.shape)):
            raise HarlError(
                f"The input for {wanted.name}{where} is {dtype} of shape {shape}. "
                f"Give {wanted.dtype} of shape {tuple(wanted.shape)}."
            )
    sources = sources_of(declared := [each.shape for each in inputs])
    sizes = sizes_in(sources, [tuple(each.shape) for each in arrays])
    for name, (low, high) in ranges_of(declared).items():
        if not low <= sizes[name] <= high:
            raise HarlError(
                f"The input for {inputs[sources[name].number].name}{where} has {name}="
                f"{sizes[name]}, outside of the network's range, {name}={low}..{high}."
            )
    for wanted, array in zip(inputs, arrays, strict=True):
        expected = zip(wanted.shape, shape_at(wanted.shape, sizes), array.shape, strict=True)
        for size, value, seen in expected:
            if value != seen:
                bare = name_of(size)
                other = f"{inputs[sources[bare].number].name} has" if bare else "it should be"
                raise HarlError(
                    f"The inputs{where} disagree on {size}: {wanted.name} has {seen}, and "
                    f"{other} {value}."
                )
    return sizes
