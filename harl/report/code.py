"""A stored schedule as readable code. It runs in a worker, so a report needn't wait for TVM."""

from __future__ import annotations

import tvm

from harl.tir.traces import TraceJson, replay


class Printer:
    def code(self, module: str, trace: TraceJson) -> tuple[str, str]:
        """The scheduled program, and the steps that make it."""
        schedule = replay(tvm.ir.load_json(module), trace)
        return str(schedule.mod.script()), str(schedule.trace)
