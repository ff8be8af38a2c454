"""A stored schedule as readable text. It runs in a worker, so a report needn't wait for TVM."""

from collections.abc import Sequence
from dataclasses import dataclass

from harl.core.profile import KernelTime
from harl.core.trial import LOCAL_DEVICE, TraceJson
from harl.report.reading import RunView, TaskView
from harl.targets.text import TargetConfig


@dataclass(frozen=True)
class Stored:
    """What a log holds about one task's winner."""

    name: str
    module: str
    trace: TraceJson
    target: TargetConfig
    latency_s: float | None
    trials: list[tuple[TraceJson, float]]
    is_remote: bool

    @classmethod
    def of(cls, task: TaskView) -> "Stored | None":
        if not (task.module and task.calls and (best := task.history.ranking.incumbent)):
            return None
        is_remote = any(each.device != LOCAL_DEVICE for each in task.history.trials.values())
        known = task.history.task.target, task.latency_s, task.history.timed(), is_remote
        return cls(task.name, task.module, best.trace, *known)


def to_explain(view: RunView) -> tuple[list[Stored], list[KernelTime] | None]:
    """The winners, with the slowest first, and a network's profile."""
    tasks = sorted(view.tasks, key=lambda task: -task.calls * (task.latency_s or 0))
    return list(filter(None, map(Stored.of, tasks))), view.network.profile if view.network else None


class Printer:
    def code(self, stored: Stored) -> tuple[str, str]:
        """The scheduled program, and the steps that make it."""
        import tvm

        from harl.store.translations import replay

        schedule = replay(tvm.ir.load_json(stored.module), stored.trace, stored.target)
        return str(schedule.mod.script()), str(schedule.trace)

    def explanation(self, winners: Sequence[Stored], profile: Sequence[KernelTime] | None) -> str:
        """Of each of an operator's winners, or of a network's slowest kernels."""
        import tvm

        from harl.results.explanation import SLOWEST, Kernel, explained, is_variant_of, slowest
        from harl.store.translations import replay

        names, texts = [each.name for each in winners], []
        every = [(number, None) for number in range(len(names))]
        for number, row in every if profile is None else slowest(names, profile):
            each = winners[number]
            mod = tvm.ir.load_json(each.module)
            scheduled = replay(mod, each.trace, each.target).mod
            known = each.target, each.latency_s, each.trials, row, each.is_remote
            texts.append(explained(Kernel(each.name, mod, scheduled, *known)))
        for row in (profile or ())[:SLOWEST]:
            if not any(is_variant_of(row, name) for name in names):
                texts.append(
                    f"{row.name}: {row.share:.0%} of the network, at {row.roofline:.0%} of its "
                    f"roofline, and bound by {row.bound}. It had no trial, so the log holds no "
                    "schedule. The network's explain() shows the one that the cost model chose."
                )
        return "\n\n".join(texts)
