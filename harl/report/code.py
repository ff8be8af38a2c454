"""A stored schedule as readable code. It runs in a worker, so a report needn't wait for TVM."""

from harl.core.trial import TraceJson
from harl.targets.text import TargetConfig


class Printer:
    def code(self, module: str, trace: TraceJson, target: TargetConfig) -> tuple[str, str]:
        """The scheduled program, and the steps that make it."""
        import tvm

        from harl.store.translations import replay

        schedule = replay(tvm.ir.load_json(module), trace, target)
        return str(schedule.mod.script()), str(schedule.trace)
