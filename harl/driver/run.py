"""What the tasks of one call share: the device, the log, the pool, the learners and the clock."""

import contextlib
import itertools
import time
import uuid
from functools import cached_property

import tvm

from harl.build.pool import BuildPool
from harl.build.workers import ForkServer
from harl.core import __version__
from harl.core.files import warning_of_failure, work_folder
from harl.driver.budget import Budget
from harl.driver.events import Notice, Observer, Started
from harl.driver.relearning import is_lost, relearned, warm_model
from harl.driver.request import Request
from harl.search_policies.engine.learners import Learners
from harl.store import database, models
from harl.store.entries import EndEntry, RunEntry
from harl.store.log import E, Log
from harl.targets.device import DeviceSpec


class Run:
    def __init__(
        self, request: Request, name: str, device: DeviceSpec, server: ForkServer, emit: Observer
    ) -> None:
        self.request, self.name, self.device, self.emit = request, name, device, emit
        self.budget, self.begun, self._unwritten = Budget(request), False, False
        self._id, self._numbers = uuid.uuid4().hex[:12], itertools.count()
        self._warm = warm_model(request.warm_start, device.target.kind.name)
        with contextlib.ExitStack() as stack:
            self.pool = stack.enter_context(
                contextlib.closing(BuildPool(server, request.max_workers))
            )
            self.log = Log(work_folder(request.work_dir, name))
            stack.callback(self.log.close)
            database.import_stock(self.log)
            # However the run ends, MetaSchedule's files then hold what the log does.
            stack.callback(self._export)
            self.close = stack.pop_all().close

    @cached_property
    def learners(self) -> Learners:
        return Learners(self.request.seed, self._warm, self.request.search)

    def announce(self, flops: float = 0) -> None:
        self.emit(Started(self.name, flops, self.device.config, self.device.rpc, self.log.folder))

    def say(self, text: str) -> None:
        self.emit(Notice(text))

    def new_id(self) -> str:
        return f"{self._id}-{next(self._numbers)}"

    def record(self, entry: E) -> E:
        """The run's own entry comes with its first other one, so a mere look-up logs nothing."""
        if not self.begun:
            began_at, seed = time.time() - self.budget.elapsed_s(), self.request.seed
            seed = None if seed is None else int(seed)
            versions = {"harl": __version__, "tvm": tvm.__version__}
            self.log.append(RunEntry(id=self._id, began_at=began_at, seed=seed, **versions))
        self.begun, entry.run = True, self._id
        return self.log.append(entry)

    def end(self, stopped: str) -> None:
        if self.begun:
            self.record(EndEntry(stopped=stopped, seconds=self.budget.seconds()))
        log, kind = self.log, self.device.target.kind.name
        saved = self.learners.saved() if self.budget.trials else None
        if saved is None and log.writable and is_lost(log.folder):
            saved = relearned(log.entries, kind)
        if saved is not None:
            with warning_of_failure(self._say_unwritten):
                models.save(log.folder / models.FILE_NAME, saved, kind)

    def _export(self) -> None:
        with warning_of_failure(self._say_unwritten):
            database.export(self.log, self.device.config, self.request.goal)

    def _say_unwritten(self, text: str) -> None:
        if not self._unwritten:
            self.say(text)
        self._unwritten = True
