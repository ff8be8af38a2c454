"""What a compiled network takes and gives, and what it was made for. It travels in its file."""

from __future__ import annotations

import dataclasses
import json

from harl.core.dtypes import Array
from harl.core.errors import HarlError
from harl.core.json_lines import Json

FUNCTION = "harl_signature"
VERSION = 2


@dataclasses.dataclass(frozen=True)
class Input:
    name: str
    shape: list[int]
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
    declared_order: list[str] | None = None
    """The inputs in the order of the model's `forward`, if that is another."""

    def to_json(self) -> str:
        return json.dumps({"version": VERSION, **dataclasses.asdict(self)})

    @classmethod
    def parse(cls, text: str, origin: object) -> Signature:
        stored = json.loads(text)
        if stored["version"] > VERSION:
            raise HarlError(
                f"{origin} has format version {stored['version']}, and this HARL reads up to "
                f"{VERSION}. Upgrade HARL."
            )
        inputs = [Input(**each) for each in stored["inputs"]]
        outputs = [Output(**each) for each in stored.get("outputs", ())]
        return cls(inputs, stored["target"], outputs or None, stored.get("declared_order"))
