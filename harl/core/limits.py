"""When a run stops."""

import math
import numbers
import re
from dataclasses import dataclass

from harl.core.errors import HarlError

_SECONDS = {
    **dict.fromkeys(("", "s", "sec", "secs", "second", "seconds"), 1),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600),
}
_PART = r"([0-9]+\.?[0-9]*|\.[0-9]+)\s*([a-z]*)\s*"


@dataclass(frozen=True)
class Limits:
    time_limit_s: float | None = None
    max_trials: int | None = None

    def __post_init__(self) -> None:
        seconds: object = self.time_limit_s
        if seconds is not None and (
            isinstance(seconds, bool)
            or not isinstance(seconds, numbers.Real)
            or not 0 < float(seconds) < math.inf
        ):
            raise HarlError(
                f"The time limit must be a number of seconds above 0, such as 30, not {seconds!r}."
            )
        require_count("The trial limit", self.max_trials)

    @property
    def none(self) -> bool:
        return self.time_limit_s is None and self.max_trials is None


def require_count(what: str, value: object, least: int = 0) -> None:
    if value is not None and (
        isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least
    ):
        raise HarlError(f"{what} must be a whole number, {least} or more, not {value!r}.")


def parse_duration(text: str) -> float:
    """Seconds, from `90`, `90s`, `1.5m`, `2h` or `1h30m`."""
    rest, parts = text.strip().lower(), []
    while (part := re.match(_PART, rest)) and part[2] in _SECONDS:
        parts.append(part)
        rest = rest[part.end() :]
    # In `1h30`, the 30 might be minutes or seconds.
    if rest or not parts or (len(parts) > 1 and not all(part[2] for part in parts)):
        raise HarlError(f"Can't read the time {text!r}. Type it as 90, 90s, 1.5m, 2h or 1h30m.")
    return sum(float(part[1]) * _SECONDS[part[2]] for part in parts)
