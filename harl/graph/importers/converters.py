"""Converters, and the one way to call them: an argument that one doesn't read is a refusal.

A converter reads an argument by having a parameter for it, and ruff reports a parameter that is not
used. Positional parameters take the operands in order. Keyword-only ones take arguments by name.
"""

from __future__ import annotations

import inspect
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

from harl.core.errors import HarlError, brief
from harl.graph.ops.tensor import Origin, Tensor, UnsupportedError
from harl.sizes.symbolic import VaryingError

Value = Any
"""An argument or a result of an operator: tensors, numbers, text, or lists of those."""
Function = TypeVar("Function", bound=Callable[..., Value])
Preparation = Callable[[list[Value], Any], list[Value]]
"""From the operands and the call, what the converter is given: promoted operands, for example."""
CALL = "call"
"""The parameter that is given what the importer knows about the call."""
MISUSES = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError, VaryingError)
"""What a converter raises on operands that its operator's specification rules out."""
MOST_PLACES = 3
OUT_OF_SCOPE = "is outside our scope"
DATA_DEPENDENT = "gives a shape that depends on the data"


@dataclass(frozen=True)
class Argument:
    name: str
    value: Value
    is_default: bool
    is_operand: bool


@dataclass(frozen=True)
class Converter:
    function: Callable[..., Value]
    unused: frozenset[str]
    """The arguments that change no value at inference, or that the result's shape already tells."""
    prepare: Preparation | None

    @cached_property
    def _parameters(self) -> list[inspect.Parameter]:
        return list(inspect.signature(self.function).parameters.values())

    def bind(self, given: Sequence[Argument], call: object) -> tuple[list[Value], dict[str, Value]]:
        left, operands, options = list(given), [], {}

        def take(name: str | None) -> Value:
            """By its name, or with None the next operand."""
            for place, each in enumerate(left):
                if each.is_operand if name is None else each.name == name:
                    return left.pop(place).value
            return None

        for parameter in self._parameters:
            name = parameter.name
            if parameter.kind is parameter.VAR_POSITIONAL:
                operands += [each.value for each in left if each.is_operand]
                left = [each for each in left if not each.is_operand]
                continue
            by_position = parameter.kind is not parameter.KEYWORD_ONLY
            value = take(None) if by_position else None
            # An older opset may have as an attribute what a newer has as an operand.
            if value is None and not (by_position and any(each.is_operand for each in left)):
                value = take(name)
            if value is None and parameter.default is not parameter.empty:
                value = parameter.default
            if by_position:
                operands.append(value)
            else:
                options[name] = call if name == CALL else value
        if unread := [a for a in left if not a.is_default and a.name not in self.unused]:
            raise UnsupportedError(
                f"has {', '.join(map(_shown, unread))}, which is not implemented"
            )
        return operands, options

    def __call__(self, given: Sequence[Argument], call: object) -> Value:
        operands, options = self.bind(given, call)
        return self.function(
            *(self.prepare(operands, call) if self.prepare else operands), **options
        )


def _shown(argument: Argument) -> str:
    plain = isinstance(argument.value, int | float | str | list | tuple)
    return f"{argument.name}={argument.value!r:.40}" if plain else f"the argument {argument.name}"


class Converters(dict[str, Converter]):
    def __init__(self, unused: str = "") -> None:
        self._unused = unused

    def add(
        self, names: str, unused: str = "", prepare: Preparation | None = None
    ) -> Callable[[Function], Function]:
        """Both the names and the unused arguments are separated by spaces."""

        def added(function: Function) -> Function:
            converter = Converter(function, frozenset(f"{self._unused} {unused}".split()), prepare)
            self.update(dict.fromkeys(names.split(), converter))
            return function

        return added

    def add_all(
        self, functions: dict[str, Callable[..., Value]], prepare: Preparation | None = None
    ) -> None:
        for names, function in functions.items():
            self.add(names, prepare=prepare)(function)


@dataclass(frozen=True)
class Refusal:
    origin: Origin
    reason: str

    @classmethod
    def of(cls, origin: Origin, error: Exception) -> Refusal:
        planned = isinstance(error, UnsupportedError | VaryingError)
        return cls(origin, str(error) if planned else f"is malformed ({brief(error)})")


class RefusedError(HarlError):
    """It names every operator that can't be taken."""

    def __init__(self, refusals: Sequence[Refusal]) -> None:
        self.refusals = refusals
        places: defaultdict[tuple[str, str], dict[str, None]] = defaultdict(dict)
        for each in refusals:
            places[each.origin.operator, each.reason][each.origin.place] = None
        lines = ["HARL can't take this model:"]
        for (operator, reason), found in places.items():
            more = f" and {len(found) - MOST_PLACES} more" if len(found) > MOST_PLACES else ""
            lines.append(
                f"  {operator} {reason}. It is at {', '.join([*found][:MOST_PLACES])}{more}."
            )
        super().__init__("\n".join(lines))

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self.refusals,)


def added(x: Tensor, bias: Tensor | None) -> Tensor:
    return x if bias is None else x + bias.astype(x.dtype)


def scaled(x: Tensor, factor: float) -> Tensor:
    return x if factor == 1 else x * factor
