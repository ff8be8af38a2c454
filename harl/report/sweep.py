"""Speed against size, beside the library's: a network's as its run ends, an operator's later."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING

from harl.core.dtypes import Array
from harl.core.errors import HarlError
from harl.core.trial import TraceJson
from harl.report.compare import compared, turn_s
from harl.report.settings import REPORT
from harl.sizes.ranges import Ranges, Sizes, along, holds, resized
from harl.sizes.shapes import ranges_of, shape_at
from harl.store.entries import SweepEntry
from harl.targets.text import TargetConfig
from harl.workloads import names

if TYPE_CHECKING:
    from harl.graph.importers.model import Model


def network_sweep(model: Model, network: Callable[[Sequence[Array]], object]) -> SweepEntry | None:
    """From the smallest size up, while there is time. None for fixed sizes."""
    ranges = ranges_of([each.shape for each in model.inputs])
    if not ranges or model.library is None:
        return None
    sizes, (name, library) = model.admitted(along(ranges, REPORT.sweep_sizes)), model.library
    sides: list[list[float]] = []
    for prepared in (lambda inputs: partial(network, inputs), library):
        time.sleep(REPORT.pause_s)
        sides.append([])
        ends_at = time.monotonic() + REPORT.sweep_s / 2
        with contextlib.suppress(HarlError):
            for each in sizes:
                pairs = zip(model.example, model.inputs, strict=True)
                inputs = [resized(array, shape_at(wanted.shape, each)) for array, wanted in pairs]
                if time.monotonic() < ends_at:
                    sides[-1].append(turn_s(prepared(inputs)))
    ours, theirs = sides
    return SweepEntry(
        name=model.name, sizes=sizes[: len(ours)], latencies_s=ours, library=name, library_s=theirs
    )


class OperatorSweep:
    """It runs in a worker."""

    def timed(
        self, name: str, variants: Sequence[tuple[str, TraceJson]], target: TargetConfig
    ) -> SweepEntry | None:
        """Each variant is a stored module and its trace. None unless they are for this CPU."""
        import tvm

        from harl.runtime.threads import claim_threads
        from harl.store.translations import replay
        from harl.tir.operator import flops_at
        from harl.tir.variables import Variables

        if target.get("mcpu") != tvm.target.codegen.llvm_get_system_cpu():
            return None
        claim_threads(threads := target.get("num-cores", 1))
        mods = [tvm.ir.load_json(module) for module, _ in variants]
        cells = [Variables.of(mod["main"]).cell for mod in mods]
        ranges = {
            label: (min(cell[label][0] for cell in cells), max(cell[label][1] for cell in cells))
            for label in cells[0]
        }
        points, named, flops = along(ranges, REPORT.sweep_sizes), _named(name, ranges), []
        found = []
        for mod, cell, (_, trace) in zip(mods, cells, variants, strict=True):
            own: list[Sizes] = [sizes for sizes in points if holds(cell, sizes)]
            if not own:
                continue
            kernel = tvm.tirx.build(replay(mod, trace, target).mod, target=target).main
            found += [compared(named, mod, kernel, sizes, threads, 1) for sizes in own]
            flops += [flops_at(mod["main"], sizes) for sizes in own]
        order = sorted(range(len(found)), key=lambda n: math.prod(found[n].sizes.values()))
        return SweepEntry(
            name=name,
            sizes=[found[n].sizes for n in order],
            latencies_s=[found[n].latency_s for n in order],
            library="the fastest library" if named else None,
            library_s=[found[n].library_s for n in order if named],
            flops=[flops[n] for n in order],
        )


def _named(name: str, ranges: Ranges) -> names.Named | None:
    with contextlib.suppress(HarlError):
        named = names.parse(name)
        return named if named.ranges == ranges and "float" in named.options["dtype"] else None
    return None
