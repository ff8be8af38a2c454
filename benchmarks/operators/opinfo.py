"""The samples of PyTorch's `OpInfo` database, in float32, int64 and bool."""

from __future__ import annotations

import copy
import random
import warnings
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch.utils import _pytree as pytree

from benchmarks.operators.cases import Case, OutsideError, Problem
from harl.core.dtypes import Array
from harl.runtime import arrays

DTYPES = (torch.float32, torch.int64, torch.bool)
RTOL = ATOL = 1e-4
"""The absolute one is a share of the largest finite result, if that is above one."""
_RANDOM_IN_PLACE = (
    "cauchy",
    "exponential",
    "geometric",
    "log_normal",
    "normal.in_place",
    "uniform",
)
_TIES = ("sort", "argsort", "topk", "kthvalue", "median", "nanmedian", "mode")
"""PyTorch doesn't say which of equal elements' indices these give."""


@cache
def database() -> dict[str, Any]:
    # The import would otherwise forbid the whole process to set the flags of `torch.backends`.
    with warnings.catch_warnings(), mock.patch("torch.backends.disable_global_flags"):
        warnings.simplefilter("ignore")
        from torch.testing._internal.common_methods_invocations import op_db
    return {each.full_name: each for each in sorted(op_db, key=lambda each: each.full_name)}


def operators() -> list[str]:
    return list(database())


def cases(operator: str, samples: int | None = None) -> list[Case]:
    """With `samples`, a seeded choice of that many for each type."""
    info, found = database()[operator], []
    for dtype in (each for each in DTYPES if each in info.supported_dtypes("cpu")):
        torch.manual_seed(0)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            numbered = list(enumerate(info.sample_inputs("cpu", dtype, set_seed=True)))
        random.Random(f"{operator} {dtype}").shuffle(numbered)
        name = f"{operator} {str(dtype).removeprefix('torch.')}"
        found += [Case(f"{name} {n}", partial(_problem, info, x)) for n, x in numbered[:samples]]
    return found


class Sample(torch.nn.Module):
    """Each tensor of the sample is an input."""

    def __init__(self, function: Any, arguments: Any) -> None:
        super().__init__()
        self.function, self.arguments = function, arguments

    def forward(self, *tensors: torch.Tensor) -> Any:
        given = iter(tensors)
        args, kwargs = pytree.tree_map_only(torch.Tensor, lambda _: next(given), self.arguments)
        return self.function(*args, **kwargs)


def tensors_in(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _problem(info: Any, sample: Any) -> Problem:
    if "empty" in info.name or info.name.startswith("resize"):
        raise OutsideError("gives memory that is not initialised")
    if info.name.startswith("jiterator"):
        raise OutsideError("compiles CUDA source")
    if info.full_name in _RANDOM_IN_PLACE:
        raise OutsideError("draws random numbers")
    arguments = (sample.input, *sample.args), sample.kwargs
    inputs, model = tensors_in(arguments), Sample(info.op, arguments).eval()
    if any(each.layout != torch.strided for each in inputs):
        raise OutsideError("works on sparse tensors")
    inputs = [each.detach() for each in inputs]
    results = tensors_in(model(*copy.deepcopy(inputs)))
    if not results or any(each.layout != torch.strided for each in results):
        raise OutsideError("gives no dense tensor")
    expected = [
        arrays.to_numpy(x.to(torch.cfloat) if x.dtype == torch.chalf else x, "A result")
        for x in results
    ]
    sizes = [
        abs(each[np.isfinite(each)]).max(initial=1) for each in expected if each.dtype.kind in "fc"
    ]
    problem = Problem(model, inputs, expected, RTOL, ATOL * float(max(sizes, default=1)))
    indexed = len(expected) == 2 or info.name == "argsort"
    if info.name in _TIES and indexed and sample.input.dim() and not sample.kwargs.get("stable"):
        return replace(problem, canonical=partial(_by_value, info.name, sample))
    return problem


def _by_value(name: str, sample: Any, results: Sequence[Array]) -> list[Array]:
    """The values, and those that the indices point at. An unsorted top is sorted."""
    x, place = sample.input.numpy(), 1 if name in ("topk", "kthvalue") else 0
    axis = sample.kwargs.get("dim", sample.args[place] if len(sample.args) > place else -1)
    *values, index = (
        each if each.ndim == x.ndim else np.expand_dims(each, axis) for each in results
    )
    both = [*values, np.take_along_axis(x, index, axis)]
    return [np.sort(each, axis) for each in both] if sample.args[3:] == (False,) else both
