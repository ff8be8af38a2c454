"""The driver of a network's run: import it, tune its subgraphs, compile it, and check it."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import time
from collections.abc import Sequence

import tvm

from harl import run as runs
from harl.core.errors import HarlError
from harl.core.mix import Mix
from harl.frontend.network.model import Model, model_of
from harl.frontend.network.signature import signature_of
from harl.frontend.network.subgraphs import Lowered, Subgraph, lower
from harl.frontend.operator import operator_of
from harl.frontend.sites import absent_site, site_of
from harl.frontend.target import expand_tag
from harl.frontend.target_text import target_config
from harl.measure import whole
from harl.measure.reference import arguments_of
from harl.measure.site import Site
from harl.measure.workers import Workers
from harl.network import Network, Share, TunedNetwork
from harl.report import units
from harl.report.progress import Progress
from harl.request import Request
from harl.rounds import Rounds
from harl.search_policies.meta_schedule.blocks import blocks_of
from harl.search_policies.meta_schedule.spaces import our_sketches, plain_sketches, sketches_for
from harl.search_policies.meta_schedule.traces import REFUSALS, replay
from harl.shipping import export_library
from harl.store.log import stored_targets
from harl.tuner import Tuner

HEAVY = 0.01
"""A subgraph with this share of the network's iterations is worth a warning."""
ATTEMPTS = 4
FIRST_BUILD_S = 0.3
BUILD_TIMEOUT_S = 120.0
CHECK_S = 2.0
UPLOAD_BYTES_PER_S = 2e7
STORED = "no new trial"


def drive(request: Request, workers: Workers) -> TunedNetwork:
    progress = Progress(request.limits, 0, verbose=request.verbose)
    site = _site(request, workers, progress)
    model = model_of(request.workload, request.inputs)
    began = time.monotonic()
    site = dataclasses.replace(site, vector_maths=site.gpu is None)
    lowered = lower(model.mod, site.target, site.hardware)
    site = site.among(lowered.weight_bytes)
    signature = signature_of(model, site.target)
    # The weights that the lowered graph has packed anew are not kept twice.
    model, lowering_s = dataclasses.replace(model, mod=None), time.monotonic() - began

    with runs.opened(request, model.name, site, workers, progress) as run:
        run.announce()
        tuners = {i: t for i, each in enumerate(lowered.subgraphs) if (t := _tuner(run, each))}
        mix = lowered.mix.among(list(tuners))
        stopped, troubles = _search(run, list(tuners.values()), mix, lowered, lowering_s)
        with run.budget.phase("compile"):
            scheduled, shares, picks = _settle(run, lowered, tuners, troubles)
            mod = signature.added_to(lowered.assemble(picks, scheduled))
            network = Network(whole.compiled(mod, site), signature, site)
            latency_s = _checked(run, network, model)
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
        return TunedNetwork(
            network, model.name, latency_s, trials, run.log.path.parent, shares, stopped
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


def _search(
    run: runs.Run, tuners: Sequence[Tuner], mix: Mix, lowered: Lowered, lowering_s: float
) -> tuple[str, dict[Tuner, str]]:
    """Why it stopped, and why some subgraphs were given up."""
    most, site = run.request.limits.max_trials, run.site
    met = most is not None and sum(len(t.history.trial_entries) for t in tuners) >= most
    if not tuners or not site.at_hand or (met and not run.log.writable):
        return STORED, {}

    def compile_s() -> float:
        sending_s = lowered.weight_bytes / UPLOAD_BYTES_PER_S if site.rpc else 0
        build_s = run.budget.usual_build_s() or FIRST_BUILD_S
        return len(tuners) * build_s + lowering_s / 2 + sending_s + CHECK_S

    with contextlib.ExitStack() as stack:
        for tuner in tuners:
            stack.callback(tuner.close)
        rounds = Rounds(run, tuners, mix, compile_s)
        if not met and time.monotonic() + compile_s() < run.request.ends_at:
            for tuner in tuners:
                tuner.prepare()
        stopped = rounds.search()
        rounds.play_offs()
    return STORED if met else stopped, {tuners[i]: why for i, why in rounds.troubles.items()}


def _settle(
    run: runs.Run, lowered: Lowered, tuners: dict[int, Tuner], troubles: dict[Tuner, str]
) -> tuple[dict[int, tvm.IRModule], list[Share], list[int]]:
    """The scheduled subgraphs, each one's share, and the way that is taken at each choice."""
    scheduled, measured_s = {}, [math.inf] * len(lowered.subgraphs)
    for index, tuner in tuners.items():
        if (leader := tuner.history.leader()) is not None:
            with contextlib.suppress(*REFUSALS):
                scheduled[index] = replay(tuner.operator.mod, leader[0].trace).mod
                measured_s[index] = leader[1]
    # A way with an unmeasured subgraph loses. If all have one, the first is the plainest.
    picks, counts = lowered.mix.picks(measured_s), lowered.mix.counts(measured_s)
    untimed = {i: tuner for i, tuner in tuners.items() if counts[i] and i not in scheduled}
    scheduled |= _from_the_prior(run, {i: t for i, t in untimed.items() if t not in troubles})

    sizes = [
        count * _iterations(each) for count, each in zip(counts, lowered.subgraphs, strict=True)
    ]
    missed = sum(sizes[index] > HEAVY * sum(sizes) for index in untimed)
    if missed and run.request.limits.max_trials == 0 and run.request.work_dir is not None:
        run.progress.say(
            f"{run.log.path.parent} holds no trial for {units.count(missed, 'heavy subgraph')} of "
            "this network, target and thread count. The prior has scheduled those."
        )
    shares = []
    for index, subgraph in enumerate(lowered.subgraphs):
        if index not in scheduled and sizes[index] > HEAVY * sum(sizes):
            why = troubles.get(tuners.get(index), "TVM's rules give it no schedule that builds.")  # type: ignore[arg-type]
            run.progress.say(f"The subgraph {subgraph.name} is heavy, and stays unscheduled. {why}")
        if counts[index]:
            task = tuners[index].history.task["id"] if index in tuners else None
            latency_s = measured_s[index] if measured_s[index] < math.inf else None
            shares.append(Share(subgraph.name, task, counts[index], latency_s))
    return scheduled, shares, picks


def _from_the_prior(run: runs.Run, waiting: dict[int, Tuner]) -> dict[int, tvm.IRModule]:
    """For each, the most promising schedule that builds. The network's check judges them."""
    found = {}
    for _ in range(ATTEMPTS):
        builds = {
            index: (schedule.mod, run.pool.submit(tuner.job(schedule), BUILD_TIMEOUT_S))
            for index, tuner in waiting.items()
            if index not in found and (schedule := tuner.untimed()) is not None
        }
        for index, (mod, build) in builds.items():
            if (built := build.result()) is not None and not built.error:
                found[index] = mod
    return found


def _iterations(subgraph: Subgraph) -> int:
    return sum(block.iterations for block in blocks_of(tvm.IRModule({"main": subgraph.func})))


def _checked(run: runs.Run, network: Network, model: Model) -> float | None:
    """The network's latency, once its outputs are known to be right."""
    site = run.site
    if not site.at_hand:
        run.progress.say("No device here runs this target, so the network is not checked or timed.")
        return None
    if site.rpc is None:
        outputs, latency_s = whole.run_here(network, model.inputs)
    else:
        library = export_library(network._module, run.pool.workers.new_path(".so"), site)
        visit = site, run.pool.workers, run.progress.say
        outputs, latency_s = whole.run_on_a_board(library, model.inputs, *visit)
    if fault := whole.mismatch(outputs, model.outputs, site):
        raise HarlError(f"The compiled network differs from the original: {fault}")
    return latency_s
