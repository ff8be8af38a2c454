"""A board, for as long as it is ours; and whose fault it is when a session ends."""

from __future__ import annotations

import contextlib
import math
import time
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from harl.build.workers import Worker, WorkerError, Workers
from harl.measure.device_runner import Bench, Lead, OutOfTimeError
from harl.measure.rpc.tracker import TIMEOUT_S, Grant
from harl.measure.timing_worker import Setup
from harl.targets.boards import Demands
from harl.targets.device import Site

LEASE_S = 10.0
LEASE_PER_SETUP = 10
"""A lease lasts `LEASE_S`, or this many times what connecting and sending the data took."""
CONNECT_S = 10.0
CUDA_START_S = 20.0
REPLY_S = 2.0
"""The board ends a hanging kernel itself. One that is silent for this much longer is frozen."""
_BLAME = {"check": 1 / 2, "duel": 1 / 4, "play_off": 1 / 4}
"""A kernel's share of the blame for a session that ends in a call. At 1, it has failed. One that
has run before on this board is the less likely cause."""


class BoardError(Exception):
    """The session is over, and no kernel is known to be the cause."""


class UnfitError(BoardError):
    """The board can't run the target."""


@dataclass(frozen=True)
class Terms:
    """What all the leases of a run share."""

    workers: Workers
    site: Site
    demands: Demands
    setup: Setup
    lead: Lead
    first_timeout_s: float
    blame: defaultdict[object, float] = field(default_factory=lambda: defaultdict(float))


class Lease(Bench):
    """Its methods raise `BoardError` where the work should be done again elsewhere."""

    def __init__(self, terms: Terms, grant: Grant) -> None:
        super().__init__(terms.workers, terms.setup, terms.lead, terms.first_timeout_s)
        self.name, self._terms = grant.name, terms
        self.ends_at = 0.0
        """When it takes no more work."""
        self.spent = False
        expiry_s = 6 * LEASE_S + 5 * self._first_timeout_s + 20 * self._handling_s
        recipe = terms.setup, grant, expiry_s
        self._rig = Worker(terms.workers, "harl.measure.rpc.timing_worker:BoardRig", *recipe)

    def begin(self) -> None:
        began, site = time.monotonic(), self._terms.site
        timeout_s = CONNECT_S + CUDA_START_S * (site.gpu is not None)
        try:
            facts = self._rig.call("begin", site.guard, timeout_s=timeout_s)
        except WorkerError as error:
            raise BoardError(str(error)) from None
        if unmet := self._terms.demands.unmet(facts):
            raise UnfitError(unmet)
        self._ready(math.inf)
        now = time.monotonic()
        self.ends_at = now + max(LEASE_S, LEASE_PER_SETUP * min(now - began, self._handling_s))

    def end(self) -> None:
        self._answers("close")
        self._rig.stop()

    def interrupt(self) -> None:
        """From any thread: give up the call that is under way."""
        self._rig.interrupt()

    def _call(
        self, method: str, *arguments: object, timeout_s: float, deadline: float = math.inf
    ) -> Any:
        if self.spent:
            raise BoardError("its session had ended")
        if time.monotonic() >= deadline:
            raise OutOfTimeError
        began = time.monotonic()
        # An output that looks wrong is fetched.
        patience_s = math.ceil(timeout_s) + REPLY_S + self._handling_s * (method == "check")
        try:
            return self._rig.call("watched", timeout_s, method, *arguments, timeout_s=patience_s)
        except WorkerError as error:
            self.spent, cause = True, error  # After a fault, CUDA fails every later call.
        hung, alive = time.monotonic() - began >= timeout_s, self._answers("ping")
        if alive and method in _BLAME:
            raise cause
        reason = f"timed out after {timeout_s:.1f} s" if hung else "crashed"
        if share := _BLAME.get(method, 1 / 2 * (alive and method == "load")):
            self._terms.blame[arguments[0]] += share
            if self._terms.blame[arguments[0]] >= 1:
                raise cause if alive else WorkerError(f"{reason}, and ended two boards' sessions")
        raise BoardError(str(cause))

    def _answers(self, method: str) -> bool:
        with contextlib.suppress(WorkerError):
            if self._rig.running:
                self._rig.call(method, timeout_s=TIMEOUT_S)
                return True
        return False
