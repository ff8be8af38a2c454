"""HARL: a tensor-program auto-tuner for Apache TVM. The names in `__all__` are the public ones."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from harl.core.errors import HarlError

if TYPE_CHECKING:
    from harl.measure.builder import HarlBuilder
    from harl.measure.runner import HarlRunner
    from harl.search_policies.meta_schedule.strategy import HarlSearch
    from harl.tuning import tune

__version__ = "0.1.0"
__all__ = ["HarlBuilder", "HarlError", "HarlRunner", "HarlSearch", "tune"]

# Importing TVM takes seconds, so a name's module is loaded when the name is first used.
_MODULES = {
    "HarlBuilder": "harl.measure.builder",
    "HarlRunner": "harl.measure.runner",
    "HarlSearch": "harl.search_policies.meta_schedule.strategy",
    "tune": "harl.tuning",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'harl' has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULES[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
