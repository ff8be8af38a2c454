"""What a caller has asked for. It needs no TVM, so that bad input is refused at once."""

import math
import numbers
import time
from dataclasses import dataclass, field

from harl.core.errors import HarlError
from harl.core.files import PathLike
from harl.core.goal import Goal
from harl.core.limits import Limits, require_count
from harl.core.search_options import DEFAULT_SEARCH, SearchOptions
from harl.sizes.ranges import Ranges
from harl.targets.rpc import Rpc
from harl.targets.text import target_config


@dataclass(frozen=True, kw_only=True)
class Request:
    workload: object
    """An operator or a model."""
    inputs: object = None
    target: object = None
    limits: Limits
    work_dir: PathLike | None = None
    seed: int | None = None
    rpc: Rpc | None = None
    verbose: bool = True
    max_workers: int | None = None
    warm_start: PathLike | None = None
    cache: bool | None = None
    check_inputs: object = None
    tolerance: float | None = None
    ranges: Ranges = field(default_factory=dict)
    dynamic_shapes: object = None
    goal: Goal = field(default_factory=Goal)
    search: SearchOptions = DEFAULT_SEARCH
    began: float = field(default_factory=time.monotonic)
    """The moment from which the time limit counts."""

    def __post_init__(self) -> None:
        require_count("The seed", self.seed)
        require_count("The number of workers", self.max_workers, least=1)
        target_config(self.target)
        share = self.tolerance
        if share is not None and not (isinstance(share, numbers.Real) and 0 <= share < math.inf):
            raise HarlError(f"The tolerance must be a number from 0 up, not {share!r}.")
        if self.cache not in (None, True, False):
            raise HarlError(f"cache must be True, False or None, not {self.cache!r}.")
        search: object = self.search
        if not isinstance(search, SearchOptions):
            raise HarlError(f"search must be harl.SearchOptions(...), not {search!r}.")
        rpc: object = self.rpc
        if rpc is not None and not isinstance(rpc, Rpc):
            raise HarlError(f"rpc must be harl.Rpc(host, port, keys), not a {type(rpc).__name__}.")

    @property
    def ends_at(self) -> float:
        return self.began + (self.limits.time_limit_s or math.inf)
