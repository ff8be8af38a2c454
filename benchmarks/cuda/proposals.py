"""A first batch for a GPU, and its cubins. No GPU is needed."""

from __future__ import annotations

import contextlib
import re
import subprocess
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import tvm

from harl.build.cuda import Cubin, find_tool, our_compiler
from harl.build.pool import BuildPool, Built
from harl.build.workers import ForkServer
from harl.core.hardware import usable_cores
from harl.search_policies.engine.learners import Learners
from harl.search_policies.meta_schedule.search import TraceSearch
from harl.search_policies.meta_schedule.sketch import TraceSketch
from harl.search_policies.meta_schedule.spaces import sketches_for
from harl.targets.device import DeviceSpec
from harl.targets.hardware import hardware_of

WORKLOADS = ("gemm:1024x1024x1024", "batch_matmul:12x128x128x64", "conv2d:14x14x256x256")
BUILD_TIMEOUT_S = 300.0


@dataclass(frozen=True)
class Batch:
    mods: list[tvm.IRModule]
    refused: int = 0
    """The decision vectors that TVM's postprocessors refused on the way."""


def harl_batch(mod: tvm.IRModule, target: tvm.target.Target, size: int) -> Batch:
    realise, refused = TraceSketch.realise, 0

    def counted(sketch: TraceSketch, decisions: Any) -> Any:
        nonlocal refused
        realised = realise(sketch, decisions)
        refused += realised is None
        return realised

    hardware = hardware_of(target)
    with mock.patch.object(TraceSketch, "realise", counted):
        search = TraceSearch(sketches_for(mod, target, hardware), hardware, Learners(1))
        mods = [proposal.candidate.mod for proposal in search.propose(size)]
    return Batch(mods, refused)


def source_of(mod: tvm.IRModule, target: tvm.target.Target) -> str:
    with our_compiler(target):
        return str(tvm.tirx.build(mod, target=target).imports[0].inspect_source("cuda"))


def uses_tensor_cores(cubin: Cubin) -> bool:
    """By the disassembler's word. The `test` and `bench` extras have one."""
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(cubin.code)
        command = [find_tool("nvdisasm") or "nvdisasm", "-c", file.name]
        return bool(re.search(rb"\b[HI]MMA", subprocess.check_output(command)))


def compile_all(
    server: ForkServer,
    mods: Sequence[tvm.IRModule],
    target: tvm.target.Target,
    paths: Sequence[Path],
) -> list[Built]:
    with contextlib.closing(BuildPool(server, usable_cores())) as pool:
        pairs, device = zip(mods, paths, strict=True), DeviceSpec(target)
        return pool.gather([pool.submit(m, device, BUILD_TIMEOUT_S, path=p) for m, p in pairs])
