"""A run's use of the tuning cache: it starts from the stored winners, and stores its own."""

import math
import re
from collections.abc import Sequence

import tvm_ffi

from harl.core.errors import HarlError
from harl.core.limits import Limits
from harl.core.trial import is_outdated
from harl.driver.run import Run
from harl.driver.task import Task
from harl.measure.reference import UntunableError
from harl.store.cache import Cache
from harl.store.entries import CachedEntry, DefaultEntry, Effort, ScheduleEntry, TrialEntry
from harl.store.tasks import digest
from harl.store.winners import VERSION, Key, Winner
from harl.tir.blocks import kind_of


class CachedWinners:
    def __init__(self, run: Run, tasks: Sequence[Task]) -> None:
        request = run.request
        wanted = Cache.is_on() and request.seed is None if request.cache is None else request.cache
        self._run = run
        try:
            self._cache = Cache() if wanted and request.goal.by_latency else None
        except HarlError as error:
            self._disable(error)
        self._keys = {task: _key(task) for task in tasks} if self._cache else {}
        self._found: list[Winner] = []

    def recall(self) -> None:
        """Give each task with no kernel its cached winner, or else the nearest shape's to try."""
        for task, key in self._keys.items():
            if self._cache is None or task.ranking.finalists() or not self._run.log.writable:
                continue
            try:
                family = self._cache.of_family(key)
            except HarlError as error:
                self._disable(error)
                return
            nearest = min(family, key=lambda each: _distance(each.key, key), default=None)
            if nearest is not None and nearest.key == key:
                self._adopt(task, nearest)
            elif nearest is not None:
                task.proposer.first_guess = nearest.sketch, nearest.trace

    def store(self) -> None:
        if self._cache is None:
            return
        trials = sum(len(task.history.trials) for task in self._keys)
        winners = [winner for task in self._keys if (winner := self._winner_of(task, trials))]
        try:
            if winners:
                self._cache.add(winners, beaten=self._found)
        except HarlError as error:
            self._disable(error)

    def _adopt(self, task: Task, winner: Winner) -> None:
        """An operator's, an imported or an outdated winner is rebuilt and checked."""
        self._found.append(winner)
        if not (winner.imported or task.required or is_outdated(winner.trace)):
            self._record(task, winner, winner.effort)
        elif self._run.device.at_hand:
            try:
                proposal = task.proposer.transferred(winner.sketch, winner.trace)
                if proposal and (trial := task.checked_trial(proposal)):
                    self._record(task, trial, winner.effort)
            except UntunableError:
                pass
            finally:
                task.measurer.close()

    def _record(self, task: Task, source: Winner | TrialEntry, effort: Effort) -> None:
        entry = CachedEntry(
            id=self._run.new_id(),
            task=task.history.task.id,
            sketch=source.sketch,
            trace=source.trace,
            latency_s=source.latency_s,
            workspace_bytes=source.workspace_bytes,
            traffic_bytes=source.traffic_bytes,
            effort=effort,
        )
        task.history.record(entry)

    def _winner_of(self, task: Task, trials: int) -> Winner | None:
        """`trials` is the count over all the tasks."""
        history, best, limits = task.history, task.ranking.incumbent, self._run.request.limits
        entry = history.schedule(best.id) if best else None
        default_won = isinstance(entry, DefaultEntry) and not task.required and history.trials
        if not isinstance(entry, ScheduleEntry) or not (
            default_won or isinstance(entry, TrialEntry | CachedEntry)
        ):
            return None
        effort = history.cached.effort if history.cached else Effort()
        if history.trials:
            # A run that stops early counts as having spent its whole time limit.
            seconds = limits.time_limit_s if limits.max_trials is None else None
            seconds = (seconds or self._run.budget.elapsed_s()) * bool(self._run.budget.trials)
            effort = Effort(max(seconds, effort.seconds), max(trials, effort.trials))
        return Winner(
            version=VERSION,
            key=self._keys[task],
            name=re.sub(r"[^ -~]", "?", task.operator.name)[:200],
            target=history.task.target,
            sketch=(getattr(entry, "sketch", None) or "")[:200],
            trace=entry.trace,
            latency_s=task.ranking.latency_s,
            effort=effort,
            workspace_bytes=entry.workspace_bytes,
            traffic_bytes=entry.traffic_bytes,
        )

    def _disable(self, error: HarlError) -> None:
        self._cache = None
        self._run.say(f"{error} The run goes on without the cache.")


def is_cached(task: Task, limits: Limits) -> bool:
    """Whether a subgraph has the winner of a run whose limits were no lower than these."""
    cached = task.history.cached
    if cached is None or task.required or task.history.trials or not task.ranking.incumbent:
        return False
    pairs = (limits.time_limit_s, cached.effort.seconds), (limits.max_trials, cached.effort.trials)
    return limits.none or any(limit is not None and limit <= spent for limit, spent in pairs)


def _key(task: Task) -> Key:
    entry, mod = task.history.task, task.operator.mod
    kinds = [(each.dtype, len(each.shape)) for each in task.arguments]
    return Key(
        device=digest([entry.target, entry.conditions]),
        computation=f"{tvm_ffi.structural_hash(mod) % 2**64:016x}",
        family=digest([kind_of(mod), kinds, sorted(task.operator.ranges)]),
        sizes=tuple(size for each in task.arguments for size in each.shape),
    )


def _distance(other: Key, key: Key) -> tuple[bool, float]:
    pairs = zip(other.sizes, key.sizes, strict=False)
    return other != key, sum(abs(math.log((a or 1) / (b or 1))) for a, b in pairs)
