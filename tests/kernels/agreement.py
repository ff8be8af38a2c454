"""Comparing a kernel's results with the evaluator's, for `random_program` at a scale of 1."""

import numpy as np


def assert_agrees(actual, expected, cancels=False):
    """Both are arrays by name. Only the names in `expected` are compared.

    Whatever rounds in such a program is a sum of at most 300 terms of one sign, or a function that
    is well conditioned, so the error is relative to each element. It may round in float32 on the
    way to a float64. Integers, and so whatever is stored in float16, are exact. If a sum
    `cancels`, the error is relative to the largest element instead.
    """
    for name, wanted in expected.items():
        found = actual[name]
        assert (found.dtype, found.shape) == (wanted.dtype, wanted.shape), name
        if wanted.dtype in ("float32", "float64"):
            least = 1e-4 * abs(wanted).max() if cancels else 1e-30
            np.testing.assert_allclose(found, wanted, 1e-4, least, equal_nan=False, err_msg=name)
        else:
            np.testing.assert_array_equal(found, wanted, err_msg=name)
