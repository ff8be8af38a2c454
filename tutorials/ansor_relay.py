"""A Relay network: tuned, compiled from the log, and checked.

Usage: python ansor_relay.py [TRIALS]
"""

import sys

import numpy as np
import tvm
from tvm import auto_scheduler, relay
from tvm.contrib import graph_executor

import harl

TRIALS = int(sys.argv[1]) if len(sys.argv) > 1 else 128
LOG = "network.json"

rng = np.random.default_rng(0)
image = rng.standard_normal((1, 28, 28, 16), np.float32)
layer = data = relay.var("data", shape=image.shape)
for c_in, c_out, stride in [(16, 32, 1), (32, 64, 2)]:
    weight = relay.const(rng.standard_normal((3, 3, c_in, c_out), np.float32) / c_in)
    layer = relay.nn.conv2d(layer, weight, stride, 1, data_layout="NHWC", kernel_layout="HWIO")
    layer = relay.nn.relu(layer)
mod = tvm.IRModule.from_expr(relay.Function([data], layer))

target = tvm.target.Target(f"llvm -mcpu={tvm.target.codegen.llvm_get_system_cpu()}")
tasks, weights = auto_scheduler.extract_tasks(mod["main"], {}, target)
scheduler = auto_scheduler.TaskScheduler(tasks, weights)
options = auto_scheduler.TuningOptions(TRIALS, measure_callbacks=[auto_scheduler.RecordToFile(LOG)])

scheduler.tune(options, search_policy=harl.HarlPolicy.for_tasks(tasks))  # CHANGED: search_policy=


def output(library: tvm.runtime.Module) -> np.ndarray:
    network = graph_executor.GraphModule(library["default"](tvm.cpu()))
    network.run(data=image)
    return network.get_output(0).numpy()


tuned = tvm.transform.PassContext(opt_level=3, config={"relay.backend.use_auto_scheduler": True})
with auto_scheduler.ApplyHistoryBest(LOG), tuned:
    library = relay.build(mod, target)
np.testing.assert_allclose(output(library), output(relay.build(mod, target)), atol=1e-4)
print(f"Right, with its tasks adding up to {scheduler.cur_score * 1e3:.2f} ms")
