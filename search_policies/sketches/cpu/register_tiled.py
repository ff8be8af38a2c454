"""The sketch of a contraction whose accumulators stay in registers.

    parallel jobs: batch, blocks of panels, blocks of rows
      [the job's part of the bordered input]
      [blocks of the reduction]
        [pack the job's panels]
        rows of tiles, panels (a blocked sum has them the other way round)
          reduction
            rows, unrolled x columns, vectorised
          write back, through the epilogue

Columns are padded to whole panels, and what is computed for the padding is never stored. The last
row of tiles may be lower than the others.
"""

import tvm
from tvm import s_tir, tirx
from tvm.s_tir.schedule import LoopRV, SBlockRV

from harl.core.hardware import Hardware
from harl.search_policies.sketches.contraction import Contraction, is_plain, use_of
from harl.search_policies.sketches.cpu import loops
from harl.search_policies.sketches.cpu.tiles import Packing, Plan
from harl.search_policies.sketches.inlining import begin
from harl.search_policies.sketches.settings import RULES
from harl.tir.blocks import Block


def register_tiled(
    mod: tvm.IRModule, block: Block, contraction: Contraction, plan: Plan, hardware: Hardware
) -> s_tir.Schedule:
    return _Builder(mod, block, contraction, plan).build(hardware)


class _Builder:
    def __init__(
        self, mod: tvm.IRModule, block: Block, contraction: Contraction, plan: Plan
    ) -> None:
        self.contraction, self.plan = contraction, plan
        plain = s_tir.Schedule(mod)
        producers = plain.get_producers(plain.get_sblock(block.name))
        keep = [str(plain.get(each).name_hint) for each in producers]
        self.schedule = begin(mod, keep=keep)
        self.main = self.schedule.get_sblock(block.name)
        self.borders = list(self.schedule.get_producers(self.main)) if plan.own_border else []
        self.padded = contraction.extents[plan.axis] % plan.columns != 0
        self.wide = contraction.wide(plan.axis)[0]

    def build(self, hardware: Hardware) -> s_tir.Schedule:
        schedule, plan = self.schedule, self.plan
        epilogue = self._epilogue()
        may_peel = not any(loops.compares(schedule, b) for b in (self.main, epilogue) if b)
        pack, store = self._stage(epilogue)
        partial = self._block_reduction() if plan.block else None
        axes = list(schedule.get_loops(self.main))
        outer = [axes.pop(self.contraction.reduced[0])] if plan.block else []
        self._lay_out_sums()
        jobs, tiles, reduction, ragged = self._tile(axes, outer)

        last_job = (outer or jobs)[-1]
        if pack is not None and plan.packing is Packing.PER_JOB:
            schedule.compute_at(pack, last_job, preserve_unit_loops=True)
        for border in self.borders:
            schedule.compute_at(border, jobs[-1], preserve_unit_loops=True)
            loops.vectorise(schedule, schedule.get_loops(border)[-1], plan.lanes)
        if partial is not None:
            schedule.reverse_compute_at(partial, tiles[-1], preserve_unit_loops=True)
            self._write_back(partial, may_peel=False)
        if store is not None:
            host = tiles[-1] if partial is None else jobs[-1]
            schedule.reverse_compute_at(store, host, preserve_unit_loops=True)
            light = not loops.view(schedule, store).operations()["call"]
            self._write_back(store, may_peel=may_peel, unroll=partial is None and light)
        if pack is not None:
            self._pack(pack)
        loops.share_out(schedule, jobs)
        loops.finish_others(
            schedule, hardware, [b for b in (pack, store, partial, *self.borders) if b]
        )
        if partial is not None:
            # TVM's postprocessor would zero the accumulators outside of the blocks' loop.
            schedule.decompose_reduction(self.main, reduction[0])
        if ragged is not None and may_peel:
            loops.peel_tail(schedule, ragged)
        return loops.named(schedule, plan.name)

    def _epilogue(self) -> SBlockRV | None:
        """The one consumer, if it maps each sum to the same place in its own output."""
        consumers = self.schedule.get_consumers(self.main)
        if len(consumers) != 1:
            return None
        ours, theirs = (loops.view(self.schedule, each) for each in (self.main, consumers[0]))
        if not is_plain(theirs) or any(theirs.reductions):
            return None
        (func,) = self.schedule.mod.functions.values()
        sums, output = ours.accesses[0], theirs.accesses[0]
        if any(sums.buffer.same_as(each) for each in func.params):
            return None  # The sums are an output too, so they must be stored as they are.
        reads = [access for access in theirs.accesses if access.buffer.same_as(sums.buffer)]
        in_order = tuple(range(len(theirs.axes)))
        alike = all(use_of(theirs, access).dims == in_order for access in (output, *reads))
        return consumers[0] if alike and output.shape == sums.shape else None

    def _stage(self, epilogue: SBlockRV | None) -> tuple[SBlockRV | None, SBlockRV | None]:
        """Make the blocks that pack the panels and that store the sums."""
        schedule, plan, main = self.schedule, self.plan, self.main
        pack, store = None, epilogue
        if self.padded:
            pack, store = self._pad()
            if epilogue is not None:
                schedule.compute_inline(store)
                store = epilogue
        elif plan.packing is not Packing.NONE:
            pack = schedule.cache_read(main, self.wide, "global")
        if store is None and not plan.block:
            store = schedule.cache_write(main, 0, "global")
        if pack is not None:
            self._lay_out_panels(pack)
        return pack, store

    def _pad(self) -> tuple[SBlockRV, SBlockRV]:
        schedule, main, other = self.schedule, self.main, 1 - self.wide
        # `pad_einsum` refuses a window even on axes that it leaves alone.
        windowed = self.contraction.operands[other].dims is None
        stand_in = schedule.reindex(main, ("read", other)) if windowed else None
        multiples = [1] * len(self.contraction.extents)
        multiples[self.plan.axis] = self.plan.columns
        schedule.pad_einsum(main, multiples)
        if stand_in is not None:
            schedule.compute_inline(stand_in)
        node = schedule.get(main)
        copied = (node.reads[self.wide].source, node.writes[0].source)
        pack, store = (schedule.get_sblock(str(buffer.name)) for buffer in copied)
        return pack, store

    def _lay_out_panels(self, pack: SBlockRV) -> None:
        """Its buffer becomes [other axes, panel, terms, column]. Its loops follow the source."""
        dims, width = self.contraction.operands[self.wide].dims, self.plan.columns
        assert dims is not None
        at = dims.index(self.plan.axis)
        reduced = [dims.index(axis) for axis in self.contraction.reduced if axis in dims]
        others = [d for d in range(len(dims)) if d != at and d not in reduced]

        def layout(*index: tvm.ir.Expr) -> list[tvm.ir.Expr]:
            before, after = ([index[d] for d in part] for part in (others, reduced))
            return [*before, index[at] // width, *after, index[at] % width]

        def order(*index: tvm.ir.Expr) -> list[tvm.ir.Expr]:
            panel, column = index[at] // width, index[at] % width
            return [*(index[d] for d in (*others, *reduced)), panel, column]

        self.schedule.transform_layout(pack, ("write", 0), layout)
        dtype = str(self.schedule.get(pack).iter_vars[0].var.ty.dtype)
        loop_order = tirx.IndexMap.from_func(
            order if self._packs_rows() else layout, len(dims), index_dtype=dtype
        )
        self.schedule.transform_block_layout(pack, loop_order)

    def _lay_out_sums(self) -> None:
        """The accumulators' columns lie side by side, whatever the output's layout."""
        dims = self.contraction.output.dims
        if dims is not None and self.contraction.output.contiguous != self.plan.axis:
            at = dims.index(self.plan.axis)
            self.schedule.transform_layout(
                self.main, ("write", 0), lambda *i: [*i[:at], *i[at + 1 :], i[at]]
            )

    def _packs_rows(self) -> bool:
        """Whether a panel's columns lie side by side in the source, too."""
        return self.contraction.operands[self.wide].contiguous == self.plan.axis

    def _block_reduction(self) -> SBlockRV:
        """Sum each block apart, and give the stage that adds them up."""
        first = self.schedule.get_loops(self.main)[self.contraction.reduced[0]]
        blocks, _ = self.schedule.split(first, [None, self.plan.block])
        partial, self.main = self.main, self.schedule.rfactor(blocks, 0)
        return partial

    def _tile(
        self, axes: list[LoopRV], outer: list[LoopRV]
    ) -> tuple[list[LoopRV], list[LoopRV], list[LoopRV], LoopRV | None]:
        """The loops over jobs, tiles and terms; and the one whose last tile is lower.

        `outer` holds the loop over a blocked sum's blocks.
        """
        schedule, contraction, plan = self.schedule, self.contraction, self.plan
        row_axes, heights = contraction.row_axes(plan.axis), dict(plan.rows)
        taken = (*row_axes, *contraction.reduced, plan.axis)
        jobs = [loop for axis, loop in enumerate(axes) if axis not in taken]

        def in_two(loop: LoopRV, most: int = -1) -> list[LoopRV]:
            return list(schedule.split(loop, schedule.sample_perfect_tile(loop, 2, most)))

        all_panels, columns = schedule.split(axes[plan.axis], [None, plan.columns])
        panel_jobs, panels = in_two(all_panels)
        jobs.append(panel_jobs)
        tiles, rows, ragged = [], [], None
        for axis in row_axes:
            # One split, since TVM peels no tail off a loop that has two bounds checks.
            shared = [plan.share] if plan.share and axis == row_axes[0] else []
            sizes = [*shared, heights[axis]] if axis in heights else shared
            parts = list(schedule.split(axes[axis], [None, *sizes])) if sizes else [axes[axis]]
            if axis in heights:
                rows.append(parts.pop())
            loop = parts.pop()
            uneven = contraction.extents[axis] % heights.get(axis, 1) != 0
            # A tail at a known place is compiled as a tile of its own.
            if shared:
                jobs += parts
            elif not uneven or len(row_axes) == 1:
                row_jobs, loop = in_two(loop)
                jobs.append(row_jobs)
            tiles.append(loop)
            ragged = loop if uneven else ragged
        tiles.insert(0 if outer else len(tiles), panels)
        *reduction, last = (axes[axis] for axis in contraction.reduced)
        reduction += in_two(last, RULES.max_unroll)

        schedule.reorder(*jobs, *outer, *tiles, *reduction, *rows, columns)
        vectors, lanes = schedule.split(columns, [None, plan.lanes])
        for loop in (reduction[-1], *rows, vectors):
            schedule.unroll(loop)
        schedule.vectorize(lanes)
        return jobs, tiles, reduction, ragged

    def _write_back(self, block: SBlockRV, *, may_peel: bool, unroll: bool = True) -> None:
        schedule, plan, dims = self.schedule, self.plan, self.contraction.output.dims
        assert dims is not None
        by_dimension = loops.loops_by_dimension(schedule, block)
        columns = by_dimension[dims.index(plan.axis)]
        rows = [by_dimension[dims.index(axis)] for axis, _ in plan.rows]
        if self.contraction.output.contiguous != plan.axis:
            if unroll:
                schedule.unroll(rows[-1])
            return
        vectors, lanes = schedule.split(columns, [None, plan.lanes])
        schedule.vectorize(lanes)
        if self.padded and may_peel:
            # The tail is scalar code. Unrolled, it would take LLVM longer than all the rest.
            schedule.reorder(vectors, *rows)
            loops.peel_tail(schedule, vectors)
        elif unroll:
            for loop in (*rows, vectors):
                schedule.unroll(loop)

    def _pack(self, pack: SBlockRV) -> None:
        schedule, plan = self.schedule, self.plan
        *outer, columns = loops.own_loops(schedule, pack)
        vectors, lanes = schedule.split(columns, [None, plan.lanes])
        if self._packs_rows():
            outer, panels = outer[:-1], outer[-1]
        else:
            # One vector's rows of the source at a time, or they would evict each other.
            dims = self.contraction.operands[self.wide].dims or ()
            count = len(outer) - sum(axis in dims for axis in self.contraction.reduced)
            outer, terms, panels = outer[:count], outer[count:], outer[count - 1]
            schedule.reorder(vectors, *terms)
        schedule.vectorize(lanes)
        if plan.packing is Packing.SHARED:
            loops.share_out(schedule, outer)
        if self.padded and plan.vectors > 1:
            loops.peel_tail(schedule, vectors)
        elif self.padded and (plan.packing is Packing.PER_JOB or self._packs_rows()):
            loops.peel_tail(schedule, panels)
