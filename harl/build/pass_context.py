"""The caller's `PassContext`, carried to a build worker."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import tvm

from harl.core.errors import HarlError


@dataclass(frozen=True)
class Passes:
    opt_level: int = 2
    required: list[str] = field(default_factory=list)
    disabled: list[str] = field(default_factory=list)
    config: dict[str, str] = field(default_factory=dict)
    """Each value as TVM's JSON."""

    @classmethod
    def current(cls) -> Passes:
        context = tvm.transform.PassContext.current()
        if len(context.instruments):
            raise _refusal("instruments")
        config = {}
        for key, value in context.config.items():
            try:
                config[str(key)] = str(tvm.ir.save_json(value))
                tvm.ir.load_json(config[str(key)])
            except (RuntimeError, TypeError, ValueError):
                raise _refusal(str(key)) from None
        names = ([str(n) for n in each] for each in (context.required_pass, context.disabled_pass))
        return cls(int(context.opt_level), next(names), next(names), config)

    def without(self, *names: str) -> Passes:
        return replace(self, disabled=[*self.disabled, *names])

    def context(self, instruments: Sequence[object]) -> tvm.transform.PassContext:
        config = {key: tvm.ir.load_json(text) for key, text in self.config.items()}
        return tvm.transform.PassContext(
            self.opt_level, self.required, self.disabled, instruments, config
        )


def _refusal(what: str) -> HarlError:
    return HarlError(
        f"Kernels are built in other processes, and the PassContext's {what} can't be sent there. "
        "Tune outside of that context, and build the result inside it."
    )
