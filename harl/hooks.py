"""What `import harl` adds to either TVM, so that the plans which records carry are expanded.

Importing TVM takes seconds, and serving needs none. So a module of TVM's is changed whenever the
program imports it, before or after `harl`.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import TYPE_CHECKING

from harl.core import PLAN_KEY

if TYPE_CHECKING:
    import tvm


def install() -> None:
    for name in (imported := _HOOKS.keys() & sys.modules.keys()):
        _HOOKS[name](sys.modules[name])
    if not imported:
        sys.meta_path.insert(0, _AfterImport())


class _AfterImport:
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in _HOOKS:
            return None
        specs = (each.find_spec(name, path, target) for each in sys.meta_path if each is not self)
        if (spec := next(filter(None, specs), None)) and spec.loader:
            execute = spec.loader.exec_module

            def exec_module(module: ModuleType) -> None:
                execute(module)
                _HOOKS[name](module)

            spec.loader.exec_module = exec_module  # type: ignore[method-assign]
        return spec


def _add_pass(module: ModuleType) -> None:
    stock = module.tir_pipeline.PIPELINE_MAP["s_tir"]

    def pipeline(**options: object) -> tuple[object, ...]:
        from tvm import transform

        lowering, *finalising = stock(**options)
        expanding = transform.module_pass(_expanded, opt_level=0, name="harl.ExpandPlans")
        return transform.Sequential([expanding, lowering]), *finalising

    module.tir_pipeline.register_tir_pipeline("s_tir", pipeline)


def _expanded(mod: tvm.IRModule, _context: object) -> tvm.IRModule:
    """A module that carries no plan passes through, and is spared the import of the generator."""
    roots = {
        name: getattr(func.body, "block", None)
        for name, func in mod.functions_items()
        if hasattr(func, "body")
    }
    names = [name for name, root in roots.items() if PLAN_KEY in getattr(root, "annotations", {})]
    if not names:
        return mod
    from harl.search_policies.sketches.plans.carried import expanded

    return expanded(mod, names)


def _wrap_ansor(_: ModuleType) -> None:
    from harl.search_policies.ansor import carrier

    carrier.install()


_HOOKS = {"tvm.s_tir.pipeline": _add_pass, "tvm.auto_scheduler": _wrap_ansor}
