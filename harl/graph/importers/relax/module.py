"""A Relax module as a model. Its original is TVM's own kernels, unscheduled."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import tvm
from tvm import relax, tirx

from harl.core.dtypes import Array, is_float
from harl.core.errors import HarlError
from harl.graph.graph import Graph
from harl.graph.importers.converters import DATA_DEPENDENT, Refusal, RefusedError
from harl.graph.importers.model import Examples, Model, in_order, made_up
from harl.graph.importers.relax.operators import RELAX
from harl.graph.importers.relax.translator import (
    LeftToTvmError,
    bindings_of,
    kind_of,
    name_of,
    translated,
)
from harl.graph.ops import checks
from harl.graph.ops.primitives import Shape
from harl.graph.ops.tensor import Origin, placeholder
from harl.runtime import arrays
from harl.runtime.signature import Input, Output
from harl.tir.traces import reporting_schedule_errors
from harl.tir.unscheduled import reference_module


def imported(
    mod: tvm.IRModule, examples: Examples, name: str = "main", *, binds: bool = True
) -> Model:
    """Unless it `binds` them, the weights that a function keeps as `params` stay its inputs."""
    mod = _with_main(mod.clone(), name, binds=binds)
    attributes, mod["main"] = mod["main"].attrs, mod["main"].without_attr("num_input")
    for param in (params := mod["main"].params):
        if not isinstance(param.ty, relax.TensorType):
            raise HarlError(f"The parameter {param.name} is a {param.ty}. Inputs must be tensors.")
        if not _is_static(param.ty):
            raise HarlError(
                f"The input {param.name} has a dynamic dimension: {param.ty}. Kernels are tuned "
                "for fixed shapes: bind it with relax.transform.BindSymbolicVars."
            )
    kinds = [(str(p.name), kind_of(p.ty)[0], kind_of(p.ty)[1]) for p in params]
    example = in_order(examples, [name for name, *_ in kinds])
    data = len(kinds) if binds else int(attributes.get("num_input", len(kinds)))
    if example is None:
        weights = [each.numpy() for each in attributes.get("params", ())]
        example = [made_up(shape, dtype) for _, shape, dtype in kinds[:data]]
        example += weights or [_made_up_weight(shape, dtype) for _, shape, dtype in kinds[data:]]
    for array, kind in zip(example, kinds, strict=True):
        arrays.require_like(array, *kind)
    for_inference = [
        relax.transform.InlinePrivateFunctions(),
        relax.transform.ConvertToDataflow(min_size=1),
        relax.transform.DeadCodeElimination(),
        relax.transform.DecomposeOpsForInference(),
        relax.transform.CanonicalizeBindings(),
    ]
    mod = tvm.transform.Sequential(for_inference)(mod)
    _require_static(mod["main"])
    with reporting_schedule_errors("TVM can't run this module as it is"):
        graph, original = _graph(mod, kinds, data), _original(mod)
    inputs = [Input(name, list(shape), dtype) for name, shape, dtype in kinds]
    outputs = [Output(None, each.dtype) for each in graph.outputs]
    fixed = frozenset(each.name for each in inputs[data:])
    return Model("relax", graph, inputs, outputs, example, original, lambda _: (), fixed=fixed)


def _graph(mod: tvm.IRModule, kinds: Sequence[tuple[str, Shape, str]], data: int) -> Graph:
    """TVM writes and fuses the kernels of the operators that we don't take.

    The inputs after the first `data` are weights.
    """
    ours, transform = set(RELAX), relax.transform
    inputs = [placeholder(*kind, is_weight=n >= data) for n, kind in enumerate(kinds)]
    while True:
        passes = [
            transform.LegalizeOps(skip_ops=[f"relax.{name}" for name in ours]),
            transform.AnnotateTIROpPattern(),
            transform.FuseOps(),
            transform.FuseTIR(),
        ]
        try:
            with tvm.target.Target("llvm"), checks.collected() as found:
                return Graph(
                    inputs, translated(tvm.transform.Sequential(passes)(mod), inputs), found
                )
        except LeftToTvmError as error:
            if error.args[0] not in ours:
                raise HarlError(f"TVM has no kernel for {error.args[0]} as it is used.") from None
            ours.remove(error.args[0])


def _require_static(main: relax.Function) -> None:
    for binding in bindings_of(main):
        if isinstance(binding.value, relax.If | relax.Function) or not main.is_pure:
            raise HarlError(
                "The model has control flow or side effects. Tune each branch on its own."
            )
        if isinstance(binding, relax.MatchCast) or not _is_static(binding.var.ty):
            origin = Origin(name_of(binding.value) or "match_cast", str(binding.var.name))
            raise RefusedError([Refusal(origin, DATA_DEPENDENT)])


def _is_static(kind: relax.Type) -> bool:
    if isinstance(kind, relax.TupleType):
        return all(map(_is_static, kind.fields))
    if not isinstance(kind, relax.TensorType):
        return True
    sizes = getattr(kind.shape, "values", None)
    return sizes is not None and all(isinstance(size, tirx.IntImm) for size in sizes)


def public_functions(mod: tvm.IRModule) -> dict[str, relax.Function]:
    return {
        str(name.name_hint): func
        for name, func in sorted(mod.functions_items(), key=lambda each: each[0].name_hint)
        if isinstance(func, relax.Function) and "global_symbol" in func.attrs
    }


def with_weights(name: str, function: relax.Function, weights: Sequence[object]) -> relax.Function:
    """The weights become constants, in the place of its last parameters."""
    inputs = int(function.attrs.get("num_input", len(function.params) - len(weights)))
    if inputs < 0 or inputs + len(weights) != len(function.params):
        raise HarlError(
            f"{name} has {len(function.params) - max(inputs, 0)} weights, and params has "
            f"{len(weights)} for it."
        )
    pairs = zip(list(function.params)[inputs:], weights, strict=True)
    return function.without_attr("params").bind_params(dict(pairs))


def _with_main(mod: tvm.IRModule, name: str, *, binds: bool) -> tvm.IRModule:
    """The function of that name, or else its only public one, becomes `main`."""
    public = public_functions(mod)
    if name not in public and len(public) != 1:
        raise HarlError(
            f"The module has {len(public)} public Relax functions, and none is called {name}. "
            "For a PrimFunc, use harl.tune."
        )
    main = public.get(name, next(iter(public.values())))
    if binds and "params" in main.attrs:
        main = with_weights(name, main, list(main.attrs["params"]))
    for each in public:
        del mod[each]
    mod["main"] = main.with_attr("global_symbol", "main")
    return mod


def _made_up_weight(shape: Shape, dtype: str) -> Array:
    """A vector may be a variance, and a matrix mustn't make a deep network overflow."""
    values = made_up(shape, dtype)
    if not is_float(dtype):
        return values
    spread = math.sqrt(max(math.prod(shape[1:]), 1))
    return np.asarray(values / spread if len(shape) > 1 else 0.25 + abs(values) / 4, values.dtype)


def _original(mod: tvm.IRModule) -> Callable[[Sequence[Array]], list[Array]]:
    with (target := tvm.target.Target("llvm")):
        mod = relax.transform.LegalizeOps()(mod)
    for name, func in list(mod.functions_items()):
        if isinstance(func, tirx.PrimFunc):
            mod[name] = reference_module(tvm.IRModule({"main": func}))["main"]
    main = relax.VirtualMachine(relax.build(mod, target), tvm.cpu())["main"]

    def run(inputs: Sequence[Array]) -> list[Array]:
        return [each.numpy() for each in arrays.flattened(main(*map(tvm.runtime.tensor, inputs)))]

    return run
