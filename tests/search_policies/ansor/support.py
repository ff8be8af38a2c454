from pathlib import Path
from unittest import mock

import numpy as np
import tvm
from tvm import auto_scheduler, te

import harl
from harl.workloads.names import parse

CPU = f"llvm -mcpu={tvm.target.codegen.llvm_get_system_cpu()}"
GPU = "cuda -arch=sm_80"
GPU_PARAMS = auto_scheduler.HardwareParams(-1, 16, 64, 49152, 2**31 - 1, 1024, 8, 32)


def task_of(workload, target=CPU):
    """From a name, or from tensors."""
    params = GPU_PARAMS if target == GPU else None
    if isinstance(workload, str):
        return harl.ansor_tasks(workload, target, hardware_params=params)[0][0]
    key = auto_scheduler.ComputeDAG(workload).workload_key()
    auto_scheduler.workload_registry.register_workload_tensors(key, workload)
    return auto_scheduler.SearchTask(workload_key=key, target=target, hardware_params=params)


def conv_relu():
    data, weight, conv = parse("conv2d:12x12x8x24").tensors()
    return [data, weight, te.compute(conv.shape, lambda *i: te.max(conv(*i), 0.0), "relu")]


def sketches_of(task, **options):
    with mock.patch("harl.search_policies.ansor.host_task._check_of", return_value=None):
        return harl.HarlPolicy(task, verbose=0, **options)._started().states


def options(trials, log="log.json", callbacks=(), builder=None, **more):
    runner = auto_scheduler.LocalRunner(timeout=60, number=1, min_repeat_ms=0)
    return auto_scheduler.TuningOptions(
        trials,
        measure_callbacks=[auto_scheduler.RecordToFile(log), *callbacks],
        builder=builder or auto_scheduler.LocalBuilder(timeout=60),
        **{"runner": runner, **more},
    )


def records(log="log.json"):
    return list(auto_scheduler.load_records(log))


def assert_right(task, schedule, tensors):
    """Every argument ends as the unscheduled program leaves it."""
    rng, original = np.random.default_rng(0), list(task.compute_dag.tensors)
    start = [
        np.array(rng.standard_normal([int(e) for e in t.shape])).astype(t.dtype) for t in original
    ]
    outputs = [t.op for t in original if isinstance(t.op, te.ComputeOp)]
    ends = []
    for each in ((schedule, tensors), (te.create_schedule(outputs), original)):
        arrays = [tvm.nd.array(array) for array in start]
        tvm.build(*each, CPU)(*arrays)
        ends.append([array.numpy() for array in arrays])
    for actual, expected in zip(*ends, strict=True):
        np.testing.assert_allclose(
            actual, expected, rtol=1e-3, atol=1e-4 * (1 + abs(expected).max())
        )


def assert_state_right(task, state):
    assert_right(task, *task.compute_dag.apply_steps_from_state(state))


def plan_lines(log="log.json"):
    return [line for line in Path(log).read_text().splitlines() if "harl.plan" in line]


def written(lines, log="other.json"):
    Path(log).write_text("".join(f"{line}\n" for line in lines))
    return log


def is_generated(schedule):
    return any(isinstance(stage.op, te.ExternOp) for stage in schedule.stages)
