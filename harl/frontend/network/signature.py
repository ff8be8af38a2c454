"""What a compiled network takes, and what it was made for. It travels in the exported file."""

from __future__ import annotations

import dataclasses
import json
from typing import TYPE_CHECKING, Any

import tvm
from tvm import relax

from harl.core.errors import HarlError
from harl.frontend.network.graph import bindings_of, dtype_of, name_of, shape_of
from harl.search_policies.meta_schedule.blocks import identity
from harl.search_policies.meta_schedule.targets import config_of

if TYPE_CHECKING:
    from harl.frontend.network.model import Model

FUNCTION = "harl_signature"
VERSION = 1
_SAME_VALUES = ("reshape", "astype", "expand_dims", "squeeze", "flatten")


@dataclasses.dataclass(frozen=True)
class Input:
    name: str
    shape: list[int]
    dtype: str
    rows: int | None = None
    """If it looks up an embedding, the table's rows. The kernel would take its nearest one."""


@dataclasses.dataclass(frozen=True)
class Signature:
    inputs: list[Input]
    target: dict[str, Any]

    def added_to(self, mod: tvm.IRModule) -> tvm.IRModule:
        text = json.dumps({"version": VERSION, **dataclasses.asdict(self)})
        builder = relax.BlockBuilder(mod)
        with builder.function(FUNCTION, []):
            builder.emit_func_output(tvm.ir.StringImm(text))
        return builder.get()

    @classmethod
    def parse(cls, text: str, origin: object) -> Signature:
        stored = json.loads(text)
        if stored["version"] > VERSION:
            raise HarlError(
                f"{origin} has format version {stored['version']}, and this HARL reads up to "
                f"{VERSION}. Upgrade HARL."
            )
        inputs = [Input(i["name"], i["shape"], i["dtype"], i["rows"]) for i in stored["inputs"]]
        return cls(inputs, stored["target"])


def signature_of(model: Model, target: tvm.target.Target) -> Signature:
    main = model.mod["main"]
    origins = {identity(param): identity(param) for param in main.params}
    rows: dict[int, int] = {}
    for binding in bindings_of(main):
        name, call = name_of(binding.value), binding.value
        if name in _SAME_VALUES and identity(call.args[0]) in origins:
            origins[identity(binding.var)] = origins[identity(call.args[0])]
        elif name == "take" and call.attrs.axis is not None and call.attrs.mode == "fast":
            origin = origins.get(identity(call.args[1]), 0)
            size = shape_of(call.args[0])[int(call.attrs.axis)]
            rows[origin] = min(size, rows.get(origin, size))
    inputs = [
        Input(str(param.name), list(shape_of(param)), dtype_of(param), rows.get(identity(param)))
        for param in main.params
    ]
    return Signature(inputs, config_of(target))
