"""One case of a suite, and its verdict."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from harl.core.dtypes import Array, is_float
from harl.core.errors import HarlError, brief
from harl.graph.compile import compiled
from harl.graph.importers.converters import OUT_OF_SCOPE, RefusedError
from harl.graph.importers.dispatch import model_of
from harl.graph.importers.model import Model
from harl.graph.program import lower
from harl.graph.verifier import Verifier
from harl.measure.network import run_here
from harl.runtime.network import Network
from harl.runtime.signature import Signature
from harl.runtime.threads import claim_threads
from harl.targets.cpu import local_target
from harl.targets.device import DeviceSpec

RIGHT, WRONG, CRASHED, REFUSED, OUTSIDE = VERDICTS = [
    "right",
    "wrong",
    "crashed",
    "refused",
    "outside",
]


class OutsideError(Exception):
    """The case has no one right answer, or none that is a tensor."""


@dataclass(frozen=True)
class Problem:
    model: Any
    inputs: Sequence[Any]
    expected: Sequence[Array]
    rtol: float
    atol: float
    canonical: Callable[[Sequence[Array]], Sequence[Array]] = list
    """Makes equal the answers that the operator's definition leaves open."""


@dataclass(frozen=True)
class Case:
    name: str
    problem: Callable[[], Problem]


@cache
def _device() -> DeviceSpec:
    return DeviceSpec(local_target({"kind": "llvm"}, claim_threads(None)), vector_maths=True)


def network_of(
    source: Any, inputs: Sequence[Any], dynamic_shapes: Any = None
) -> tuple[Network, Model]:
    """Unscheduled, and without the check that would turn a wrong result into a refusal."""
    model, device = model_of(source, tuple(inputs), dynamic_shapes), _device()
    program = lower(model.graph, device.hardware)
    signature = Signature(model.inputs, device.config, model.outputs)
    mod, plan = program.assemble([0] * len(program.weights.choices), {})
    return compiled(mod, plan, signature, device).network(), model


def judged(case: Case) -> tuple[str, str]:
    """The verdict, and why. A right result that HARL's own check would refuse is a refusal."""
    try:
        with warnings.catch_warnings(), np.errstate(all="ignore"):
            warnings.simplefilter("ignore")
            problem = case.problem()
            network, model = network_of(problem.model, problem.inputs)
            if (fault := _fault(network._run(model.example), problem)) is None:
                verifier = Verifier(model, None, None, None)
                ran = run_here(network._run, [each.inputs for each in verifier.cases], 0)
                verifier.verify(ran.outcomes, lambda _: (model.graph, {}))
    except OutsideError as error:
        return OUTSIDE, str(error)
    except RefusedError as error:
        reasons = [f"{each.origin.operator} {each.reason}" for each in error.refusals]
        if malformed := [each for each in reasons if "is malformed" in each]:
            return CRASHED, malformed[0]
        outside = [each for each in reasons if OUT_OF_SCOPE in each or "training mode" in each]
        return (OUTSIDE, outside[0]) if outside else (REFUSED, reasons[0])
    except HarlError as error:
        outside = [each for each in (OUT_OF_SCOPE, "training mode") if each in str(error)]
        return CRASHED if "TVM can't" in str(error) else OUTSIDE if outside else REFUSED, str(error)
    except Exception as error:
        return CRASHED, brief(error)
    return (WRONG, fault) if fault else (RIGHT, "")


def _fault(outputs: Sequence[Array], problem: Problem) -> str | None:
    kinds = [[(x.shape, x.dtype.name) for x in each] for each in (outputs, problem.expected)]
    if kinds[0] != kinds[1]:
        return f"{kinds[0]}, not {kinds[1]}"
    for ours, theirs in zip(*map(problem.canonical, (outputs, problem.expected)), strict=True):
        right = ours == theirs
        if is_float(ours.dtype.name) or ours.dtype.kind == "c":
            wide = np.complex128 if ours.dtype.kind == "c" else np.float64
            right = np.isclose(
                ours.astype(wide), theirs.astype(wide), problem.rtol, problem.atol, True
            )
        if not right.all():
            return f"{(~right).sum()} of {right.size}: {ours[~right][:3]}, not {theirs[~right][:3]}"
    return None
