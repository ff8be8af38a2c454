"""Public tables of timed GPU kernels, as plans of the same programs.

They are in a clone of AutoTuningAssociation/benchmark_hub, at commit 8eeb99e. A table's kernels
also have knobs that no plan has, so several of them may be one plan. It gets their best time.
"""

import functools
import gzip
import itertools
import json
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from benchmarks.learning.tables.host import TABLES
from harl.core.gpu import MOST_THREADS, VECTOR_BYTES, WARP, Gpu, typical
from harl.core.sketch import Floats
from harl.cost_models.gpu.plans import KernelCounts
from harl.kernels.expr import Buffer, apply, axis, cast, const, index, load
from harl.kernels.gpu.plan import BlockPlan, traits_of
from harl.kernels.halves import wide
from harl.kernels.plan import Knob, Slot
from harl.kernels.program import Program, folded, stage_of
from harl.kernels.structure import Structure, Style

CARDS = {
    "RTX 2080 Ti": ("sm_75", 68),
    "RTX Titan": ("sm_75", 72),
    "RTX 3060 laptop": ("sm_86", 30),
    "RTX 3090": ("sm_86", 82),
    "A100": ("sm_80", 108),
    "H100": ("sm_90", 132),
    "A4000": ("sm_86", 48),
    "A6000": ("sm_86", 84),
}
"""With their architectures and their multiprocessors."""
SIDE, WINDOW = 4096, 15
Setting = Mapping[str, int]
Expressed = tuple[Program, Style, dict[Slot, int]]
"""A program of one stage, and a plan of it."""


@dataclass(frozen=True)
class Timed:
    """The plans of one program on one card."""

    kernels: list[KernelCounts]
    """One for each structure."""
    latencies_s: Floats


def card_of(name: str) -> Gpu:
    arch, count = CARDS[name]
    return replace(typical(Gpu(MOST_THREADS, 48 << 10, WARP), arch), multiprocessors=count)


def tables(clone: Path) -> Iterator[tuple[str, Timed]]:
    """Those of NVIDIA's cards, by their names."""
    for name, path in TABLES.items():
        kind, _, card = name.partition(", ")
        if card in CARDS:
            express: Callable[[Setting], Expressed] = _gemm if kind == "GEMM" else _convolution
            rows = json.loads(gzip.decompress((clone / path).read_bytes()))["cache"].values()
            ran = [(express(x), x["time"] / 1e3) for x in rows if not isinstance(x["time"], str)]
            yield name, timed(ran, card_of(card))


def timed(plans: list[tuple[Expressed, float]], gpu: Gpu) -> Timed:
    best = defaultdict[tuple[Program, Style], dict[tuple[tuple[Slot, int], ...], float]](dict)
    for (program, style, knobs), seconds in plans:
        own, key = best[program, style], tuple(knobs.items())
        own[key] = min(own.get(key, seconds), seconds)
    kernels = []
    for (program, style), own in best.items():
        structure, rows = Structure(program, [style], VECTOR_BYTES), list(map(dict, own))
        decisions = {slot: np.array([row[slot] for row in rows]) for slot in rows[0]}
        plan = BlockPlan(traits_of(structure, structure.groups[0]), decisions, len(rows))
        kernels.append(KernelCounts(plan, gpu))
    return Timed(kernels, np.array([each for own in best.values() for each in own.values()]))


@functools.cache
def product(rows: int, columns: int, depth: int, dtype: str, across: tuple[bool, bool]) -> Program:
    """`C = A B`. A line of an operand that lies `across` the sum is one step of it."""
    i, j, k = axis("i", rows), axis("j", columns), axis("k", depth)
    a, b = (
        load(Buffer(name, dtype, tuple(each.extent for each in axes)), axes)
        for name, axes in (
            ("A", (k, i) if across[0] else (i, k)),
            ("B", (k, j) if across[1] else (j, k)),
        )
    )
    total = folded("add", [k], wide(a) * wide(b), const(0, "float32"))
    stage = stage_of("C", [i, j], cast(total, dtype))
    return Program((a.value, b.value, *stage.outputs), (stage,))


def _gemm(given: Setting) -> Expressed:
    """CLBlast's. Its `M` runs along the output's lines, and both operands lie across the sum."""
    packs = tuple((name, False) for name, side in ("AB", "BA") if given[f"S{side}"])
    own = {
        (Knob.TILE, 0): given["NWG"],
        (Knob.TILE, 1): given["MWG"],
        (Knob.ROWS, 0): given["NWG"] // given["NDIMC"],
        (Knob.VECTORS, 0): given["MWG"] // given["MDIMC"],
        (Knob.STEP, 0): given["KWG"],
        (Knob.UNROLL, 0): given["KWG"] if packs else given["KWI"],
    }
    knobs = {Slot("C", *key): value for key, value in own.items()}
    knobs |= {Slot(f"C.{x}", Knob.VECTORS): 4 for x, _ in packs}
    program = product(SIDE, SIDE, SIDE, "float32", (True, True))
    return program, Style(1, row=0, slide=2, packs=packs), knobs


@functools.cache
def _filter(apart: int) -> Program:
    """A register tile's rows lie so far `apart` in the image. The weights are in constant memory,
    where they cost as little as constants."""
    axes = row, line, x = axis("row", SIDE // apart), axis("line", apart), axis("x", SIDE)
    image, total = Buffer("image", "float32", (index(SIDE + WINDOW - 1),) * 2), const(0, "float32")
    for i, j in itertools.product(range(WINDOW), repeat=2):
        pixel = load(image, [row * apart + line + i, x + j])
        total = apply("fma", pixel, 1 + i * WINDOW + j, total)
    stage = stage_of("out", axes, total)
    return Program((image, *stage.outputs), (stage,))


def _convolution(given: Setting) -> Expressed:
    """A thread's outputs lie a block's width apart, as those of several passes do.

    Where tiles overhang the image, each load from it stands under a test of its own. Without shared
    memory, a thread's rows then share no load, so they too are several passes.
    """
    down, across, rows = given["block_size_y"], given["block_size_x"], given["tile_size_y"]
    own = {
        (Knob.TILE, 0): rows,
        (Knob.TILE, 1): down,
        (Knob.TILE, 2): across * given["tile_size_x"],
    }
    overhangs = SIDE % (rows * down) or SIDE % own[Knob.TILE, 2]
    together = 1 if overhangs and not given["use_shmem"] else rows
    own |= {(Knob.ROWS, 0): together, (Knob.WARPS, 0): -(-down * across // WARP)}
    style = Style(2, row=0, packs=(("image", False),) * given["use_shmem"])
    return _filter(down), style, {Slot("out", *key): value for key, value in own.items()}
