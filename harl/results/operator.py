"""What `harl.tune` returns."""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import tvm
import tvm_ffi
from msgspec import Struct
from tvm import s_tir
from tvm.s_tir import meta_schedule as ms

from harl.build.cuda import our_compiler
from harl.build.executables import executor_of, export_standalone
from harl.build.export import export_library, export_script, llvm_modules
from harl.build.level import Level, ordered, require_sequence
from harl.core.errors import HarlError
from harl.core.files import PathLike, destination
from harl.core.goal import pareto_front
from harl.core.scratch import NoRoomError, scratch_folder
from harl.core.trial import Trial, generated_text
from harl.driver.request import Request
from harl.graph.compile import Compiled, compiled
from harl.measure.device_runner import DeviceRunner
from harl.results.operator_plan import as_network, as_relax
from harl.runtime.executor import CpuNetwork
from harl.runtime.library import Trailer
from harl.runtime.network import Network
from harl.runtime.threads import warn_of_threads
from harl.search_policies.sketches.plans.schedules import why_not_planned
from harl.sizes.ranges import Ranges
from harl.store.database import ranked_records
from harl.store.entries import StockRecord
from harl.store.history import History
from harl.targets.boards import linker_for
from harl.targets.device import DeviceSpec
from harl.targets.hardware import config_of
from harl.targets.text import TargetConfig, target_config
from harl.tir.dispatch import dispatching
from harl.tir.entry_checks import has_late_checks, with_entry_checks
from harl.tir.operator import Operator
from harl.tir.traces import (
    generated,
    ignoring_schedule_errors,
    mark_unscheduled,
    program_key,
    to_json,
)


@dataclass(frozen=True, eq=False)
class Variant:
    """The winner in one cell of an operator's ranges. Fixed sizes are one cell."""

    operator: Operator
    history: History
    schedule: s_tir.Schedule


class _Database(ms.database.MemoryDatabase):
    """`compile_tir` also finds the records by the function as it was given."""

    __slots__ = ("operator",)

    def __init__(self, operator: Operator) -> None:
        super().__init__()
        self.operator = operator

    def query_schedule(
        self, mod: tvm.IRModule, target: tvm.target.Target, workload_name: str
    ) -> s_tir.Schedule | None:
        mod = self.operator.workload if tvm_ffi.structural_equal(mod, self.operator.given) else mod
        return super().query_schedule(mod, target, workload_name)


class _OnCpu(CpuNetwork):
    """A GPU's data would cross to the host and back at each call, so it is refused."""

    def _outputs(self, values: Sequence[Any]) -> Any:
        for value, label in zip(values, self._labels, strict=True):
            if "cpu" not in str(device := getattr(value, "device", "cpu")).lower():
                raise HarlError(f"{label} is on {device}. This kernel takes arrays on the CPU.")
        return super()._outputs(values)


class _Dispatch(Struct):
    """In place of a trace: the variants' own are in the log."""

    ranges: Ranges


@dataclass(frozen=True, eq=False)
class Result:
    """The checked winner of a task, and all its trials in the work folder."""

    latency_s: float | None
    """Seconds for one call of the winner, timed again after the search.

    Over a range, it is the geometric mean of the sizes that were measured. It is None for a first
    choice that was compiled with no GPU at hand, and has not been checked.
    """
    schedule: s_tir.Schedule = field(repr=False)
    """`schedule.mod` builds with plain TVM."""
    target: tvm.target.Target
    threads: int
    work_dir: Path
    trials: list[Trial] = field(repr=False)
    _request: Request = field(repr=False)
    _operator: Operator = field(repr=False)
    _variants: list[tuple[Operator, float, int]] = field(repr=False)
    """Each with its latency and its count of trials."""
    _winners: Sequence[Variant] = field(repr=False)
    _records: list[StockRecord] = field(repr=False)
    _stopped: str = field(repr=False)
    _origin: str = field(repr=False)
    _stock_share: float | None = field(repr=False)
    """Of the winner's speed, what stock TVM's best record has. None if that is the winner."""
    _remote: bool = field(repr=False)

    @classmethod
    def _of(
        cls,
        request: Request,
        operator: Operator,
        winners: Sequence[Variant],
        folder: Path,
        stopped: str,
    ) -> Result:
        history, best = winners[0].history, winners[0].schedule
        trials = [trial for each in winners for trial in each.history.public_trials()]
        task, incumbent, devices = (
            history.task,
            history.ranking.incumbent,
            {t.device for t in trials},
        )
        variants = [
            (w.operator, w.history.ranking.latency_s, len(w.history.trials)) for w in winners
        ]
        latency_s = history.ranking.latency_s
        if operator.ranges:
            func = dispatching([each.schedule.mod["main"] for each in winners], operator.ranges)
            best = generated(tvm.IRModule({"main": func}), _Dispatch(operator.ranges))
            latency_s = statistics.geometric_mean(seconds for _, seconds, _ in variants)
        return cls(
            latency_s=latency_s if latency_s < math.inf else None,
            schedule=best,
            target=tvm.target.Target(task.target),
            threads=task.threads,
            work_dir=folder,
            trials=trials,
            _request=replace(request, inputs=None),
            _operator=operator,
            _variants=variants,
            _winners=winners,
            _records=[] if operator.ranges else ranked_records(history, operator.workload),
            _stopped=stopped,
            _origin=history.origin(incumbent.id) if incumbent else "the cost model's first choice",
            _stock_share=history.stock_share,
            _remote=request.rpc is not None or (bool(devices) and DeviceRunner.name not in devices),
        )

    def __call__(self, *inputs: object, **named: object) -> Any:
        """It takes the buffers that the operator reads, and gives those that it writes.

        Torch tensors give torch tensors, TVM's give TVM's, and others give NumPy arrays. One output
        comes bare, and several as a tuple. An input is copied only if it is not contiguous, or if
        the operator updates it in place.
        """
        return self._network(*inputs, **named)

    def as_torch_op(self, backward: object = None) -> Callable[..., Any]:
        """Register it with `torch.library`, so that it can be compiled and exported in a model.

        Args:
            backward: A function, or another result. It takes the outputs' gradients and then the
                inputs, and gives a gradient for each input of floats. With None, a backward pass
                through the operator raises.
        """
        from harl.results.torch_op import torch_op

        shapes = [each.shape for each in as_network(self._operator, self._config)[0].outputs]
        return torch_op(self._network, self._operator.name, shapes, backward)

    def explain(self) -> str:
        """The winner's loop nest, its share of the roofline, and the rewrites that it lacks."""
        from harl.results.explanation import Kernel, explained

        texts = []
        for each in self._winners:
            latency_s = each.history.ranking.latency_s if self.latency_s else None
            known = (
                each.operator.name,
                each.operator.mod,
                each.schedule.mod,
                self._config,
                latency_s,
            )
            texts.append(explained(Kernel(*known, each.history.timed(), is_remote=self._remote)))
        return "\n\n".join(texts)

    def build(self) -> tvm.runtime.Module:
        """The kernel: call it as `["main"](*tensors)`, or `export_library` it."""
        if self.target.kind.name == "llvm" and not self._remote:
            warn_of_threads("kernel", self.threads)
        return self._built()

    def export(
        self, path: PathLike, *, standalone: bool = False, fallbacks: Sequence[Result] = ()
    ) -> Path:
        """Write a shared library (`.so`), or a Python file (`.py`) that needs only TVM.

        `harl.load` of a library gives what is called as this result is. A `standalone` library
        needs no TVM, and gets a C header beside it. It may also hold `fallbacks`, which are the
        same operator's results for other CPUs.
        """
        require_sequence(fallbacks, Result)
        if fallbacks and not standalone:
            raise HarlError("An operator's fallbacks need standalone=True.")
        if not standalone and destination(path, (".so", ".py")).suffix == ".py":
            mod, schedule = self._operator.mod, self.schedule
            if generated_text(to_json(schedule.trace)) is not None:
                mod = schedule.mod
            elif has_late_checks(mod):  # No trace fits a program that has those.
                mod, schedule = schedule.mod, mark_unscheduled(s_tir.Schedule(mod))
            return export_script(self._checking(mod), schedule, path, self._config)
        if standalone:
            levels = [(x._level(), program_key(x._operator.mod)) for x in (self, *fallbacks)]
            return export_standalone(ordered(levels), path, self._device)
        kernel = self._built()
        return export_library(kernel, path, self._device, self._trailer(kernel))

    @cached_property
    def pareto(self) -> list[Trial]:
        """The trials that no other beats in latency, workspace and traffic. Fastest first."""
        return pareto_front(self.trials)

    @cached_property
    def _why_not_planned(self) -> str | None:
        return why_not_planned(self._operator.mod)

    @property
    def _config(self) -> TargetConfig:
        return config_of(self.target)

    @cached_property
    def database(self) -> ms.Database:
        """This task's records, with the best first. A stock schedule carries a winning plan."""
        database = _Database(self._operator)
        workload = database.commit_workload(self._operator.workload)
        for record in self._records:
            with ignoring_schedule_errors():  # This TVM may not replay a stock record.
                database.commit_tuning_record(ms.database.TuningRecord.from_json(record, workload))
        return database

    @property
    def _device(self) -> DeviceSpec:
        gpu = int(target_config(self._request.target).get("gpu", 0))
        on_gpu = self.target.kind.name == "cuda"
        return DeviceSpec(self.target, linker_for(self.target), gpu if on_gpu else None)

    @cached_property
    def _network(self) -> Network:
        if level := self._level():
            return _OnCpu(partial(executor_of, level), level.signature, borrows=True)
        return self._for_gpu().network()

    def _level(self, kernel: tvm.runtime.Module | None = None) -> Level | None:
        if self.target.kind.name != "llvm":
            return None
        planned = as_network(self._operator, self._config)
        return Level(llvm_modules(kernel or self._built()), *planned)

    def _for_gpu(self) -> Compiled:
        plan, signature = as_network(self._operator, self._config)
        return compiled(as_relax(plan, self.schedule.mod["main"]), plan, signature, self._device)

    def _trailer(self, kernel: tvm.runtime.Module) -> Trailer | None:
        """What `harl.load` runs. None for an operator or a target that only plain TVM can run."""
        try:
            with scratch_folder() as folder:
                if level := self._level(kernel):
                    file = export_standalone([level], folder / "operator.so", self._device)
                else:
                    file = self._for_gpu().export(folder / "operator.so")
                return Trailer(b"", operator=file.read_bytes())
        except NoRoomError:
            raise
        except HarlError:
            return None

    def _built(self) -> tvm.runtime.Module:
        with our_compiler(self.target):
            return tvm.tirx.build(self._checking(self.schedule.mod), target=self.target)

    def _checking(self, kernel: tvm.IRModule) -> tvm.IRModule:
        on_gpu = self.target.kind.name != "llvm"
        return with_entry_checks(kernel, self._operator.mod, on_gpu=on_gpu)
