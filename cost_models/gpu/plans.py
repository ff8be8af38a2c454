"""The prior and the features of a GPU's plans: their events are counted, kernel by kernel."""

from __future__ import annotations

import math
from dataclasses import astuple

import numpy as np

from harl.core.dtypes import bits
from harl.core.gpu import MOST_THREADS, TENSOR_CORES_FROM, WARP, Gpu
from harl.core.hardware import Hardware
from harl.core.sketch import Floats, Ints
from harl.cost_models.estimate import Estimate, scaled_log
from harl.cost_models.gpu.members import MemberCounts
from harl.cost_models.settings import GPU, KERNEL, REGISTERS, UNFIT, KernelCosts
from harl.kernels.expr import LARGEST
from harl.kernels.gpu.plan import BlockKnobs, BlockPlan
from harl.kernels.work import elements, work


class KernelCounts:
    """Of one group. Cycles are a multiprocessor's."""

    def __init__(self, plan: BlockPlan, gpu: Gpu) -> None:
        self.plan, self._gpu, traits = plan, gpu, plan.traits
        self.members = [
            MemberCounts(plan, *x) for x in zip(traits.members, plan.members, strict=True)
        ]
        self.registers = np.tensordot(astuple(REGISTERS), self.register_counts(), 1)
        """Those that nvcc gives a thread, where it has no limit."""
        # Each quarter of a multiprocessor has its own registers, and gives them in eights.
        warps = np.ceil(plan.threads * plan.resident / (GPU.schedulers * WARP))
        share = gpu.block_registers // (GPU.schedulers * WARP * warps) // 8 * 8
        self.register_limit = np.clip(share, 1, gpu.thread_registers)
        room = [
            gpu.block_registers / (np.minimum(self.registers, self.register_limit) * plan.threads),
            gpu.resident_shared_bytes / (plan.shared_bytes + 1024),
            gpu.resident_threads / plan.threads,
        ]
        self.count = np.ceil(plan.blocks / gpu.multiprocessors)
        """The blocks of the busiest multiprocessor. So many of those are `active` at once."""
        self.active = np.minimum(
            np.clip(np.floor(np.min(room, 0)), 1, gpu.resident_blocks), self.count
        )
        self.code_size = self._total("code_size")

    def register_counts(self) -> Floats:
        """[kind, plan]: what a thread holds, in the order of `RegisterCosts`."""
        *others, last = self.members
        kept = last.sums if self.plan.traits.group.blocked else 0 * last.sums
        sums = np.max([last.sums, *(kept + each.sums for each in others)], axis=0)
        operands = np.max([each.operands for each in self.members], axis=0)
        copies = map(self._total, ("staged", "vectors", "guards"))
        return np.array([np.ones_like(sums), sums, operands, *copies])

    def excess(self) -> Floats:
        """The largest of what a block needs, each over what it may have."""
        plan, gpu, last = self.plan, self._gpu, self.plan.traits.last
        stored = math.prod(map(last.program.typical, last.stage.outputs[0].shape))
        needs = [
            plan.threads / min(gpu.max_threads, MOST_THREADS),
            plan.threads * plan.resident / gpu.resident_threads,
            plan.shared_bytes / gpu.dynamic_shared_bytes,
            self.registers * GPU.register_margin / self.register_limit,
            self.code_size / GPU.most_instructions,
            *(each.vectors / GPU.most_passes for each in self.members),
            np.full(len(plan.threads), stored / LARGEST if plan.traits.is_sized else UNFIT),
        ]
        most: Floats = np.max(needs, axis=0)
        return most

    def pipes(self, costs: KernelCosts = KERNEL) -> Floats:
        """[pipe, plan]: a block's cycles in issue, arithmetic, the first cache and the second."""
        gpu, instructions = self._gpu, self._total("instructions")
        scalar = (
            (instructions * costs.arithmetic + self._total("doubles") * GPU.double_slowdown)
            * WARP
            / gpu.lanes
        )
        tensor = self._total("tensor_products") / max(gpu.tensor_lanes, 1)
        wavefronts = self._total("wavefronts") * costs.wavefront
        wavefronts += self._total("cached_wavefronts") * costs.cached_wavefront
        wavefronts *= 2 if gpu.capability == TENSOR_CORES_FROM else 1  # Turing's is narrower.
        return np.array(
            [
                instructions * costs.instruction / GPU.schedulers,
                np.maximum(scalar, tensor),
                np.maximum(wavefronts, self._total("accesses") * costs.access),
                self._total("second_cache_bytes") * costs.second_cache / GPU.global_bytes_per_cycle,
            ]
        )

    def times(self, costs: KernelCosts = KERNEL) -> Floats:
        """[kind, plan]: its cycles if bound by its pipes, by latency or by memory; and the rest."""
        plan, gpu, pipes, traits = self.plan, self._gpu, self.pipes(costs), self.plan.traits
        busy = pipes.max(axis=0) + costs.overlap * (pipes.sum(axis=0) - pipes.max(axis=0))
        # Each scheduler has a quarter of the lanes, and a warp runs on only one of them.
        alone = np.maximum(
            self._total("serial_instructions") * max(GPU.schedulers * WARP / gpu.lanes, 1),
            self._total("serial_products") * GPU.schedulers / max(gpu.tensor_lanes, 1),
        )
        alone = alone * costs.serial + self._total("latency") * costs.latency
        for slides, calls in ((False, 1), (True, plan.turns)):
            members = [x for x in traits.members[:-1] if x.slides == slides]
            is_fetching = any(each.is_fetch for each in members)
            barriers = (
                sum(not each.is_fetch for each in members)
                + is_fetching
                + (slides and bool(members))
            )
            ahead = (plan.buffers - 1) * slides
            ahead = np.where(self._total("staged") > 0, np.minimum(ahead, 1), ahead)
            alone = alone + calls * (barriers - (ahead > 0)) * GPU.barrier_cycles * costs.barrier
            wait = is_fetching * GPU.global_latency_cycles * costs.fetch
            hidden = np.maximum(alone, calls * wait / np.maximum(ahead, 1)) + wait
            alone = np.where(ahead > 0, hidden, alone + calls * wait)
        outputs = math.prod(plan.extents[: len(traits.last.stage.axes)])
        parts = 8 * outputs * plan.split * (plan.split > 1)
        rest = parts / gpu.multiprocessors / GPU.global_bytes_per_cycle
        rest = rest + GPU.launch_cycles * (1 + (plan.split > 1))
        rest = rest + plan.resident  # Only a trial can show that a cap on registers pays.
        moving = self.traffic_bytes() / (gpu.multiprocessors * GPU.memory_bytes_per_cycle)
        group = traits.group
        launches = plan.extents[group.slide or 0] if group.in_lockstep else 1
        spilled = np.maximum(self.registers / self.register_limit - 1, 0)
        busy = busy * (1 + costs.spill * spilled)
        working, waiting = self.count * busy, np.ceil(self.count / self.active) * alone
        return np.array(
            [working * launches, waiting * launches, moving * costs.memory, rest * launches]
        )

    def traffic_bytes(self) -> Floats:
        """From beyond the second cache. Blocks that run together share what they read."""
        traits, gpu = self.plan.traits, self._gpu
        accesses = (x for each in traits.members for x in (*each.loads, *each.stores))
        buffers = {x.buffer.name: x.buffer for x in accesses if x.buffer.name not in traits.writers}
        size = sum(
            math.prod(map(traits.program.typical, x.shape)) * bits(x.dtype) / 8
            for x in buffers.values()
        )
        requested = self._total("second_cache_bytes") * self.plan.blocks
        once = np.minimum(size, requested)
        sharing = np.sqrt(self.active * gpu.multiprocessors) / np.where(self.plan.band > 1, 1, 2)
        missed = np.clip(once / (GPU.second_cache_bytes * gpu.multiprocessors) - 1, 0, 1)
        traffic: Floats = once + missed * np.maximum(requested / sharing - once, 0)
        return traffic

    def _total(self, name: str) -> Floats:
        total: Floats = sum(getattr(each, name) for each in self.members)  # type: ignore[assignment]
        return total


def cycles_of(times: Floats, costs: KernelCosts = KERNEL) -> Floats:
    """The largest bound, and a little more where another comes near it."""
    cycles: Floats = (times[:-1] ** costs.sharpness).sum(axis=0) ** (1 / costs.sharpness) + times[
        -1
    ]
    return cycles


class BlockFeatures:
    """The features describe the whole, the stage with the most work, and that stage's kernel."""

    def __init__(self, knobs: BlockKnobs, hardware: Hardware) -> None:
        assert hardware.gpu is not None
        self._knobs, self._gpu, program = knobs, hardware.gpu, knobs.structure.program
        self._work = {
            (g, m): work(program, each.stage) * elements(program, each.stage)
            for g, group in enumerate(knobs.groups)
            for m, each in enumerate(group.members)
        }

    def kernels(self, decisions: Ints) -> list[KernelCounts]:
        return [KernelCounts(each, self._gpu) for each in self._knobs.plans(decisions)]

    def cycles(self, decisions: Ints) -> Floats:
        """With surcharges for a slow build, for a second launch, and for not fitting."""
        total = np.zeros(len(decisions))
        for each in self.kernels(decisions):
            excess, size = each.excess(), each.code_size / GPU.most_instructions
            fitting = 1 + size / 50 + GPU.launch_surcharge * (each.plan.split > 1)
            total += cycles_of(each.times()) * np.where(excess > 1, UNFIT * excess, fitting)
        return total

    def excess(self, decisions: Ints) -> Floats:
        rows = decisions.reshape(math.prod(decisions.shape[:-1]), decisions.shape[-1])
        most: Floats = np.max([each.excess() for each in self.kernels(rows)], axis=0)
        return most.reshape(decisions.shape[:-1])

    def __call__(self, decisions: Ints) -> Estimate:
        kernels, gpu = self.kernels(decisions), self._gpu
        times = [each.times() for each in kernels]
        cycles = np.sum(list(map(cycles_of, times)), axis=0)
        group, number = max(self._work, key=self._work.__getitem__)
        main, plan = kernels[group], kernels[group].plan
        own, tile, pipes = plan.traits.members[number], plan.members[number], main.pipes()
        one, fetches = np.ones(len(decisions)), [x for x in main.members if x.vectors.any()]

        def along(sizes: list[Ints], axis: int | None) -> Floats:
            return one if axis is None else one * sizes[axis]

        at_peak = max(sum(self._work.values()) / gpu.lanes / gpu.multiprocessors, 1)
        logarithms = [
            cycles / at_peak,
            *(along(tile.counts, each) for each in (own.column, own.row)),
            *(along(tile.extents, each) / 64 for each in (own.column, own.row)),
            *(along(tile.runs, each) for each in (own.column, own.row)),
            plan.tile[-1] / 16 if plan.traits.group.blocked else one,
            *(plan.threads / 128, main.active, main.active * plan.threads / 512),
            *(plan.blocks / gpu.multiprocessors, plan.turns / 16, plan.split, plan.band),
            *(tile.team, tile.unroll[0] / 4, tile.tasks / plan.threads, main.registers / 128),
            (plan.shared_bytes + 256) / gpu.dynamic_shared_bytes * 4,
            *(one * len(kernels), one * len(self._work), main.code_size / 512 + 0.01),
            *(each.vectors + 0.5 for each in fetches[:2]),
            *[one] * (2 - len(fetches)),
        ]
        transposed = [
            x.transposed
            for x, t in zip(plan.members, plan.traits.members, strict=True)
            if t.is_fetch
        ]
        shares = [
            *(pipes / pipes.max(axis=0)),
            *(times[group] / cycles),
            plan.blocks / (main.count * gpu.multiprocessors),
            np.minimum(main.registers / main.register_limit, 2),
            *(plan.buffers / 4, plan.resident / 4, one * plan.is_async),
            one * (1 + bool(own.products)) / 2,
            *(one * each for each in transposed[:2]),
        ]
        code_size = np.sum([each.code_size for each in kernels], axis=0) / 64
        traffic = np.sum([each.traffic_bytes() for each in kernels], axis=0)
        columns = [*map(scaled_log, logarithms), *shares]
        return Estimate(columns, cycles / GPU.clock_hz, code_size, traffic)
