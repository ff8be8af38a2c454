"""`harl.tune`, `harl.tune_network` and `harl.relax_pipeline`.

They start the fork server before they import TVM, so that the two processes import it at once.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from harl.api.goals import goal_of
from harl.build.workers import ForkServer
from harl.core import installed_tvm
from harl.core.collector import collector_paused
from harl.core.errors import HarlError
from harl.core.files import PathLike
from harl.core.limits import Limits
from harl.core.search_options import DEFAULT_SEARCH, SearchOptions
from harl.driver.request import Request
from harl.report.progress import Progress
from harl.report.summary import network_summary, summary
from harl.results import Interrupted
from harl.sizes.ranges import checked
from harl.targets.rpc import Rpc
from harl.workloads import models, names, user_file

if TYPE_CHECKING:
    import tvm

    from harl.results.network import TunedNetwork
    from harl.results.operator import Result


def tune(
    workload: object,
    target: object = None,
    *,
    time_limit_s: float | None = None,
    max_trials: int | None = None,
    work_dir: PathLike | None = None,
    seed: int | None = None,
    rpc: Rpc | None = None,
    inputs: Sequence[object] | None = None,
    verbose: bool = True,
    max_workers: int | None = None,
    warm_start: PathLike | None = None,
    objectives: Mapping[str, float] | None = None,
    max_workspace_bytes: int | None = None,
    ranges: Mapping[str, tuple[int, int]] | None = None,
    cache: bool | None = None,
    search: SearchOptions = DEFAULT_SEARCH,
    example_inputs: object = None,
) -> Any:
    """Tune one operator, and return the fastest kernel whose output is right.

    Args:
        workload: A `PrimFunc`, an `IRModule` of one function, a list of TE tensors, a name such as
            `"gemm:512x512x512"`, `"file.py:function"`, or a PyTorch function.
        target: None for the CPU of this machine or of the boards; `"cuda"` for its GPU, or
            `"cuda:1"` for its second; else a `Target`, a dict, JSON, a tag or `"llvm -mcpu=..."`.
        time_limit_s: For the whole call. It is overrun only while a first kernel is sought.
        max_trials: The task's total in the work folder, so that a rerun resumes. If it is met
            already, the stored winner is returned. So it is with 0, or else the cost model's first
            choice. With neither limit, the search runs until it has converged, or has tried all.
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
        ranges: The two ends of each symbolic extent, by its name, as in `{"m": (1, 512)}`. A name
            can hold its own, as `"gemm:1..512x768x768"` does. The kernel then takes any such size.
        cache: Whether to start from the winners of earlier runs, and to add to them. None is yes,
            unless there is a seed or `HARL_CACHE` is `off`.
        search: Which optional parts of the search are on.
        example_inputs: For a PyTorch function, as `tune_network` takes them. Such a function may be
            several kernels, so its result is a network's.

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
        ranges=checked(ranges),
        cache=cache,
        search=search,
    )
    if callable(workload) and not type(workload).__module__.startswith("tvm"):
        if inputs is not None or objectives is not None or max_workspace_bytes is not None:
            raise HarlError(
                "inputs, objectives and max_workspace_bytes are for TVM's programs. A PyTorch "
                "function takes example_inputs."
            )
        return _reported_network(replace(request, inputs=example_inputs))
    if example_inputs is not None:
        raise HarlError("example_inputs is for a PyTorch function. Give an operator inputs=.")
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
    model: object,
    example_inputs: object = None,
    target: object = None,
    *,
    time_limit_s: float | None = None,
    max_trials: int | None = None,
    work_dir: PathLike | None = None,
    seed: int | None = None,
    rpc: Rpc | None = None,
    verbose: bool = True,
    max_workers: int | None = None,
    warm_start: PathLike | None = None,
    check_inputs: Sequence[object] | None = None,
    tolerance: float | None = None,
    dynamic_shapes: object = None,
    ranges: Mapping[str, tuple[int, int]] | None = None,
    cache: bool | None = None,
    search: SearchOptions = DEFAULT_SEARCH,
) -> TunedNetwork:
    """Tune a whole network for inference, compile it, and check it against the original.

    Args:
        model: A `torch.nn.Module` in eval mode, a PyTorch function, an `ExportedProgram`, an ONNX
            file or model, a Relax module, or a name such as `"bert:batch=1,sequence=128"`.
        example_inputs: An array, a tuple of them, or a dict of keyword arguments. They fix the
            sizes that don't vary, and the outputs are checked on them. Only a `torch.nn.Module`
            and a function need them.
        time_limit_s: For the whole call, import and compilation included.
        max_trials: The total over the network's subgraphs in the work folder. With 0, the network
            is compiled from the stored winners, and the prior schedules any other subgraph.
        check_inputs: A list of further examples to check the outputs on.
        tolerance: How far an output's element may differ, as a share of itself plus the output's
            root mean square. None is a thousandth.
        dynamic_shapes: For one of those two, as `torch.export` takes it. A `Dim` needs a `max`.
        ranges: The two ends of each dimension that varies, by its name: an ONNX file's, say.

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
        dynamic_shapes=dynamic_shapes,
        ranges=checked(ranges),
        cache=cache,
        search=search,
    )
    return _reported_network(request)


def relax_pipeline(
    target: object,
    *,
    time_limit_s: float | None = None,
    max_trials: int | None = None,
    work_dir: PathLike | None = None,
    params: Mapping[str, Sequence[object]] | None = None,
    seed: int | None = None,
    rpc: Rpc | None = None,
    verbose: bool = True,
    max_workers: int | None = None,
    warm_start: PathLike | None = None,
    tolerance: float | None = None,
    cache: bool | None = None,
    total_trials: int | None = None,
    max_trials_per_task: int | None = None,
) -> tvm.transform.Pass:
    """A Relax pass in the place of `static_shape_tuning`. `tvm.compile` builds what it gives.

    It does to each public function what `tune_network` does, and keeps its signature.

    Args:
        target: The one that `tvm.compile` will get. With no `mcpu`, that is a generic CPU.
        params: The weights that `relax.frontend.detach_params` returned. They are packed and
            compiled in, so the functions no longer take them.
        total_trials: The stock pipeline's name for `max_trials`.
        max_trials_per_task: Accepted and unused: the subgraph bandit shares the trials.

    The other arguments are those of `harl.tune_network`.

    Raises:
        HarlError: As `tune_network` does; and when the pass runs, if a subgraph gets no schedule.
    """
    installed_tvm.require(installed_tvm.Host.META_SCHEDULE, "harl.relax_pipeline")
    if max_trials is not None and total_trials is not None:
        raise HarlError("max_trials and total_trials are two names of one limit. Give one.")
    if params is not None and not isinstance(params, Mapping):
        raise HarlError('params has a list of weights for each function, as in {"main": [...]}.')
    request = Request(
        workload=None,
        target=target,
        limits=Limits(time_limit_s, total_trials if max_trials is None else max_trials),
        work_dir=work_dir,
        seed=seed,
        rpc=rpc,
        verbose=verbose,
        max_workers=max_workers,
        warm_start=warm_start,
        tolerance=tolerance,
        cache=cache,
    )
    from harl.api.pipeline import tuning_pass

    return tuning_pass(request, params or {}, _reported_network)


def _reported_network(request: Request) -> TunedNetwork:
    network = run_network(request)
    if request.verbose:
        print(network_summary(network))
    return network


def run_operator(request: Request) -> Result:
    # What can be refused without TVM is refused before the seconds that its import takes.
    if isinstance(workload := request.workload, str) and not user_file.split_reference(workload):
        if is_network(workload):
            raise HarlError(f"{workload} is a network. Tune it with harl.tune_network.")
        names.parse(workload, request.ranges)
    with _started(request) as (server, progress):
        with collector_paused():
            from harl.api.operator import tune_operator
        return tune_operator(request, server, progress)


def run_network(request: Request) -> TunedNetwork:
    if isinstance(request.workload, str) and models.is_name(request.workload):
        models.parse(request.workload, request.ranges)
    with _started(request) as (server, progress):
        with collector_paused():
            from harl.api.network import tune_model
        return tune_model(request, server, progress)


def is_network(text: str) -> bool:
    return models.is_name(text) or text.strip().lower().endswith(".onnx")


@contextlib.contextmanager
def _started(request: Request) -> Iterator[tuple[ForkServer, Progress]]:
    installed_tvm.require(installed_tvm.Host.META_SCHEDULE, "harl tune")
    with (
        contextlib.closing(ForkServer("harl.measure.rpc.timing_worker")) as server,
        contextlib.closing(Progress(request.limits, verbose=request.verbose)) as progress,
    ):
        yield server, progress
