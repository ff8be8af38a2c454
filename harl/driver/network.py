"""The driver of a network's run: import it, tune its subgraphs, compile it, and check it."""

from __future__ import annotations

import contextlib
import dataclasses
import time

from harl.core.errors import HarlError
from harl.driver import run as runs
from harl.driver.rounds import Rounds
from harl.driver.settling import settle
from harl.driver.tuner import Tuner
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
from harl.network import Network, TunedNetwork
from harl.report.progress import Progress
from harl.request import Request
from harl.search_policies.meta_schedule.spaces import our_sketches, plain_sketches, sketches_for
from harl.shipping import export_library
from harl.store.log import stored_targets

FIRST_BUILD_S = 0.3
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
        stopped = _search(run, lowered, tuners, lowering_s)
        with run.budget.phase("compile"):
            mod, shares = settle(run, lowered, tuners)
            module, unused = whole.compiled(signature.added_to(mod), site)
            network = Network(module, signature, site)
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
        folder = run.log.path.parent
        return TunedNetwork(network, unused, model.name, latency_s, trials, folder, shares, stopped)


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
    run: runs.Run, lowered: Lowered, by_subgraph: dict[int, Tuner], lowering_s: float
) -> str:
    """Run the rounds and the play-offs, and say why the search stopped."""
    tuners, mix = list(by_subgraph.values()), lowered.mix.among(list(by_subgraph))
    most, site = run.request.limits.max_trials, run.site
    met = most is not None and sum(len(t.history.trial_entries) for t in tuners) >= most
    if not tuners or not site.at_hand or (met and not run.log.writable):
        return STORED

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
    return STORED if met else stopped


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
