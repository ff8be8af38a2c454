"""Rewrites, each of which turns a program into another with the same results.

Only those in `reductions` change how a result is rounded, and they say by how much.
"""

from collections.abc import Collection
from typing import Literal, TypeAlias

from harl.kernels.program import Program
from harl.kernels.rewrites import axes, dilation, indices, inlining, reductions

Rewrite: TypeAlias = Literal["keep", "recompute", "factor", "split"]
"""The optional ones. Logs hold these names, so their meanings are fixed.

- `keep` inlines only what costs no extra work, and no reduction into another.
- `recompute` also inlines cheap stages that are read several times.
- `factor` multiplies the operands of a long product two at a time, and takes a window by rows.
- `split` gives each core a part of a reduction that has few results.
"""
_EXTRA_WORK = {"keep": 0.0, "usual": 2.0, "recompute": 24.0}
"""The operations that inlining a stage may add, for each of its elements."""


def rewritten(program: Program, rewrites: Collection[Rewrite], cores: int) -> Program:
    policy = "keep" if "keep" in rewrites else "recompute" if "recompute" in rewrites else "usual"
    program = reductions.separated(indices.affine(axes.squeezed(program)))
    program = dilation.undilated(inlining.inlined(program, 0.0, nest=False))
    if "factor" in rewrites:
        program = reductions.factored(reductions.separable(reductions.separable(program)))
    program = inlining.inlined(program, _EXTRA_WORK[policy], nest=policy != "keep")
    program = reductions.narrowed(axes.merged(axes.split(program)))
    return reductions.split(program, cores) if "split" in rewrites else program
