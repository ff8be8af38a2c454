"""Fit the prior's count of registers to nvcc's: `python -m training.gpu_registers`."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, astuple

import click
import numpy as np
from scipy.optimize import nnls

from benchmarks.cuda.proposals import source_of
from benchmarks.cuda.samples import ARCHS
from harl.build.cuda import compile_cubin
from harl.core.hardware import usable_cores
from harl.cost_models.gpu.plans import BlockFeatures
from harl.cost_models.settings import REGISTERS
from harl.kernels.gpu.plan import BlockKnobs
from harl.search_policies.engine.space import Space
from harl.search_policies.sketches.generated import generated_sketches
from harl.targets.cuda import cuda_target
from harl.targets.hardware import hardware_of
from harl.tir.operator import operator_of

WORKLOADS = (
    *("gemm:768x1536x640", "dense:197x1000x384", "gemm:333x517x291"),
    *("conv2d:30x30x96x128", "conv2d:21x21x35x72,stride=2,batch=4"),
    *("depthwise_conv2d:45x45x96", "layer_norm:700x1000"),
)
"""None is a shape of `benchmarks.cuda.search`."""


@click.command()
@click.option("--count", default=5, show_default=True, help="For each workload, dtype and GPU.")
def main(count: int) -> None:
    """Compile kernels near the first choices, with all the registers that they ask for."""
    rng, counts, builds = np.random.default_rng(0), [], []
    names = [f"{name},dtype={dtype}" for name in WORKLOADS for dtype in ("float32", "float16")]
    with ThreadPoolExecutor(usable_cores()) as pool:
        for arch, name in ((f"sm_{arch}", name) for arch in ARCHS for name in names):
            hardware = hardware_of(target := cuda_target({"kind": "cuda", "arch": arch}, None))
            sketch = generated_sketches(operator_of(name).mod, hardware, 0)[0]
            knobs, space = sketch.description.problem, Space(sketch.description)
            assert isinstance(knobs, BlockKnobs)
            rows = np.repeat(sketch.description.starts, 200, axis=0)
            for _ in range(3):
                rows = space.mixed(rows, space.sample(64, rng), rng)
            kernels = BlockFeatures(knobs, hardware).kernels(rows)
            held = np.array([each.register_counts() for each in kernels])
            is_free = np.all([each.register_limit == 255 for each in kernels], axis=0)
            for index in np.flatnonzero(is_free)[:count]:
                realised = sketch.realise(rows[index])
                assert realised is not None
                source = source_of(realised.candidate.mod, target)
                builds.append(pool.submit(compile_cubin, source, arch, may_spill=True))
                counts.append(held[np.argmax([x.registers[index] for x in kernels]), :, index])
    held, used = np.array(counts), np.array([each.result().registers for each in builds])
    fitted = nnls(held[used < 250], used[used < 250])[0]
    click.echo(dict(zip(asdict(REGISTERS), fitted.round(2).tolist(), strict=True)))
    for name, costs in (("fitted", fitted), ("shipped", astuple(REGISTERS))):
        errors = np.minimum(held @ costs, 255) - used
        click.echo(f"{name}: {len(used)} kernels, off by {errors.mean():+.1f} ± {errors.std():.1f}")


if __name__ == "__main__":
    main()
