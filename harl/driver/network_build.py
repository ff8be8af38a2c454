"""A network from the schedules that there are so far: compiled, checked and timed."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

import tvm

from harl.build.export import export_library
from harl.core.dtypes import Array, carried
from harl.core.errors import HarlError
from harl.driver.apply_best import Settled, settle
from harl.driver.run import Run
from harl.driver.task import Tuner
from harl.graph.compile import compiled
from harl.graph.graph import Graph
from harl.graph.ops.tensor import Tensor
from harl.graph.program import Program
from harl.graph.verifier import Verifier
from harl.measure import network as whole
from harl.runtime.network import Network
from harl.runtime.signature import Signature


@dataclass(frozen=True)
class Assembled:
    settled: Settled
    network: Network
    for_export: tvm.runtime.Module
    latency_s: float | None
    seconds: float
    """That compiling, checking and timing it took."""


@dataclass(frozen=True)
class Assembler:
    run: Run
    program: Program
    tuners: dict[int, Tuner]
    signature: Signature
    verifier: Verifier

    def assembled(self) -> Assembled:
        """Building the prior's kernels one by one is only needed if one of them doesn't build."""
        careful = self.run.site.gpu is not None
        settled = settle(self.run, self.program, self.tuners, build_each=careful)
        began = time.monotonic()
        try:
            network, for_export = self._network(settled, self.signature)
        except HarlError:
            settled = settle(self.run, self.program, self.tuners, build_each=True)
            network, for_export = self._network(settled, self.signature)
        latency_s = None
        if self.run.site.at_hand:
            inputs = [case.inputs for case in self.verifier.cases]
            outcomes, latency_s = self._ran(network, inputs, whole.TIMING_S)
            self.verifier.verify(outcomes, lambda each: self._by_kernel(settled, each))
        return Assembled(settled, network, for_export, latency_s, time.monotonic() - began)

    def _network(
        self, settled: Settled, signature: Signature, outputs: Sequence[Tensor] | None = None
    ) -> tuple[Network, tvm.runtime.Module]:
        mod = self.program.assemble(settled.picks, settled.scheduled, outputs)
        module, for_export = compiled(signature.added_to(mod), self.run.site)
        return Network(module, signature, self.run.site), for_export

    def _ran(self, network: Network, inputs: whole.Inputs, timing_s: float) -> whole.Ran:
        run, site = self.run, self.run.site
        if site.rpc is None:
            network._start()
            return whole.run_here(network._run, inputs, timing_s)
        library = export_library(network._module, run.pool.workers.new_path(".so"), site)
        sent, visit = [list(map(carried, each)) for each in inputs], (site, run.pool.workers)
        outcomes, latency_s = whole.run_on_a_board(
            library, sent, timing_s, *visit, run.progress.say
        )
        return [o if isinstance(o, str) else network._restored(o) for o in outcomes], latency_s

    def _by_kernel(
        self, settled: Settled, inputs: Sequence[Array]
    ) -> tuple[Graph, dict[Tensor, Array]]:
        results = [step.kernel.result for step in self.program.steps]
        network, _ = self._network(settled, replace(self.signature, outputs=None), results)
        (outcome,), _ = self._ran(network, [inputs], 0)
        values = () if isinstance(outcome, str) else outcome
        return self.program.graph, dict(zip(results, values, strict=False))
