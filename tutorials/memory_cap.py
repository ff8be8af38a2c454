"""The fastest kernel, and the fastest that fits in 8 KiB. Usage: python memory_cap.py [TRIALS]"""

import sys

import harl

TRIALS = int(sys.argv[1]) if len(sys.argv) > 1 else 48
WORKLOAD = "dense:128x256x256"
CAP = 8 * 1024

fastest = harl.tune(WORKLOAD, max_trials=TRIALS, verbose=False)
# The trials so far count here too. No schedule over the cap is added to them.
fitting = harl.tune(
    WORKLOAD,
    max_trials=2 * TRIALS,
    work_dir=fastest.work_dir,
    max_workspace_bytes=CAP,
    verbose=False,
)

print(
    f"Fastest: {fastest.latency_s * 1e6:.0f} us. Within the cap: {fitting.latency_s * 1e6:.0f} us."
)
print("The trade-off:")
for trial in fitting.pareto:
    print(f"{trial.latency_s * 1e6:8.0f} us {trial.workspace_bytes:9,} bytes of scratch memory")
