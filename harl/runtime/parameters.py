"""The parameters of a model's `forward`, and a call's arguments as the network's inputs."""

import dataclasses
import enum
from collections import deque
from collections.abc import Iterator, Mapping, Sequence

from harl.core.errors import HarlError
from harl.runtime.caches import is_cache, tensors_of

OPAQUE = "another object"
"""Stands for a constant that can't be compared by its text."""


@dataclasses.dataclass(frozen=True)
class Parameter:
    name: str
    leaves: dict[str, int | str]
    """What the example held at each path in it, such as `[0]['mask']`: an input's number, or the
    text of a constant that is compiled in. The path of a bare value is empty."""
    by_position: bool = True

    @property
    def inputs(self) -> list[int]:
        return [each for each in self.leaves.values() if isinstance(each, int)]


def one_for_each(names: Sequence[str]) -> list[Parameter]:
    return [Parameter(name, {"": number}) for number, name in enumerate(names)]


def leaves_of(value: object, path: str = "") -> Iterator[tuple[str, object]]:
    """The values in nested lists, tuples, dicts, dataclasses and caches, each with its path."""
    value = tensors_of(value) if is_cache(value) else value
    if isinstance(value, Mapping | list | tuple):
        for key, each in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from leaves_of(each, f"{path}[{key!r}]")
    elif dataclasses.is_dataclass(value):
        for field in dataclasses.fields(value):
            yield from leaves_of(getattr(value, field.name, None), f"{path}.{field.name}")
    else:
        yield path, value


def text_of(constant: object) -> str:
    """It tells 2 from 2.0, which give an integer tensor different products."""
    plain = constant is None or isinstance(constant, int | float | str | enum.Enum)
    return repr(constant) if plain else OPAQUE


def bound(
    parameters: Sequence[Parameter],
    names: Sequence[str],
    positional: Sequence[object],
    named: Mapping[str, object],
) -> list[object]:
    """A value for each of the inputs, which have these `names`.

    A constant that is left out is the example's. The arrays of a nested parameter may also be given
    one by one, by position or by those names.
    """
    found: list[tuple[int, object]] = []
    left, rest = deque(positional), dict(named)
    for each in parameters:
        if left and each.by_position:
            if "" not in each.leaves and each.inputs and hasattr(left[0], "shape"):
                found += [(number, left.popleft()) for number in each.inputs if left]
            else:
                found += _matched(each, left.popleft())
        elif each.name in rest:
            found += _matched(each, rest.pop(each.name))
    found += [(_number_of(name, names), value) for name, value in rest.items()]
    if left or sorted(number for number, _ in found) != list(range(len(names))):
        given = ", ".join([f"{len(positional)} by position", *named])
        raise HarlError(f"The network's inputs are {_usage(parameters)}. It was given {given}.")
    values = dict(found)
    return [values[number] for number in range(len(names))]


def _matched(parameter: Parameter, value: object) -> list[tuple[int, object]]:
    given = dict(leaves_of(value))
    if given.keys() != parameter.leaves.keys() or any(
        isinstance(wanted, str) and not wanted == text_of(given[path]) != OPAQUE
        for path, wanted in parameter.leaves.items()
    ):
        raise HarlError(
            f"The network was compiled for {_described(parameter)}, and was given something else "
            "there. Tune the model again, with an example that holds such a value."
        )
    return [(n, given[path]) for path, n in parameter.leaves.items() if isinstance(n, int)]


def _described(parameter: Parameter) -> str:
    parts = (
        f"{parameter.name}{path}={'an array' if isinstance(leaf, int) else leaf}"
        for path, leaf in parameter.leaves.items()
    )
    return ", ".join(parts) or f"an empty {parameter.name}"


def _usage(parameters: Sequence[Parameter]) -> str:
    """Up to the last one that holds an array."""
    end = max((n + 1 for n, each in enumerate(parameters) if each.inputs), default=0)
    return ", ".join(
        (each.name if each.inputs else _described(each)) + " (by name)" * (not each.by_position)
        for each in parameters[:end]
    )


def _number_of(name: str, names: Sequence[str]) -> int:
    """-1 if there is none. An ONNX input also answers to the identifier that TVM makes of it."""

    def identifier(text: str) -> str:
        text = text.replace(".", "_")
        return text if text[:1].isalpha() or text[:1] == "_" else f"input_{text}"

    spellings = names if name in names else list(map(identifier, names))
    return spellings.index(name) if name in spellings else -1
