"""`HarlBuilder`: HARL's build workers behind MetaSchedule's builder interface."""

from __future__ import annotations

import tempfile
from pathlib import Path
from typing import Any

import tvm
from tvm.ir.utils import derived_object
from tvm.s_tir import meta_schedule as ms

from harl.build.pool import BuildPool, Job
from harl.build.workers import Workers
from harl.core.limits import require_count

TIMEOUT_S = 30.0


@derived_object
class HarlBuilder(ms.builder.PyBuilder):
    """A `builder=` whose workers start once, where the stock ones start again for each batch.

    Its artifacts are the stock builder's, so any runner takes them. `max_workers` defaults to the
    usable cores, as far as the memory goes. The workers end with the builder, or with the process.
    """

    def __init__(self, *, max_workers: int | None = None) -> None:
        require_count("max_workers", max_workers, least=1)
        self._workers = Workers()
        self._pool = BuildPool(self._workers, max_workers)

    def build(self, build_inputs: list[Any]) -> list[Any]:
        # As in stock, a kernel is timed with its layout-free weights already packed.
        strip = tvm.s_tir.transform.RemoveWeightLayoutRewriteBlock(skip_tensor_rewrite=True)
        # A folder each: the default callback deletes an artifact's whole parent.
        jobs = [
            Job(
                strip(each.mod),
                each.target,
                Path(tempfile.mkdtemp(dir=self._workers.folder), "kernel.tar"),
            )
            for each in build_inputs
        ]
        return [
            ms.builder.BuilderResult(None if built.error else str(built.path), built.error)
            for built in self._pool.build(jobs, TIMEOUT_S)
        ]
