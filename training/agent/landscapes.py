"""Sketches of random programs on random devices, scored by the cost model. Nothing is built."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import tvm

from benchmarks.suites import SUITES
from harl.core.gpu import KIB
from harl.core.hardware import Hardware
from harl.core.sketch import Floats, Ints, Sketch
from harl.cost_models.cpu.plans import PROFILE
from harl.cost_models.features import WIDTH, Described, Featuriser
from harl.search_policies.engine.editor import EditScorer
from harl.search_policies.engine.settings import SEARCH
from harl.search_policies.engine.space import Space
from harl.search_policies.meta_schedule.spaces import sketches_of, stock_contexts
from harl.search_policies.sketches.generated import generated_sketches
from harl.search_policies.sketches.plans.schedules import PlanKernel, space_of
from harl.search_policies.sketches.plans.sketch import PlanSketch
from harl.search_policies.sketches.settings import QUICK
from harl.targets.hardware import hardware_of
from harl.tir.operator import operator_of
from training.cost_model import timings

CPU = tvm.target.Target({"kind": "llvm", "num-cores": 4})
GPU = tvm.target.Target("nvidia/geforce-rtx-3090", host="llvm")
GPU_SHARE = 0.3
_SIZES = (8, 20, 48, 50, 197, 1000, 64, 80, 96, 160, 192, 224, 256, 320, 384, 640, 896, 1536, 2048)
_CHANNELS = (16, 24, 32, 48, 64, 96, 128, 192, 320, 512)
_IMAGES = (6, 10, 12, 16, 20, 24, 30, 40, 48, 60)
"""None of these is an image size of a benchmark."""


@dataclass
class Landscape:
    """The model of one sketch, and an error that is linear in the features and the profile."""

    sketch: Sketch
    hardware: Hardware
    errors: tuple[Floats, Floats] | None = None

    def __post_init__(self) -> None:
        self.space, self._describe = Space(self.sketch), Featuriser(self.sketch, self.hardware)

    def score(self, rows: Ints) -> tuple[Described, Floats]:
        described = self._describe(self.space.canonical(rows))
        if self.errors is None:
            return described, -described.prior
        error = described.features @ self.errors[0] + np.tensordot(
            described.profile, self.errors[1]
        )
        return described, error - described.prior

    def starts(self, count: int, rng: np.random.Generator) -> Ints:
        """As in a run: half are near the sketch's own start, if it has one."""
        fresh = self.space.sample(count, rng)
        own = np.array(self.sketch.starts[:1] * (count // 2), np.int64).reshape(
            -1, self.sketch.width
        )
        return np.concatenate([self.space.mixed(own, fresh, rng), fresh])[:count]

    def distorted(self, rng: np.random.Generator) -> Landscape:
        """As a model that has learned from timings differs from the prior."""
        error = rng.normal(0, 0.15, WIDTH) * (rng.random(WIDTH) < 0.25)
        # The shipped trees leave less to learn.
        error /= 3 if self.sketch.problem else 1
        return Landscape(self.sketch, self.hardware, (error, rng.normal(0, 0.2, PROFILE)))


class EditLandscape:
    """The edits of a sketch's start."""

    def __init__(self, sketch: PlanSketch[PlanKernel], hardware: Hardware) -> None:
        start, known = np.array(sketch.description.starts[0]), {sketch.identity}
        self.space = Space(sketch.edits)
        self.score = EditScorer(sketch, start, hardware, lambda each: -each.prior, known)

    def starts(self, count: int) -> Ints:
        return np.zeros((count, self.space.sketch.width), np.int64)


def stored_programs(*, held_out: bool) -> list[timings.Timed]:
    """The random programs whose timings train the cost model. One in ten judges the agent."""
    paths = sorted(each for each in timings.FOLDER.glob("*.xz") if not each.name.startswith("gpu"))
    return [x for path in paths for x in timings.read(path) if (x.number % 10 == 1) == held_out]


def plan_landscapes(
    programs: Sequence[timings.Timed], count: int, rng: np.random.Generator
) -> tuple[list[Landscape], list[EditLandscape]]:
    """Of one structure each, of `count` programs."""
    knobs, edits = [], []
    for number in rng.permutation(len(programs))[:count]:
        mod, hardware = tvm.ir.load_json(programs[number].module), _random_cpu(rng)
        sketches = space_of(mod, hardware).sketches(0, QUICK)
        if not sketches:
            continue
        sketch = sketches[rng.integers(len(sketches))]
        knobs.append(Landscape(sketch.description, hardware))
        edits += [EditLandscape(sketch, hardware)] if sketch.edits.width > 1 else []
    return [each for each in knobs if each.space.size() > SEARCH.small_space], edits


def landscapes_of(workload: str, hardware: Hardware) -> list[Landscape]:
    """Of its stock sketches and a GPU's generated ones, but for those that are listed whole."""
    target = GPU if hardware.gpu else CPU
    context = stock_contexts(operator_of(workload).mod, target)[0]
    sketches = sketches_of(context, context.generate_design_space(), hardware)
    found = [Landscape(each.description, hardware) for each in sketches if each.description.stages]
    generated = generated_sketches(context.mod, hardware, 0) if hardware.gpu else []
    wide = [Landscape(each.description, hardware) for each in generated]
    rng = np.random.default_rng(0)
    # A search walks in its most promising sketch.
    wide.sort(key=lambda each: -each.score(each.space.sample(SEARCH.samples, rng))[1].max())
    return [each for each in (*found, *wide[:2]) if each.space.size() > SEARCH.small_space]


def random_landscapes(count: int, rng: np.random.Generator) -> list[Landscape]:
    """Those of `count` workloads."""
    names = _random_workloads(rng)
    return [each for _ in range(count) for each in landscapes_of(next(names), _random_device(rng))]


def _random_workloads(rng: np.random.Generator) -> Iterator[str]:
    while True:
        (m, n, k), (c_in, c_out) = rng.choice(_SIZES, 3, replace=False), rng.choice(_CHANNELS, 2)
        image, batch = rng.choice(_IMAGES), rng.choice([2, 4, 6, 16])
        window = f"kernel={rng.choice([1, 3, 3, 5])},stride={rng.choice([1, 1, 2])}"
        names = [
            f"gemm:{m}x{n}x{k}",
            f"dense:{m}x{n}x{k}",
            f"batch_matmul:{batch}x{c_in}x{c_out}x{min(k, 384)}",
            f"conv2d:{image}x{image}x{c_in}x{c_out},{window}",
            f"conv1d:{4 * image}x{c_in}x{c_out},{window},batch={batch}",
            f"depthwise_conv2d:{image}x{image}x{c_in},{window}",
        ]
        name = str(rng.choice(names, p=[0.25, 0.15, 0.15, 0.3, 0.05, 0.1]))
        if name not in SUITES["core"]:
            yield name


def _random_device(rng: np.random.Generator) -> Hardware:
    return hardware_of(GPU) if rng.random() < GPU_SHARE else _random_cpu(rng)


def _random_cpu(rng: np.random.Generator) -> Hardware:
    vector_bytes, registers = [(32, 16), (64, 32), (16, 32)][rng.choice(3, p=[0.4, 0.4, 0.2])]
    caches = (int(rng.choice([32, 48])) * KIB, int(rng.choice([512, 1024, 2048])) * KIB, 32 << 20)
    return Hardware(int(rng.choice([2, 2, 4, 8, 16])), vector_bytes, registers, caches)
