"""A stored schedule as readable code. It runs in a worker, so a report needn't wait for TVM."""

from harl.core.trial import TraceJson


class Printer:
    def code(self, module: str, trace: TraceJson) -> tuple[str, str]:
        """The scheduled program, and the steps that make it."""
        import tvm

        from harl.search_policies.sketches.generated import replay

        schedule = replay(tvm.ir.load_json(module), trace)
        return str(schedule.mod.script()), str(schedule.trace)
