"""Workload names, such as `conv2d:14x14x256x256,stride=2`."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import TYPE_CHECKING

from harl.core.errors import HarlError, suggestion
from harl.sizes.ranges import Ranges, Sizes, parse_range, require_known
from harl.sizes.symbolic import Size, highest, lowest, symbol, symbols_of, value_of
from harl.workloads.catalogue import ACTIVATIONS, FAMILIES, Family, Options
from harl.workloads.models import MODELS

if TYPE_CHECKING:
    from harl.workloads.operators import Tensors

_OPTION = re.compile(r"([a-z_]+)\s*=\s*([^\s,:]*)")


@dataclass(frozen=True)
class Named:
    """A named workload with every option filled in. Its sizes and its batch may vary."""

    family: str
    sizes: tuple[int, ...]
    options: Options

    def __str__(self) -> str:
        options = "".join(f",{key}={_typed(value)}" for key, value in self.options.items())
        return f"{self.family}:{'x'.join(map(_typed, self.sizes))}{options}"

    @property
    def ranges(self) -> Ranges:
        sizes = [each for each in (*self.options.values(), *self.sizes) if isinstance(each, Size)]
        return {name: (each.low, each.high) for name, each in symbols_of(*sizes).items()}

    def at(self, values: Sizes) -> Named:
        """With these numbers, or TVM's variables, for what varies."""
        options = {
            key: value_of(each, values) if isinstance(each, Size) else each
            for key, each in self.options.items()
        }
        return Named(self.family, tuple(value_of(each, values) for each in self.sizes), options)

    def tensors(self) -> Tensors:
        """The operator's TE tensors: its inputs, then its output."""
        from tvm import te

        from harl.workloads import operators

        # The smallest sizes show whether a window fits.
        named = self.at({name: low for name, (low, _) in self.ranges.items()})
        tensors = operators.build(self.family, named.sizes, named.options)
        if not self.ranges:
            return tensors
        named = self.at({name: te.var(name, "int32") for name in self.ranges})
        return operators.build(self.family, named.sizes, named.options)


def parse(name: str, ranges: Ranges | None = None) -> Named:
    """Read `family:sizes[,option=value...]`. The `ranges` replace the sizes of their names."""
    head, _, rest = re.sub(r"\s*(\.\.\.?|\u2026)\s*", "..", name.lower()).partition(":")
    head = head.strip().replace("-", "_")
    if head not in FAMILIES:
        near = suggestion(head, [*FAMILIES, *MODELS])
        raise HarlError(
            f"Unknown workload {name!r}.{near} Type a name and its sizes, such as "
            f"gemm:512x512x512, or file.py:function. The names are {', '.join(FAMILIES)}."
        )
    family = FAMILIES[head]
    try:
        sizes = _sizes(_OPTION.sub("", rest), family)
        options = _options(_OPTION.findall(rest), family)
    except ValueError as error:
        raise HarlError(
            f"Can't read the workload {name!r}: {error}. Type {head}:{'x'.join(family.sizes)}, "
            f"such as {head}:{family.example}."
        ) from None
    labels = [label.lower() for label in family.sizes]
    ranges = {label.lower(): ends for label, ends in (ranges or {}).items()}
    require_known(ranges, labels + ["batch"] * ("batch" in options))
    given = {label: symbol(label, *ends) for label, ends in ranges.items()}
    options |= {"batch": given["batch"]} if "batch" in given else {}
    return Named(head, tuple(map(given.get, labels, sizes)), options)


def spelling(name: str) -> str:
    """The general form of a family's names, with each option's default."""
    family = FAMILIES[name]
    defaults = {k: "(kernel-1)//2" if v is None else v for k, v in family.options.items()}
    return f"{name}:{'x'.join(family.sizes)}" + "".join(f"[,{k}={v}]" for k, v in defaults.items())


def _sizes(text: str, family: Family) -> tuple[int, ...]:
    words = [word for word in re.split(r"[x\u00d7*,:\s]+", text) if word]
    if len(words) != len(family.sizes):
        raise ValueError(f"it takes {len(family.sizes)} sizes, not {len(words)}")
    return tuple(_size(label, word) for label, word in zip(family.sizes, words, strict=True))


def _options(typed: list[tuple[str, str]], family: Family) -> Options:
    options: Options = {**family.options, "dtype": "float32"}
    words = {"dtype": family.dtypes, "activation": ACTIVATIONS}
    if len(dict(typed)) < len(typed):
        raise ValueError("an option is given twice")
    for key, value in typed:
        if key not in options:
            raise ValueError(f"it has no option {key!r}, only {', '.join(options)}")
        if key == "batch":
            options[key] = _size(key, value)
        elif key not in words:
            options[key] = _count(key, value, least=0 if key == "padding" else 1)
        elif value in words[key]:
            options[key] = value
        else:
            raise ValueError(f"{key} is one of {', '.join(words[key])}, not {value!r}")
    if "padding" in options and options["padding"] is None:
        options["padding"] = (options["kernel"] - 1) // 2
    if "int" in options["dtype"] and options.get("activation", "none") not in ("relu", "none"):
        raise ValueError(f"{options['activation']} needs a floating-point dtype")
    return options


def _size(label: str, word: str) -> int:
    if ".." not in word:
        return _count(label, word)
    return symbol(label.lower(), *parse_range(label, word))


def _typed(value: object) -> str:
    return f"{lowest(value)}..{highest(value)}" if isinstance(value, Size) else str(value)


def _count(label: str, word: str, least: int = 1) -> int:
    if not re.fullmatch(r"[+-]?[0-9]+", word):
        raise ValueError(f"{label} must be a whole number, not {word!r}")
    if int(word) < least:
        raise ValueError(f"{label} must be at least {least}, not {word}")
    if int(word) >= 2**31:
        raise ValueError(f"{label} is too large: it must be below {2**31:,}")
    return int(word)
