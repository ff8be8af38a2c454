"""The GPU prior: a kernel's occupancy, its waves, and its traffic in global and shared memory.

The constants are those of NVIDIA's programming guide, or round figures. None is fitted to timings.
Arrays are indexed [schedule], or [loop, schedule].
"""

from dataclasses import dataclass

import numpy as np

from harl.core.gpu import REGISTER_BYTES, SPARE_REGISTERS, VECTOR_BYTES, Gpu
from harl.core.sketch import Floats, Ints, Kind, Mask, Sketch, staged_operands
from harl.cost_models.nest import Layout
from harl.cost_models.settings import GPU


@dataclass(frozen=True)
class Kernel:
    threads: Floats
    blocks: Floats
    virtual_threads: Floats
    outputs: Floats
    """What one thread accumulates."""
    row: Floats
    """Of those, how many are neighbours in memory."""
    registers: Floats
    shared_bytes: Floats
    fetches: Floats
    """How often a block refills its shared memory."""
    occupancy: Floats
    waves: Floats
    balance: Floats
    """The share of the multiprocessors' turns that have a block to run."""
    read_coalescing: Floats
    write_coalescing: Floats
    shared_reuse: Floats
    """Iterations for each element that is read from global memory."""
    register_reuse: Floats
    """Iterations for each element that a thread loads."""
    bank_conflicts: Floats
    fetch_width: Floats
    iterations: Floats
    """One thread's, between two refills."""
    traffic_bytes: Floats
    cycles: Floats


class _Loops:
    """A stage's loops under a batch of decision vectors."""

    def __init__(self, layout: Layout, decisions: Ints) -> None:
        self.layout = layout
        self.extents, self.steps = layout.extents_and_steps(decisions)

    def of(self, kind: Kind) -> Mask:
        return np.array([loop.kind is kind for loop in self.layout.loops])

    def count(self, loops: Mask) -> Floats:
        product: Floats = self.extents[loops].prod(axis=0)
        return product

    def box(self, access: int, loops: Mask) -> Floats:
        """The extents, innermost first, of the box around what some loops touch."""
        travel = (self.steps * (self.extents - 1))[loops]
        reach = (self.layout.slopes[:, loops, access] * travel).sum(axis=1)
        box: Floats = np.minimum(reach + 1, self.layout.shape[:, access])
        return box

    def elements(self, access: int, loops: Mask) -> Floats:
        moving = self.layout.slopes[:, :, access, 0].any(axis=0)
        least: Floats = np.minimum(self.count(loops & moving), self.box(access, loops).prod(axis=0))
        return least

    def strides(self, access: int, box: Floats) -> Floats:
        """Each loop's stride, in elements, in a buffer of that shape."""
        pitch = np.cumprod(box, axis=0) / box
        strides: Floats = (self.layout.slopes[:, :, access] * pitch[:, None]).sum(
            axis=0
        ) * self.steps
        return strides

    def run(self, strides: Floats, loops: Mask) -> Floats:
        """The elements that some loops touch one after another."""
        run = np.ones(self.extents.shape[1], np.float32)
        for position in np.flatnonzero(loops)[::-1]:
            run = run * np.where(strides[position] == run, self.extents[position], 1)
        return run

    def in_warp(self, warp: int) -> Floats:
        """How many iterations of each loop the threads of one warp span."""
        extents = np.where(self.of(Kind.GPU_THREAD)[:, None], self.extents, 1)
        inner = np.cumprod(extents[::-1], axis=0)[::-1] / extents
        spans: Floats = np.clip(warp / inner, 1, extents)
        return spans


class GpuPrior:
    """Estimates for one sketch. Each stage that the sketch leaves at the root is a kernel."""

    def __init__(self, sketch: Sketch, gpu: Gpu) -> None:
        self._sketch, self._gpu = sketch, gpu
        roots = [i for i, stage in enumerate(sketch.stages) if not stage.fixed_guest]
        roots.sort(key=lambda i: -sketch.work(sketch.stages[i]))
        self._layouts = {i: Layout(sketch.stages[i], sketch.width) for i in roots}

    def kernels(self, decisions: Ints) -> list[Kernel]:
        """The heaviest first."""
        return [self._kernel(index, decisions) for index in self._layouts]

    def _kernel(self, index: int, decisions: Ints) -> Kernel:
        gpu, layout = self._gpu, self._layouts[index]
        loops, stage, one = _Loops(layout, decisions), layout.stage, np.ones(len(decisions))
        by_block, by_thread = loops.of(Kind.GPU_BLOCK), loops.of(Kind.GPU_THREAD)
        if not by_thread.any():  # TVM will give each output a thread.
            by_thread = ~layout.reduction & ~by_block
        private = ~by_block & ~by_thread
        tensor = stage.accesses[0].scope.startswith(("wmma", "m16n8k8"))
        # Where tensor cores hold the output, each of the described threads is a warp.
        spread = gpu.warp if tensor else 1
        launched = loops.count(by_thread) * spread
        threads = np.minimum(launched, gpu.max_threads)
        blocks = loops.count(by_block) * launched / threads
        warps = np.ceil(threads / gpu.warp)

        staged = staged_operands(self._sketch.stages, index)
        depth = max((guest.attach.depth for guest in staged.values() if guest.attach), default=-1)
        inner = private & ((layout.depths > depth) | loops.of(Kind.GPU_VIRTUAL_THREAD))
        fetches, iterations = loops.count(private & ~inner), loops.count(inner) / spread
        outputs = (
            loops.elements(0, private) / spread if stage.accesses[0].scope != "global" else one
        )
        registers = SPARE_REGISTERS + outputs * np.ceil(layout.item_bytes[0] / REGISTER_BYTES)

        shared, moved, useful, loaded, loads, waits, fetching, width = np.zeros((8, len(one)))
        for access in np.flatnonzero(~layout.write).tolist():
            item_bytes, box = layout.item_bytes[access], loops.box(access, inner | by_thread)
            whole = np.broadcast_to(layout.shape[:, access], box.shape)
            strides = loops.strides(access, box if access in staged else whole)
            vector = np.minimum(_lowest_bit(loops.run(strides, inner)), VECTOR_BYTES / item_bytes)
            elements = loops.elements(access, inner) / spread
            registers = registers + loops.elements(access, inner & ~layout.reduction) / spread
            loaded += elements
            loads += elements / vector
            if access in staged:
                ways = 1 if tensor else _bank_conflicts(loops, strides * item_bytes, gpu.warp)
                waits += elements / vector * ways
                slot = staged[access].fetch_slot
                lanes = one if slot is None else decisions[:, slot]
                lanes = np.where(box[0] % lanes == 0, _lowest_bit(lanes), 1)
                fetching += np.ceil(box.prod(axis=0) / threads / lanes) * GPU.fetch_instructions
                shared += box.prod(axis=0) * item_bytes * self._sketch.buffers
                width += lanes / len(staged)
            else:
                waits += elements * _sectors(loops, strides * item_bytes, gpu.warp) / 4
            useful += box.prod(axis=0) * item_bytes
            moved += box.prod(axis=0) * item_bytes / _sector_use(box, whole, item_bytes)

        whole = np.broadcast_to(layout.shape[:, 0], (len(layout.shape), len(one)))
        strides, item_bytes = loops.strides(0, whole), layout.item_bytes[0]
        sectors = _sectors(loops, strides * item_bytes, gpu.warp)
        write_use = (
            one if tensor else np.minimum(gpu.warp * item_bytes / GPU.sector_bytes / sectors, 1)
        )
        written = (
            loops.elements(0, ~by_block) * item_bytes / np.sqrt(write_use) * threads / launched
        )

        turns = np.ceil(blocks / gpu.multiprocessors)
        room = np.minimum.reduce(
            [
                gpu.resident_threads / (warps * gpu.warp),
                gpu.resident_shared_bytes / np.maximum(shared, 1),
                gpu.block_registers / (registers * warps * gpu.warp),
            ]
        )
        resident = np.minimum(np.clip(np.floor(room), 1, gpu.resident_blocks), turns)
        waves = np.ceil(turns / resident)

        arithmetic = iterations * max(stage.operations / 2 + 4 * stage.calls, 1)
        arithmetic = arithmetic / (GPU.tensor_core_speedup if tensor else 1)
        issued = (arithmetic + loads + fetching) / GPU.schedulers
        busy = np.maximum.reduce([arithmetic * gpu.warp / gpu.lanes, issued, waits]) + issued / 4
        fed = np.minimum(resident * warps * np.minimum(outputs, 8) / GPU.latency_instructions, 1)
        computing = (
            turns
            * warps
            * fetches
            * busy
            / (fed * np.minimum(resident * warps / GPU.schedulers, 1))
        )
        traffic = fetches * moved * threads / launched + written
        moving = turns * traffic / GPU.global_bytes_per_cycle
        waiting = waves * fetches * GPU.global_latency_cycles / self._sketch.buffers
        cycles = np.maximum(computing, moving) + np.minimum(computing, moving) / 4 + waiting / 2
        return Kernel(
            threads=threads,
            blocks=blocks,
            virtual_threads=loops.count(loops.of(Kind.GPU_VIRTUAL_THREAD)),
            outputs=outputs,
            row=loops.run(strides, private),
            registers=registers,
            shared_bytes=shared,
            fetches=fetches,
            occupancy=resident * warps * gpu.warp / gpu.resident_threads,
            waves=waves,
            balance=blocks / (turns * gpu.multiprocessors),
            read_coalescing=(useful + 1) / (moved + 1),
            write_coalescing=write_use,
            shared_reuse=iterations * launched * layout.item_bytes[-1] / (useful + 1),
            register_reuse=iterations / (loaded + 1e-3),
            bank_conflicts=(waits + 1) / (loads + 1),
            fetch_width=np.maximum(width, 1),
            iterations=iterations,
            traffic_bytes=traffic * blocks,
            cycles=cycles + GPU.launch_cycles,
        )


def _lowest_bit(numbers: Floats | Ints) -> Floats:
    whole = numbers.astype(np.int64)
    return (whole & -whole).astype(np.float32)


def _bank_conflicts(loops: _Loops, stride_bytes: Floats, warp: int) -> Floats:
    """How many passes through shared memory one load of a warp takes."""
    words = np.minimum(_lowest_bit(np.ceil(stride_bytes / REGISTER_BYTES)), GPU.banks)
    ways: Floats = np.maximum((loops.in_warp(warp) * words / GPU.banks).max(axis=0), 1)
    return ways


def _sectors(loops: _Loops, stride_bytes: Floats, warp: int) -> Floats:
    """How many sectors of global memory one access of a warp accesses."""
    each = np.maximum(loops.in_warp(warp) * np.minimum(stride_bytes / GPU.sector_bytes, 1), 1)
    sectors: Floats = each.prod(axis=0)
    return sectors


def _sector_use(box: Floats, whole: Floats, item_bytes: Floats) -> Floats:
    """The share of the sectors that a box touches which is in the box."""
    joined = np.cumprod(np.concatenate([np.ones_like(box[:1]), box == whole])[:-1], axis=0)
    run_bytes = np.where(joined, box, 1).prod(axis=0) * item_bytes
    use: Floats = run_bytes / (np.ceil(run_bytes / GPU.sector_bytes) * GPU.sector_bytes)
    return use
