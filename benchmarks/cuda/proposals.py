"""Each tuner's first batch for a GPU, and its cubins. No GPU is needed."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import tvm
from tvm.s_tir import meta_schedule as ms

from harl.build.pool import BuildPool, Built
from harl.build.workers import ForkServer
from harl.core.hardware import usable_cores
from harl.search_policies.engine.learners import Learners
from harl.search_policies.meta_schedule.search import TraceSearch
from harl.search_policies.meta_schedule.sketch import TraceSketch
from harl.search_policies.meta_schedule.spaces import sketches_for
from harl.targets.device import DeviceSpec
from harl.targets.hardware import hardware_of
from harl.tir.intrinsics import import_intrinsics

WORKLOADS = ("gemm:1024x1024x1024", "batch_matmul:12x128x128x64", "conv2d:14x14x256x256")
BUILD_TIMEOUT_S = 300.0


@dataclass(frozen=True)
class Batch:
    mods: list[tvm.IRModule]
    seconds: float
    """From the program to the batch, sketches included and imports not."""
    refused: int = 0
    """The decision vectors that TVM's postprocessors refused on the way."""


def harl_batch(mod: tvm.IRModule, target: tvm.target.Target, size: int) -> Batch:
    realise, refused = TraceSketch.realise, 0

    def counted(sketch: TraceSketch, decisions: Any) -> Any:
        nonlocal refused
        realised = realise(sketch, decisions)
        refused += realised is None
        return realised

    began, hardware = time.monotonic(), hardware_of(target)
    with mock.patch.object(TraceSketch, "realise", counted):
        search = TraceSearch(sketches_for(mod, target, hardware), hardware, Learners(1))
        mods = [proposal.candidate.mod for proposal in search.propose(size)]
    return Batch(mods, time.monotonic() - began, refused)


def stock_batch(mod: tvm.IRModule, target: tvm.target.Target, size: int) -> Batch:
    """TVM's default search and cost model, on every core."""
    import_intrinsics()
    model, began = ms.cost_model.XGBModel(num_tuning_cores=usable_cores()), time.monotonic()
    context = ms.TuneContext(
        mod,
        target=target,
        space_generator="post-order-apply",
        search_strategy="evolutionary",
        rand_state=1,
        num_threads=usable_cores(),
    )
    context.pre_tuning(size, size, database=ms.database.MemoryDatabase(), cost_model=model)
    mods = [candidate.sch.mod for candidate in context.generate_measure_candidates()]
    return Batch(mods, time.monotonic() - began)


def compile_all(
    server: ForkServer,
    mods: Sequence[tvm.IRModule],
    target: tvm.target.Target,
    paths: Sequence[Path],
) -> list[Built]:
    with contextlib.closing(BuildPool(server, usable_cores())) as pool:
        pairs, device = zip(mods, paths, strict=True), DeviceSpec(target)
        return pool.gather([pool.submit(m, device, BUILD_TIMEOUT_S, path=p) for m, p in pairs])
