"""One task's candidates: built, checked, and timed in turn with its incumbent."""

import contextlib
import math
import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import cached_property, partial

import tvm

from harl.build.pool import BuildPool, Built
from harl.core.ranking import Ranking, Record
from harl.core.trial import Failure
from harl.measure import timing
from harl.measure.device_runner import DeviceRunner, KernelError, Timing
from harl.measure.devices import fleet_for
from harl.measure.fleet import Fleet
from harl.measure.reference import Reference, UntunableError
from harl.measure.settings import TIMEOUTS, TIMING
from harl.measure.timing_worker import Kernel
from harl.search_policies.sketches.generated import replay
from harl.search_policies.sketches.plans.schedules import Buildable
from harl.tir.traces import TraceError

Deadline = Callable[[], float]
"""The `time.monotonic()` at which trials must end. It moves while they run."""


@dataclass(frozen=True)
class MeasureCandidate:
    id: str
    mod: Buildable
    built_by: float = math.inf
    """If it isn't built by this `time.monotonic()`, it has no result."""
    patience_s: float = math.inf
    """If its build takes longer, it fails."""


@dataclass(frozen=True)
class MeasureResult:
    id: str
    built: Built
    outcome: Timing | Failure
    device: str = DeviceRunner.name
    seconds: float = 0.0


@dataclass(frozen=True)
class Winner:
    id: str
    latency_s: float
    samples_s: tuple[float, ...] = ()
    device: str | None = None
    """None if no board was left to re-measure it on."""


@dataclass(eq=False)
class _Pending:
    id: str
    build: Future[Built | None]
    run: Future[MeasureResult | None] | None = None
    retries: int = 0


class Measurer:
    """The caller keeps the `ranking`: it adds each result before it takes the next, and `reject`
    takes out a kernel that was right once and fails now. `say` tells the user something."""

    def __init__(
        self,
        pool: BuildPool,
        reference: Reference,
        ranking: Ranking,
        reject: Callable[[str, Failure], None],
        say: Callable[[str], None],
    ) -> None:
        self._pool, self._reference, self._ranking = pool, reference, ranking
        self._reject, self._say = reject, say
        self._pending: list[_Pending] = []
        self._builds: dict[str, Future[Built | None]] = {}
        self._incumbents: dict[str, Kernel] = {}
        """Past ones too, which a board may still be timing."""
        self._incumbent: Kernel | None = None
        self._failures: Counter[str] = Counter()
        self.stranded = False
        """Whether its candidates were last seen waiting, with no board to run them."""

    @cached_property
    def fleet(self) -> Fleet:
        reference = self._reference
        return fleet_for(self._pool.server, reference.device, reference.setup(), self._say)

    @property
    def backlog(self) -> int:
        return len(self._pending)

    def submit(self, candidates: Sequence[MeasureCandidate]) -> None:
        """On this machine it waits for their builds, which would disturb a timing."""
        fleet, device = self.fleet, self._reference.device
        for each in candidates:
            timeout_s = min(self._reference.build_timeout_s, each.patience_s)
            self._builds[each.id] = self._pool.submit(each.mod, device, timeout_s, each.built_by)
            self._pending.append(_Pending(each.id, self._builds[each.id]))
        self._follow_incumbent()
        if fleet.is_local:
            fleet.wait([each.build for each in self._pending])

    def results(self, deadline: Deadline, *, drain: bool) -> Iterator[MeasureResult]:
        """As they come. Unless it is to `drain`, it leaves enough to keep the boards busy."""
        while self._pending:
            fleet, pending = self.fleet, self._pending
            self.stranded = fleet.stranded
            self._follow_incumbent()
            # The first kernel sets the scale, on one device.
            may_start = self._incumbent is not None or not any(each.run for each in pending)
            if done := next((each for each in pending if each.run and each.run.done()), None):
                yield from self._ended(done)
            elif time.monotonic() >= deadline():
                break
            elif may_start and (ready := [p for p in pending if not p.run and p.build.done()]):
                ready[0].run = self._start(ready[0], deadline())
            elif not drain and len(pending) <= 2 * fleet.size + self._pool.size // 2:
                break
            else:
                fleet.wait([f for each in pending if not (f := each.run or each.build).done()])
        self._delete_losers()

    def remeasure(self, seconds: float, deadline: float) -> Winner | None:
        """Check the finalists once more, and time them in turn. None if no kernel is right."""
        self.abandon()
        while finalists := self._ranking.finalists():
            if len(built := self._built(finalists)) < len(finalists):
                continue
            groups = [[Kernel(each.id, built[each.id].path, each.latency_s)] for each in finalists]
            try:
                ran = self.fleet.run_last(partial(_in_turn, groups, seconds), deadline)
            except KernelError as error:
                self._demote(error)
                continue
            if ran is None:
                best = self._ranking.incumbent
                return Winner(best.id, self._ranking.latency_s) if best else None
            samples = dict(zip(built, ran[1], strict=True))
            timed = [
                replace(each, latency_s=latency_s, workspace_bytes=built[each.id].workspace_bytes)
                for each, latency_s in zip(finalists, timing.latencies(ran[1]), strict=True)
            ]
            for best in self._ranking.ranked(timed):
                ours = tuple(samples[best.id])
                return Winner(best.id, statistics.median(ours), ours, ran[0])
            break
        return None

    def unchecked(self, mods: Sequence[tvm.IRModule], deadline: float) -> list[float]:
        """The latencies of kernels that have no right answer. Any that fails is left out."""
        builds = self._pool.build(mods, self._reference.device, TIMEOUTS.build_s)
        self._follow_incumbent()
        found_s = []
        for number, built in enumerate(builds):
            if not built.failure and (incumbent := self._incumbent):
                kernel = Kernel(f"unchecked{number}", built.path)
                work = partial(DeviceRunner.unchecked, kernel=kernel, incumbent=incumbent)
                with contextlib.suppress(KernelError):
                    found_s.append(self.fleet.run_last(work, deadline))
        return list(filter(None, found_s))

    def abandon(self) -> None:
        """Give up the candidates that have no result yet."""
        if self._pending:
            self._pending.clear()
            self._pool.abandon()
            self.fleet.drop()

    def close(self) -> None:
        """Free the devices and the data. The next candidate takes them again."""
        self.abandon()
        if fleet := vars(self).pop("fleet", None):
            fleet.close()

    def _start(self, pending: _Pending, deadline: float) -> Future[MeasureResult | None]:
        failed, built = Future[MeasureResult | None](), pending.build.result()
        if built is None:
            failed.set_result(None)
        elif built.failure:
            failed.set_result(MeasureResult(pending.id, built, built.failure))
        else:
            return self.fleet.submit(partial(self._measure, pending.id, built), deadline)
        return failed

    def _measure(self, kernel_id: str, built: Built, runner: DeviceRunner) -> MeasureResult:
        began = time.monotonic()
        outcome: Timing | Failure
        try:
            outcome = runner.measure(Kernel(kernel_id, built.path), self._incumbent)
        except KernelError as error:
            if error.kernel_id != kernel_id:
                raise
            outcome = error.failure
        return MeasureResult(kernel_id, built, outcome, runner.name, time.monotonic() - began)

    def _ended(self, pending: _Pending) -> Iterator[MeasureResult]:
        """If the incumbent has failed, the candidate isn't charged, and goes again."""
        try:
            result = pending.run.result() if pending.run else None
        except KernelError as error:
            self._demote(error)
            pending.run, pending.retries = None, pending.retries + 1
            if pending.retries <= TIMING.attempts or (built := pending.build.result()) is None:
                return
            failure = Failure(f"each incumbent failed beside it ({error.failure.reason})", True)
            result = MeasureResult(pending.id, built, failure)
        self._pending.remove(pending)
        if result is not None:
            if isinstance(result.outcome, Timing):
                self._failures.clear()
                if result.outcome.too_noisy:
                    self._say(
                        f"Timings on {result.device} are too noisy to tell kernels apart that "
                        "differ by a quarter. Stop other work there, or tune again later."
                    )
            yield result

    def _demote(self, error: KernelError) -> None:
        self._failures[error.kernel_id] += 1
        if len(self._failures) > TIMING.max_rejections:
            raise UntunableError(f"Kernels that were right all fail now: {error.failure.reason}")
        if not error.failure.transient or self._failures[error.kernel_id] >= TIMING.attempts:
            self._reject(error.kernel_id, error.failure)

    def _follow_incumbent(self) -> None:
        while (best := self._ranking.incumbent) and best.id not in self._incumbents:
            for built in self._built([best]).values():
                self._incumbents[best.id] = Kernel(best.id, built.path)
        self._incumbent = (
            replace(self._incumbents[best.id], latency_s=best.latency_s) if best else None
        )

    def _built(self, records: Sequence[Record]) -> dict[str, Built]:
        """An earlier run's are built again. One that this TVM can't build is set aside."""
        for record in (each for each in records if each.id not in self._builds):
            try:
                mod, device = replay(self._reference.mod, record.trace).mod, self._reference.device
                self._builds[record.id] = self._pool.submit(mod, device, TIMEOUTS.long_build_s)
            except TraceError as error:
                self._reject(record.id, Failure(str(error), transient=True))
        found = {}
        for key in (each.id for each in records if each.id in self._builds):
            (built,) = self._pool.gather([self._builds[key]])
            if built.failure:
                self._reject(key, replace(built.failure, transient=True))
            else:
                found[key] = built
        return found

    def _delete_losers(self) -> None:
        kept = {each.id for each in self._ranking.finalists()} | {each.id for each in self._pending}
        for key in self._builds.keys() - kept - self._incumbents.keys():
            build = self._builds.pop(key)
            if build.done() and not build.cancelled() and (built := build.result()):
                built.path.unlink(missing_ok=True)


def _in_turn(
    groups: Sequence[Sequence[Kernel]], seconds: float, runner: DeviceRunner
) -> tuple[str, list[list[float]]]:
    return runner.name, runner.in_turn(groups, seconds)
