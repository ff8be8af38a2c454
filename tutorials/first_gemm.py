"""Tunes a GEMM, and uses the winner. Usage: python first_gemm.py [SECONDS]"""

import sys

import numpy as np
import tvm

import harl

SECONDS = float(sys.argv[1]) if len(sys.argv) > 1 else 30
SIZE = 512

result = harl.tune(f"gemm:{SIZE}x{SIZE}x{SIZE}", time_limit_s=SECONDS)

a, b = np.random.default_rng(0).standard_normal((2, SIZE, SIZE), np.float32)
tensors = [tvm.runtime.tensor(each) for each in (a, b, np.zeros_like(a))]
result.build()["main"](*tensors)
np.testing.assert_allclose(tensors[2].numpy(), a @ b, atol=1e-3)

print("Wrote", result.export("gemm.so"))
print(f"To see how the search went: harl report {result.work_dir} --html report.html")
