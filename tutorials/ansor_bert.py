"""BERT-base's subgraphs under Ansor's TaskScheduler. Usage: python ansor_bert.py [TRIALS]"""

import sys

import tvm
from tvm import auto_scheduler

import harl

TRIALS = int(sys.argv[1]) if len(sys.argv) > 1 else 512
LOG = "bert.json"

target = tvm.target.Target(f"llvm -mcpu={tvm.target.codegen.llvm_get_system_cpu()}")
tasks, weights = harl.ansor_tasks("bert", target)
scheduler = auto_scheduler.TaskScheduler(tasks, weights)
options = auto_scheduler.TuningOptions(
    TRIALS, num_measures_per_round=16, measure_callbacks=[auto_scheduler.RecordToFile(LOG)]
)

scheduler.tune(options, search_policy=harl.HarlPolicy.for_tasks(tasks))  # CHANGED: search_policy=

for task, weight, seconds in zip(tasks, weights, scheduler.best_costs, strict=True):
    tvm.build(*task.apply_best(LOG), target)
    print(f"{weight:3} x {seconds * 1e3:7.3f} ms  {task.desc}")
print(f"The subgraphs add up to {scheduler.cur_score * 1e3:.0f} ms")
