"""Checks the winners' outputs, then times them in turn with the libraries and the machine's peak.

No figure that a tuner reports about itself counts.
"""

from __future__ import annotations

import multiprocessing
import statistics
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
import tvm

from benchmarks.libraries import as_array, library_calls
from benchmarks.turns import PAUSE_S, ROUNDS, gflops, paired
from harl.core.trial import TraceJson
from harl.measure.machine import Machine
from harl.measure.settings import MACHINE
from harl.search_policies.sketches.generated import replay
from harl.tir.operator import operator_of
from harl.workloads.names import parse

Winner = TraceJson | str
"""A trace, or a scheduled module as JSON."""


@dataclass(frozen=True)
class Verdict:
    """Each side's GFLOPS in each round."""

    kernels: dict[str, list[float]]
    libraries: dict[str, list[float]]
    peak: list[float]

    def best_library(self) -> str:
        return max(self.libraries, key=lambda name: statistics.median(self.libraries[name]))

    def over_library(self, kernel: str) -> float:
        return paired(self.kernels[kernel], self.libraries[self.best_library()])


def judge_apart(workload: str, config: dict[str, Any], traces: Mapping[str, Winner]) -> Verdict:
    """In a process of its own, so that no library's threads are left for the next tuner's run."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(judge, workload, config, traces).result()


def judge(
    workload: str, config: dict[str, Any], traces: Mapping[str, Winner], rounds: int = ROUNDS
) -> Verdict:
    operator, target = operator_of(workload), tvm.target.Target(config)
    rng = np.random.default_rng(0)
    *shapes, out_shape = [tuple(map(int, p.shape)) for p in operator.mod["main"].params]
    a, b = (rng.standard_normal(shape, np.float32) for shape in shapes)
    libraries = library_calls(parse(workload), a, b, config["num-cores"])
    expected = as_array(libraries["torch"]()).copy()
    tensors = [tvm.runtime.tensor(x) for x in (a, b, expected)]

    def check(name: str, output: Any) -> None:
        np.testing.assert_allclose(
            output, expected, atol=1e-4 * expected.std(), rtol=1e-4, err_msg=name
        )

    def kernel(name: str) -> Callable[[], object]:
        winner = traces[name]
        mod = (
            tvm.ir.load_json(winner)
            if isinstance(winner, str)
            else replay(operator.mod, winner).mod
        )
        main = tvm.tirx.build(mod, target=target)["main"]
        tensors[-1].copyfrom(np.full(out_shape, np.nan, np.float32))
        main(*tensors)
        check(name, tensors[-1].numpy())
        return lambda: main(*tensors)

    kernels = {name: kernel(name) for name in traces}
    for name, call in libraries.items():
        check(name, as_array(call()))
    peak, peak_flops = Machine(target).multiplying(2 * MACHINE.steps)

    verdict = Verdict({name: [] for name in kernels}, {name: [] for name in libraries}, [])
    for number in range(rounds):
        time.sleep(PAUSE_S)
        verdict.peak.append(gflops(peak, peak_flops))
        for name in list(kernels)[:: -1 if number % 2 else 1]:
            verdict.kernels[name].append(gflops(kernels[name], operator.flops))
        for name, call in libraries.items():
            time.sleep(PAUSE_S)
            verdict.libraries[name].append(gflops(call, operator.flops))
    return verdict
