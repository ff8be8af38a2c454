"""All our sketches of a program. Where a rule doesn't apply, or TVM refuses it, it gives none."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial

import tvm
from tvm import s_tir

from harl.core.hardware import Hardware
from harl.search_policies.sketches.contraction import contraction_of, fuses_safely, is_plain
from harl.search_policies.sketches.cpu import channelwise
from harl.search_policies.sketches.cpu.lanewise import lanewise, widths_for
from harl.search_policies.sketches.cpu.register_tiled import register_tiled
from harl.search_policies.sketches.cpu.tiles import plans_for
from harl.tir.blocks import blocks_of
from harl.tir.traces import ignoring_schedule_errors

Rule = Callable[[], "s_tir.Schedule | None"]


def our_spaces(mod: tvm.IRModule, hardware: Hardware) -> list[s_tir.Schedule]:
    spaces = []
    for rule in rules_for(mod, hardware):
        with ignoring_schedule_errors():
            spaces.append(rule())
    return [space for space in spaces if space is not None]


def rules_for(mod: tvm.IRModule, hardware: Hardware) -> Iterator[Rule]:
    blocks = blocks_of(mod)
    if not all(is_plain(block) and fuses_safely(block) for block in blocks):
        return
    reductions = [block for block in blocks if any(block.reductions)]
    contraction = contraction_of(reductions[0]) if len(reductions) == 1 else None
    if contraction is not None:
        before = itertools.takewhile(lambda block: block is not reductions[0], blocks)
        bordered = any(block.operations()["branch"] for block in before)
        for plan in plans_for(contraction, hardware, bordered=bordered):
            yield partial(register_tiled, mod, reductions[0], contraction, plan, hardware)
    for width in (widths := widths_for(mod, hardware)):
        yield partial(lanewise, mod, width, hardware)
    if contraction is None and not widths and channelwise.applies(blocks):
        yield partial(channelwise.channelwise, mod, hardware)
