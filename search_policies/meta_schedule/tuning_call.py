"""The builder and the runner of a tuning call, which MetaSchedule doesn't show to a strategy."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from unittest import mock

from tvm.s_tir import meta_schedule as ms

from harl.targets.rpc import Rpc
from harl.tir.intrinsics import import_intrinsics

Build = Callable[[list[ms.builder.BuilderInput]], list[ms.builder.BuilderResult]]


@dataclass(frozen=True)
class TuningCall:
    builder: ms.builder.PyBuilder
    rpc: Rpc | None
    """Where its runner measures, if that is an `RPCRunner`."""

    @classmethod
    def current(cls) -> TuningCall | None:
        """None unless `TaskScheduler.tune` is among the callers, with a builder in Python."""
        code = ms.task_scheduler.TaskScheduler.tune.__code__
        frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
        given = next((frame.f_locals for frame in frames if frame.f_code is code), {})
        if (builder := getattr(given.get("builder"), "_inst", None)) is None:
            return None
        config = getattr(given["runner"], "rpc_config", None)
        rpc = config and Rpc(config.tracker_host, config.tracker_port, config.tracker_key)
        return cls(builder, rpc)

    def hasten_builder(self) -> None:
        """The stock builder's workers import TVM's intrinsics within each build's timeout, which a
        slow machine exceeds. An initializer runs before that clock starts, and ours is quicker."""
        if isinstance(self.builder, ms.builder.LocalBuilder._cls) and not self.builder.initializer:
            self.builder.initializer = import_intrinsics

    def wrap_next_build(self, wrapper: Callable[[Build], list[ms.builder.BuilderResult]]) -> None:
        """`wrapper` builds the batch that has just been proposed, in the builder's place."""

        def once(_inputs: object) -> list[ms.builder.BuilderResult]:
            patch.stop()
            return wrapper(self.builder.build)

        patch = mock.patch.object(self.builder, "build", once)
        patch.start()
