"""The shapes of an ONNX file's inputs, as they are typed."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

from harl.core.errors import HarlError

MAX_ELEMENTS = 2**31


@dataclass(frozen=True)
class InputShapes:
    """In the place of example inputs, which are then made up."""

    by_name: dict[str, tuple[int, ...]]

    @classmethod
    def parse(cls, texts: Sequence[str]) -> InputShapes:
        shapes = {}
        for text in texts:
            name, _, sizes = text.rpartition("=")
            words = re.split(r"[xX\u00d7*,\s]+", sizes.strip())
            if not name.strip() or not all(re.fullmatch(r"[1-9][0-9]{0,9}", w) for w in words):
                raise HarlError(f"Can't read the shape {text!r}. Type it as input_ids=1x128.")
            shapes[name.strip()] = tuple(map(int, words))
            if math.prod(shapes[name.strip()]) >= MAX_ELEMENTS:
                raise HarlError(f"{text!r} is too large: the limit is {MAX_ELEMENTS:,} elements.")
        return cls(shapes)

    @classmethod
    def typed_for(cls, workload: str, texts: Sequence[str]) -> InputShapes | None:
        """From a command's `--shape` options, if it has any."""
        if texts and not workload.strip().lower().endswith(".onnx"):
            raise HarlError("--shape is for an ONNX file. A name has its own sizes.")
        return cls.parse(texts) if texts else None
