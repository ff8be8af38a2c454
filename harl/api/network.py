"""A network's run: import it, check it, tune its subgraphs, and check it again."""

import contextlib
import math
from collections.abc import Sequence
from dataclasses import replace

from harl.build.workers import ForkServer
from harl.core.errors import HarlError
from harl.core.files import typed_path
from harl.driver.cached import CachedWinners
from harl.driver.driver import Driver
from harl.driver.network_build import NetworkBuilder
from harl.driver.request import Request
from harl.driver.run import Run
from harl.driver.settings import DRIVER
from harl.driver.task import Task
from harl.graph.catalogue import Subgraph
from harl.graph.importers.model import model_of
from harl.graph.program import lower
from harl.graph.verifier import Verifier
from harl.measure.arguments import arguments_of
from harl.measure.devices import absent_device, device_for
from harl.report.progress import Progress
from harl.report.settings import REPORT
from harl.report.sweep import network_sweep
from harl.results.network import TunedNetwork
from harl.runtime.signature import Signature
from harl.search_policies.meta_schedule.spaces import our_sketches, plain_sketches, sketches_for
from harl.store import log
from harl.store.entries import NetworkEntry, Share, TaskEntry
from harl.targets.cpu import expanded
from harl.targets.device import DeviceSpec
from harl.tir.operator import operator_of


def tune_model(request: Request, server: ForkServer, progress: Progress) -> TunedNetwork:
    device = _device(request, server, progress)
    model = model_of(request.workload, request.inputs, request.dynamic_shapes, request.ranges)
    verifier = Verifier(model, request.check_inputs, request.tolerance, device.hardware.gpu)
    program = lower(model.graph, device.hardware, model.coverage)
    verifier.add_sizes(program.covering_sizes)
    device = device.for_network(program.weight_bytes)
    signature = Signature(model.inputs, device.config, model.outputs, model.declared_order)

    with contextlib.closing(Run(request, model.name, device, server, progress)) as run:
        run.announce()
        tasks = {i: task for i, each in enumerate(program.subgraphs) if (task := _task(run, each))}
        (cached := CachedWinners(run, list(tasks.values()))).recall()
        builder = NetworkBuilder(run, program, tasks, signature, verifier)
        with run.budget.phase("compile"):
            build, before = builder.build(), [task.ranking.incumbent for task in tasks.values()]
        weights = program.weights.among(list(tasks))
        choices_s = DRIVER.choice_s * len(set(map(str, weights.choices)))
        limit_s = request.limits.time_limit_s or math.inf
        reserve_s = build.seconds + min(choices_s, DRIVER.choice_share * limit_s)
        sweeps = bool(signature.ranges and model.library and device.rpc is None)
        reserve_s += REPORT.sweep_s * sweeps
        stopped = Driver(run, list(tasks.values()), weights, reserve_s).tune()
        if [task.ranking.incumbent for task in tasks.values()] != before:
            del build  # Its buffers are freed before the next network takes its own.
            with run.budget.phase("compile"):
                build = builder.build()
        cached.store()
        for warning in build.applied.warnings:
            run.say(warning)
        if not device.at_hand:
            run.say("No device here runs this target, so the network is not checked or timed.")
        trials = [trial for task in tasks.values() for trial in task.history.public_trials()]
        network = TunedNetwork(build, run, trials, stopped)
        _record(run, network)
        if sweeps and run.budget.trials and (sweep := network_sweep(model, build.network._run)):
            run.record(sweep)
        run.end(stopped)
        if not run.budget.trials and stopped == "at the time limit":
            run.say(
                f"Importing and compiling the network took {run.budget.elapsed_s():.0f} s, so the "
                f"time limit of {request.limits.time_limit_s:g} s left none for a trial. Give more."
            )
        return network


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


def _device(request: Request, server: ForkServer, progress: Progress) -> DeviceSpec:
    """With no trial to make, the device needn't be at hand."""
    config = expanded(request.target)
    try:
        return device_for(config, request.rpc, server, progress.say, request.ends_at)
    except HarlError:
        if request.limits.max_trials == 0 and request.rpc is None:
            tasks = log.read(typed_path(request.work_dir)).of(TaskEntry) if request.work_dir else []
            if device := absent_device(config, [task.target for task in tasks]):
                return device
        raise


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
