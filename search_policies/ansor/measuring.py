"""Having Ansor's `ProgramMeasurer` measure states that were chosen in Python.

Only a C++ policy can call the measurer, and Python can see neither its builder nor the file of its
`RecordToFile`. An `EmptyPolicy` measures its DAG's initial state, so each state gets a DAG of its
own. One call each would start the builder's and the runner's workers once a state. So, while ours
are measured, the first call builds and runs them all, and the others are handed their results.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence

import tvm
from tvm import auto_scheduler
from tvm.auto_scheduler import _ffi_api
from tvm.auto_scheduler.loop_state import StateObject
from tvm.auto_scheduler.measure import BuildResult, MeasureInput, MeasureResult, ProgramMeasurer
from tvm.runtime import Object

_BUILD = "auto_scheduler.local_builder.build"
_RUNS = ("auto_scheduler.local_runner.run", "auto_scheduler.rpc_runner.run")
_LOCK = threading.RLock()


def measure(
    task: auto_scheduler.SearchTask, states: Sequence[StateObject], measurer: ProgramMeasurer
) -> tuple[list[MeasureInput], list[MeasureResult]]:
    """The `MeasureInput`s and `MeasureResult`s. Callbacks are called once for each state."""
    inputs = [auto_scheduler.MeasureInput(task, state) for state in states]
    carriers = [_carrier(task, state) for state in states]
    builds: list[BuildResult] = []
    results: list[MeasureResult] = []

    def position(asked: Sequence[MeasureInput]) -> int | None:
        """None for anybody else's call, such as that of a stock policy in another thread."""
        ours = (
            i
            for i, each in enumerate(carriers)
            if asked and asked[0].task.same_as(each.search_task)
        )
        return next(ours, None)

    def build(
        stock: Callable[..., Sequence[Object]], asked: Sequence[MeasureInput], *options: object
    ) -> object:
        if (index := position(asked)) is None:
            return stock(asked, *options)
        if not builds:
            builds.extend(stock(inputs, *options))
        return [builds[index]]

    def run(
        stock: Callable[..., Sequence[Object]],
        asked: Sequence[MeasureInput],
        built: Sequence[BuildResult],
        *options: object,
    ) -> object:
        if (index := position(asked)) is None:
            return stock(asked, built, *options)
        if not results:
            results.extend(stock(inputs, builds, *options))
        return [results[index]]

    with _LOCK, contextlib.ExitStack() as stack:
        stack.enter_context(_wrapped(_BUILD, build))
        for name in _RUNS:
            stack.enter_context(_wrapped(name, run))
        for carrier in carriers:
            carrier.continue_search_one_round(1, measurer)
    return inputs, results


@contextlib.contextmanager
def _wrapped(name: str, wrapper: Callable[..., object]) -> Iterator[None]:
    stock = tvm.get_global_func(name)
    tvm.register_func(name, lambda *arguments: wrapper(stock, *arguments), override=True)
    try:
        yield
    finally:
        tvm.register_func(name, stock, override=True)


def _carrier(task: auto_scheduler.SearchTask, state: StateObject) -> auto_scheduler.EmptyPolicy:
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
