"""The stored timings: a file for each CPU, and in it a line for each program.

Like a log, they hold programs and traces, so they outlive today's features.
"""

import lzma
from collections.abc import Iterator
from pathlib import Path

import msgspec
import numpy as np
import tvm

from harl.core.files import replacing
from harl.core.hardware import Hardware
from harl.core.sketch import Floats, Ints, Sketch
from harl.core.trial import TraceJson, generated_text
from harl.search_policies.meta_schedule.spaces import (
    AnySketch,
    added_spaces,
    sketches_of,
    stock_contexts,
)
from harl.search_policies.sketches.cpu.plans.schedules import space_of
from harl.targets.text import TargetConfig

FOLDER = Path(__file__).with_name("timings")


class Timed(msgspec.Struct):
    name: str
    module: str
    target: TargetConfig
    hardware: Hardware
    trials: list[tuple[TraceJson, float]]
    """Each trace with its latency. All were timed in turn with the best."""
    version: int = 2


def read(path: Path) -> Iterator[Timed]:
    with lzma.open(path) as lines:
        yield from (msgspec.json.decode(line, type=Timed) for line in lines)


def append(path: Path, timed: Timed) -> None:
    """Whole or not at all, so that a command can be stopped at any time."""
    stream = lzma.compress(msgspec.json.encode(timed, enc_hook=str) + b"\n")
    with replacing(path) as draft:
        draft.write_bytes((path.read_bytes() if path.exists() else b"") + stream)


def recovered(timed: Timed) -> Iterator[tuple[Sketch, Ints, Floats]]:
    """Each sketch that has made trials, with their decisions and latencies."""
    mod, traces = tvm.ir.load_json(timed.module), [trace for trace, _ in timed.trials]
    sketches: list[AnySketch] = [*space_of(mod, timed.hardware).missing([], traces)]
    if not all(map(generated_text, traces)):
        target = tvm.target.Target(timed.target)
        spaces = added_spaces(mod, target, timed.hardware)
        sketches += sketches_of(stock_contexts(mod, target)[0], spaces, timed.hardware)
    for sketch in sketches:
        found = [(sketch.recover(trace), latency_s) for trace, latency_s in timed.trials]
        if pairs := [each for each in found if each[0] is not None]:
            rows, latencies_s = zip(*pairs, strict=True)
            yield sketch.description, np.array(rows), np.array(latencies_s)
