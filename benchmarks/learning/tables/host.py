"""A table of timed kernels as a host of the engine. It has knobs and their limits, and no prior."""

import gzip
import json
import math
from pathlib import Path

import numpy as np

from harl.core.sketch import Choice, Floats, Ints, Limit, Realised, Sketch

_GEMMS = "currently_unused/cachefiles/KernelTuner data/gemm"
_CONVOLUTIONS = "cachefiles/convolution_milo"
TABLES = {
    **{
        f"GEMM, {gpu.replace('_', ' ')}": f"{_GEMMS}/{gpu}.json.gz"
        for gpu in ("RTX_2080_Ti", "RTX_3060_laptop", "RTX_3090", "RTX_Titan")
    },
    **{
        f"Convolution, {gpu}": f"{_CONVOLUTIONS}/{gpu}.json.gz"
        for gpu in ("A100", "A4000", "A6000", "MI250X", "W6600", "W7800")
    },
}
"""In a clone of AutoTuningAssociation/benchmark_hub, at commit 8eeb99e."""
WITHIN = 1.05
"""A search ends with a kernel that takes no more than so many times as long as the best."""


class Table:
    """Implements `HostSketch`. A candidate is its latency, or None for a kernel that fails."""

    def __init__(self, path: Path) -> None:
        """The file is one of Kernel Tuner's caches."""
        stored = json.loads(gzip.decompress(path.read_bytes()))
        knobs = {name: sorted(stored["tune_params"][name]) for name in stored["tune_params_keys"]}
        self._latencies_s: dict[tuple[int, ...], float | None] = {
            tuple(each[name] for name in knobs): None
            if isinstance(each["time"], str)
            else each["time"] / 1e3
            for each in stored["cache"].values()
        }
        self.wanted_s = WITHIN * min(each or math.inf for each in self._latencies_s.values())
        self._values = list(knobs.values())
        self._is_absent = np.ones(list(map(len, self._values)))
        self._is_absent[self._places(np.array(list(self._latencies_s)))] = 0
        choices = tuple(Choice(slot, tuple(own)) for slot, own in enumerate(self._values))
        limit = Limit("the kernel's restrictions", (self._breaks_restrictions,), 0)
        self.description = Sketch(path.name, (), choices, (), (limit,))

    def realise(self, decisions: Ints) -> Realised[float | None] | None:
        row = tuple(decisions.tolist())
        return (
            Realised(self._latencies_s[row], decisions, row) if row in self._latencies_s else None
        )

    def _breaks_restrictions(self, rows: Ints) -> Floats:
        found: Floats = self._is_absent[self._places(rows)]
        return found

    def _places(self, rows: Ints) -> tuple[Ints, ...]:
        return tuple(np.searchsorted(own, rows[..., n]) for n, own in enumerate(self._values))
