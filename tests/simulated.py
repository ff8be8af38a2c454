"""A device that builds and runs nothing. Its latencies follow from each program's hash."""

from collections import defaultdict

import tvm

from harl.build.pool import Built
from harl.build.workers import WorkerError
from harl.core.trial import GENERATED_KEY, Failure, decoded
from harl.search_policies.sketches.plans.stored import StoredPlan
from harl.tir.traces import program_key


def key_of(mod):
    """What a log has as its `program`."""
    root = getattr(mod["main"].body, "block", None)
    stored = root and decoded(str(root.annotations.get(GENERATED_KEY, "")), StoredPlan)
    return stored.key if stored else program_key(mod)


class Simulated:
    def __init__(self):
        self.build_errors = []
        """For the next builds of candidates, in order. None lets one pass."""
        self.faults = defaultdict(dict)
        """For a program and a step of the timing worker: a wrong output's text, or an error."""
        self.latencies_s = {}
        self.checked = []
        self.roofline_s = 1e-9
        self._programs = {}

    def build(self, job):
        program = job.plan.key if job.plan else key_of(tvm.ir.load_json(job.module_json))
        self._programs[job.path] = program
        if "harl.unscheduled" in job.module_json:
            self.latencies_s.setdefault(program, 1.0)
        elif '"flat0"' in job.module_json:
            self.latencies_s[program] = self.roofline_s
        elif self.build_errors and (error := self.build_errors.pop(0)):
            return Built(job.path, 0.01, Failure.of(error))
        return Built(job.path, 0.01, workspace_bytes=0)

    def call(self, runner, step, arguments):
        def sample(kernel):
            program = self._programs[kernel.library]
            runner._marker.write_text(kernel.id)
            if isinstance(fault := self.faults[program].get(step), WorkerError):
                raise fault
            return fault or self.latencies_s.get(program, 1e-3 + int(program, 16) % 997 * 1e-6)

        if step in ("check", "pace"):
            self.checked.append(self._programs[arguments[0].library])
        if step == "paired":
            return [[sample(kernel)] * 3 for kernel in arguments]
        if step == "in_turn":
            return [[sum(map(sample, group))] * 3 for group in arguments[0]]
        return None if step in ("ready", "load", "cross_check") else sample(arguments[0])
