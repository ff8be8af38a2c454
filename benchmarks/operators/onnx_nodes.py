"""The node cases of `onnx.backend.test`."""

from __future__ import annotations

import warnings
from collections import defaultdict
from functools import cache, partial
from typing import Any

import numpy as np
import onnx
from onnx.backend.test.case.node import collect_testcases

from benchmarks.operators.cases import Case, OutsideError, Problem

ATOL = 1e-6
"""At the least: some expected values are a float64's rounding error away from zero."""
HALF_RTOL, HALF_ATOL = 2**-6, 2**-9
"""For 16-bit floats. ONNX's runner allows bfloat16 as much."""


@cache
def _by_operator() -> dict[str, list[Any]]:
    """A case in which ONNX has expanded a function counts for the function's operator."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = {each.name: each for each in collect_testcases(None)}
    found = defaultdict(list)
    for name, case in cases.items():
        nodes = cases.get(name.partition("_expanded")[0], case).model.graph.node
        found[nodes[-1].op_type].append(case)
    return dict(sorted(found.items()))


def operators() -> list[str]:
    return list(_by_operator())


def cases(operator: str, _samples: int | None = None) -> list[Case]:
    return [Case(each.name, partial(_problem, each)) for each in _by_operator()[operator]]


def _problem(case: Any) -> Problem:
    inputs, expected = (list(map(_array, each)) for each in case.data_sets[0])
    halves = any("float16" in each.dtype.name for each in expected)
    rtol, atol = (HALF_RTOL, HALF_ATOL) if halves else (0, ATOL)
    return Problem(case.model, inputs, expected, max(case.rtol, rtol), max(case.atol, atol))


def _array(value: Any) -> Any:
    if isinstance(value, list) or value is None:
        raise OutsideError("works on sequences or optionals")
    return (
        onnx.numpy_helper.to_array(value)
        if isinstance(value, onnx.TensorProto)
        else np.asarray(value)
    )
