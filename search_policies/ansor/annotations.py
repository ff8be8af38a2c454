"""The steps that complete a tiled state: parallel, vector and unrolled loops, or a GPU's threads.

They are written anew for every candidate. An edit of finished steps would shift the iterators that
later ones name, and Ansor accepts an annotation on any loop, even a parallel reduction.
"""

import math

from tvm.auto_scheduler.loop_state import StateObject

from harl.search_policies.ansor.statements import Iter, computes, iterators_of
from harl.search_policies.ansor.steps import UNROLL_PRAGMA, Annotation, Steps


class Annotator:
    """Adds steps to those that made `state`, and keeps each stage's iterators in step with them."""

    def __init__(self, state: StateObject, steps: Steps) -> None:
        self._steps = steps
        stages = {i: stage for i, stage in enumerate(state.stages) if computes(stage)}
        self._ops = {i: stage.op for i, stage in stages.items()}
        self._iters = {i: iterators_of(stage) for i, stage in stages.items()}

    def parallelise(self, threshold: int) -> None:
        """Fuse each root stage's outer loops until their product exceeds the threshold."""
        for stage, iters in self._iters.items():
            if self._steps.attachment(stage) is None:
                # The innermost loop is left for the vector.
                most = min(self._outer_free(stage), max(len(iters) - 1, 1))
                products = [_product(iters[:count]) for count in range(most + 1)]
                count = next((n for n, size in enumerate(products) if size > threshold), most)
                if products[count] > 1:
                    self._fuse(stage, 0, count)
                    self._mark(stage, 0, Annotation.PARALLEL)

    def vectorise(self, longest: int) -> None:
        for stage, iters in self._iters.items():
            last = len(iters) - 1
            holds_a_stage = last in self._steps.guests(stage).values()
            if (
                iters
                and iters[-1].free
                and not holds_a_stage
                and 1 < (iters[-1].extent or 0) <= longest
            ):
                self._mark(stage, last, Annotation.VECTORIZE)

    def unroll(self, max_step: int) -> None:
        for stage, iters in self._iters.items():
            if any(each.reduction for each in iters):
                self._steps.add("PR", stage, 0, f"{UNROLL_PRAGMA}{max_step}")

    def bind_threads(self, warp: int, fetch_width: int = 1) -> None:
        """Give every root stage blocks and threads, and share each fetch among the threads."""
        for stage in reversed(self._iters):
            attachment, guests = self._steps.attachment(stage), self._steps.guests(stage)
            threaded = [self._has_threads(each) for each in (stage, *guests)]
            if attachment is not None:
                if self._steps.stages[stage].scope.startswith("shared") and not threaded[0]:
                    self._share_fetch(stage, attachment[0], fetch_width)
            elif any(threaded):
                if any(self._reduces_across_threads(each) for each in (stage, *guests)):
                    self._bind_outer(stage, Annotation.BLOCK_X)
            elif any(self._is_tiled(guest) for guest in guests):
                self._bind_tiles(stage)
            else:
                self._bind_flat(stage, warp)

    def _bind_tiles(self, stage: int) -> None:
        levels = (Annotation.BLOCK_X, Annotation.VIRTUAL_THREAD, Annotation.THREAD_X)
        for position, level in enumerate(levels):
            axes = self._steps.stages[stage].axes[position : len(self._iters[stage])]
            # A level ends where an axis comes round again.
            self._fuse(
                stage,
                position,
                next((n for n in range(len(axes)) if axes[n] in axes[:n]), len(axes)),
            )
            self._mark(stage, position, level)

    def _bind_flat(self, stage: int, warp: int) -> None:
        count = self._outer_free(stage)
        extent = _product(self._iters[stage][:count])
        if extent <= warp:
            self._bind_outer(stage, Annotation.THREAD_X)
            return
        self._fuse(stage, 0, count)
        self._steps.add("SP", stage, 0, extent, [warp], 1)
        self._iters[stage].insert(0, self._iters[stage][0])
        self._mark(stage, 0, Annotation.BLOCK_X)
        self._mark(stage, 1, Annotation.THREAD_X)

    def _bind_outer(self, stage: int, annotation: Annotation) -> None:
        count = self._outer_free(stage)
        if count or not self._iters[stage]:
            self._fuse(stage, 0, count)
            self._mark(stage, 0, annotation)

    def _share_fetch(self, stage: int, host: int, width: int) -> None:
        spatial = len(self._ops[host].axis)
        splits = [index for index, axis in self._steps.stages[host].splits if axis < spatial]
        self._fuse(stage, 0, len(self._iters[stage]))
        self._steps.add("SP", stage, 0, self._iters[stage][0].extent or 0, [width], 1)
        self._steps.add("AN", stage, 1, int(Annotation.VECTORIZE))
        self._steps.add("FFSP", stage, 0, splits[::-1], 1, 1)
        self._steps.add("AN", stage, 1, int(Annotation.THREAD_X))

    def _has_threads(self, stage: int) -> bool:
        return any(each.annotation == Annotation.THREAD_X for each in self._iters[stage])

    def _reduces_across_threads(self, stage: int) -> bool:
        return any(x.reduction and x.annotation == Annotation.THREAD_X for x in self._iters[stage])

    def _is_tiled(self, stage: int) -> bool:
        op = self._ops[stage]
        return bool(op.reduce_axis) and any(
            a < len(op.axis) for _, a in self._steps.stages[stage].splits
        )

    def _outer_free(self, stage: int) -> int:
        """How many outer loops may be fused: none past one that holds another stage."""
        iters = self._iters[stage]
        count = next((i for i, each in enumerate(iters) if not each.free), len(iters))
        return min([count, *(held + 1 for held in self._steps.guests(stage).values())])

    def _fuse(self, stage: int, first: int, count: int) -> None:
        if count != 1:
            fused = self._iters[stage][first : first + count]
            self._steps.add("FU", stage, list(range(first, first + count)))
            self._iters[stage][first : first + count] = [Iter(_product(fused), False, 0)]

    def _mark(self, stage: int, position: int, annotation: Annotation) -> None:
        self._steps.add("AN", stage, position, int(annotation))
        before = self._iters[stage][position]
        self._iters[stage][position] = Iter(before.extent, before.reduction, annotation)


def _product(iters: list[Iter]) -> int:
    return math.prod(each.extent or 1 for each in iters)
