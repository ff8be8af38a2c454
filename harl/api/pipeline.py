"""A Relax module whose functions are replaced by their tuned networks."""

import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import tvm
import tvm_ffi
from tvm import relax
from tvm.target import codegen

from harl.core.errors import HarlError
from harl.core.limits import Limits
from harl.driver.request import Request
from harl.graph.compile import with_schedules_finished
from harl.graph.graph import is_weight
from harl.graph.importers.relax.module import imported, public_functions, with_weights
from harl.graph.signatures import with_signature_of
from harl.results.network import TunedNetwork
from harl.targets.cpu import expanded
from harl.targets.text import TargetConfig

Weights = Mapping[str, Sequence[object]]
Tuner = Callable[[Request], TunedNetwork]


def tuning_pass(request: Request, params: Weights, tune: Tuner) -> tvm.transform.Pass:
    def tuned(mod: tvm.IRModule, _: tvm.transform.PassContext) -> tvm.IRModule:
        try:
            return _tuned(mod, replace(request, began=time.monotonic()), params, tune)
        except HarlError as error:  # TVM would pass a subclass on as a RuntimeError.
            raise HarlError(str(error)) from None

    for each in (HarlError, KeyboardInterrupt):
        tvm_ffi.register_error(each)
    return tvm.transform.module_pass(tuned, opt_level=0, name="harl.relax_pipeline")


def _tuned(mod: tvm.IRModule, request: Request, params: Weights, tune: Tuner) -> tvm.IRModule:
    """Its public functions share the limits and the work folder."""
    functions = public_functions(mod)
    if not functions:
        raise HarlError("The module has no public Relax function. For a PrimFunc, use harl.tune.")
    if unknown := params.keys() - functions.keys():
        raise HarlError(f"params has weights for {min(unknown)!r}, which the module doesn't have.")
    request, result = replace(request, target=_as_tvm_reads(request)), relax.BlockBuilder()
    limits, count = request.limits, len(functions)
    if 0 < (limits.max_trials or 0) < count:
        raise HarlError(f"The module has {count} functions, so max_trials can't be fewer.")
    for number, (name, function) in enumerate(functions.items(), 1):
        function = with_weights(name, function, params[name]) if name in params else function
        (alone := mod.clone())[name] = function
        model = imported(alone, None, name, binds=False)
        if any(map(is_weight, model.graph.inputs)) and request.verbose:
            warnings.warn(
                f"The weights of {name} are inputs, so its kernels pack them in each call. To pack "
                "them once, give relax_pipeline the params= that detach_params returned.",
                stacklevel=2,
            )
        until_s = limits.time_limit_s and limits.time_limit_s * number / count
        trials = limits.max_trials and (limits.max_trials + count - number) // count
        network = tune(replace(request, workload=model, limits=Limits(until_s, trials)))
        if trials != 0:  # With no trial, a named folder would have to hold the next one's.
            request = replace(request, work_dir=network.work_dir)
        if network._misses:
            raise HarlError(f"{' '.join(network._misses)} The trials are in {network.work_dir}.")
        tuned = with_schedules_finished(network._compiled.source, network._spec)
        result.add_func(with_signature_of(function, tuned, result), name)
    return result.get().with_attrs(mod.attrs)


def _as_tvm_reads(request: Request) -> TargetConfig:
    """`tvm.compile` takes a target with no `mcpu` for a generic CPU, not for this one."""
    config = expanded(request.target)
    if config["kind"] != "llvm" or config.get("mcpu"):
        return config
    ours = "its name" if request.rpc else repr(codegen.llvm_get_system_cpu())
    warnings.warn(
        "The target names no CPU, so TVM compiles for the oldest vectors, and the kernels are "
        f'tuned for those. For several times the speed, add "mcpu" with {ours} to the target.',
        stacklevel=2,
    )
    return {**config, "mcpu": "generic"}
