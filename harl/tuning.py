"""`harl.tune`. It starts the workers first, so that they import TVM while this process does."""

from __future__ import annotations

import contextlib
import gc
import math
import os
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from harl.core.errors import HarlError
from harl.frontend import tvm_found, user_file
from harl.frontend.limits import Limits, require_count
from harl.frontend.rpc import Rpc
from harl.frontend.target_text import target_config
from harl.measure.workers import Workers
from harl.report.summary import summary
from harl.workloads import names

if TYPE_CHECKING:
    from harl.result import Result


@dataclass(frozen=True)
class Request:
    workload: Any
    target: Any
    limits: Limits
    work_dir: str | os.PathLike[str] | None
    seed: int | None
    rpc: Rpc | None
    inputs: Sequence[Any] | None
    verbose: bool
    began: float
    """The `time.monotonic()` from which the time limit counts."""

    @property
    def ends_at(self) -> float:
        return self.began + (self.limits.time_limit_s or math.inf)


class Interrupted(KeyboardInterrupt):
    """Ctrl-C, after the best kernel so far has been stored."""

    def __init__(self, result: Result) -> None:
        super().__init__()
        self.result = result


def tune(
    workload: Any,
    target: Any = None,
    *,
    time_limit_s: float | None = None,
    max_trials: int | None = None,
    work_dir: str | os.PathLike[str] | None = None,
    seed: int | None = None,
    rpc: Rpc | None = None,
    inputs: Sequence[Any] | None = None,
    verbose: bool = True,
) -> Result:
    """Tune one operator, and return the fastest kernel whose output is right.

    Args:
        workload: A `PrimFunc`, an `IRModule` of one function, a list of TE tensors, a name such as
            `"gemm:512x512x512"`, or `"file.py:function"`.
        target: None for the CPU of this machine or of the boards; `"cuda"` for its GPU, or
            `"cuda:1"` for its second; else a `Target`, a dict, JSON, a tag or `"llvm -mcpu=..."`.
        time_limit_s: For the whole call. It is overrun only while a first kernel is sought.
        max_trials: The task's total in the work folder, so that a rerun resumes. If it is met
            already, or 0, the stored winner is returned. With neither limit, the search runs until
            it has converged, or has tried all there is.
        work_dir: Where trials are stored. None makes a fresh folder under `harl-runs`.
        seed: The same seed and the same timings give the same candidates.
        rpc: The boards to measure on. None is this machine.
        inputs: Sample arrays for the buffers that the operator reads, in order, where its speed or
            validity depends on its data.
        verbose: Whether to show progress, and a summary at the end.

    Raises:
        HarlError: On bad input, before any search; or if every trial fails.
        KeyboardInterrupt: On Ctrl-C, once the best kernel so far is stored and reported.
    """
    limits = Limits(time_limit_s, max_trials)
    began = time.monotonic()
    request = Request(workload, target, limits, work_dir, seed, rpc, inputs, verbose, began)
    try:
        result = run(request)
    except Interrupted as interrupted:
        if verbose:
            print(summary(interrupted.result))
        raise
    if verbose:
        print(summary(result))
    return result


def run(request: Request) -> Result:
    # What can be refused without TVM is refused before the seconds that its import takes.
    tvm_found.require(tvm_found.Host.META_SCHEDULE, "harl tune")
    require_count("The seed", request.seed)
    target_config(request.target)
    rpc: object = request.rpc
    if rpc is not None and not isinstance(rpc, Rpc):
        raise HarlError(f"rpc must be harl.Rpc(host, port, keys), not a {type(rpc).__name__}.")
    if isinstance(request.workload, str) and not user_file.split_reference(request.workload):
        names.parse(request.workload)
    with contextlib.closing(Workers()) as workers:
        with _collector_paused():
            from harl import driver
        return driver.drive(request, workers)


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """Imports make many objects and no garbage. Collecting meanwhile costs most of a second."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()
