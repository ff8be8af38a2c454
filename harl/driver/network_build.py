"""A network from the schedules that there are so far: compiled, checked and timed."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from harl.build.export import export_library
from harl.build.plan import Plan
from harl.core.dtypes import Array, carried
from harl.core.errors import HarlError
from harl.driver.apply_best import Applied, apply_best
from harl.driver.run import Run
from harl.driver.task import Task
from harl.graph.assembly import Weight
from harl.graph.compile import Compiled, compiled
from harl.graph.graph import Graph
from harl.graph.ops.tensor import Tensor
from harl.graph.program import Program
from harl.graph.verifier import Verifier
from harl.graph.work import Work
from harl.measure.network import Inputs, Ran, RemoteNetwork, run_here
from harl.measure.rpc.visits import visited_board
from harl.measure.settings import BOARDS, TIMING
from harl.runtime.relax_network import RelaxNetwork
from harl.runtime.signature import Signature


@dataclass(frozen=True)
class NetworkBuild:
    applied: Applied
    network: RelaxNetwork
    compiled: Compiled
    plan: Plan
    latency_s: float | None
    seconds: float
    """That compiling, checking and timing it took."""
    work: dict[str, Work]
    example: Sequence[Array]
    weights: list[Weight]


@dataclass(frozen=True)
class NetworkBuilder:
    run: Run
    program: Program
    tasks: dict[int, Task]
    signature: Signature
    verifier: Verifier

    def build(self) -> NetworkBuild:
        """Building the prior's kernels one by one is only needed if one of them doesn't build."""
        run, latency_s = self.run, None
        applied = apply_best(run, self.program, self.tasks, build_each=run.device.gpu is not None)
        began = time.monotonic()
        try:
            network, made, plan = self._compiled(applied, self.signature)
        except HarlError:
            applied = apply_best(run, self.program, self.tasks, build_each=True)
            network, made, plan = self._compiled(applied, self.signature)
        if run.device.at_hand:
            cases = [each.inputs for each in self.verifier.cases]
            ran = self._ran(network, made, cases, TIMING.network_s)
            self.verifier.verify(ran.outcomes, partial(self._by_kernel, applied))
            latency_s = ran.latency_s
        known = self.program.work(applied.picks), self.verifier.cases[0].inputs
        weights, seconds = list(self.program.constants.values()), time.monotonic() - began
        return NetworkBuild(applied, network, made, plan, latency_s, seconds, *known, weights)

    def _compiled(
        self, applied: Applied, signature: Signature, outputs: Sequence[Tensor] | None = None
    ) -> tuple[RelaxNetwork, Compiled, Plan]:
        mod, plan = self.program.assemble(applied.picks, applied.scheduled, outputs)
        made = compiled(mod, signature, self.run.device)
        return RelaxNetwork(made.to_run, signature, self.run.device.gpu), made, plan

    def _ran(self, network: RelaxNetwork, made: Compiled, inputs: Inputs, timing_s: float) -> Ran:
        device, server = self.run.device, self.run.pool.server
        if device.rpc is None:
            network._main()  # It raises here if this machine can't run it.
            return run_here(network._run, inputs, timing_s)
        library = export_library(made.for_export, server.new_path(".so"), device)
        sent = library, [list(map(carried, each)) for each in inputs], timing_s
        with visited_board(device, server, self.run.say, RemoteNetwork) as board:
            ran = board.call(BOARDS.visit_s, RemoteNetwork.run, *sent, device.gpu, device.threads)
        outcomes = [o if isinstance(o, str) else network._restored(o) for o in ran.outcomes]
        return Ran(outcomes, ran.latency_s)

    def _by_kernel(
        self, applied: Applied, inputs: Sequence[Array]
    ) -> tuple[Graph, dict[Tensor, Array]]:
        results = [step.kernel.result for step in self.program.steps]
        network, made, _ = self._compiled(applied, replace(self.signature, outputs=None), results)
        (outcome,) = self._ran(network, made, [inputs], 0).outcomes
        values = () if isinstance(outcome, str) else outcome
        return self.program.graph, dict(zip(results, values, strict=False))
