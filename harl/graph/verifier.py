"""Comparing a compiled network with its original, and finding where the two part."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from harl.core.dtypes import Array, carried, is_float, is_narrow
from harl.core.errors import HarlError
from harl.core.gpu import Gpu
from harl.graph.graph import Graph
from harl.graph.importers.model import Model
from harl.graph.ops.primitives import Opaque
from harl.graph.ops.tensor import Origin, Tensor
from harl.graph.rounding import Rounding
from harl.graph.settings import TOLERANCE
from harl.graph.tolerance import mismatch, sample_of
from harl.runtime import arrays
from harl.runtime.caches import is_cache, tensors_of
from harl.runtime.signature import sizes_of
from harl.sizes.ranges import Sizes, corners_of, resized
from harl.sizes.shapes import ranges_of, shape_at

USUAL_EXAMPLES = 4
"""The example, and the inputs that are derived from one of floats."""
Outcome = list[Array] | str
"""A call's outputs, or the error that it raised."""
Kernels = Callable[[Sequence[Array]], tuple[Graph, Mapping[Tensor, Array]]]
"""For some inputs, the graph as it was compiled, and what each of its kernels gives."""


class MismatchError(HarlError):
    """The compiled network is wrong."""


@dataclass
class Case:
    label: str
    inputs: Sequence[Array]
    derived: bool = False
    """It only counts if the original and the network both accept it."""
    resized: bool = False
    """It only counts if the original accepts it."""
    expected: list[Array] | None = None
    rounding: Rounding | None = None
    """Once an output has been beyond the tolerance. It serves every later network too."""
    excess: str | None = None
    """How the last network was beyond the tolerance, if rounding explained that."""


class Verifier:
    def __init__(
        self,
        model: Model,
        check_inputs: object,
        tolerance: float | None,
        gpu: Gpu | None,
        show: Callable[[str], None] = lambda _: None,
    ) -> None:
        """`show` is told of each step that may take long."""
        self._model, self._show = model, show
        share = TOLERANCE.tf32_share if gpu and gpu.tf32 else TOLERANCE.share
        self._share = share if tolerance is None else tolerance
        given = enumerate(_input_sets(check_inputs, model))
        self.cases = [
            Case("the example", model.example),
            *(Case(f"check_inputs[{number}]", inputs) for number, inputs in given),
            *(Case(f"the example, {how}", inputs, True) for how, inputs in _derived(model)),
        ]

    def add_sizes(self, wanted: Sequence[Sizes]) -> None:
        """The example, cut or repeated."""
        for sizes in wanted:
            pairs = zip(self._model.example, self._model.inputs, strict=True)
            inputs = [resized(array, shape_at(each.shape, sizes)) for array, each in pairs]
            label = ", ".join(f"{name}={size}" for name, size in sizes.items())
            self.cases.append(Case(f"the example at {label}", inputs, resized=True))

    @property
    def notice(self) -> str | None:
        """On the inputs that the last network passed only by the allowance for rounding."""
        if not (cases := [case for case in self.cases if case.excess]):
            return None
        return (
            f"On {'; '.join(case.label for case in cases)}, the network passed its check only by "
            "the allowance for rounding noise, to which the model is sensitive there. By the "
            f"tolerance alone, {cases[0].excess}."
        )

    def verify(self, outcomes: Sequence[Outcome], kernels: Kernels | None) -> None:
        """The network runs first, so that the original is spared what would crash it.

        With `kernels`, a mismatch names the first operator that differs.
        """
        for case, outcome in zip(self.cases, outcomes, strict=True):
            case.excess = None
            if isinstance(outcome, str):
                if not case.derived and (not case.resized or self._is_accepted(case)):
                    raise HarlError(f"The network fails on {case.label}: {outcome}")
            elif self._is_accepted(case) and (fault := self._fault(case, outcome)):
                if self._is_as_specified(case, outcome):
                    warnings.warn(
                        f"On {case.label}, the network gives what ONNX's reference does, and "
                        f"differs from ONNX Runtime: {fault}.",
                        stacklevel=2,
                    )
                    continue
                origin = kernels and self._first_to_differ(case, kernels)
                first = f" The first operator that differs is {origin}." if origin else ""
                raise MismatchError(
                    f"The compiled network differs from the original on {case.label}: {fault}."
                    f"{first} If that much is acceptable, pass a larger tolerance=."
                )

    def _is_accepted(self, case: Case) -> bool:
        """A NaN or an infinity that the example doesn't give means an input outside the domain."""
        try:
            case.expected = case.expected or self._model.original(case.inputs)
        except HarlError as error:
            if not case.derived and not case.resized:
                raise HarlError(f"Can't check on {case.label}. {error}") from error
            if case.resized and self._model.coverage is None:
                warnings.warn(f"Can't check on {case.label}. {error}", stacklevel=2)
            return False
        return not case.derived or _not_finite(case.expected) <= _not_finite(self.cases[0].expected)

    def _is_as_specified(self, case: Case, outputs: Sequence[Array]) -> bool:
        if self._model.specified is None:
            return False
        try:
            return not self._fault(
                replace(case, expected=self._model.specified(case.inputs)), outputs
            )
        except HarlError:
            return False

    def _fault(self, case: Case, outputs: Sequence[Array]) -> str | None:
        expected, graph = case.expected or [], self._model.graph
        if len(outputs) != len(expected):
            return f"it has {len(outputs)} outputs, not {len(expected)}"
        excess = None
        for number, pair in enumerate(zip(outputs, expected, strict=True)):
            if fault := mismatch(*pair, self._share):
                where = f"in output {self._model.outputs[number].name or number}"
                if unexplained := self._unexplained(case, graph.outputs[number], *pair):
                    return f"{where}, {unexplained}"
                excess = excess or f"{where}, {fault.replace('are wrong', 'differ')}"
        case.excess = excess
        return None

    def _unexplained(self, case: Case, result: Tensor, ours: Array, theirs: Array) -> str | None:
        """The mismatch that rounding leaves. It makes no more noisy runs than it needs."""
        graph = self._model.graph
        case.rounding = rounding = case.rounding or _rounding(graph, graph.outputs, case)
        while fault := mismatch(ours, theirs, self._share, rounding.spread(result)):
            if rounding.runs == TOLERANCE.noisy_runs:
                break
            self._show(
                f"{case.label}: beyond the tolerance, so measuring the model's rounding noise "
                f"(run {rounding.runs + 1} of at most {TOLERANCE.noisy_runs})"
            )
            rounding.add_run()
        return fault

    def _first_to_differ(self, case: Case, kernels: Kernels) -> Origin | None:
        """Either an operator's meaning is not the original's, or a kernel's is not its graph's."""
        self._show(f"the network is wrong on {case.label}: finding the first operator that differs")
        steps = list(self._model.intermediates(case.inputs))
        found = self._first(self._model.graph, case, steps)
        if found is None:
            graph, results = kernels(case.inputs)
            found = self._first(graph, case, [(t.origin, t, x) for t, x in results.items()])
        return found

    def _first(
        self, graph: Graph, case: Case, steps: Sequence[tuple[Origin, Tensor, Array]]
    ) -> Origin | None:
        live, seen = set(graph.tensors()), defaultdict[Tensor, list[tuple[Origin, Array]]](list)
        for origin, t, value in steps:
            if t in live:
                seen[t].append((origin, value))
        for t, ours, spread in _rounding(graph, list(seen), case).side_by_side():
            for origin, value in seen[t]:
                if value.size != ours.size or mismatch(
                    value.reshape(ours.shape), ours, self._share, spread
                ):
                    return origin
        return None


def sizes_to_check(model: Model, covering: Sequence[Sizes]) -> list[Sizes]:
    """The ends of its ranges, odd sizes, and these."""
    ranges = ranges_of([each.shape for each in model.inputs])
    tuned = model.coverage.tuned if model.coverage else ranges
    beyond = {name: min(tuned[name][1] + 3, high) for name, (_, high) in ranges.items()}
    wanted = [*corners_of(tuned), *covering, beyond] if ranges else []
    return model.admitted(wanted)


def _rounding(graph: Graph, results: Sequence[Tensor], case: Case) -> Rounding:
    inputs = dict(zip(graph.inputs, map(carried, case.inputs), strict=True))
    return Rounding(results, inputs, ties=case.derived)


def _not_finite(outputs: Sequence[Array] | None) -> int:
    return sum(int((~np.isfinite(each)).sum()) for each in outputs or ())


def _finite_sample(x: Array) -> Array:
    return (sample := sample_of(x))[np.isfinite(sample)].astype(np.float64)


def _derived(model: Model) -> Iterator[tuple[str, list[Array]]]:
    """Integers change on their own: floats are valid more often. Masks are only permuted."""
    unchecked = any(isinstance(t.op, Opaque) for t in model.graph.tensors())

    def counts(x: Array) -> bool:
        return x.dtype.kind == "i" and not unchecked and not np.isin(x, (0, 1)).all()

    def floats(x: Array) -> bool:
        return is_float(x.dtype.name) or x.dtype.kind == "c"

    def off_centre(x: Array) -> bool:
        """Where terms cancel, a large mean widens the allowance, which could hide a fault."""
        if not is_float(x.dtype.name) or not (sample := _finite_sample(x)).size:
            return False
        return bool(0 < TOLERANCE.large_mean * sample.std() < abs(sample.mean()))

    def shifted(x: Array) -> Array:
        sizes = _finite_sample(abs(x))
        return x + (1 + 2 * float(np.median(sizes)) if sizes.size else 0)

    random = np.random.default_rng(0)
    changes: dict[str, tuple[Callable[[Array], bool], Callable[[Array], Array]]] = {
        "negated": (floats, np.negative),
        "shifted": (floats, shifted),
        "centred": (off_centre, lambda x: x - float(_finite_sample(x).mean())),
        "permuted": (lambda _: True, lambda x: random.permutation(x.ravel()).reshape(x.shape)),
        "with its integers negated": (counts, np.negative),
        "with its integers shifted": (counts, lambda x: x - 1),
    }
    pairs = zip(model.inputs, model.example, strict=True)
    free = [each.name not in model.fixed and not is_narrow(x.dtype.name) for each, x in pairs]
    for how, (applies, change) in changes.items():
        with np.errstate(all="ignore"):
            inputs = [
                np.asarray(change(x)).astype(x.dtype) if may and applies(x) else x
                for x, may in zip(model.example, free, strict=True)
            ]
        if not all(
            x is y or np.array_equal(x, y) for x, y in zip(inputs, model.example, strict=True)
        ):
            yield how, inputs


def _input_sets(given: object, model: Model) -> Iterator[list[Array]]:
    """A list of what the example may be, or one such."""
    if given is None:
        return
    names = [each.name for each in model.inputs]
    if not isinstance(given, list | tuple) or (
        len(given) == len(names) > 1 and all(map(_is_array, given))
    ):
        given = [given]
    for number, each in enumerate(given):
        if isinstance(each, Mapping) and each.keys() >= {*names}:
            each = [each[name] for name in names]
        elif isinstance(each, Mapping) and model.parameters:
            each = [each.get(parameter.name) for parameter in model.parameters]
        values = list(_arrays_in(each))
        if len(values) != len(names):
            raise HarlError(
                f"check_inputs[{number}] holds {len(values)} array(s), and the model's inputs are "
                f"{', '.join(names)}. Give a list of what the example is."
            )
        inputs = [arrays.to_numpy(value, "An input").copy() for value in values]
        sizes_of(model.inputs, inputs, f" in check_inputs[{number}]")
        yield inputs


def _is_array(value: object) -> bool:
    return hasattr(value, "shape")


def _arrays_in(tree: object) -> Iterator[object]:
    if _is_array(tree):
        yield tree
    elif is_cache(tree):
        yield from tensors_of(tree)
    elif isinstance(tree, Mapping | list | tuple):
        for each in tree.values() if isinstance(tree, Mapping) else tree:
            yield from _arrays_in(each)
