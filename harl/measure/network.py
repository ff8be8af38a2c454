"""Running and timing a whole network, here or on a board."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import tvm
from tvm import relax

from harl.build.workers import Workers
from harl.core.dtypes import Array
from harl.core.errors import HarlError
from harl.measure.devices import visited_board
from harl.measure.rpc.connection import Session
from harl.runtime import arrays
from harl.targets.device import Site

TIMING_S = 1.0
MOST_RUNS = 50
BOARD_S = 600.0
Inputs = Sequence[Sequence[Array]]
Ran = tuple[list[list[Array] | str], float | None]
"""For each set of inputs its outputs or its error; and the seconds of the first, if timed."""


def run_here(
    network: Callable[[Sequence[Array]], list[Array]], inputs: Inputs, timing_s: float
) -> Ran:
    def outcome(each: Sequence[Array]) -> list[Array] | str:
        try:
            return network(each)
        except HarlError as error:
            return str(error)

    outcomes, samples_s = list(map(outcome, inputs)), list[float]()
    while (
        len(samples_s) < MOST_RUNS and sum(samples_s) < timing_s and isinstance(outcomes[0], list)
    ):
        began = time.perf_counter()
        network(inputs[0])
        samples_s.append(time.perf_counter() - began)
    return outcomes, statistics.median(samples_s) if samples_s else None


def run_on_a_board(
    library: Path,
    inputs: Inputs,
    timing_s: float,
    site: Site,
    workers: Workers,
    say: Callable[[str], None],
) -> Ran:
    with visited_board(site, workers, say, f"{__name__}:BoardNetwork", BOARD_S) as board:
        ran: Ran = board.call(
            "run", library, inputs, timing_s, site.gpu, site.threads, timeout_s=BOARD_S
        )
        return ran


class BoardNetwork(Session):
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
            runs = int(min(timing_s / (time.perf_counter() - began), MOST_RUNS)) or 1
            outcomes.insert(0, [t.numpy() for t in arrays.flattened(machine.get_outputs("main"))])
        if not timing_s or isinstance(outcomes[0], str):
            return outcomes, None
        timer = machine.time_evaluator("invoke_stateful", device, number=1, repeat=runs)
        return outcomes, float(timer("main").median)
