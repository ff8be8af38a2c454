"""What the tasks of one call share: the site, the log, the workers, the learners and the clock."""

from __future__ import annotations

import contextlib
import itertools
import time
import uuid
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import tvm

from harl import __version__
from harl.build.pool import BuildPool
from harl.build.workers import Workers
from harl.core import units
from harl.core.files import work_folder
from harl.driver.budget import Budget
from harl.driver.request import Request
from harl.report.progress import Progress
from harl.search_policies.engine.learners import Learners
from harl.store import database, models
from harl.store.log import Entry, Log
from harl.targets.device import Site
from harl.targets.hardware import config_of


@dataclass
class Run:
    request: Request
    name: str
    site: Site
    log: Log
    pool: BuildPool
    progress: Progress
    budget: Budget
    warm: models.Saved | None
    id: str = field(default_factory=lambda: uuid.uuid4().hex[:12])
    begun: bool = False
    _numbers: Iterator[int] = field(default_factory=itertools.count)

    @cached_property
    def learners(self) -> Learners:
        return Learners(self.request.seed, self.warm)

    def announce(self) -> None:
        boards = f" on the boards at {self.site.rpc}" if self.site.rpc else ""
        where = f"{units.device(config_of(self.site.target))}{boards}, in {self.log.path.parent}"
        self.progress.begin(f"Tuning {self.name} for {where}")

    def begin(self) -> None:
        """A call that only returns what is stored leaves the log as it is."""
        if not self.begun:
            seed = self.request.seed
            self.log.append(
                "run",
                id=self.id,
                began_at=time.time() - self.budget.elapsed_s(),
                harl=__version__,
                tvm=tvm.__version__,
                seed=None if seed is None else int(seed),
            )
            self.begun = True

    def record(self, kind: str, **fields: Any) -> Entry:
        self.begin()
        return self.log.append(kind, run=self.id, **fields)

    def end(self, stopped: str) -> None:
        self.record("end", stopped=stopped, seconds=self.budget.seconds())
        if self.budget.trials:
            models.save(self.log.path.parent, self.learners.saved(), self.site.target.kind.name)

    def new_name(self) -> str:
        return f"{self.id}-{next(self._numbers)}"


@contextlib.contextmanager
def opened(
    request: Request, name: str, site: Site, workers: Workers, progress: Progress
) -> Iterator[Run]:
    """However it ends, MetaSchedule's files then hold what the log does."""
    warm = models.load(request.warm_start, site.target.kind.name)
    with contextlib.ExitStack() as stack:
        pool = BuildPool(workers, request.max_workers)
        stack.callback(pool.close)
        log = stack.enter_context(contextlib.closing(Log(work_folder(request.work_dir, name))))
        database.import_stock(log)
        stack.callback(database.export, log, config_of(site.target), request.goal)
        stack.callback(progress.close)
        yield Run(request, name, site, log, pool, progress, Budget(request), warm)
