"""The parts of the search that a user can switch on or off."""

from dataclasses import dataclass

from harl.core.errors import HarlError


@dataclass(frozen=True, kw_only=True)
class SearchOptions:
    """The `search=` of `tune` and `tune_network`.

    Args:
        walks: Whether the agent walks among a sketch's knobs in each round.
        edits: Whether it makes new sketches, by editing the fastest kernel's structure.
        stop_by_advantage: Whether a walk's tracks are stopped by the critic's advantage, as in the
            paper, instead of by their expected score.
        learned_rate: Whether a pretrained controller sets the agent's learning rate.
    """

    walks: bool = True
    edits: bool = False
    stop_by_advantage: bool = False
    learned_rate: bool = False

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value not in (True, False):
                raise HarlError(f"The search's {name} must be True or False, not {value!r}.")


DEFAULT_SEARCH = SearchOptions()
