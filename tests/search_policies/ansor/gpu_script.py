"""A user's script for a remote GPU. It runs in a process whose TVM has the emulator's backend."""

import warnings

import numpy as np
import tvm
from tvm import auto_scheduler, relay
from tvm.contrib import graph_executor

import harl
from tests.search_policies.ansor.fixtures import rack
from tests.search_policies.ansor.support import GPU, GPU_PARAMS, options, plan_lines, written


def output(mod, target, log=None):
    config = {"relay.backend.use_auto_scheduler": log is not None}
    with auto_scheduler.ApplyHistoryBest(log or []), tvm.transform.PassContext(3, config=config):
        library = relay.build(mod, target)
    module = graph_executor.GraphModule(library["default"](tvm.device(target)))
    module.run(x=np.random.default_rng(0).standard_normal((20, 24)).astype("f"))
    sources = [each.get_source() for each in library.lib.imported_modules]
    return module.get_output(0).numpy(), "".join(sources)


def main():
    x = relay.var("x", shape=(20, 24))
    weight = relay.const(np.random.default_rng(1).standard_normal((36, 24)).astype("f") / 4)
    y = relay.nn.softmax(relay.nn.relu(relay.nn.dense(x, weight)))
    mod = tvm.IRModule.from_expr(relay.Function([x], y))
    tasks, weights = auto_scheduler.extract_tasks(mod["main"], {}, GPU, hardware_params=GPU_PARAMS)
    scheduler = auto_scheduler.TaskScheduler(tasks, weights, "", "round-robin", callbacks=[])
    with rack() as runner:
        tuning = options(2 * len(tasks), builder=harl.HarlBuilder(60), runner=runner, verbose=0)
        scheduler.tune(tuning, harl.HarlPolicy.for_tasks(tasks, seed=1))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "HARL")
        ours, source = output(mod, GPU, written(plan_lines()))
    assert source.count("void harl_kernel_") >= len(tasks) == 2
    np.testing.assert_allclose(ours, output(mod, "llvm")[0], rtol=1e-4, atol=1e-6)


if __name__ == "__main__":
    main()
