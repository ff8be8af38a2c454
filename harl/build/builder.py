"""`HarlBuilder`: HARL's build workers behind MetaSchedule's builder interface."""

import tempfile
from pathlib import Path

import tvm
from tvm.ir.utils import derived_object
from tvm.s_tir.meta_schedule.builder import BuilderInput, BuilderResult, PyBuilder

from harl.build.pool import BuildPool
from harl.build.settings import WORKERS
from harl.build.workers import ForkServer
from harl.core.limits import require_count
from harl.targets.device import DeviceSpec


@derived_object
class HarlBuilder(PyBuilder):
    """A `builder=` whose workers start once, where the stock ones start again for each batch.

    Its artifacts are the stock builder's, so any runner takes them. `max_workers` defaults to the
    usable cores, as far as the memory goes. The workers end with the builder, or with the process.
    """

    def __init__(self, *, max_workers: int | None = None) -> None:
        require_count("max_workers", max_workers, least=1)
        self._pool = BuildPool(ForkServer(), max_workers)

    def build(self, build_inputs: list[BuilderInput]) -> list[BuilderResult]:
        # As in stock, a kernel is timed with its layout-free weights already packed.
        strip = tvm.s_tir.transform.RemoveWeightLayoutRewriteBlock(skip_tensor_rewrite=True)
        pool, builds = self._pool, []
        for each in build_inputs:
            # A folder each: the default callback deletes an artifact's whole parent.
            path = Path(tempfile.mkdtemp(dir=pool.server.folder), "kernel.tar")
            device = DeviceSpec(each.target)
            builds.append(pool.submit(strip(each.mod), device, WORKERS.stock_timeout_s, path=path))
        return [
            BuilderResult(None, b.failure.reason) if b.failure else BuilderResult(str(b.path), None)
            for b in pool.gather(builds)
        ]
