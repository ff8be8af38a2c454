"""The builder, the runner and the callbacks of Ansor's `ProgramMeasurer`, called from Python.

Only a C++ policy can call the measurer, and Python can see neither its builder nor the file of its
`RecordToFile`. But both the builder and the runner call global functions, and an `EmptyPolicy`
measures its DAG's initial state. So one call, which is broken off, shows those functions' options.
Once a batch is built and run, a call for each state hands its result to the callbacks.
"""

import contextlib
import functools
import importlib
import operator
import site
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import tvm
from tvm import auto_scheduler
from tvm.auto_scheduler import _ffi_api
from tvm.auto_scheduler.loop_state import StateObject
from tvm.auto_scheduler.measure import (
    BuildFunc,
    BuildResult,
    MeasureInput,
    MeasureResult,
    ProgramMeasurer,
)

from harl import core
from harl.search_policies.ansor.worker import Board

BUILD, RUN = "auto_scheduler.local_builder.build", "auto_scheduler.local_runner.run"
_RPC_RUN = "auto_scheduler.rpc_runner.run"
_LOCK = threading.RLock()


class _BrokenOff(Exception):
    pass


class Harness:
    def __init__(self, task: auto_scheduler.SearchTask, measurer: ProgramMeasurer) -> None:
        self._task, self._measurer = task, measurer
        self.options: dict[str, Sequence[Any]] = {}
        """By the name of each global function, its arguments after the lists."""

        def noted(name: str, *arguments: object) -> object:
            self.options[name] = arguments[1 + (name != BUILD) :]
            if name != BUILD:
                raise _BrokenOff
            return [_no_build()]

        with contextlib.suppress(_BrokenOff, tvm.TVMError):  # Up to 0.13, TVM changes its type.
            self._measure(task.compute_dag.init_state, noted)
        (self._run,) = self.options.keys() - {BUILD}
        remote = self.options.get(_RPC_RUN)
        self.board = (
            remote and Board(str(remote[0]), str(remote[1]), *map(int, (*remote[2:4], remote[5])))
        ) or None
        self.device = int(self.options[self._run][-1])

    def build(self, inputs: Sequence[MeasureInput]) -> list[BuildResult]:
        with _LOCK:
            stock, BuildFunc.build_func = BuildFunc.build_func, _WithHarl.of(BuildFunc.build_func)
            try:
                return list(tvm.get_global_func(BUILD)(inputs, *self.options[BUILD]))
            finally:
                BuildFunc.build_func = stock

    def run(
        self, inputs: Sequence[MeasureInput], builds: Sequence[BuildResult]
    ) -> list[MeasureResult]:
        return list(tvm.get_global_func(self._run)(inputs, builds, *self.options[self._run]))

    def record(self, state: StateObject, result: MeasureResult) -> None:
        """The measurer counts it, and calls each of its callbacks."""
        self._measure(state, lambda name, *_: [_no_build() if name == BUILD else result])

    def _measure(self, state: StateObject, answer: Callable[..., object]) -> None:
        """`answer` stands for each global function. It gets that one's name and arguments."""
        policy = _policy_of(self._task, state)

        def wrapper(name: str, stock: Callable[..., object], *arguments: Any) -> object:
            """Anybody else's call passes through, such as a stock policy's in another thread."""
            is_ours = arguments[0] and arguments[0][0].task.same_as(policy.search_task)
            return answer(name, *arguments) if is_ours else stock(*arguments)

        with _LOCK, contextlib.ExitStack() as stack:
            for name in (BUILD, RUN, _RPC_RUN):
                stack.enter_context(_wrapped(name, wrapper))
            policy.continue_search_one_round(1, self._measurer)


class _Later(functools.partial):  # type: ignore[type-arg]
    """A call that is made where this is unpickled."""

    def __reduce__(self) -> tuple[Any, ...]:
        return self.func, self.args


class _WithHarl(functools.partial):  # type: ignore[type-arg]
    """A build function, which has a stock worker import HARL, so that it expands plans too."""

    @classmethod
    def of(cls, function: Callable[..., object]) -> Callable[..., object]:
        return functools.update_wrapper(cls(function), function)

    def __reduce__(self) -> tuple[Any, ...]:
        folder = str(Path(core.__file__).parents[2])
        calls = _Later(site.addsitedir, folder), _Later(importlib.import_module, "harl")
        return operator.getitem, ((*calls, vars(self)["__wrapped__"]), -1)


def _no_build() -> BuildResult:
    return BuildResult("", [], 0, "", 0)


@contextlib.contextmanager
def _wrapped(name: str, wrapper: Callable[..., object]) -> Iterator[None]:
    stock = tvm.get_global_func(name)
    tvm.register_func(name, functools.partial(wrapper, name, stock), override=True)
    try:
        yield
    finally:
        tvm.register_func(name, stock, override=True)


def _policy_of(task: auto_scheduler.SearchTask, state: StateObject) -> auto_scheduler.EmptyPolicy:
    fields = ("tensors", "ops", "flop_ct", "access_analyzer")
    kept = {name: getattr(task.compute_dag, name) for name in fields}
    dag = tvm.ir.make_node("auto_scheduler.ComputeDAG", init_state=state, **kept)
    twin = _ffi_api.SearchTask(
        *(dag, task.workload_key, task.target, task.target_host, task.hardware_params),
        *(task.layout_rewrite_option, task.task_input_names, task.desc),
    )
    policy = auto_scheduler.EmptyPolicy(twin)
    policy.set_verbose(0)
    return policy
