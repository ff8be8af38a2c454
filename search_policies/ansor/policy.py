"""`HarlPolicy`: the engine behind Ansor's search-policy interface."""

from __future__ import annotations

import functools
import inspect
import math
import os
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path

from tvm import auto_scheduler
from tvm.auto_scheduler import _ffi_api, task_scheduler
from tvm.auto_scheduler.measure import MeasureInput, MeasureResult, ProgramMeasurer
from tvm.auto_scheduler.search_policy import SearchPolicy
from tvm.runtime import Object

from harl.core.errors import HarlError
from harl.core.files import typed_path
from harl.core.json_lines import Json
from harl.search_policies.ansor import preload
from harl.search_policies.ansor.host_task import HostTask, latency_of
from harl.search_policies.ansor.logs import read_log, same_device
from harl.search_policies.ansor.measuring import Harness
from harl.search_policies.ansor.model_file import ModelFile
from harl.search_policies.ansor.sketch import Options
from harl.search_policies.ansor.templates import templates_of
from harl.search_policies.ansor.warm import is_warm
from harl.search_policies.ansor.worker import server
from harl.search_policies.engine.learners import Learners
from harl.store.ansor_log import Record

BATCH = 16
STOCK_BATCHES, WARM_BATCHES = (BATCH, 1 / 2), (8, 1 / 8)
"""A round is measured in batches, to learn sooner: the least, and its share of the trials so far.
The stock builder and runner start fresh workers for each, so theirs are larger."""
HOPELESS_TRIALS = 64
LogFile = str | os.PathLike[str]


class HarlPolicy(auto_scheduler.SketchPolicy):
    """The HARL search, as the `search_policy=` of `SearchTask.tune` or of a `TaskScheduler`.

    It takes `SketchPolicy`'s arguments, and searches the same sketches, and on a CPU HARL's
    generated kernels too. Each kernel's output is checked before it is timed.

    Args:
        program_cost_model: Accepted and unused: HARL trains its own.
        params: Those that shape the sketches hold. Those of the evolutionary search are unused.
        seed: The same seed and the same timings give the same states. 0 and None mean any.
        verbose: Above 0, a line is printed for each batch.
        init_search_callbacks: `PreloadMeasuredStates` resumes from its log, as `load_log_file`
            does. `PreloadCustomSketchRule` adds sketches to choose from.
        load_log_file: A log whose records for this task train the model and aren't tried again.
        model_file: HARL's model starts from it, if it exists, and is saved there after each round.
        plans: Whether a CPU's search has HARL's generated kernels too.
    """

    def __init__(
        self,
        task: auto_scheduler.SearchTask,
        program_cost_model: object = None,
        params: Mapping[str, Json] | None = None,
        seed: int | None = None,
        verbose: int = 1,
        init_search_callbacks: Sequence[Object] | None = None,
        *,
        load_log_file: LogFile | None = None,
        model_file: LogFile | None = None,
        plans: bool = True,
    ) -> None:
        if not isinstance(task, auto_scheduler.SearchTask):
            raise HarlError(
                f"HarlPolicy takes one auto_scheduler.SearchTask, not a {type(task).__name__}. "
                "For a list of tasks, use HarlPolicy.for_tasks(tasks)."
            )
        callbacks, files = [], [] if load_log_file is None else [load_log_file]
        for callback in init_search_callbacks or []:
            if isinstance(callback, auto_scheduler.PreloadMeasuredStates):
                files.append(preload.file_of(callback, task))
            else:
                callbacks.append(callback)
        params = dict(params or {})
        self._options = Options(
            max_innermost=int(params.get("max_innermost_split_factor", Options.max_innermost)),
            max_vector=int(params.get("max_vectorize_size", Options.max_vector)),
            moves_stages=not params.get("disable_change_compute_location"),
            plans=plans,
        )
        super().__init__(
            task, params=params, seed=1, verbose=0, init_search_callbacks=callbacks or None
        )
        self._task, self._verbose = task, verbose
        self._seed = abs(seed) if seed else None
        self._learners = Learners(self._seed)
        self._model_file: ModelFile | None = None
        self._logs: set[Path] = set()
        self._host_task: HostTask | None = None
        self._budget = math.inf
        self._records: list[Record] = []
        self._measured, self._best_s, self._best_state = 0, math.inf, None
        _use_model([self], model_file)
        for file in files:
            _preload([self], file)

    @classmethod
    def for_tasks(
        cls,
        tasks: Sequence[auto_scheduler.SearchTask],
        load_log_file: LogFile | None = None,
        *,
        params: Mapping[str, Json] | None = None,
        seed: int | None = None,
        verbose: int = 1,
        init_search_callbacks: Sequence[Object] | None = None,
        model_file: LogFile | None = None,
        plans: bool = True,
    ) -> list[HarlPolicy]:
        """A `TaskScheduler`'s list of policies, which share one cost model and one agent."""
        policies = [
            cls(task, None, params, seed, verbose, init_search_callbacks, plans=plans)
            for task in tasks
        ]
        for policy in policies:
            policy._learners = policies[0]._learners
        _use_model(policies, model_file)
        _preload(policies, load_log_file)
        return policies

    def set_verbose(self, verbose: int) -> None:
        self._verbose = verbose

    def continue_search_one_round(
        self, num_measure: int, measurer: ProgramMeasurer
    ) -> tuple[list[MeasureInput], list[MeasureResult]]:
        """Measure up to `num_measure` new states. None are left when the lists are empty."""
        started, harness = self._started(), Harness(self._task, measurer)
        inputs: list[MeasureInput] = []
        results: list[MeasureResult] = []
        while len(inputs) < num_measure:
            least, share = WARM_BATCHES if is_warm(harness) else STOCK_BATCHES
            count = min(num_measure - len(inputs), max(least, int(self._measured * share)))
            if not (batch := started.measure(count, self._measured / self._budget, harness)):
                break
            for asked, result in batch:
                inputs.append(asked)
                results.append(result)
                if (latency_s := latency_of(result)) is not None and latency_s < self._best_s:
                    self._best_s, self._best_state = latency_s, asked.state
            self._measured += len(batch)
            self._say(f"{self._measured} trials, {self._standing()}")
        if self._model_file:
            self._model_file.write(self._learners)
        return inputs, results

    def _tune(self, options: auto_scheduler.TuningOptions) -> list[Object]:
        """What the C++ `AutoSchedule` does for a stock policy."""
        # Below 2, the measurer would only announce a batch of one program, for each program.
        verbose = options.verbose if options.verbose > 1 else 0
        measurer = ProgramMeasurer(
            options.builder, options.runner, options.measure_callbacks or [], verbose
        )
        patience = options.early_stopping if options.early_stopping > 0 else math.inf
        done, best_at, best_s = 0, 0, math.inf
        self._budget = self._measured + max(options.num_measure_trials, 1)
        own_verbosity, self._verbose = self._verbose, min(self._verbose, options.verbose)
        try:
            while done < options.num_measure_trials:
                count = min(options.num_measures_per_round, options.num_measure_trials - done)
                _, results = self.continue_search_one_round(count, measurer)
                for result in results:
                    done += 1
                    if (latency_s := latency_of(result)) is not None and latency_s < best_s:
                        best_s, best_at = latency_s, done
                if len(results) < count:
                    self._say("every state has been tried")
                    break
                if best_at and done - best_at >= patience:
                    self._say(f"stopping early: no gain in the last {done - best_at} trials")
                    break
                if not best_at and done >= HOPELESS_TRIALS:
                    cause = (results[-1].error_msg.strip().splitlines() or ["a timeout"])[-1]
                    warnings.warn(
                        f"HarlPolicy stopped: all {done} trials failed, the last with: {cause}",
                        stacklevel=2,
                    )
                    break
        finally:
            self._verbose, self._budget = own_verbosity, math.inf
        dag = self._task.compute_dag
        return list(dag.apply_steps_from_state(self._best_state or dag.init_state))

    def _started(self) -> HostTask:
        if self._host_task is None:
            server()  # It starts while the sketches are found.
            known = templates_of(self), self._options, self._learners, self._records
            self._host_task, self._records = HostTask(self._task, *known), []
        return self._host_task

    def _standing(self) -> str:
        if self._best_state is None:
            return "none of which ran"
        gflops = self._task.compute_dag.flop_ct / self._best_s / 1e9
        return f"best {self._best_s * 1e3:.4g} ms ({gflops:.1f} GFLOPS)"

    def _say(self, text: str) -> None:
        if self._verbose > 0:
            print(f"HarlPolicy: {text}", flush=True)


def _use_model(policies: Sequence[HarlPolicy], name: LogFile | None) -> None:
    """Those that have started, or have a file already, keep their model."""
    policies = [each for each in policies if each._host_task is None and each._model_file is None]
    if name is not None and policies:
        file = ModelFile(name, policies[0]._task)
        learners = Learners(policies[0]._seed, file.saved)
        for policy in policies:
            policy._model_file, policy._learners = file, learners


def _preload(policies: Sequence[HarlPolicy], log_file: LogFile | None) -> None:
    """A policy reads a log once, however often it is named."""
    if log_file is None:
        return
    path = typed_path(log_file).resolve()
    if not (policies := [each for each in policies if path not in each._logs]):
        return
    records, used = read_log(log_file), set()
    for policy in policies:
        policy._logs.add(path)
        for index, record in enumerate(records):
            task = policy._task
            if record.workload_key == task.workload_key and same_device(record.target, task.target):
                policy._records.append(record)
                used.add(index)
    for policy in policies[:1]:
        policy._say(
            f"loaded {len(used)} record(s) from {log_file}, and skipped {len(records) - len(used)} "
            "of other workloads or targets"
        )


def _install() -> None:
    """`SearchTask.tune` calls C++, which would run `SketchPolicy`'s search in the place of ours."""
    stock = _ffi_api.AutoSchedule

    def auto_schedule(policy: SearchPolicy, options: auto_scheduler.TuningOptions) -> object:
        return policy._tune(options) if isinstance(policy, HarlPolicy) else stock(policy, options)

    @functools.wraps(make := task_scheduler.make_search_policies)
    def make_search_policies(*arguments: object, **named: object) -> list[SearchPolicy]:
        """A `TaskScheduler` gives its files only to the policies that it makes itself."""
        given = inspect.signature(make).bind(*arguments, **named).arguments
        policies: list[SearchPolicy] = make(*arguments, **named)
        ours = [each for each in policies if isinstance(each, HarlPolicy)]
        _use_model(ours, given.get("load_model_file") or None)
        _preload(ours, given.get("load_log_file") or None)
        return policies

    _ffi_api.AutoSchedule = auto_schedule
    task_scheduler.make_search_policies = make_search_policies
    preload.note_file_names()


_install()
