"""The stored timings as the models see them."""

import math
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from harl.core.hardware import usable_cores
from harl.core.sketch import Floats, Ints
from harl.cost_models.cpu.plans import PlanFeatures
from harl.cost_models.features import Featuriser
from harl.cost_models.settings import CPU
from harl.kernels.plan import Knobs
from training.cost_model import timings

LEAST_KERNELS = 12
"""A program with fewer says little about an order."""


@dataclass(frozen=True)
class Task:
    """The generated kernels of one program. Latencies are logarithms of seconds."""

    cpu: str
    number: int
    name: str
    measured: Floats
    earlier: Floats
    """An independent timing, or NaN."""
    drawn: list[timings.Drawn]
    features: Floats
    """[kernel, feature], of each whole kernel."""
    owners: Ints
    """For each stage of each kernel, the number of that kernel."""
    stage_features: Floats
    """[stage, feature]"""
    stage_cycles: Floats
    """[stage, kind]: its events, at the costs that were set by hand."""
    stock_error: float | None
    """How much slower its fastest stock traces are than their own prior says."""

    @property
    def weights(self) -> Floats:
        """The order matters most among the fastest."""
        weights: Floats = np.maximum(np.exp(2 * (self.measured.min() - self.measured)), 0.1)
        return weights

    def priced(self, factors: Floats | float = 1.0) -> Floats:
        """Each kernel's estimate, with each cost of each stage scaled by its factor."""
        cycles = np.bincount(self.owners, (self.stage_cycles * factors).sum(axis=1))
        estimates: Floats = np.log(cycles / CPU.clock_hz)
        return estimates


def load(folder: Path) -> list[Task]:
    paths = [each for each in sorted(folder.glob("*.xz")) if not each.name.startswith("gpu")]
    every = [(path.name.partition(".jsonl")[0], x) for path in paths for x in timings.read(path)]
    with ProcessPoolExecutor(usable_cores(), multiprocessing.get_context("fork")) as pool:
        return list(filter(None, pool.map(task_of, *zip(*every, strict=True), chunksize=4)))


def task_of(cpu: str, timed: timings.Timed) -> Task | None:
    trials, stock = list[timings.Trial](), list[tuple[float, float]]()
    features, owners, stage_features, stage_cycles = [], [], [], []
    for sketch, rows, own in timings.recovered(timed):
        described = Featuriser(sketch, timed.hardware, pretrained=False)(rows)
        if not isinstance(sketch.problem, Knobs):
            pairs = zip(own, described.prior, strict=True)
            stock += [(x.latency_s, math.log(x.latency_s) - prior) for x, prior in pairs]
            continue
        cycles, traits = PlanFeatures(sketch.problem, timed.hardware).stages(rows)
        features.append(described.features)
        owners.append(np.tile(np.arange(len(rows)) + len(trials), len(cycles)))
        stage_features.append(np.concatenate(traits.transpose(0, 2, 1)))
        stage_cycles.append(np.concatenate(cycles.transpose(0, 2, 1)))
        trials += own
    if len(trials) < LEAST_KERNELS:
        return None
    return Task(
        cpu,
        timed.number,
        timed.name,
        np.log([each.latency_s for each in trials]),
        np.log([each.earlier_s or math.nan for each in trials]),
        [each.drawn for each in trials],
        np.concatenate(features),
        np.concatenate(owners),
        np.concatenate(stage_features),
        np.concatenate(stage_cycles),
        float(np.mean([error for _, error in sorted(stock)[:3]])) if stock else None,
    )
