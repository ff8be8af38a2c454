"""Tunes an operator that no library has. Usage: python own_operator.py [SECONDS]

The command line takes it too: harl tune own_operator.py:shortest_paths --time 30s
"""

import sys

import numpy as np
import tvm
from tvm import te

import harl

NODES = 300


def shortest_paths():
    """A min-plus product: the cheapest way from i to j, with one stop between them."""
    first, second = (te.placeholder((NODES, NODES), name=name) for name in ("first", "second"))
    k = te.reduce_axis((0, NODES), "k")
    both = te.compute(first.shape, lambda i, j: te.min(first[i, k] + second[k, j], axis=k), "both")
    return [first, second, both]


if __name__ == "__main__":
    result = harl.tune(shortest_paths(), time_limit_s=float(sys.argv[1]) if sys.argv[1:] else 30)

    costs = np.random.default_rng(0).random((NODES, NODES), np.float32)
    tensors = [tvm.runtime.tensor(costs) for _ in range(3)]
    result.build()["main"](*tensors)
    np.testing.assert_array_equal(tensors[2].numpy(), (costs[:, :, None] + costs).min(axis=1))
    print("Its schedule, for plain TVM, is in", result.export("shortest_paths.py"))
