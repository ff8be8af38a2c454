"""The driver of a network's run: import it, check it, tune its subgraphs, and check it again."""

from __future__ import annotations

import contextlib
import dataclasses
import time

from harl.build.workers import Workers
from harl.core.errors import HarlError
from harl.driver import run as runs
from harl.driver.driver import Rounds
from harl.driver.network_build import Assembler
from harl.driver.request import Request
from harl.driver.task import Tuner
from harl.graph.importers.model import model_of
from harl.graph.program import Program, Subgraph, lower
from harl.graph.verifier import Verifier
from harl.measure.devices import absent_site, site_of
from harl.measure.reference import arguments_of
from harl.report.progress import Progress
from harl.runtime.network import TunedNetwork
from harl.runtime.signature import Signature
from harl.search_policies.meta_schedule.spaces import our_sketches, plain_sketches, sketches_for
from harl.store.log import stored_targets
from harl.targets.cpu import expand_tag
from harl.targets.device import Site
from harl.targets.hardware import config_of
from harl.targets.text import target_config
from harl.tir.operator import operator_of

STORED = "no new trial"


def drive(request: Request, workers: Workers) -> TunedNetwork:
    progress = Progress(request.limits, 0, verbose=request.verbose)
    site = _site(request, workers, progress)
    model = model_of(request.workload, request.inputs)
    verifier = Verifier(model, request.check_inputs, request.tolerance, gpu=site.gpu is not None)
    program = lower(model.graph, site.hardware)
    site = dataclasses.replace(site, vector_maths=site.gpu is None).among(program.weight_bytes)
    signature = Signature(model.inputs, config_of(site.target), model.outputs, model.declared_order)

    with runs.opened(request, model.name, site, workers, progress) as run:
        run.announce()
        tuners = {i: t for i, each in enumerate(program.subgraphs) if (t := _tuner(run, each))}
        assembler = Assembler(run, program, tuners, signature, verifier)
        with run.budget.phase("compile"):
            made, leaders = assembler.assembled(), _leaders(tuners)
        stopped = _search(run, program, tuners, made.seconds)
        if _leaders(tuners) != leaders:
            del made  # Its buffers are freed before the next network takes its own.
            with run.budget.phase("compile"):
                made = assembler.assembled()
        for warning in made.settled.warnings:
            progress.say(warning)
        if not site.at_hand:
            progress.say("No device here runs this target, so the network is not checked or timed.")
        shares, latency_s = made.settled.shares, made.latency_s
        if run.log.writable and (run.begun or not run.log.of_kind("network", name=model.name)):
            parts = [dataclasses.asdict(share) for share in shares]
            run.record("network", name=model.name, latency_s=latency_s, subgraphs=parts)
            run.end(stopped)
        limit_s = request.limits.time_limit_s
        if limit_s is not None and not run.budget.trials and stopped == "at the time limit":
            progress.say(
                f"Importing and compiling the network took {run.budget.elapsed_s():.0f} s, so the "
                f"time limit of {limit_s:g} s left none for a trial. Give it more."
            )
        trials = [trial for tuner in tuners.values() for trial in tuner.history.trials()]
        folder = run.log.path.parent
        return TunedNetwork(
            made.network, made.for_export, model.name, latency_s, trials, folder, shares, stopped
        )


def _site(request: Request, workers: Workers, progress: Progress) -> Site:
    """With no trial to make, the device needn't be at hand."""
    config = expand_tag(target_config(request.target))
    try:
        return site_of(config, request.rpc, workers, progress.say, request.ends_at)
    except HarlError:
        compiles_only = request.limits.max_trials == 0 and request.rpc is None
        if compiles_only and (site := absent_site(config, stored_targets(request.work_dir))):
            return site
        raise


def _tuner(run: runs.Run, subgraph: Subgraph) -> Tuner | None:
    """None for a kernel with no blocks, or one that TVM has scheduled itself, such as a sort."""
    if subgraph.func.attrs.get("tirx.is_scheduled"):
        return None
    try:
        operator = dataclasses.replace(operator_of(subgraph.func), name=subgraph.name)
    except HarlError:
        return None
    arguments = [
        dataclasses.replace(argument, weight=index in subgraph.weights)
        for index, argument in enumerate(arguments_of(operator.mod))
    ]
    return Tuner(run, operator, arguments, [our_sketches, sketches_for, plain_sketches])


def _leaders(tuners: dict[int, Tuner]) -> list[str | None]:
    leaders = (tuner.history.leader() for tuner in tuners.values())
    return [leader and leader[0].id for leader in leaders]


def _search(
    run: runs.Run, program: Program, by_subgraph: dict[int, Tuner], compile_s: float
) -> str:
    """Run the rounds and the play-offs, and say why the search stopped."""
    tuners, mix = list(by_subgraph.values()), program.mix.among(list(by_subgraph))
    most, site = run.request.limits.max_trials, run.site
    met = most is not None and sum(len(t.history.trial_entries) for t in tuners) >= most
    if not tuners or not site.at_hand or (met and not run.log.writable):
        return STORED

    with contextlib.ExitStack() as stack:
        for tuner in tuners:
            stack.callback(tuner.close)
        rounds = Rounds(run, tuners, mix, compile_s)
        if not met and time.monotonic() + compile_s < run.request.ends_at:
            for tuner in tuners:
                tuner.prepare()
        stopped = rounds.search()
        rounds.play_offs()
    return STORED if met else stopped
