"""A Relax module as a model. Its answers are those of TVM's own kernels, unscheduled."""

from __future__ import annotations

import tvm
from tvm import relax, tirx

from harl.core.errors import HarlError, brief
from harl.frontend import arrays
from harl.frontend.network import model
from harl.frontend.network.graph import dtype_of, shape_of
from harl.measure.arguments import Array
from harl.measure.reference import reference_module
from harl.search_policies.meta_schedule.traces import REFUSALS


def imported(mod: tvm.IRModule, examples: model.Examples) -> model.Model:
    mod = _with_main(mod.clone())
    main = mod["main"]
    for param in main.params:
        if not isinstance(param.ty, relax.TensorType):
            raise HarlError(f"The parameter {param.name} is a {param.ty}. Inputs must be tensors.")
        if not model.is_static(param.ty):
            raise HarlError(
                f"The input {param.name} has a dynamic dimension: {param.ty}. Kernels are tuned "
                "for fixed shapes: bind it with relax.transform.BindSymbolicVars."
            )
    inputs = model.in_order(examples, [str(param.name) for param in main.params])
    if inputs is None:
        inputs = [model.made_up(shape_of(param), dtype_of(param)) for param in main.params]
    model.require_fit(main, inputs)
    for_inference = [
        relax.transform.InlinePrivateFunctions(),
        relax.transform.ConvertToDataflow(min_size=1),
        relax.transform.DeadCodeElimination(),
    ]
    mod = model.static_graph(tvm.transform.Sequential(for_inference)(mod))
    return model.Model("relax", mod, inputs, _answers(mod, inputs))


def _with_main(mod: tvm.IRModule) -> tvm.IRModule:
    """Its one public function becomes `main`. Weights that it keeps as `params` are bound."""
    public = {
        str(name.name_hint): func
        for name, func in mod.functions_items()
        if isinstance(func, relax.Function) and "global_symbol" in func.attrs
    }
    if "main" not in public and len(public) != 1:
        raise HarlError(
            f"The module has {len(public)} public Relax functions, and none is called main. "
            "For a PrimFunc, use harl.tune."
        )
    main = public.get("main", next(iter(public.values())))
    if "params" in main.attrs:
        weights = list(main.attrs["params"])
        bound = zip(list(main.params)[len(main.params) - len(weights) :], weights, strict=True)
        main = main.without_attr("params").bind_params(dict(bound))
    for name in public:
        del mod[name]
    mod["main"] = main.without_attr("num_input").with_attr("global_symbol", "main")
    return mod


def _answers(mod: tvm.IRModule, inputs: list[Array]) -> list[Array]:
    try:
        with (target := tvm.target.Target("llvm")):
            mod = relax.transform.LegalizeOps()(mod)
        for name, func in list(mod.functions_items()):
            if isinstance(func, tirx.PrimFunc):
                mod[name] = reference_module(tvm.IRModule({"main": func}))["main"]
        machine = relax.VirtualMachine(relax.build(mod, target), tvm.cpu())
        outputs = machine["main"](*map(tvm.runtime.tensor, inputs))
    except REFUSALS as error:
        raise HarlError(f"TVM can't run this module as it is: {brief(error)}") from error
    return [tensor.numpy() for tensor in arrays.flattened(outputs)]
