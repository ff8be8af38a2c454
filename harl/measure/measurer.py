"""The kernels of one operator, from their modules to a checked winner."""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import tvm

from harl.build.pool import BuildPool
from harl.build.workers import WorkerError
from harl.core.errors import HarlError
from harl.core.goal import Goal
from harl.core.hardware import usable_cores
from harl.measure.check import Argument
from harl.measure.device_runner import TIMEOUT_S, TIMEOUT_SLOWDOWN, Bench, Lead
from harl.measure.fleet import Deadline, Entrant, Fleet, Outcome, ThisMachine
from harl.measure.reference import precision_of, reference_schedule
from harl.measure.rpc.boards import Boards
from harl.measure.timing_worker import Setup
from harl.targets.cpu import local_target
from harl.targets.device import Site
from harl.tir.blocks import blocks_of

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


@dataclass(frozen=True)
class _Finalist:
    name: str
    latency_s: float | None
    workspace_bytes: int | None
    traffic_bytes: int | None


class UntunableError(HarlError):
    """The unscheduled program gives no answers to check kernels against."""


class Contest:
    """Kernels are entered under a name. `say` is told of what the user should know at once."""

    def __init__(
        self,
        pool: BuildPool,
        mod: tvm.IRModule,
        site: Site,
        arguments: Sequence[Argument],
        say: Callable[[str], None],
        goal: Goal = Goal(),  # noqa: B008
    ) -> None:
        self.mod, self.site, self._pool, self._say, self._goal = mod, site, pool, say, goal
        self._lead = Lead()
        self._fleet: Fleet | None = None
        self._traffic: dict[str, int | None] = {}
        self._finalists: dict[Path, _Finalist] = {}
        self._quickest_s: dict[Path, float] = {}
        precision = replace(precision_of(mod), fast_math=site.gpu is not None)
        self._setup = Setup(arguments, precision, pool.workers.new_path(".npz"), site.threads)
        self.reference = reference_schedule(mod)
        self._here = site
        if site.gpu is not None or site.rpc:
            target = local_target({"kind": "llvm"}, usable_cores())
            self._here = Site(target, vector_maths=site.vector_maths)
        job = self._here.job(self.reference[0].mod, pool.workers.new_path(".so"))
        self._reference_build = pool.submit(job, REFERENCE_BUILD_TIMEOUT_S)

    @property
    def best_s(self) -> float:
        """The latency of the kernel that serves the goal best."""
        return next((self._finalists[p].latency_s or 0 for p in self._ranked()), math.inf)

    @property
    def backlog(self) -> int:
        return 0 if self._fleet is None else self._fleet.backlog

    @property
    def stranded(self) -> bool:
        return self._fleet is not None and self._fleet.stranded

    @property
    def fleet(self) -> Fleet:
        if self._fleet is None:
            site, workers = self.site, self._pool.workers
            timeout_s = TIMEOUT_S + TIMEOUT_SLOWDOWN * self.reference_s
            setup = replace(self._setup, cold_bytes=site.cold_bytes)
            if site.gpu is not None:
                setup = replace(setup, device="cuda", index=site.gpu)
            self._fleet = (
                ThisMachine(Bench(workers, setup, self._lead, timeout_s))
                if site.rpc is None
                else Boards(workers, site, setup, self._lead, BOARD_SLOWDOWN * timeout_s, self._say)
            )
        return self._fleet

    @cached_property
    def reference_s(self) -> float:
        """Run the unscheduled program on this machine's CPU, and give its seconds."""
        built = None if self._reference_build.cancelled() else self._reference_build.result()
        if built is None or built.error:
            cause = built.error if built else ""
            raise UntunableError(f"TVM can't compile the unscheduled program. {cause}")
        least_s = MIN_BUILD_TIMEOUT_S if self.site.gpu is None else MIN_CUDA_BUILD_TIMEOUT_S
        self._build_timeout_s = max(least_s, BUILD_SLOWDOWN * built.seconds)
        iterations = sum(block.iterations for block in blocks_of(self.mod))
        setup = replace(self._setup, threads=self._here.threads)
        bench = Bench(self._pool.workers, setup, self._lead)
        try:
            return bench.learn_answers(built.path, 30 + iterations / SLOWEST_ITERATIONS_PER_S)
        except WorkerError as error:
            self._pool.workers.require_room()
            raise UntunableError(
                f"The unscheduled program fails on made-up data: {error}. If it needs particular "
                "values, give them as inputs=."
            ) from None
        finally:
            bench.rest()

    def enter(
        self,
        name: str,
        mod: tvm.IRModule,
        *,
        built_by: float = math.inf,
        patience_s: float = math.inf,
        known_s: float | None = None,
        traffic_bytes: int | None = None,
    ) -> None:
        fleet, job = self.fleet, self.site.job(mod, self._pool.workers.new_path(".so"))
        build = self._pool.submit(job, min(self._build_timeout_s, patience_s), built_by)
        self._traffic[name] = traffic_bytes
        fleet.enter(Entrant(name, build, known_s))

    def outcomes(self, deadline: Deadline, *, drain: bool) -> Iterator[Outcome]:
        """The fleet's. Only a kernel whose outcome has been given can win."""
        for outcome in self.fleet.outcomes(deadline, drain=drain):
            path, measured = outcome.built.path, outcome.measured
            sizes = outcome.built.workspace_bytes, self._traffic.pop(outcome.name, None)
            self._finalists[path] = _Finalist(outcome.name, measured.latency_s, *sizes)
            if measured.latency_s and measured.samples_s and self._goal == Goal():
                self._quickest_s[path] = min(measured.samples_s)
            quickest = sorted(self._quickest_s, key=self._quickest_s.__getitem__)[:QUICKEST]
            self._quickest_s = {path: self._quickest_s[path] for path in quickest}
            for loser in set(sorted(self._finalists, key=self._cost)[FINALISTS:]) - set(quickest):
                del self._finalists[loser]
                if loser not in self._lead.past:
                    loser.unlink(missing_ok=True)
            if measured.noisy:
                self._say(
                    f"Timings on {outcome.device} are too noisy to tell kernels apart that differ "
                    "by a quarter. Stop other work there, or tune again later."
                )
            yield outcome

    def play_off(self, seconds: float, deadline: float = math.inf) -> Winner | None:
        """None if no kernel is right."""
        close = self._near_the_best()
        for field in filter(None, (close, [p for p in self._ranked() if p not in close])):
            if (held := self.fleet.play_off(field, seconds, deadline)) is None:
                for best in (self._finalists[path] for path in self._ranked()):
                    return Winner(best.name, best.latency_s or 0, [], None)
                return None
            medians = {path: statistics.median(each) for path, each in held.samples.items()}
            if medians:
                path = next(iter(medians))
                if not self._goal.by_latency:
                    path = min(medians, key=lambda each: self._cost(each, medians[each]))
                name = self._finalists[path].name
                return Winner(name, medians[path], held.samples[path], held.device)
        return None

    def round_s(self) -> float:
        """What one run of each kernel in the play-off would take."""
        return sum(self._finalists[path].latency_s or 0 for path in self._near_the_best())

    def close(self) -> None:
        """Free the devices and the data. The next entry takes them again."""
        fleet, self._fleet = self._fleet, None
        if fleet is not None:
            fleet.close()

    def _cost(self, path: Path, latency_s: float | None = None) -> float:
        each = self._finalists[path]
        return self._goal.cost(
            latency_s or each.latency_s, each.workspace_bytes, each.traffic_bytes
        )

    def _ranked(self) -> list[Path]:
        able = [path for path in self._finalists if self._cost(path) < math.inf]
        return sorted(
            (path for path in able if path not in self._lead.disqualified), key=self._cost
        )

    def _near_the_best(self) -> list[Path]:
        """By the scale, or by their quickest sample."""
        ranked, quickest_s = self._ranked(), min(self._quickest_s.values(), default=math.inf)
        return [
            path
            for path in ranked
            if self._cost(path) < CLOSE * self._cost(ranked[0])
            or self._quickest_s.get(path, math.inf) < CLOSE * quickest_s
        ]
