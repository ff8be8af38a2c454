"""`harl.tune` and `harl.tune_network`.

They start the workers first, so that those import TVM while this process does.
"""

from __future__ import annotations

import contextlib
import importlib
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from harl.api.goals import goal_of
from harl.build.workers import Workers
from harl.core import installed_tvm as tvm_found
from harl.core.collector import collector_paused
from harl.core.errors import HarlError
from harl.core.limits import Limits
from harl.driver.request import Folder, Interrupted, Request
from harl.report.summary import network_summary, summary
from harl.targets.rpc import Rpc
from harl.workloads import models, names, user_file

if TYPE_CHECKING:
    from harl.results.operator import Result
    from harl.runtime.network import TunedNetwork


def tune(
    workload: Any,
    target: Any = None,
    *,
    time_limit_s: float | None = None,
    max_trials: int | None = None,
    work_dir: Folder | None = None,
    seed: int | None = None,
    rpc: Rpc | None = None,
    inputs: Sequence[Any] | None = None,
    verbose: bool = True,
    max_workers: int | None = None,
    warm_start: Folder | None = None,
    objectives: Mapping[str, float] | None = None,
    max_workspace_bytes: int | None = None,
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
        max_workers: The builds that run at once. None: as many as the cores and the memory allow.
        warm_start: Another run's work folder, or its `model.npz`, whose cost model and agent this
            run starts from.
        objectives: Weights for `latency`, `workspace` and `traffic`. None is latency alone.
        max_workspace_bytes: The most scratch memory that the kernel may ask for.

    Raises:
        HarlError: On bad input, before any search; or if every trial fails.
        KeyboardInterrupt: On Ctrl-C, once the best kernel so far is stored and reported.
    """
    request = Request(
        workload=workload,
        inputs=inputs,
        target=target,
        limits=Limits(time_limit_s, max_trials),
        work_dir=work_dir,
        seed=seed,
        rpc=rpc,
        verbose=verbose,
        max_workers=max_workers,
        warm_start=warm_start,
        goal=goal_of(objectives, max_workspace_bytes),
    )
    try:
        result = run_operator(request)
    except Interrupted as interrupted:
        if verbose:
            print(summary(interrupted.result))
        raise
    if verbose:
        print(summary(result))
    return result


def tune_network(
    model: Any,
    example_inputs: Any = None,
    target: Any = None,
    *,
    time_limit_s: float | None = None,
    max_trials: int | None = None,
    work_dir: Folder | None = None,
    seed: int | None = None,
    rpc: Rpc | None = None,
    verbose: bool = True,
    max_workers: int | None = None,
    warm_start: Folder | None = None,
    check_inputs: Sequence[Any] | None = None,
    tolerance: float | None = None,
) -> TunedNetwork:
    """Tune a whole network for inference, compile it, and check it against the original.

    Args:
        model: A `torch.nn.Module` in eval mode, an `ExportedProgram`, an ONNX file or model, a
            Relax module, or a name such as `"bert:batch=1,sequence=128"`.
        example_inputs: An array, a tuple of them, or a dict of keyword arguments. They fix the
            shapes, and the outputs are checked on them. Only a `torch.nn.Module` needs them.
        time_limit_s: For the whole call, import and compilation included.
        max_trials: The total over the network's subgraphs in the work folder. With 0, the network
            is compiled from the stored winners, and the prior schedules any other subgraph.
        check_inputs: A list of further examples, of the same shapes, to check the outputs on.
        tolerance: How far an output's element may differ, as a share of itself plus the output's
            root mean square. None is a thousandth.

    The other arguments are those of `harl.tune`.

    Raises:
        HarlError: On bad input, or if the network's outputs are wrong: both before any search.
        KeyboardInterrupt: On Ctrl-C. The trials are kept.
    """
    request = Request(
        workload=model,
        inputs=example_inputs,
        target=target,
        limits=Limits(time_limit_s, max_trials),
        work_dir=work_dir,
        seed=seed,
        rpc=rpc,
        verbose=verbose,
        max_workers=max_workers,
        warm_start=warm_start,
        check_inputs=check_inputs,
        tolerance=tolerance,
    )
    network = run_network(request)
    if verbose:
        print(network_summary(network))
    return network


def run_operator(request: Request) -> Result:
    # What can be refused without TVM is refused before the seconds that its import takes.
    if isinstance(workload := request.workload, str) and not user_file.split_reference(workload):
        if is_network(workload):
            raise HarlError(f"{workload} is a network. Tune it with harl.tune_network.")
        names.parse(workload)
    result: Result = _drive("harl.api.operator", request)
    return result


def run_network(request: Request) -> TunedNetwork:
    if isinstance(request.workload, str) and models.is_name(request.workload):
        models.parse(request.workload)
    network: TunedNetwork = _drive("harl.api.network", request)
    return network


def is_network(text: str) -> bool:
    return models.is_name(text) or text.strip().lower().endswith(".onnx")


def _drive(module: str, request: Request) -> Any:
    tvm_found.require(tvm_found.Host.META_SCHEDULE, "harl tune")
    with contextlib.closing(Workers()) as workers:
        with collector_paused():
            driver = importlib.import_module(module)
        return driver.drive(request, workers)
