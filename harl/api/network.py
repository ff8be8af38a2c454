"""A network's run: import it, check it, tune its subgraphs, and check it again."""

import contextlib
import math
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from harl.api.devices import device_of, with_folders_target
from harl.build.workers import ForkServer
from harl.core.collector import collector_paused
from harl.core.errors import HarlError
from harl.core.room import refusing_exhaustion
from harl.driver.cached import CachedWinners
from harl.driver.driver import Driver
from harl.driver.events import Working
from harl.driver.network_build import NetworkBuild, NetworkBuilder
from harl.driver.request import Request
from harl.driver.run import Run
from harl.driver.settings import DRIVER
from harl.driver.task import Task
from harl.graph.catalogue import Subgraph
from harl.graph.importers.dispatch import model_of
from harl.graph.importers.model import Model
from harl.graph.program import Program, lower
from harl.graph.room import require_room
from harl.graph.verifier import USUAL_EXAMPLES, Verifier, sizes_to_check
from harl.measure.arguments import arguments_of
from harl.measure.rpc.visits import VisitError
from harl.report.progress import Progress
from harl.report.settings import REPORT
from harl.report.sweep import network_sweep
from harl.results.network import TunedNetwork
from harl.runtime.signature import Signature
from harl.search_policies.meta_schedule.spaces import our_sketches, plain_sketches, sketches_for
from harl.store.entries import NetworkEntry, Share
from harl.targets.device import DeviceSpec
from harl.tir.operator import operator_of


@refusing_exhaustion("The network")
def tune_model(request: Request, server: ForkServer, progress: Progress) -> TunedNetwork:
    request = with_folders_target(request)
    device = device_of(request, server, progress)
    with collector_paused():
        model = model_of(request.workload, request.inputs, request.dynamic_shapes, request.ranges)
        program, verifier = _lowered(model, request, device, progress)
    device = device.for_network(program.weight_bytes)
    signature = Signature(model.inputs, device.config, model.outputs, model.parameters)

    with contextlib.closing(Run(request, model.name, device, server, progress)) as run:
        run.announce()
        tasks = {i: task for i, each in enumerate(program.subgraphs) if (task := _task(run, each))}
        (cached := CachedWinners(run, list(tasks.values()))).recall()
        builder = NetworkBuilder(run, program, tasks, signature, verifier)
        imported_s = run.budget.elapsed_s()
        with run.budget.phase("compile"):
            build, before = builder.build(), [task.ranking.incumbent for task in tasks.values()]
        spent_s = {
            "importing the model": imported_s,
            "compiling and running it": run.budget.elapsed_s() - imported_s - builder.comparing_s,
            "running the original and measuring its rounding noise": builder.comparing_s,
        }
        weights = program.weights.among(list(tasks))
        choices_s = DRIVER.choice_s * len(set(map(str, weights.choices)))
        limit_s = request.limits.time_limit_s or math.inf
        reserve_s = build.seconds + min(choices_s, DRIVER.choice_share * limit_s)
        sweeps = bool(signature.ranges and model.library and device.rpc is None)
        reserve_s += REPORT.sweep_s * sweeps
        stopped = Driver(run, list(tasks.values()), weights, reserve_s).tune()
        if [task.ranking.incumbent for task in tasks.values()] != before:
            checked = build if device.rpc else None
            del build  # Its buffers are freed before the next network takes its own.
            with run.budget.phase("compile"):
                build = _rebuilt(builder, checked)
        cached.store()
        for notice in build.notices:
            run.say(notice)
        if not device.at_hand:
            run.say("No device here runs this target, so the network is not checked or timed.")
        histories = {index: task.history for index, task in tasks.items()}
        network = TunedNetwork(build, run, program.subgraphs, histories, stopped, model.graph)
        _record(run, network)
        if sweeps and run.budget.trials and (sweep := network_sweep(model, build.network._run)):
            run.record(sweep)
        run.end(stopped)
        if not run.budget.trials and stopped == "at the time limit":
            stranded = any(task.measurer.stranded for task in tasks.values() if task.has_reference)
            run.say(_why_no_trial(limit_s, spent_s, reserve_s, stranded=stranded))
        return network


def _lowered(
    model: Model, request: Request, device: DeviceSpec, progress: Progress
) -> tuple[Program, Verifier]:
    """What memory can't hold is refused before each step that would take much of it."""
    needs = partial(require_room, model.graph, model.example, examples=USUAL_EXAMPLES)
    if device.at_hand:
        needs(others=sizes_to_check(model, []))
    verifier = Verifier(
        model,
        request.check_inputs,
        request.tolerance,
        device.hardware.gpu,
        lambda text: progress(Working(text, time.monotonic() - request.began)),
    )
    program = lower(model.graph, device.hardware, model.coverage, is_function=model.is_function)
    if device.at_hand:
        sizes = sizes_to_check(model, program.covering_sizes)
        results = [t for step in program.steps for call in step.ways[0] for t in call.results]
        here = (program.graph, results) if device.rpc is None and device.gpu is None else None
        needs(
            examples=len(verifier.cases),
            others=sizes,
            compiled=here,
            weight_bytes=program.weight_bytes,
        )
        verifier.add_sizes(sizes)
    return program, verifier


def _rebuilt(builder: NetworkBuilder, checked: NetworkBuild | None) -> NetworkBuild:
    """With the trials' winners. If no board can check that network, the one already `checked`."""
    try:
        return builder.build()
    except VisitError as error:
        if checked is None:
            raise
        notice = (
            f"{error} So this is the network that was checked before the trials. To get the tuned "
            f"one, run again with a board and max_trials=0, in {builder.run.log.folder}."
        )
        return replace(checked, notices=[*checked.notices, notice])


def _why_no_trial(
    limit_s: float, spent_s: dict[str, float], reserve_s: float, *, stranded: bool
) -> str:
    if stranded:
        return f"No board made a trial within the time limit of {limit_s:g} s."
    steps = sorted(spent_s.items(), key=lambda each: -each[1])
    return (
        f"The time limit of {limit_s:g} s left none for a trial: "
        + ", ".join(f"{step} took {seconds:.1f} s" for step, seconds in steps)
        + f", and {reserve_s:.1f} s were kept for compiling and checking it again. Give more."
    )


def _record(run: Run, network: TunedNetwork) -> None:
    """Unless the log's last word is on this network, and this run has changed nothing."""

    def calls(shares: Sequence[Share]) -> list[object]:
        return [(each.task, each.calls) for each in shares]

    last = run.log.entries.of(NetworkEntry)[-1:]
    known = any((e.name, calls(e.subgraphs)) == (run.name, calls(network._shares)) for e in last)
    if run.log.writable and (run.begun or not known):
        run.record(
            NetworkEntry(
                name=run.name,
                latency_s=network.latency_s,
                subgraphs=network._shares,
                profile=network._profile,
            )
        )


def _task(run: Run, subgraph: Subgraph) -> Task | None:
    """None for a kernel with no blocks, or one that TVM has scheduled itself, such as a sort."""
    if subgraph.func.attrs.get("tirx.is_scheduled"):
        return None
    try:
        operator = replace(operator_of(subgraph.func), name=subgraph.name)
    except HarlError:
        return None
    arguments = [
        replace(argument, weight=index in subgraph.weights)
        for index, argument in enumerate(arguments_of(operator.mod))
    ]
    finders = [our_sketches, sketches_for, plain_sketches]
    return Task(run, operator, arguments, finders, required=False)
