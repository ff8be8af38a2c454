"""The values of a GPU kernel's knobs, and the limits that they must keep to together."""

from collections.abc import Mapping, Sequence

import numpy as np

from harl.core.gpu import Gpu
from harl.core.gpu_tiles import (
    ASYNC_FROM,
    FRAGMENT,
    STEP_BYTES,
    WARP,
    Matmul,
    MatmulKnob,
    Reduction,
    ReductionKnob,
    Tiles,
)
from harl.core.sketch import Choice, Floats, Head, Ints, Limit, Sketch
from harl.cost_models.gpu.generated import registers
from harl.search_policies.sketches.settings import GPU_KNOBS

_HEADS = {
    Head.UNROLL: ("ROWS", "COLUMNS", "UNROLL"),
    Head.PARALLEL: ("ROW_THREADS", "COLUMN_THREADS", "THREADS", "SPLIT"),
    Head.COMPUTE_AT: ("DEPTH_BYTES", "STAGES"),
}


def values_of(problem: Matmul | Reduction, capability: int) -> Mapping[str, Sequence[int]]:
    """By each knob's name, in the order of the slots."""
    if isinstance(problem, Reduction):
        reduction = {
            ReductionKnob.THREADS: _up_to(GPU_KNOBS.threads, max(problem.lengths)),
            ReductionKnob.ROWS: _up_to(GPU_KNOBS.threads, max(problem.rows, WARP)),
            ReductionKnob.ROWS_ADJACENT: (0, 1) if max(problem.lengths) > 1 else (0,),
            ReductionKnob.UNROLL: _up_to(GPU_KNOBS.unroll, max(problem.lengths)),
        }
        return {knob.name: reduction[knob] for knob in ReductionKnob}
    item, tensor = problem.item_bytes, problem.tensor_cores
    counts = GPU_KNOBS.fragments if tensor else GPU_KNOBS.elements
    threads = GPU_KNOBS.warps if tensor else GPU_KNOBS.threads
    rows, columns = (size / (FRAGMENT if tensor else 1) for size in (problem.rows, problem.columns))
    depths = [size for size in GPU_KNOBS.depth_bytes if size >= STEP_BYTES * tensor]
    outputs = problem.batch * problem.rows * problem.columns
    parts = min(problem.depth * item // (2 * STEP_BYTES), GPU_KNOBS.max_partial_sums // outputs)
    widest = max(problem.left.vector, problem.right.vector) * item
    turns = not tensor and (problem.left.along_depth or problem.right.along_depth)
    matmul = {
        MatmulKnob.ROWS: _up_to(counts, rows),
        MatmulKnob.COLUMNS: _up_to(counts, columns),
        MatmulKnob.ROW_THREADS: _up_to(threads, rows if tensor else max(rows, WARP / columns)),
        MatmulKnob.COLUMN_THREADS: _up_to(threads, columns),
        MatmulKnob.DEPTH_BYTES: _up_to(depths, problem.depth * item),
        MatmulKnob.STAGES: GPU_KNOBS.stages[: None if capability >= ASYNC_FROM else 1],
        MatmulKnob.ASYNC: (0, 1) if capability >= ASYNC_FROM else (0,),
        MatmulKnob.TRANSPOSE: (0, 1) if turns else (0,),
        MatmulKnob.FETCH_BYTES: _up_to([size for size in (4, 8, 16) if size >= item], widest),
        MatmulKnob.SPLIT: [count for count in GPU_KNOBS.splits if count <= max(parts, 1)],
        MatmulKnob.GROUP: GPU_KNOBS.groups[: None if min(rows, columns) * item > 128 else 1],
        MatmulKnob.RESIDENT: GPU_KNOBS.resident,
    }
    return {knob.name: matmul[knob] for knob in MatmulKnob}


def threads_of(problem: Matmul | Reduction, decisions: Ints) -> Ints:
    """Of a block."""
    if isinstance(problem, Reduction):
        return decisions[..., ReductionKnob.THREADS] * decisions[..., ReductionKnob.ROWS]
    count = decisions[..., MatmulKnob.ROW_THREADS] * decisions[..., MatmulKnob.COLUMN_THREADS]
    return count * (WARP if problem.tensor_cores else 1)


def describe(name: str, problem: Matmul | Reduction, gpu: Gpu) -> Sketch:
    heads = {knob: head for head, knobs in _HEADS.items() for knob in knobs}
    choices = [
        Choice(slot, tuple(values), heads.get(knob, Head.OTHER))
        for slot, (knob, values) in enumerate(values_of(problem, gpu.capability).items())
    ]

    def excess(decisions: Ints) -> Floats:
        """The largest of what a block needs, each over what it may have."""
        threads = threads_of(problem, decisions)
        needs = [WARP / threads, threads / min(gpu.max_threads, GPU_KNOBS.threads[-1])]
        if isinstance(problem, Matmul):
            tiles, resident = Tiles(problem, gpu, decisions), decisions[..., MatmulKnob.RESIDENT]
            needs += [
                tiles.shared_bytes / gpu.dynamic_shared_bytes,
                (registers(tiles) + GPU_KNOBS.spare_registers)
                / np.maximum(tiles.register_limit, 1),
                threads * resident / gpu.resident_threads,
                (tiles.left.passes + tiles.right.passes) / GPU_KNOBS.max_passes,
                tiles.sums
                * tiles.depth
                / (FRAGMENT if problem.tensor_cores else 1)
                / GPU_KNOBS.max_products,
            ]
        most: Floats = np.max(needs, axis=0)
        return most

    return Sketch(name, (), tuple(choices), (), (Limit("a block", (excess,), 1),), problem=problem)


def _up_to(values: Sequence[int], size: float) -> list[int]:
    """As far as the first that covers the size."""
    return [value for value, before in zip(values, (0, *values), strict=False) if before < size]
