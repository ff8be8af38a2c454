"""HARL: a tensor-program auto-tuner for Apache TVM.

The public names are `HarlError` and `load`; with either TVM, `HarlBuilder` and `HarlRunner`; with
TVM 0.27, `tune`, `tune_network`, `jit`, `relax_pipeline`, `Rpc`, `SearchOptions`, `HarlSearch`,
`HarlSpace` and `HarlTaskScheduler`; and with TVM 0.19 or older, `HarlPolicy`, `HarlAnsorScheduler`
and `ansor_tasks`.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

from harl import hooks
from harl.core import __version__ as __version__
from harl.core import forks, installed_tvm
from harl.core.errors import HarlError as HarlError
from harl.core.installed_tvm import Host

if TYPE_CHECKING:
    from harl.api.tuning import relax_pipeline as relax_pipeline
    from harl.api.tuning import tune as tune
    from harl.api.tuning import tune_network as tune_network
    from harl.build.builder import HarlBuilder as HarlBuilder
    from harl.core.search_options import SearchOptions as SearchOptions
    from harl.measure.runner import HarlRunner as HarlRunner
    from harl.runtime.load import load as load
    from harl.search_policies.ansor.policy import HarlPolicy as HarlPolicy
    from harl.search_policies.ansor.scheduler import HarlAnsorScheduler as HarlAnsorScheduler
    from harl.search_policies.ansor.tasks import ansor_tasks as ansor_tasks
    from harl.search_policies.meta_schedule.harl_space import HarlSpace as HarlSpace
    from harl.search_policies.meta_schedule.scheduler import HarlTaskScheduler as HarlTaskScheduler
    from harl.search_policies.meta_schedule.strategy import HarlSearch as HarlSearch
    from harl.targets.rpc import Rpc as Rpc
    from harl.torch_backend.jit import jit as jit

# Importing TVM takes seconds, so a name's module is loaded when the name is first used.
_NAMES = {
    "HarlAnsorScheduler": (Host.ANSOR, "harl.search_policies.ansor.scheduler"),
    "HarlBuilder": (Host.META_SCHEDULE, "harl.build.builder"),
    "HarlPolicy": (Host.ANSOR, "harl.search_policies.ansor.policy"),
    "HarlRunner": (Host.META_SCHEDULE, "harl.measure.runner"),
    "HarlSearch": (Host.META_SCHEDULE, "harl.search_policies.meta_schedule.strategy"),
    "HarlSpace": (Host.META_SCHEDULE, "harl.search_policies.meta_schedule.harl_space"),
    "HarlTaskScheduler": (Host.META_SCHEDULE, "harl.search_policies.meta_schedule.scheduler"),
    "Rpc": (Host.META_SCHEDULE, "harl.targets.rpc"),
    "SearchOptions": (Host.META_SCHEDULE, "harl.core.search_options"),
    "ansor_tasks": (Host.ANSOR, "harl.search_policies.ansor.tasks"),
    "jit": (Host.META_SCHEDULE, "harl.torch_backend.jit"),
    "load": (None, "harl.runtime.load"),
    "relax_pipeline": (Host.META_SCHEDULE, "harl.api.tuning"),
    "tune": (Host.META_SCHEDULE, "harl.api.tuning"),
    "tune_network": (Host.META_SCHEDULE, "harl.api.tuning"),
}
if installed_tvm.installed_host() is Host.ANSOR:
    _NAMES |= dict.fromkeys(
        ("HarlBuilder", "HarlRunner"), (Host.ANSOR, "harl.search_policies.ansor.warm")
    )

hooks.install()


def __getattr__(name: str) -> object:
    if name == "__all__":
        return __dir__()
    if name not in _NAMES:
        raise AttributeError(f"module 'harl' has no attribute {name!r}")
    host, module = _NAMES[name]
    if host is not None:
        installed_tvm.require(host, f"harl.{name}")
    return getattr(forks.between_forks(importlib.import_module)(module), name)


def __dir__() -> list[str]:
    """The public names that work with the installed TVM."""
    found = installed_tvm.installed_host()
    return ["HarlError", *(name for name, (host, _) in _NAMES.items() if host in (found, None))]
