"""A MetaSchedule script, with HARL's search. Usage: python metaschedule_gemm.py [TRIALS]"""

import sys

import tvm
from tvm.s_tir import meta_schedule as ms
from tvm.s_tir.meta_schedule.testing import te_workload

import harl

TRIALS = int(sys.argv[1]) if len(sys.argv) > 1 else 64

func = tvm.te.create_prim_func(te_workload.matmul(512, 512, 512))
cpu = tvm.target.codegen.llvm_get_system_cpu()
target = tvm.target.Target({"kind": "llvm", "mcpu": cpu, "num-cores": 2})

database = ms.tune_tir(
    func,
    target,
    "work",
    max_trials_global=TRIALS,
    strategy=harl.HarlSearch(),  # CHANGED: strategy=
    builder=harl.HarlBuilder(),  # Optional: its workers start once.
    runner=harl.HarlRunner(),  # Optional: it spends its time on the kernels that might win.
)

schedule = ms.tir_integration.compile_tir(database, func, target)
tvm.tirx.build(schedule.mod, target=target)
print(schedule.trace)
