"""The kernels of one operator, from their modules to a checked winner."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from pathlib import Path

import tvm

from harl.core.errors import HarlError
from harl.core.hardware import usable_cores
from harl.measure.arguments import Argument
from harl.measure.bench import Bench, Measured
from harl.measure.builds import BuildPool, Built, Job
from harl.measure.reference import precision_of, reference_module
from harl.measure.workers import WorkerError, Workers
from harl.search_policies.meta_schedule.blocks import blocks_of

FINALISTS = 6
CLOSE = 1.5
"""A finalist that is this much slower than the best only plays if all the faster ones fail."""
MIN_BUILD_TIMEOUT_S = 10.0
BUILD_SLOWDOWN = 50
"""A build times out after this many times what the unscheduled program's took."""
REFERENCE_BUILD_TIMEOUT_S = 300.0
SLOWEST_ITERATIONS_PER_S = 1e7


class Contest:
    """Kernels are entered under a name. No build overlaps a timing."""

    def __init__(
        self,
        workers: Workers,
        mod: tvm.IRModule,
        target: tvm.target.Target,
        arguments: Sequence[Argument],
    ) -> None:
        self.mod, self.target, self._workers = mod, target, workers
        self.builders = usable_cores()
        self._pool = BuildPool(workers, self.builders)
        threads = int(target.attrs["num-cores"])
        self._bench = Bench(workers, threads, arguments, precision_of(mod))
        self._build_timeout_s = REFERENCE_BUILD_TIMEOUT_S
        self._finalists: dict[Path, tuple[float, str]] = {}

    @property
    def best_s(self) -> float:
        return self._bench.best_s

    def open(self) -> None:
        """Compute the right answers."""
        (built,) = self.build([reference_module(self.mod)])
        assert built is not None
        if built.error:
            raise HarlError(f"TVM can't compile the unscheduled program. {built.error}")
        self._build_timeout_s = max(MIN_BUILD_TIMEOUT_S, BUILD_SLOWDOWN * built.seconds)
        iterations = sum(block.iterations for block in blocks_of(self.mod))
        try:
            self._bench.learn_answers(built.path, 30 + iterations / SLOWEST_ITERATIONS_PER_S)
        except WorkerError as error:
            raise HarlError(
                f"The unscheduled program fails on made-up data: {error}. If it needs particular "
                "values, give them as inputs=."
            ) from None

    def build(
        self, mods: Sequence[tvm.IRModule], deadline: float = math.inf, patience_s: float = math.inf
    ) -> list[Built | None]:
        jobs = [Job(mod, self.target, self._workers.new_path(".so")) for mod in mods]
        return self._pool.build(jobs, min(self._build_timeout_s, patience_s), deadline)

    def enter(self, name: str, built: Built, deadline: float = math.inf) -> Measured:
        if built.error:
            return Measured(None, error=built.error)
        measured = self._bench.measure(built.path, deadline)
        self._finalists[built.path] = measured.latency_s or math.inf, name
        for path in sorted(self._finalists, key=self._finalists.__getitem__)[FINALISTS:]:
            del self._finalists[path]
            path.unlink()
        return measured

    def rescale(self, best_s: float) -> None:
        """Put latencies on the scale of an earlier run, in which the best took `best_s`."""
        factor = best_s / self._bench.best_s
        self._bench.best_s = best_s
        self._finalists = {p: (s * factor, name) for p, (s, name) in self._finalists.items()}

    def play_off(self, seconds: float) -> tuple[str, float, list[float]] | None:
        """The winner's name, its latency and its samples; None if no kernel is right."""
        close = self._ranked(CLOSE * self.best_s)
        for field in (close, self._ranked(math.inf)[len(close) :]):
            for path, samples in self._bench.play_off(field, seconds).items():
                return self._finalists[path][1], statistics.median(samples), samples
        return None

    def round_s(self) -> float:
        """What one run of each kernel in the play-off would take."""
        return sum(self._finalists[path][0] for path in self._ranked(CLOSE * self.best_s))

    def _ranked(self, below_s: float) -> list[Path]:
        ranked = sorted(self._finalists, key=self._finalists.__getitem__)
        return [path for path in ranked if self._finalists[path][0] < below_s]
