"""Random GPU plans of random programs, in the emulator.

`python -m tests.kernels.random_gpu_plans 0 500` checks so many.
"""

import os
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path

import numpy as np
import tvm
from msgspec.structs import replace

from harl.build.cuda import our_compiler
from harl.core.gpu import MOST_THREADS, Gpu, typical
from harl.core.hardware import Hardware
from harl.cost_models.gpu.plans import BlockFeatures
from harl.kernels.evaluator import evaluate
from harl.kernels.gpu.emitter import emitted
from harl.kernels.machine import Machine
from harl.kernels.structure import Structure
from harl.runtime.cuda import local_gpu
from harl.search_policies.sketches.plans.devices import styles_of
from harl.targets.cuda import cuda_target
from harl.tir.launches import launching
from tests import emulator
from tests.kernels.agreement import assert_agrees
from tests.kernels.random_plans import random_style
from tests.kernels.random_products import random_product
from tests.printing import called, signature_of
from training.programs.families import random_program

GPUS = 75, 90


def random_plan(rng, program, capability, rewrites):
    """Its styles are random, or else those that a search would try."""
    hardware = Hardware(gpu=typical(Gpu(MOST_THREADS, 48 << 10, 32), f"sm_{capability}"))
    machine = Machine.of(hardware)._replace(cores=int(rng.choice([1, 3, 20])))
    program = machine.rewritten(program, rewrites)
    for attempt in range(100):
        styles, is_usual = [], rng.random() < 0.5
        for stage, own in zip(program.stages, styles_of(program, hardware), strict=True):
            while not machine.is_valid(stage, style := random_style(rng, stage)):
                pass
            usual = own.usual[int(len(own.usual) * rng.random() ** 2)]
            style = usual if rng.random() < (0.9 if is_usual else 0.2) else style
            styles.append(replace(style, fused=style.fused and attempt < 50))
        if "online" in rewrites and is_usual:
            styles[-1] = replace(styles[-1], slide=len(program.stages[-1].axes))
        structure = Structure(program, styles, machine.vector_bytes)
        if not machine.can_hold(structure):
            continue
        knobs = machine.knobs(structure)
        # Most are small, so that the kernel builds quickly.
        picks = [
            np.take(x, (len(x) * rng.random(64) ** 1.5).astype(int)) for x in knobs.values.values()
        ]
        rows, features = knobs.canonical(np.array(picks).T), BlockFeatures(knobs, hardware)
        assert np.isfinite(features(rows).columns).all()
        for row in rows[features.excess(rows) <= 1][:1]:
            return structure, dict(zip(knobs.values, row.tolist(), strict=True))
    raise AssertionError("No plan fits.")


def check(seed):
    rng, is_product, number = np.random.default_rng(seed), seed % 3 == 2, seed % len(GPUS)
    program, inputs, sizes, *named = (random_product if is_product else random_program)(rng)
    rewrites = [
        x for x in ("keep", "recompute", "factor", "split", "matrices") if rng.random() < 0.3
    ]
    if named:
        rewrites = ["online"] if named == [("online",)] else ["matrices"] * (rng.random() < 0.7)
    structure, knobs = random_plan(rng, program, GPUS[number], rewrites)
    mod = launching(emitted(structure, knobs, GPUS[number]), signature_of(program))
    with our_compiler(target := cuda_target({"kind": "cuda", "arch": f"sm_{GPUS[number]}"}, None)):
        kernel = tvm.tirx.build(mod, target)
    actual = called(kernel, program, inputs, sizes, local_gpu(number))
    assert_agrees(actual, evaluate(program, inputs, sizes), cancels=is_product)


def check_each(first, end):
    """In a child, since a fault spoils a process for every later kernel. Gives the failures."""
    failures = 0
    for seed in range(first, end):
        if not (child := os.fork()):
            try:
                check(seed)
            except Exception as error:
                print(seed, "".join(traceback.format_exception(error)[-3:])[-900:], flush=True)
                os._exit(1)
            os._exit(0)
        if status := os.waitpid(child, 0)[1]:
            failures += 1
            print(seed, "fails with status", status, flush=True)
    return failures


if __name__ == "__main__":
    if "EMULATED_GPUS" in os.environ:
        sys.exit(min(check_each(int(sys.argv[1]), int(sys.argv[2])), 1))
    with tempfile.TemporaryDirectory() as folder:
        variables = {**os.environ, **emulator.environment(Path(folder), *GPUS, cubins=False)}
        sys.exit(
            subprocess.call([sys.executable, "-m", __spec__.name, *sys.argv[1:]], env=variables)
        )
