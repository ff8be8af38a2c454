"""Comparing a compiled network with its original, and finding where the two part."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from harl.core.dtypes import Array, carried, is_float, is_narrow
from harl.core.errors import HarlError
from harl.core.gpu import Gpu
from harl.core.ranges import Sizes, corners_of, resized
from harl.core.shapes import ranges_of, shape_at
from harl.graph.graph import Graph
from harl.graph.importers.model import Model
from harl.graph.ops.primitives import Opaque
from harl.graph.ops.tensor import Origin, Tensor, evaluate
from harl.graph.settings import TOLERANCE
from harl.graph.tolerance import mismatch, spreads
from harl.runtime import arrays
from harl.runtime.signature import sizes_of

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
    spreads: Sequence[Array] | None = None


class Verifier:
    def __init__(
        self, model: Model, check_inputs: object, tolerance: float | None, gpu: Gpu | None
    ) -> None:
        self._model = model
        share = TOLERANCE.tf32_share if gpu and gpu.tf32 else TOLERANCE.share * (2 if gpu else 1)
        self._share = share if tolerance is None else tolerance
        given = enumerate(_input_sets(check_inputs, model))
        self.cases = [
            Case("the example", model.example),
            *(Case(f"check_inputs[{number}]", inputs) for number, inputs in given),
            *(Case(f"the example, {how}", inputs, True) for how, inputs in _derived(model)),
        ]

    def add_sizes(self, covering: Sequence[Sizes]) -> None:
        """The example, cut or repeated: at the ends of its ranges, at odd sizes, and at these."""
        model = self._model
        ranges = ranges_of([each.shape for each in model.inputs])
        tuned = model.coverage.tuned if model.coverage else ranges
        beyond = {name: min(tuned[name][1] + 3, high) for name, (_, high) in ranges.items()}
        wanted = [*corners_of(tuned), *covering, beyond] if ranges else []
        for sizes in {str(sorted(each.items())): each for each in wanted}.values():
            pairs = zip(model.example, model.inputs, strict=True)
            inputs = [resized(array, shape_at(each.shape, sizes)) for array, each in pairs]
            label = ", ".join(f"{name}={size}" for name, size in sizes.items())
            self.cases.append(Case(f"the example at {label}", inputs, resized=True))

    def verify(self, outcomes: Sequence[Outcome], kernels: Kernels) -> None:
        """The network runs first, so that the original is spared what would crash it."""
        for case, outcome in zip(self.cases, outcomes, strict=True):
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
                origin = self._first_to_differ(case, kernels)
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
        for number, pair in enumerate(zip(outputs, expected, strict=True)):
            if mismatch(*pair, self._share):
                case.spreads = case.spreads or spreads(
                    graph.outputs, _fed(graph, case), ties=case.derived
                )
                if fault := mismatch(*pair, self._share, case.spreads[number]):
                    return f"in output {self._model.outputs[number].name or number}, {fault}"
        return None

    def _first_to_differ(self, case: Case, kernels: Kernels) -> Origin | None:
        """Either an operator's meaning is not the original's, or a kernel's is not its graph's."""
        steps = list(self._model.intermediates(case.inputs))
        found = self._first(self._model.graph, case, steps)
        if found is None:
            graph, results = kernels(case.inputs)
            found = self._first(graph, case, [(t.origin, t, x) for t, x in results.items()])
        return found

    def _first(
        self, graph: Graph, case: Case, steps: Sequence[tuple[Origin, Tensor, Array]]
    ) -> Origin | None:
        live = set(graph.tensors())
        steps = [step for step in steps if step[1] in live]
        tensors, inputs = [tensor for _, tensor, _ in steps], _fed(graph, case)
        values = evaluate(tensors, inputs)
        for (origin, t, seen), spread in zip(
            steps, spreads(tensors, inputs, ties=case.derived), strict=True
        ):
            ours = values[t]
            if seen.size != ours.size or mismatch(
                seen.reshape(ours.shape), ours, self._share, spread
            ):
                return origin
        return None


def _fed(graph: Graph, case: Case) -> dict[Tensor, Array]:
    return dict(zip(graph.inputs, map(carried, case.inputs), strict=True))


def _not_finite(outputs: Sequence[Array] | None) -> int:
    return sum(int((~np.isfinite(each)).sum()) for each in outputs or ())


def _derived(model: Model) -> Iterator[tuple[str, list[Array]]]:
    """Integers change on their own: floats are valid more often. Masks are only permuted."""
    unchecked = any(isinstance(t.op, Opaque) for t in model.graph.tensors())

    def counts(x: Array) -> bool:
        return x.dtype.kind == "i" and not unchecked and not np.isin(x, (0, 1)).all()

    def floats(x: Array) -> bool:
        return is_float(x.dtype.name) or x.dtype.kind == "c"

    def shifted(x: Array) -> Array:
        sizes = abs(x[np.isfinite(x)]).astype(np.float64)
        return x + (1 + 2 * np.median(sizes) if sizes.size else 0)

    random = np.random.default_rng(0)
    changes: dict[str, tuple[Callable[[Array], bool], Callable[[Array], Array]]] = {
        "negated": (floats, np.negative),
        "shifted": (floats, shifted),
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
        if not all(map(np.array_equal, inputs, model.example)):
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
    elif isinstance(tree, Mapping | list | tuple):
        for each in tree.values() if isinstance(tree, Mapping) else tree:
            yield from _arrays_in(each)
