import itertools
import json
import os
from pathlib import Path

import numpy as np
import tvm

import harl

ROOT = Path(__file__).parent.parent
FIXTURES = ROOT / "tests" / "fixtures"
GEMM = "gemm:16x16x16"
ENVIRONMENT = {**os.environ, "PYTHONPATH": str(ROOT)}
"""For a subprocess that is to import this checkout."""
WITHOUT_TORCH = {**ENVIRONMENT, "PYTHONPATH": f"{ROOT}{os.pathsep}{ROOT / 'tests' / 'no_torch'}"}


def tune(workload=GEMM, target=None, **options):
    defaults = {"max_trials": 2, "work_dir": "work", "seed": 0, "verbose": False}
    return harl.tune(workload, target, **defaults | options)


def this_machine():
    from harl.targets.cpu import local_target  # The old TVM's tests import this module too.

    return local_target({"kind": "llvm"}, int(os.environ["TVM_NUM_THREADS"]))


def random_inputs(func, count=None):
    """Signed, and not the small integers that the tuner checks with."""
    rng = np.random.default_rng(7)
    arrays = []
    for buffer in list(func.params)[: count or -1]:
        shape, dtype = tuple(map(int, buffer.shape)), str(buffer.dtype)
        values = rng.integers(-9, 10, shape) if "int" in dtype else rng.standard_normal(shape)
        arrays.append(values.astype(dtype))
    return arrays


def call(module, func, inputs):
    """A built function's last argument, after a call."""
    last = func.params[-1]
    output = np.full(tuple(map(int, last.shape)), 77).astype(str(last.dtype))
    tensors = [tvm.runtime.tensor(array) for array in [*inputs, output]]
    module["main"](*tensors)
    return tensors[-1].numpy()


def assert_same_output(mod, unscheduled):
    func = unscheduled["main"]
    inputs = random_inputs(func)
    actual, expected = (
        call(tvm.tirx.build(each, target=this_machine()), func, inputs)
        for each in (mod, unscheduled)
    )
    np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=1e-4 * (1 + abs(expected).max()))


def log_entries(folder, kind):
    lines = Path(folder, "trials.jsonl").read_text().splitlines()
    return [entry for entry in map(json.loads, lines) if entry["kind"] == kind]


def sabotage(monkeypatch, kernels):
    """Measure these in the place of the first candidates. None leaves one as it is."""
    from harl.measure.measurer import MeasureCandidate

    kernels = itertools.chain(kernels, itertools.repeat(None))

    def candidate(name, mod, *limits):
        return MeasureCandidate(name, mod if (bad := next(kernels)) is None else bad, *limits)

    monkeypatch.setattr("harl.driver.task.MeasureCandidate", candidate)


def proposed(mod, target, count):
    """The modules of the engine's first batch."""
    from benchmarks.cuda.proposals import harl_batch

    return harl_batch(mod, target, count).mods
