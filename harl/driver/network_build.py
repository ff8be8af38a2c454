"""A network from the schedules that there are so far: compiled, checked and timed."""

import math
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial

from harl.build.executables import prepare
from harl.core import units
from harl.core.collector import collector_paused
from harl.core.dtypes import Array, carried
from harl.core.errors import HarlError
from harl.driver.apply_best import Applied, apply_best, iterations_of
from harl.driver.events import Working
from harl.driver.run import Run
from harl.driver.task import Task
from harl.graph.assembly import Weight
from harl.graph.compile import Compiled, compiled
from harl.graph.graph import Graph
from harl.graph.ops.tensor import Tensor
from harl.graph.program import Program
from harl.graph.room import bytes_at
from harl.graph.verifier import MismatchError, Verifier
from harl.graph.work import Work
from harl.measure.network import Inputs, Ran, run_here, run_on_board
from harl.measure.rpc.settings import VISITS
from harl.measure.rpc.visits import NoBoardError
from harl.measure.settings import TIMEOUTS, TIMING
from harl.runtime.network import Network
from harl.runtime.signature import Signature
from harl.sizes.shapes import sizes_in, sources_of

_DIRECT = "With Winograd's algorithms the network failed its check, so its sums are plain ones."


@dataclass(frozen=True)
class NetworkBuild:
    applied: Applied
    network: Network
    compiled: Compiled
    latency_s: float | None
    seconds: float
    """The time that compiling, running and timing it took. The final build needs as much."""
    work: dict[str, Work]
    example: Sequence[Array]
    weights: list[Weight]
    notices: list[str]


@dataclass
class NetworkBuilder:
    run: Run
    program: Program
    tasks: dict[int, Task]
    signature: Signature
    verifier: Verifier
    direct: bool = False
    """Set once a network that uses Winograd's algorithm has failed the check."""
    comparing_s: float = 0.0
    """Time spent running the original and measuring its rounding noise, which is done once."""
    _remote_check_s: float = math.inf
    """How long the last check on a remote board took."""

    def build(self) -> NetworkBuild:
        """Untimed kernels are built one by one only on a GPU, or if the network fails to build."""
        run, latency_s, notices = self.run, None, list[str]()
        best = partial(apply_best, run, self.program, self.tasks, direct=self.direct)
        run.emit(Working("compiling the network", run.budget.elapsed_s()))
        with ThreadPoolExecutor(1) as idle:
            # With no stored kernel, `best` times nothing that the compiler could disturb.
            is_new = not any(task.ranking.incumbent for task in self.tasks.values())
            if is_new and run.device.gpu is None and run.device.at_hand:
                idle.submit(prepare)  # If it fails, it does so again when it is needed.
            applied = best(build_each=run.device.gpu is not None)
        began = time.monotonic()
        try:
            network, made = self._compiled(applied, self.signature)
        except HarlError:
            applied = best(build_each=True)
            network, made = self._compiled(applied, self.signature)
        seconds = time.monotonic() - began
        if run.device.at_hand:
            cases = [each.inputs for each in self.verifier.cases]
            text = f"checking the network on {units.count(len(cases), 'input')}"
            run.emit(Working(text, run.budget.elapsed_s()))
            ran = self._ran(network, made, cases, TIMING.network_s)
            # Time spent waiting for unreachable boards doesn't predict the next check's length.
            seconds, latency_s = seconds if ran.notice else time.monotonic() - began, ran.latency_s
            if not self._passes(applied, ran):
                del network, made, ran  # Their buffers are freed before the next take their own.
                self.direct = True
                return self.build()
            notices += filter(None, [ran.notice, self.verifier.notice, _DIRECT * self.direct])
        known = self.program.work(applied.picks), self.verifier.cases[0].inputs
        weights, notices = list(self.program.constants.values()), applied.warnings + notices
        return NetworkBuild(applied, network, made, latency_s, seconds, *known, weights, notices)

    def _passes(self, applied: Applied, ran: Ran) -> bool:
        """A mismatch raises, unless the network can still be tried without Winograd's algorithm."""
        began, kernels = time.monotonic(), partial(self._by_kernel, applied)
        try:
            self.verifier.verify(ran.outcomes, None if applied.has_winograd else kernels)
        except MismatchError:
            if not applied.has_winograd:
                raise
            return False
        finally:
            self.comparing_s += time.monotonic() - began
        return True

    @collector_paused()
    def _compiled(
        self, applied: Applied, signature: Signature, outputs: Sequence[Tensor] | None = None
    ) -> tuple[Network, Compiled]:
        mod, plan = self.program.assemble(applied.picks, applied.scheduled, outputs)
        made = compiled(mod, plan, signature, self.run.device)
        return made.network(), made

    def _ran(self, network: Network, made: Compiled, inputs: Inputs, timing_s: float) -> Ran:
        run, device, server = self.run, self.run.device, self.run.pool.server
        if device.rpc is None:
            network._require_runnable()
            return run_here(network._run, inputs, timing_s)
        library = made.export(server.new_path(".so"))
        sent = library, [list(map(carried, each)) for each in inputs], timing_s
        limits = self._call_s(), VISITS.slowdown * self._remote_check_s
        began = time.monotonic()
        try:
            ran = run_on_board(device, server, run.say, run.request.ends_at, *sent, *limits)
        except NoBoardError as error:
            if device.gpu is not None or not _runs_here(network):
                raise
            notice = f"{error} It was checked on this machine instead, and has no latency."
            return replace(run_here(network._run, inputs, 0), notice=notice)
        self._remote_check_s = time.monotonic() - began
        outcomes = [o if isinstance(o, str) else network._restored(o) for o in ran.outcomes]
        return replace(ran, outcomes=outcomes)

    def _call_s(self) -> float:
        """The time that a slow board needs to receive the largest inputs and make one call."""
        graph, subgraphs = self.program.graph, self.program.subgraphs
        shapes = [[x.shape for x in case.inputs] for case in self.verifier.cases]
        sizes = [sizes_in(sources_of([t.shape for t in graph.inputs]), each) for each in shapes]
        moved = max(sum(bytes_at(t, s) for t in (*graph.inputs, *graph.outputs)) for s in sizes)
        calls = (call for step in self.program.steps for first in step.ways[:1] for call in first)
        called = [subgraphs[call.routine.subgraphs[-1]] for call in calls]
        iterations = sum(map(iterations_of, called))
        return moved / TIMEOUTS.bytes_per_s + iterations / VISITS.iterations_per_s

    def _by_kernel(
        self, applied: Applied, inputs: Sequence[Array]
    ) -> tuple[Graph, dict[Tensor, Array]]:
        results = self.program.stored(applied.picks)
        network, made = self._compiled(applied, replace(self.signature, outputs=None), results)
        (outcome,) = self._ran(network, made, [inputs], 0).outcomes
        values = () if isinstance(outcome, str) else outcome
        return self.program.graph, dict(zip(results, values, strict=False))


def _runs_here(network: Network) -> bool:
    try:
        network._require_runnable()
    except HarlError:
        return False
    return True
