"""The prior and the features of a GPU's generated kernels. Only the registers are fitted."""

from dataclasses import astuple

import numpy as np

from harl.core.gpu import VECTOR_BYTES, Gpu
from harl.core.gpu_tiles import (
    STEP_BYTES,
    WARP,
    Matmul,
    MatmulKnob,
    Reduction,
    ReductionKnob,
    Tiles,
)
from harl.core.sketch import Floats, Ints
from harl.cost_models.estimate import Estimate, scaled_log
from harl.cost_models.settings import GPU, REGISTERS

_SHARED_BYTES_PER_CYCLE = 4 * GPU.banks


def registers(tiles: Tiles) -> Floats:
    """Those that nvcc gives a thread, where it has no limit."""
    needed: Floats = np.tensordot(astuple(REGISTERS), tiles.register_counts(), 1)
    return needed


def estimate(problem: Matmul | Reduction, gpu: Gpu, decisions: Ints) -> Estimate:
    if isinstance(problem, Reduction):
        return _reduction(problem, gpu, decisions)
    return _matmul(problem, gpu, Tiles(problem, gpu, decisions))


def _matmul(problem: Matmul, gpu: Gpu, tiles: Tiles) -> Estimate:
    knobs, item, warps = tiles.knobs, problem.item_bytes, tiles.threads / WARP
    held = np.minimum(registers(tiles), tiles.register_limit)
    room = [
        gpu.block_registers / (held * tiles.threads),
        gpu.resident_shared_bytes / (tiles.shared_bytes + 1024),
        gpu.resident_threads / tiles.threads,
    ]
    count = np.ceil(tiles.blocks / gpu.multiprocessors)
    active = np.minimum(np.clip(np.floor(np.min(room, axis=0)), 1, gpu.resident_blocks), count)

    rate = gpu.lanes / (GPU.double_slowdown if item == 8 else 1)
    rate = gpu.tensor_lanes * 2 / item if problem.tensor_cores else rate
    parts = _turn(problem, tiles, rate)
    busy = parts.max(axis=0) + GPU.overlap_cost * (parts.sum(axis=0) - parts.max(axis=0))
    # A warp runs on one scheduler, and alone can't keep it fed.
    computing = parts[:3].max(axis=0) * GPU.schedulers / warps * np.ceil(warps / GPU.schedulers)
    computing = computing * (1 + GPU.latency_instructions / 8 / tiles.sums / np.ceil(warps / 4))
    ahead = np.where(tiles.left.direct & tiles.right.direct, knobs[MatmulKnob.STAGES] - 1, 1)
    alone = np.maximum(computing, GPU.global_latency_cycles / ahead) + GPU.barrier_cycles
    stores = (
        tiles.sums * warps * (4 / problem.output_vector + problem.epilogue * (tiles.split == 1))
    )
    ends = GPU.global_latency_cycles + stores / np.minimum(warps, GPU.schedulers)
    waiting = np.ceil(count / active) * (tiles.turns * alone + ends)
    working = count * (tiles.turns * busy + stores / GPU.schedulers)

    outputs = problem.batch * problem.rows * problem.columns
    partial = 2 * outputs * problem.sum_bytes * tiles.split * (tiles.split > 1)
    traffic = _traffic(problem, gpu, tiles, active) + outputs * item
    moving = traffic / (gpu.multiprocessors * GPU.memory_bytes_per_cycle)
    others = (
        (partial + sum(problem.other_stages)) / gpu.multiprocessors / GPU.global_bytes_per_cycle
    )
    launches = 1 + (tiles.split > 1) + len(problem.other_stages)
    cycles = _slowest(working, waiting, moving) + others + launches * GPU.launch_cycles / 2

    at_peak = outputs * problem.depth / rate / gpu.multiprocessors
    logarithms = [
        cycles / at_peak,
        knobs[MatmulKnob.COLUMNS],
        knobs[MatmulKnob.ROWS],
        tiles.rows / 64,
        tiles.columns / 64,
        knobs[MatmulKnob.DEPTH_BYTES] / 64,
        warps / 4,
        active,
        active * warps / 16,
        tiles.blocks / gpu.multiprocessors,
        tiles.turns / 16,
        tiles.split,
        tiles.group,
        held / 128,
        tiles.shared_bytes / gpu.dynamic_shared_bytes * 4,
        *(part for t in (tiles.left, tiles.right) for part in (t.vector * item / 8, t.passes)),
    ]
    shares = [
        *(parts / busy),
        *(part / cycles for part in (working, waiting, moving, others)),
        tiles.blocks / (count * gpu.multiprocessors),
        outputs * tiles.split / (tiles.blocks * tiles.rows * tiles.columns),
        registers(tiles) / tiles.register_limit,
        knobs[MatmulKnob.STAGES] / 4,
        knobs[MatmulKnob.RESIDENT] / 4,
        knobs[MatmulKnob.ASYNC],
        knobs[MatmulKnob.TRANSPOSE],
        np.array(problem.tensor_cores + 1) / 2,
    ]
    columns = [*map(scaled_log, logarithms), *shares]
    code = tiles.sums * tiles.depth / (WARP if problem.tensor_cores else 1) / 64
    return Estimate(columns, cycles / GPU.clock_hz, code, traffic + partial)


def _turn(problem: Matmul, tiles: Tiles, rate: float) -> Floats:
    """A multiprocessor's cycles for one tile: arithmetic, issue, shared and global memory."""
    item, warps = problem.item_bytes, tiles.threads / WARP
    reads = instructions = shared = fetched = 0.0 * warps
    for tile, source, knob in (
        (tiles.left, problem.left, MatmulKnob.ROWS),
        (tiles.right, problem.right, MatmulKnob.COLUMNS),
    ):
        count, size = tiles.knobs[knob], tile.side * tiles.depth * item
        if problem.tensor_cores:
            fragments = count * tiles.depth * item / STEP_BYTES
            reads = reads + fragments * np.where(tile.swizzled, 1, 4)
            shared = shared + 4 * fragments
        else:
            width = np.where(tile.along_depth, VECTOR_BYTES, np.gcd(count * item, VECTOR_BYTES))
            loads = count * tiles.depth * item / width
            reads, shared = reads + loads, shared + loads * np.maximum(width / 8, 1)
        stores = tile.passes * np.where(tile.turned, tile.vector, 1)
        instructions = instructions + tile.passes * (2 + source.indices) + stores * ~tile.direct
        # Lines that are turned meet in a bank, once a warp's vectors span more than two of them.
        conflicts = np.where(tile.turned & ~tile.direct, np.maximum(tiles.depth / 8, 1), 1)
        shared = shared + np.maximum(size / _SHARED_BYTES_PER_CYCLE / warps, stores) * conflicts
        used = np.minimum(np.minimum(source.run, tile.run) * item / GPU.sector_bytes, 1)
        fetched = fetched + size / used
    products = tiles.sums * tiles.depth
    instructions = instructions + reads + products / (128 / item if problem.tensor_cores else 1)
    return np.array(
        [
            products * tiles.threads / rate,
            (instructions + GPU.fetch_instructions) * warps / GPU.schedulers,
            shared * warps,
            fetched / GPU.global_bytes_per_cycle / 2,
        ]
    )


def _traffic(problem: Matmul, gpu: Gpu, tiles: Tiles, active: Floats) -> Floats:
    """The operands' bytes from beyond the second cache. Blocks that run together share theirs."""
    once = (problem.left.size + problem.right.size) * problem.item_bytes
    together = np.minimum(active * gpu.multiprocessors, tiles.row_blocks * tiles.column_blocks)
    across = np.minimum(together / tiles.group, tiles.column_blocks)
    sides = across * tiles.columns + together / across * tiles.rows
    each = tiles.blocks / together * sides * tiles.turns * tiles.depth * problem.item_bytes
    missed = np.clip(once / (GPU.second_cache_bytes * gpu.multiprocessors) - 1, 0, 1)
    traffic: Floats = once + missed * np.maximum(each - once, 0)
    return traffic


def _reduction(problem: Reduction, gpu: Gpu, decisions: Ints) -> Estimate:
    threads, rows, adjacent, unroll = (decisions[:, knob] for knob in ReductionKnob)
    steps = np.array([np.ceil(length / threads) for length in problem.lengths])
    warps, blocks = threads * rows / WARP, np.ceil(problem.rows / rows)
    count = np.ceil(blocks / gpu.multiprocessors)
    active = np.minimum(
        np.minimum(gpu.resident_threads // (warps * WARP), gpu.resident_blocks), count
    )
    in_warp = np.where(adjacent, np.maximum(WARP / rows, 1), np.minimum(threads, WARP))
    neighbours = WARP / in_warp if problem.along_rows else in_warp
    sectors = np.maximum(WARP / neighbours, WARP * 4 / GPU.sector_bytes) / 4
    combining = problem.sums * (2 * np.log2(in_warp) + 2 * (threads / in_warp - 1))
    each = problem.instructions / len(steps) + 4 / np.minimum(unroll, steps.max(axis=0))
    issued = (steps.sum(axis=0) * each + combining + 2 * GPU.fetch_instructions) / GPU.schedulers
    working = count * warps * np.maximum(issued, steps.sum(axis=0) * sectors)
    trips = np.ceil(steps / np.minimum(unroll, 8)).sum(axis=0) + steps.sum(axis=0) / 32
    latency = trips * GPU.global_latency_cycles / 2 + combining * 12
    waiting = np.ceil(count / active) * (latency + GPU.barrier_cycles * (threads > in_warp))
    moving = problem.bytes / (gpu.multiprocessors * GPU.memory_bytes_per_cycle) + 0 * warps
    cycles = _slowest(working, waiting, moving) + GPU.launch_cycles / 2
    logarithms = [cycles / moving, threads / WARP, rows, warps / 4, unroll, count, sectors, trips]
    shares = [*(part / cycles for part in (working, waiting, moving)), adjacent / 1]
    columns = [*map(scaled_log, logarithms), *shares]
    return Estimate(columns, cycles / GPU.clock_hz, unroll / 4, np.array(problem.bytes))


def _slowest(*limits: Floats) -> Floats:
    """The largest, and a little more where another comes near it."""
    norm: Floats = (np.array(limits, np.float64) ** 4).sum(axis=0) ** 0.25
    return norm
