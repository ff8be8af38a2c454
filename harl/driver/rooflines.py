"""A bound on each subgraph's latency: the time of its arithmetic alone, or of its traffic alone."""

import math

from harl.driver.run import Run
from harl.driver.settings import DRIVER
from harl.driver.task import Task
from harl.measure.roofline import roofline_kernels


class Rooflines:
    def __init__(self, run: Run) -> None:
        self._run, self._bounds_s = run, dict[Task, float]()

    def measure(self, task: Task, deadline: float) -> None:
        """Time the bounds beside the task's incumbent. That is done once, and only on a CPU."""
        device, best_s = self._run.device, task.history.best_s
        if task in self._bounds_s or not DRIVER.roofline_from_s < best_s < math.inf:
            return
        mods = roofline_kernels(task.operator.mod, device.hardware) if device.gpu is None else []
        with self._run.budget.phase("timing"):
            found_s = task.measurer.unchecked(mods, deadline)
        # A bound that is too slow does more than the task, which may skip most of an argument.
        self._bounds_s[task] = max((s for s in found_s if s < best_s / DRIVER.roofline), default=0)

    def bound_s(self, task: Task) -> float:
        """Zero until it has been measured."""
        return self._bounds_s.get(task, 0)

    def is_reached(self, task: Task) -> bool:
        return self.bound_s(task) >= DRIVER.roofline * task.history.best_s
