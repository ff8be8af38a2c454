"""Triton's tensor-core GEMMs on an A100 and an H100, as plans. Nothing is fitted to them.

They are in a clone of AlnisM/autoheuristic-datasets, which has no licence.
"""

import csv
import io
import re
import zipfile
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path

from harl.kernels.gpu.traits import FRAGMENT
from harl.kernels.plan import Knob, Slot
from harl.kernels.structure import Style
from training.gpu_model.tables import Expressed, Timed, card_of, product, timed

SHAPES = 200
"""Of each card, spread evenly over its file."""
_CHOICE = r"type=triton_BLOCK-M=(\d+)_BLOCK-K=(\d+)_BLOCK-N=(\d+)_numstages=(\d+)_numwarps=(\d+)"
_STYLE = Style(1, row=0, slide=2, packs=(("A", False), ("B", False)), tensor=True)
_FEWEST = 24
"""The kernels of a shape. Among few more than 8, the best would be found by chance."""


def shapes(clone: Path, card: str) -> Iterator[Timed]:
    """Those in `float16` whose operands are dense."""
    name = card.lower()
    with zipfile.ZipFile(clone / f"{name}_mm.zip") as archive:
        lines = io.TextIOWrapper(archive.open(f"{name}/{name}_mm.txt")).readlines()[1:]
    by_shape = defaultdict[object, list[Mapping[str, str]]](list)
    for row in csv.DictReader(lines):
        if row["mat1_dtype"] == "torch.float16" and re.fullmatch(_CHOICE, row["choice"]):
            by_shape[tuple(row.values())[:-2]].append(row)
    usable = [rows for rows in by_shape.values() if len({x["choice"] for x in rows}) >= _FEWEST]
    for rows in usable[:: max(len(usable) // SHAPES, 1)]:
        ran = (each for each in rows if float(each["feedback"]) < float("inf"))
        yield timed([(_expressed(x), float(x["feedback"]) / 1e3) for x in ran], card_of(card))


def _expressed(row: Mapping[str, str]) -> Expressed:
    """Triton halves the longer side of a block's tile until each warp has one part."""
    rows, step, columns, stages, warps = map(int, re.findall(r"\d+", row["choice"]))
    parts = [rows // FRAGMENT, columns // FRAGMENT]
    for _ in range(warps.bit_length() - 1):
        longer = int(parts[1] > parts[0])
        parts[longer] = max(parts[longer] // 2, 1)
    own = {(Knob.TILE, 0): rows, (Knob.TILE, 1): columns, (Knob.STEP, 0): step}
    own |= {(Knob.ROWS, 0): parts[0], (Knob.VECTORS, 0): parts[1], (Knob.WARPS, 0): warps}
    own |= {(Knob.STAGES, 0): stages, (Knob.ASYNC, 0): 1, (Knob.BAND, 0): 8}
    knobs = {Slot("C", *key): value for key, value in own.items()}
    knobs |= {Slot(f"C.{name}", Knob.VECTORS): 8 for name in "AB"}
    across = row["mat1_stride_1"] != "1", row["mat2_stride_1"] == "1"
    return product(int(row["m"]), int(row["n"]), int(row["k"]), "float16", across), _STYLE, knobs
