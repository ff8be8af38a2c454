"""`HarlBuilder` and `HarlRunner` for Ansor, whose own start fresh workers for each call.

Ansor has no Python base class for either. So each is a stock object with an option that stock
never has, and the global function that it calls is wrapped to look for that.
"""

import functools
import pickle
import queue
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import cloudpickle
import tvm
from tvm import auto_scheduler
from tvm.auto_scheduler import _ffi_api, measure
from tvm.auto_scheduler.measure import BuildResult, MeasureErrorNo, MeasureInput, MeasureResult

from harl.build.workers import Worker, WorkerError, WorkerTimeoutError
from harl.core.hardware import usable_cores
from harl.core.limits import require_count
from harl.measure.contest import Contests, Entrant
from harl.search_policies.ansor.check import plain_arguments
from harl.search_policies.ansor.measuring import BUILD, RUN, Harness
from harl.search_policies.ansor.worker import AnsorWorker, discard, kernel_of, kind_of, server

_MARKS = {BUILD: (2, "harl"), RUN: (0, -1)}
"""The place of that option, and its value: the name of the build function, and the timeout."""


class HarlBuilder(measure.ProgramBuilder):
    """A `builder=` whose workers start once. It serves any policy, and any runner.

    It takes `LocalBuilder`'s arguments. `n_parallel` defaults to the usable cores.
    """

    def __init__(
        self, timeout: int = 15, n_parallel: int | None = None, build_func: object = "default"
    ) -> None:
        require_count("n_parallel", n_parallel, least=1)
        auto_scheduler.LocalBuilder(build_func=build_func)  # TVM keeps that in a global.
        options = timeout, n_parallel or usable_cores(), _MARKS[BUILD][1]
        self.__init_handle_by_constructor__(_ffi_api.LocalBuilder, *options)
        server()


class HarlRunner(measure.ProgramRunner):
    """A `runner=` for this machine, which spends its time on the kernels that might win.

    A slow kernel is dropped after one run, a contender is timed in turn with the best so far, and
    after a batch that brings a new best its fastest are timed again. A crash or a hang fails one
    trial, with its reason. It sets `TVM_NUM_THREADS` to the usable cores, unless that is set.
    """

    def __init__(self) -> None:
        options = _MARKS[RUN][1], 1, 1, 0, 0.0, False, 0
        self.__init_handle_by_constructor__(_ffi_api.LocalRunner, *options)
        _contests()


def is_warm(harness: Harness) -> bool:
    """Whether neither its builder nor its runner starts a process for a batch."""
    return all(
        name in harness.options and _is_marked(name, harness.options[name]) for name in _MARKS
    )


def _is_marked(name: str, options: Sequence[object]) -> bool:
    place, value = _MARKS[name]
    return options[place] == value


class _Builder:
    def build(self, job: bytes) -> tuple[Any, ...]:
        return tuple(measure.local_build_worker(pickle.loads(job)))


_IDLE = queue.LifoQueue[Worker[_Builder]]()


def _build(
    inputs: Sequence[MeasureInput], timeout_s: int, count: int, *_: object
) -> list[BuildResult]:
    def built(job: bytes) -> BuildResult:
        try:
            worker = _IDLE.get_nowait()
        except queue.Empty:
            worker = Worker(server(), _Builder)
        try:
            return BuildResult(*worker.call(timeout_s, _Builder.build, job))
        except WorkerTimeoutError:
            return BuildResult(None, [], MeasureErrorNo.BUILD_TIMEOUT, None, timeout_s)
        except WorkerError as error:
            return BuildResult(None, [], MeasureErrorNo.COMPILE_HOST, str(error), 0)
        finally:
            worker.renew_if_grown()
            _IDLE.put(worker)

    jobs = [
        cloudpickle.dumps((each.serialize(), measure.BuildFunc.build_func, 0)) for each in inputs
    ]
    with ThreadPoolExecutor(count) as threads:
        return list(threads.map(built, jobs))


@functools.cache
def _contests() -> Contests:
    return Contests(server(), AnsorWorker)


def _run(
    inputs: Sequence[MeasureInput], builds: Sequence[BuildResult], *_: object
) -> list[MeasureResult]:
    began, entrants, results = time.monotonic(), [], []
    for task, built in zip((each.task for each in inputs), builds, strict=True):
        kernel = str(built.error_msg) if built.error_no else kernel_of(task, built)
        known = (
            (str(task.workload_key), str(task.target)),
            kind_of(task.target),
            plain_arguments(task),
        )
        entrants.append(Entrant(*known, kernel))
        discard(built)
    for built, found in zip(builds, _contests().measure(entrants), strict=True):
        cost_s = built.time_cost + (time.monotonic() - began) / len(builds)
        failure = built.error_no or MeasureErrorNo.RUNTIME_DEVICE
        outcome = (
            ([measure.MAX_FLOAT], failure, found) if isinstance(found, str) else ([found], 0, "")
        )
        results.append(MeasureResult(*outcome, cost_s, time.time()))
    return results


def _install(name: str, ours: Callable[..., object]) -> None:
    stock, lists = tvm.get_global_func(name), 1 + (name != BUILD)

    def either(*arguments: object) -> object:
        return (ours if _is_marked(name, arguments[lists:]) else stock)(*arguments)

    tvm.register_func(name, either, override=True)


_install(BUILD, _build)
_install(RUN, _run)
