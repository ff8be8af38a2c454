"""Running and timing a whole network, here or on a board."""

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import tvm
from tvm import relax

from harl.core.dtypes import Array
from harl.core.errors import HarlError
from harl.measure.rpc.connection import Connection
from harl.measure.settings import TIMING
from harl.runtime import arrays

Inputs = Sequence[Sequence[Array]]


@dataclass(frozen=True)
class Ran:
    outcomes: list[list[Array] | str]
    """For each set of inputs, its outputs or its error."""
    latency_s: float | None = None
    """With the first set, if it was timed."""


def run_here(
    network: Callable[[Sequence[Array]], list[Array]], inputs: Inputs, timing_s: float
) -> Ran:
    def outcome(each: Sequence[Array]) -> list[Array] | str:
        try:
            return network(each)
        except HarlError as error:
            return str(error)

    outcomes, samples_s = list(map(outcome, inputs)), list[float]()
    timing_s = 0 if isinstance(outcomes[0], str) else timing_s
    while len(samples_s) < TIMING.network_runs and sum(samples_s) < timing_s:
        began = time.perf_counter()
        network(inputs[0])
        samples_s.append(time.perf_counter() - began)
    return Ran(outcomes, statistics.median(samples_s) if samples_s else None)


class RemoteNetwork(Connection):
    def run(
        self, library: Path, inputs: Inputs, timing_s: float, gpu: int | None, threads: int
    ) -> Ran:
        device = self.remote.cpu() if gpu is None else self.remote.cuda(gpu)
        if gpu is None:
            self.use_threads(threads)
        machine = relax.VirtualMachine(self.load(library), device)
        outcomes: list[list[Array] | str] = []
        for each in reversed(inputs):  # The first are set last, and are timed.
            machine.set_input("main", *(tvm.runtime.tensor(array, device) for array in each))
            began = time.perf_counter()
            try:
                machine.invoke_stateful("main")
            except (IndexError, RuntimeError) as error:
                outcomes.insert(0, str(error).strip().splitlines()[-1])
                continue
            runs = int(min(timing_s / (time.perf_counter() - began), TIMING.network_runs)) or 1
            outcomes.insert(0, [t.numpy() for t in arrays.flattened(machine.get_outputs("main"))])
        if not timing_s or isinstance(outcomes[0], str):
            return Ran(outcomes)
        timer = machine.time_evaluator("invoke_stateful", device, number=1, repeat=runs)
        return Ran(outcomes, float(timer("main").median))
