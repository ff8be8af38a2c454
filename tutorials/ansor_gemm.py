"""An Ansor script that tunes a GEMM, with one line changed. Usage: python ansor_gemm.py [TRIALS]"""

import sys

import numpy as np
import tvm
from tvm import auto_scheduler, te

import harl

TRIALS = int(sys.argv[1]) if len(sys.argv) > 1 else 64
SIZE, LOG = 512, "gemm.json"


@auto_scheduler.register_workload
def gemm(size: int) -> list[te.Tensor]:
    a, b = te.placeholder((size, size), name="A"), te.placeholder((size, size), name="B")
    k = te.reduce_axis((0, size), name="k")
    return [a, b, te.compute((size, size), lambda i, j: te.sum(a[i, k] * b[k, j], axis=k))]


target = tvm.target.Target(f"llvm -mcpu={tvm.target.codegen.llvm_get_system_cpu()}")
task = auto_scheduler.SearchTask(func=gemm, args=(SIZE,), target=target)
options = auto_scheduler.TuningOptions(TRIALS, measure_callbacks=[auto_scheduler.RecordToFile(LOG)])

task.tune(options, search_policy=harl.HarlPolicy(task))  # CHANGED: was task.tune(options)

kernel = tvm.build(*task.apply_best(LOG), target)
a, b = np.random.default_rng(0).standard_normal((2, SIZE, SIZE), np.float32)
arrays = [tvm.nd.array(each) for each in (a, b, np.zeros_like(a))]
seconds = kernel.time_evaluator(kernel.entry_name, tvm.cpu(), repeat=5)(*arrays).median
np.testing.assert_allclose(arrays[2].numpy(), a @ b, atol=1e-3)
print(f"Right, at {2 * SIZE**3 / seconds / 1e9:.0f} GFLOPS")
