"""A program on which searches are compared: its runs, and the timing of their winners."""

from __future__ import annotations

import contextlib
import math
import runpy
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click
from tvm import te

import harl
from benchmarks.drop_in.subjects import subject
from benchmarks.learning.variants import Variant, patched
from harl.build.pool import BuildPool
from harl.build.workers import ForkServer
from harl.core.goal import Goal
from harl.core.trial import TraceJson
from harl.measure import timing
from harl.measure.arguments import arguments_of
from harl.measure.device_runner import DeviceRunner
from harl.measure.devices import device_for
from harl.measure.local_worker import LocalWorker
from harl.measure.reference import Reference
from harl.measure.settings import TIMEOUTS
from harl.measure.timing_worker import Kernel
from harl.results.operator import Result
from harl.search_policies.sketches.generated import replay
from harl.store import log
from harl.store.entries import EndEntry, TaskEntry
from harl.store.history import History
from harl.targets.cpu import expanded
from harl.tir.operator import operator_of

JUDGING_S = 0.3
"""For each kernel."""
LEAST_ROUNDS = 9


@dataclass(frozen=True)
class Followed:
    """A run, as it stood after each of some counts of trials."""

    leaders: list[TraceJson]
    seconds: list[float]
    search_share: float
    """Of the whole run's time."""


@dataclass(frozen=True)
class Subject:
    name: str
    tensors: Sequence[te.Tensor]
    inputs: list[Any] | None = None
    """Where their values decide the work."""

    @classmethod
    def of(cls, name: str) -> Subject:
        """A file that defines `tensors()`, a program of the benchmarks, or a named operator."""
        if not name.endswith(".py"):
            found = subject(name)
            return cls(name, found.definition, [*found.inputs] if found.decided_by_data else None)
        if not Path(name).is_file():
            raise click.UsageError(f"There is no file {name}.")
        if not callable(tensors := runpy.run_path(name).get("tensors")):
            raise click.UsageError(f"{name} must define tensors(), which returns TE tensors.")
        return cls(Path(name).stem, list(tensors()))

    def tuned(self, variant: Variant, seed: int, **limit: Any) -> Result:
        with patched(variant), tempfile.TemporaryDirectory() as folder:
            options: dict[str, Any] = {"work_dir": folder, "seed": seed, "verbose": False}
            result: Result = harl.tune(self.tensors, inputs=self.inputs, **(options | limit))
        return result

    def followed(self, variant: Variant, seed: int, counts: Sequence[int]) -> Followed:
        with tempfile.TemporaryDirectory() as folder:
            self.tuned(variant, seed, max_trials=max(counts), work_dir=folder)
            entries = log.read(Path(folder))
        history, phases = (
            History(entries, entries.of(TaskEntry)[0], Goal()),
            entries.of(EndEntry)[0].seconds,
        )
        trials = list(history.trials.values())
        gains = ([x for x in trials[:count] if x.id in history.gains] for count in counts)
        return Followed(
            [each[-1].trace for each in gains],
            [trials[:count][-1].finished_at_s for count in counts],
            phases["search"] / sum(phases.values()),
        )

    def latencies_s(self, traces: Sequence[TraceJson]) -> list[float]:
        """Each kernel is built and checked afresh, and all are timed in turn."""
        mod = operator_of(self.tensors).mod
        distinct = {str(each): each for each in traces}
        with contextlib.closing(ForkServer(LocalWorker.__module__)) as server:
            device, pool = device_for(expanded(None), None, server, print), BuildPool(server)
            reference = Reference(pool, device, mod, arguments_of(mod, self.inputs), thorough=True)
            mods = [replay(mod, each).mod for each in distinct.values()]
            builds = pool.build(mods, device, TIMEOUTS.long_build_s)
            groups = [[Kernel(str(number), each.path)] for number, each in enumerate(builds)]
            with contextlib.closing(DeviceRunner(server, reference.setup(), LocalWorker)) as runner:
                samples = runner.in_turn(groups, JUDGING_S * len(groups))
                if (rounds := min(map(len, samples))) < LEAST_ROUNDS:
                    longer = math.ceil(LEAST_ROUNDS / rounds) + 1
                    samples = runner.in_turn(groups, JUDGING_S * len(groups) * longer)
        found = dict(zip(distinct, timing.paired_latencies(samples), strict=True))
        return [found[str(each)] for each in traces]
