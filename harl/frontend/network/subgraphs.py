"""A network as the distinct kernels that it calls, and back to a module that can be compiled."""

from __future__ import annotations

import contextlib
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import tvm
import tvm_ffi
from tvm import relax, tirx

from harl.core.errors import HarlError, brief
from harl.core.hardware import Hardware
from harl.core.mix import Mix
from harl.frontend.network import folding, lowering
from harl.frontend.network.alternatives import CHOICE, options_of
from harl.frontend.network.graph import (
    bindings_of,
    is_constant,
    name_of,
    operands_of,
    rewrite,
    shape_of,
    uses_in,
)
from harl.search_policies.meta_schedule.blocks import blocks_of, find, identity
from harl.search_policies.meta_schedule.traces import REFUSALS

_LAYOUTS = {
    "relax.nn.conv1d": ["NWC", "OIW"],
    "relax.nn.conv2d": ["NHWC", "OIHW"],
    "relax.nn.conv3d": ["NDHWC", "OIDHW"],
    # TVM has kernels for these only with the channels first.
    "relax.nn.conv1d_transpose": ["NCW", "IOW"],
    "relax.nn.conv2d_transpose": ["NCHW", "IOHW"],
    "relax.nn.conv3d_transpose": ["NCDHW", "IODHW"],
}
_RUN_BY_THE_VM = ("reshape", "call_tir", "call_tir_inplace", "call_dps_packed", CHOICE, "item", "")
MAX_NAME = 48


@dataclass(frozen=True)
class Subgraph:
    name: str
    func: tirx.PrimFunc
    symbols: frozenset[str]
    """Its names in the module."""
    weights: frozenset[int]
    """The parameters that are given constants."""


@dataclass(frozen=True)
class Lowered:
    mod: tvm.IRModule
    subgraphs: list[Subgraph]
    mix: Mix
    weight_bytes: int

    def assemble(self, picks: Sequence[int], scheduled: Mapping[int, tvm.IRModule]) -> tvm.IRModule:
        """The module with one way at each choice, and these subgraphs' scheduled forms."""
        left = iter(picks)

        def choose(_: object, call: Any) -> Any:
            return options[next(left)] if (options := options_of(call)) else None

        mod = rewrite(self.mod, {CHOICE: choose})
        for index, one in scheduled.items():
            func = one["main"].without_attr("global_symbol").with_attr("tirx.is_scheduled", True)
            for symbol in filter(mod.__contains__, self.subgraphs[index].symbols):
                mod[symbol] = func
        return mod


def lower(mod: tvm.IRModule, target: tvm.target.Target, hardware: Hardware) -> Lowered:
    """Fold, choose layouts, pack weights and fuse."""
    transform = relax.transform
    try:
        with target:
            mod = _folded(mod)
            mod = rewrite(_channels_last(mod), lowering.early_rules())
            mod = rewrite(mod, lowering.rules(hardware))
            passes = [
                relax.backend.DispatchSortScan(),
                transform.LegalizeOps(skip_ops=["relax.reshape"], enable_warning=False),
                transform.AnnotateTIROpPattern(),
                transform.FuseOps(),
                transform.FuseTIR(),
                transform.DeadCodeElimination(),
            ]
            mod = tvm.transform.Sequential(passes)(mod)
    except (*REFUSALS, TypeError) as error:
        raise HarlError(f"TVM can't lower this model: {brief(error)}") from error
    left = {name_of(binding.value) for binding in bindings_of(mod["main"])} - {*_RUN_BY_THE_VM}
    if left:
        raise HarlError(f"TVM has no kernel for {', '.join(sorted(left))}, as this model uses it.")
    lowered = _lowered(mod)
    if hardware.gpu is not None:
        return lowered
    narrow = [replace(each, func=_narrowed(each.func)) for each in lowered.subgraphs]
    return replace(lowered, subgraphs=narrow)


def _narrowed(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """With 32-bit indices, where that changes no value. TVM peels no tail off a 64-bit loop."""
    mod = tvm.IRModule({"main": func})
    touches = [touch for block in blocks_of(mod) for touch in block.touches]
    dtypes = [t.buffer.dtype for t in touches] + [c.ty.dtype for c in find(func.body, tirx.Cast)]
    # Half of the range is left for padding.
    small = touches and max(math.prod(touch.shape) for touch in touches) < 2**30
    with contextlib.suppress(*REFUSALS):
        if small and all("float" in str(dtype) for dtype in dtypes):
            return tirx.transform.ForceNarrowIndexToInt32()(mod)["main"]
    return func


def _folded(mod: tvm.IRModule) -> tvm.IRModule:
    """TVM's pass lowers every operator to see if it folds, so it runs only if one would."""
    mod = rewrite(mod, folding.rules())
    if any(all(map(is_constant, operands_of(b.value))) for b in bindings_of(mod["main"])):
        return rewrite(relax.transform.FoldConstant()(mod), folding.rules())
    return mod


def _channels_last(mod: tvm.IRModule) -> tvm.IRModule:
    """TVM's pass raises on some operators. The convolutions then keep TVM's own kernels."""
    with contextlib.suppress(*REFUSALS):
        if any(f"relax.{name_of(b.value)}" in _LAYOUTS for b in bindings_of(mod["main"])):
            return relax.transform.ConvertLayout(_LAYOUTS)(mod)
    return mod


def _lowered(mod: tvm.IRModule) -> Lowered:
    values = {identity(binding.var): binding.value for binding in bindings_of(mod["main"])}
    uses = uses_in(mod["main"])
    subgraphs: list[Subgraph] = []
    calls = {
        key: _enrol(subgraphs, mod, value)
        for key, value in values.items()
        if name_of(value).startswith("call_tir")
    }

    def only_for(value: Any) -> Iterator[int]:
        if (key := identity(value)) in values and uses[key] == 1:
            yield key
            for operand in operands_of(values[key]):
                yield from only_for(operand)

    choices = []
    for options in filter(None, map(options_of, values.values())):
        choices.append([[calls.pop(k) for k in only_for(o) if k in calls] for o in options])
    constants = {
        identity(o): o for key in calls for o in operands_of(values[key]) if is_constant(o)
    }
    size = sum(_bytes(each) for each in constants.values())
    return Lowered(mod, subgraphs, Mix(len(subgraphs), Counter(calls.values()), choices), size)


def _enrol(subgraphs: list[Subgraph], mod: tvm.IRModule, call: Any) -> int:
    """The number of the call's subgraph, which is added if it is new."""
    symbol, func = str(call.args[0].name_hint), mod[call.args[0]]
    for index, known in enumerate(subgraphs):
        if symbol in known.symbols or tvm_ffi.structural_equal(known.func, func):
            subgraphs[index] = replace(known, symbols=known.symbols | {symbol})
            return index
    operands = list(call.args[1].fields)
    weights = frozenset(i for i, operand in enumerate(operands) if is_constant(operand))
    subgraphs.append(Subgraph(_name(symbol, call), func, frozenset([symbol]), weights))
    return len(subgraphs) - 1


def _name(symbol: str, call: Any) -> str:
    """Such as `dense_add_gelu 128x768>128x3072`."""
    words = [word.rstrip("0123456789") for word in symbol.removeprefix("fused_").split("_")]
    data = [each for each in call.args[1].fields if not is_constant(each)][:1]
    tensors = [each for each in (*data, call) if isinstance(each.ty, relax.TensorType)]
    shapes = ">".join("x".join(map(str, shape_of(each))) for each in tensors)
    return f"{'_'.join(filter(None, words))[:MAX_NAME]} {shapes}".strip()


def _bytes(value: Any) -> int:
    tensor = value.value
    size = int(tvm.DataType(str(tensor.dtype)).itemsize)
    for extent in tensor.shape:
        size *= int(extent)
    return size
