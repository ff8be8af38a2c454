"""The kernels of one operator, from their modules to a checked winner."""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import tvm

from harl.core.errors import HarlError
from harl.core.hardware import usable_cores
from harl.frontend.target import local_target
from harl.measure.arguments import Argument
from harl.measure.bench import TIMEOUT_S, TIMEOUT_SLOWDOWN, Bench, Lead
from harl.measure.builds import BuildPool, Job
from harl.measure.fleet import Deadline, Entrant, Fleet, Outcome, ThisMachine
from harl.measure.reference import precision_of, reference_module
from harl.measure.rig import Setup
from harl.measure.rpc.boards import Boards
from harl.measure.site import Site
from harl.measure.workers import WorkerError, Workers
from harl.search_policies.meta_schedule.blocks import blocks_of

FINALISTS = 6
QUICKEST = 3
"""These play too, for their quickest single samples. A disturbance that lasts a whole duel can give
the lead to a slow kernel, after which all later ones seem faster than the true best."""
CLOSE = 1.5
"""A finalist that is this much slower than the best only plays if all the faster ones fail."""
MIN_BUILD_TIMEOUT_S = 10.0
MIN_CUDA_BUILD_TIMEOUT_S = 60.0
BUILD_SLOWDOWN = 50
"""A build times out after this many times what the unscheduled program's took."""
REFERENCE_BUILD_TIMEOUT_S = 300.0
SLOWEST_ITERATIONS_PER_S = 1e7
BOARD_SLOWDOWN = 5
"""A board's first kernel gets this many times the patience that this machine's would."""


@dataclass(frozen=True)
class Winner:
    name: str
    latency_s: float
    samples_s: list[float]
    device: str | None
    """None if no board was left for a play-off. The latency is then its trial's."""


class Contest:
    """Kernels are entered under a name. `say` is told when the run has to wait for a board."""

    def __init__(
        self,
        workers: Workers,
        mod: tvm.IRModule,
        site: Site,
        arguments: Sequence[Argument],
        say: Callable[[str], None],
    ) -> None:
        self.mod, self.site, self._workers = mod, site, workers
        self.builders = usable_cores()
        self._pool = BuildPool(workers, self.builders)
        self._lead = Lead()
        self._finalists: dict[Path, tuple[float, str]] = {}
        self._quickest_s: dict[Path, float] = {}
        precision = replace(precision_of(mod), fast_math=site.gpu is not None)
        setup = Setup(arguments, precision, workers.new_path(".npz"), site.threads)
        try:
            timeout_s = TIMEOUT_S + TIMEOUT_SLOWDOWN * self._learn_answers(setup)
        except BaseException:
            self._pool.close()
            raise
        if site.gpu is not None:
            setup = replace(setup, device="cuda", index=site.gpu)
        self.fleet: Fleet = (
            ThisMachine(Bench(workers, setup, self._lead, timeout_s))
            if site.rpc is None
            else Boards(workers, site, setup, self._lead, BOARD_SLOWDOWN * timeout_s, say)
        )

    @property
    def best_s(self) -> float:
        return min(self._finalists.values(), default=(math.inf,))[0]

    def enter(
        self,
        name: str,
        mod: tvm.IRModule,
        *,
        built_by: float = math.inf,
        patience_s: float = math.inf,
        known_s: float | None = None,
    ) -> None:
        job = Job(mod, self.site.target, self._workers.new_path(".so"), self.site.linker)
        build = self._pool.submit(job, min(self._build_timeout_s, patience_s), built_by)
        self.fleet.enter(Entrant(name, build, known_s))

    def outcomes(self, deadline: Deadline, *, drain: bool) -> Iterator[Outcome]:
        """The fleet's. Only a kernel whose outcome has been given can win."""
        for outcome in self.fleet.outcomes(deadline, drain=drain):
            latency_s = outcome.measured.latency_s or math.inf
            self._finalists[outcome.built.path] = latency_s, outcome.name
            if outcome.measured.latency_s and outcome.measured.samples_s:
                self._quickest_s[outcome.built.path] = min(outcome.measured.samples_s)
            quickest = sorted(self._quickest_s, key=self._quickest_s.__getitem__)[:QUICKEST]
            self._quickest_s = {path: self._quickest_s[path] for path in quickest}
            slower = sorted(self._finalists, key=self._finalists.__getitem__)[FINALISTS:]
            for path in set(slower) - set(quickest):
                del self._finalists[path]
                if path not in self._lead.past:
                    path.unlink(missing_ok=True)
            yield outcome

    def play_off(self, seconds: float, deadline: float = math.inf) -> Winner | None:
        """None if no kernel is right."""
        self._pool.abandon()
        close = self._near_the_best()
        for field in filter(None, (close, [p for p in self._ranked() if p not in close])):
            if (held := self.fleet.play_off(field, seconds, deadline)) is None:
                for path in self._ranked():
                    latency_s, name = self._finalists[path]
                    return Winner(name, latency_s, [], None)
                return None
            for path, samples in held.samples.items():
                name = self._finalists[path][1]
                return Winner(name, statistics.median(samples), samples, held.device)
        return None

    def round_s(self) -> float:
        """What one run of each kernel in the play-off would take."""
        return sum(self._finalists[path][0] for path in self._near_the_best())

    def close(self) -> None:
        self._pool.close()
        self.fleet.close()

    def _learn_answers(self, setup: Setup) -> float:
        """Run the unscheduled program on this machine's CPU, and give its seconds."""
        target, gpu = self.site.target, self.site.gpu is not None
        if gpu or self.site.rpc:
            setup = replace(setup, threads=usable_cores())
            target = local_target({"kind": "llvm"}, setup.threads)
        job = Job(reference_module(self.mod), target, self._workers.new_path(".so"))
        (built,) = self._pool.build([job], REFERENCE_BUILD_TIMEOUT_S)
        if built.error:
            raise HarlError(f"TVM can't compile the unscheduled program. {built.error}")
        least_s = MIN_CUDA_BUILD_TIMEOUT_S if gpu else MIN_BUILD_TIMEOUT_S
        self._build_timeout_s = max(least_s, BUILD_SLOWDOWN * built.seconds)
        iterations = sum(block.iterations for block in blocks_of(self.mod))
        bench = Bench(self._workers, setup, self._lead)
        try:
            return bench.learn_answers(built.path, 30 + iterations / SLOWEST_ITERATIONS_PER_S)
        except WorkerError as error:
            raise HarlError(
                f"The unscheduled program fails on made-up data: {error}. If it needs particular "
                "values, give them as inputs=."
            ) from None
        finally:
            bench.rest()

    def _ranked(self) -> list[Path]:
        ranked = sorted(
            self._finalists.keys() - self._lead.disqualified, key=self._finalists.__getitem__
        )
        return [path for path in ranked if self._finalists[path][0] < math.inf]

    def _near_the_best(self) -> list[Path]:
        """By the scale, or by their quickest sample."""
        quickest_s = min(self._quickest_s.values(), default=math.inf)
        return [
            path
            for path in self._ranked()
            if self._finalists[path][0] < CLOSE * self.best_s
            or self._quickest_s.get(path, math.inf) < CLOSE * quickest_s
        ]
