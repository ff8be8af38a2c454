"""Objectives and a cap on memory, as they are given and typed."""

import math
import numbers
import re
from collections.abc import Mapping

from harl.core.errors import HarlError, suggestion
from harl.core.goal import OBJECTIVES, Goal
from harl.core.limits import require_count

_BYTES = {"": 1, "b": 1, "kb": 10**3, "mb": 10**6, "gb": 10**9}
_BYTES |= {"kib": 2**10, "mib": 2**20, "gib": 2**30}


def goal_of(objectives: object, max_workspace_bytes: int | None) -> Goal:
    require_count("The cap on the workspace, in bytes,", max_workspace_bytes)
    cap = None if max_workspace_bytes is None else int(max_workspace_bytes)
    if objectives is None:
        return Goal(max_workspace_bytes=cap)
    if not isinstance(objectives, Mapping):
        raise HarlError("objectives must be a dict, such as {'latency': 1, 'workspace': 0.2}.")
    for name, weight in objectives.items():
        if name not in OBJECTIVES:
            raise HarlError(
                f"Unknown objective {name!r}.{suggestion(str(name), OBJECTIVES)} "
                f"The objectives are {', '.join(OBJECTIVES)}."
            )
        real = isinstance(weight, numbers.Real) and not isinstance(weight, bool)
        if not real or not 0 <= weight < math.inf:
            raise HarlError(f"The weight of {name} must be a number, 0 or more, not {weight!r}.")
    if not (most := max(objectives.values(), default=0)):
        raise HarlError("No objective has a weight above 0. Give at least one, such as latency=1.")
    shares = [float(objectives.get(name, 0) / most) for name in OBJECTIVES]
    latency, workspace, traffic = (round(share / sum(shares), 9) for share in shares)
    return Goal(latency, workspace, traffic, cap)


def parse_objectives(text: str) -> dict[str, float]:
    """From `latency=1,workspace=0.2`. A name alone has the weight 1."""
    weights = {}
    for part in re.sub(r"\s*[=:]\s*", "=", text.lower()).replace(",", " ").split():
        name, given, weight = part.partition("=")
        try:
            if name in weights:
                raise ValueError
            weights[name] = float(weight) if given else 1.0
        except ValueError:
            raise HarlError(
                f"Can't read {part!r}. Type each objective once, as in latency=1,workspace=0.2."
            ) from None
    return weights


def parse_size(text: str) -> int:
    """Bytes, from `4096`, `256KiB` or `1.5 MB`."""
    match = re.fullmatch(r"([0-9]{1,15}\.?[0-9]*|\.[0-9]+)\s*([a-z]*)", text.strip().lower())
    if match and match[2] in ("k", "m", "g"):
        letter = match[2].upper()
        raise HarlError(
            f"{text.strip()!r} may count in 1,000s or in 1,024s. "
            f"Type {match[1]}{letter}B or {match[1]}{letter}iB."
        )
    if not match or match[2] not in _BYTES:
        raise HarlError(f"Can't read the size {text!r}. Type it as 4096, 256KiB or 1.5MB.")
    return int(float(match[1]) * _BYTES[match[2]])
