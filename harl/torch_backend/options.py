"""How the graphs of one `torch.compile` or `harl.jit` are tuned."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from harl.core.errors import HarlError, suggestion
from harl.core.json_lines import Json
from harl.core.limits import Limits

OPTIONS = (
    *("time_limit_s", "max_trials", "work_dir", "target"),
    *("seed", "verbose", "max_workers", "warm_start", "tolerance", "cache", "freeze"),
)


@dataclass(frozen=True)
class Setup:
    options: Mapping[str, Json]
    function: str | None = None
    """The name of a `harl.jit` function. What HARL can't take is then refused, not run eagerly."""


def checked(
    given: Mapping[str, Json], owner: str, known: Sequence[str], default_s: float
) -> dict[str, Json]:
    """With the default time limit, if they have no limit."""
    options = dict(given)
    for name in options.keys() - {*known}:
        raise HarlError(
            f"{owner} has no option {name!r}.{suggestion(str(name), known)} "
            f"It has {', '.join(known)}."
        )
    if options.get("freeze") not in (None, True, False):
        raise HarlError(f"freeze must be True or False, not {options['freeze']!r}.")
    if Limits(options.get("time_limit_s"), options.get("max_trials")).none:
        options["time_limit_s"] = default_s
    return options
