"""The stored timings: a file for each CPU, and in it a line for each program.

Like a log, they hold programs and traces, so they outlive today's features.
"""

import enum
import lzma
from collections.abc import Iterator
from pathlib import Path

import msgspec
import numpy as np
import tvm

from harl.core.files import replacing
from harl.core.hardware import Hardware
from harl.core.sketch import Ints, Sketch
from harl.core.trial import TraceJson, generated_text
from harl.search_policies.meta_schedule.spaces import (
    AnySketch,
    added_spaces,
    sketches_of,
    stock_contexts,
)
from harl.search_policies.sketches.plans.schedules import space_of
from harl.targets.text import TargetConfig

FOLDER = Path(__file__).with_name("timings")


class Drawn(enum.Enum):
    """How a schedule was chosen."""

    START = "start"
    """The best of its structure, by the costs of the day or by costs that were drawn near them."""
    RANDOM = "random"
    SEARCH = "search"
    """The search has proposed it."""
    NEAR = "near"
    """It differs in a few knobs from one of the fastest that were timed."""


class Trial(msgspec.Struct, array_like=True):
    trace: TraceJson
    drawn: Drawn
    latency_s: float
    """From its ratios to a reference, with which all of a program's kernels were timed in turn."""
    error: float
    """The standard error of that latency's logarithm, from the scatter of those ratios."""
    earlier_s: float | None
    """An independent timing, some seconds before."""


class Timed(msgspec.Struct):
    number: int
    name: str
    module: str
    target: TargetConfig
    hardware: Hardware
    trials: list[Trial]
    version: int = 3


def read(path: Path) -> Iterator[Timed]:
    with lzma.open(path) as lines:
        yield from (msgspec.json.decode(line, type=Timed) for line in lines)


def append(path: Path, timed: Timed) -> None:
    """Whole or not at all, so that a command can be stopped at any time."""
    stream = lzma.compress(msgspec.json.encode(timed, enc_hook=str) + b"\n")
    with replacing(path) as draft:
        draft.write_bytes((path.read_bytes() if path.exists() else b"") + stream)


def compact(path: Path) -> None:
    """The programs have much in common, so one stream is far smaller than one for each."""
    with replacing(path) as draft:
        draft.write_bytes(lzma.compress(lzma.decompress(path.read_bytes())))


def recovered(timed: Timed) -> Iterator[tuple[Sketch, Ints, list[Trial]]]:
    """Each sketch that has made trials, with those and their decisions."""
    mod, traces = tvm.ir.load_json(timed.module), [each.trace for each in timed.trials]
    sketches: list[AnySketch] = [*space_of(mod, timed.hardware).missing([], traces)]
    if not all(map(generated_text, traces)):
        target = tvm.target.Target(timed.target)
        spaces = added_spaces(mod, target, timed.hardware)
        sketches += sketches_of(stock_contexts(mod, target)[0], spaces, timed.hardware)
    for sketch in sketches:
        found = [(sketch.recover(each.trace), each) for each in timed.trials]
        if pairs := [each for each in found if each[0] is not None]:
            rows, trials = zip(*pairs, strict=True)
            yield sketch.description, np.array(rows), list(trials)
