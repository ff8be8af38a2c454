"""A whole network: compiling it, running it here or on a board, and judging its outputs."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import tvm
from tvm import relax, s_tir
from tvm.relax.backend import cpu_generic

from harl.core.errors import HarlError, brief
from harl.frontend import arrays
from harl.frontend.sites import visited_board
from harl.measure.arguments import Array
from harl.measure.cubin import any_cuda_compiler
from harl.measure.maths import with_vector_maths
from harl.measure.rpc.session import Session
from harl.measure.site import Site
from harl.measure.workers import Workers
from harl.search_policies.meta_schedule.traces import REFUSALS

TIMING_S = 1.0
MOST_RUNS = 50
TOLERANCE = 1e-3
"""Of an element plus its output's root mean square. For 16-bit floats, `ROUNDINGS` epsilons."""
ROUNDINGS = 32
BOARD_S = 600.0


def compiled(mod: tvm.IRModule, site: Site) -> tuple[tvm.runtime.Module, tvm.runtime.Module]:
    """One to run and one to export, which share their kernels and weights.

    One that has run prints a warning for each weight when it is saved, and whenever it is loaded.
    The memory is planned ahead, and reshapes are views.
    """
    passes = cpu_generic.pipeline
    pipeline = passes.dataflow_lower_passes(site.target) + passes.finalize_passes(site.target)
    # Every buffer has its planned place, so freeing each after its use would only take time.
    pipeline = [step for step in pipeline if step.info.name != "KillAfterLastUse"]
    if site.gpu is not None:
        pipeline.insert(0, s_tir.transform.DefaultGPUSchedule())
    mod = with_vector_maths(mod) if site.vector_maths else mod
    try:
        with site.target:
            mod = tvm.transform.Sequential(pipeline)(mod)
        with any_cuda_compiler():
            module = relax.build(mod, site.target, relax_pipeline=None).mod
        relax._ffi_api.VMCodeGen(builder := relax.ExecBuilder(), mod)
        return module, relax._ffi_api.VMLink(builder, site.target, module.imports[0], [], {})
    except REFUSALS as error:
        raise HarlError(f"TVM can't compile the network: {brief(error)}") from error


def run_here(network: Callable[..., Any], inputs: Sequence[Array]) -> tuple[list[Array], float]:
    outputs = list(arrays.flattened(network(*inputs)))
    samples_s: list[float] = []
    while len(samples_s) < MOST_RUNS and sum(samples_s) < TIMING_S:
        began = time.perf_counter()
        network(*inputs)
        samples_s.append(time.perf_counter() - began)
    return outputs, statistics.median(samples_s)


def run_on_a_board(
    library: Path, inputs: Sequence[Array], site: Site, workers: Workers, say: Callable[[str], None]
) -> tuple[list[Array], float]:
    with visited_board(site, workers, say, f"{__name__}:BoardNetwork", BOARD_S) as board:
        arguments = library, inputs, site.gpu, site.threads
        ran: tuple[list[Array], float] = board.call("run", *arguments, timeout_s=BOARD_S)
        return ran


class BoardNetwork(Session):
    def run(
        self, library: Path, inputs: Sequence[Array], gpu: int | None, threads: int
    ) -> tuple[list[Array], float]:
        device = self.remote.cpu() if gpu is None else self.remote.cuda(gpu)
        if gpu is None:
            self.use_threads(threads)
        machine = relax.VirtualMachine(self.load(library), device)
        machine.set_input("main", *(tvm.runtime.tensor(each, device) for each in inputs))
        began = time.perf_counter()
        machine.invoke_stateful("main")
        runs = int(min(TIMING_S / (time.perf_counter() - began), MOST_RUNS)) or 1
        outputs = [each.numpy() for each in arrays.flattened(machine.get_outputs("main"))]
        timer = machine.time_evaluator("invoke_stateful", device, number=1, repeat=runs)
        return outputs, float(timer("main").median)


def mismatch(actual: Sequence[Array], expected: Sequence[Array], site: Site) -> str | None:
    """Each output is judged on its own scale, however small that is. None if all are right."""
    shapes = [[(each.shape, str(each.dtype)) for each in side] for side in (actual, expected)]
    if shapes[0] != shapes[1]:
        return f"its outputs are {shapes[0]}, not {shapes[1]}."
    for number, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
        wrong = ours != theirs
        if theirs.dtype.kind not in "iub":
            wrong &= ~_close(ours.astype(np.float64), theirs, fast_math=site.gpu is not None)
        if wrong.any():
            first = np.unravel_index(np.argmax(wrong), wrong.shape)
            return (
                f"{wrong.sum()} of the {wrong.size} elements of output {number} are wrong; "
                f"{[int(i) for i in first]} is {ours[first]}, not {theirs[first]}."
            )
    return None


def _close(ours: Array, theirs: Array, *, fast_math: bool) -> Array:
    share = max(TOLERANCE * (1 + fast_math), ROUNDINGS * float(ml_dtypes.finfo(theirs.dtype).eps))
    exact = theirs.astype(np.float64)
    # A masked score's stand-in for minus infinity says nothing of the others' size.
    ordinary = exact[abs(exact) < float(ml_dtypes.finfo(theirs.dtype).max) / 4]
    scale = np.sqrt(np.mean(ordinary**2)) if ordinary.size else 0.0
    with np.errstate(invalid="ignore"):
        near = np.isfinite(exact) & (abs(ours - exact) <= share * (abs(exact) + scale))
    close: Array = near | (np.isnan(ours) & np.isnan(exact))
    return close
