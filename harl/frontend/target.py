"""The target of a run on this machine, complete and known to run here."""

from __future__ import annotations

from typing import Any

import tvm
from tvm.target import Target, codegen

from harl.core.errors import HarlError, brief, suggestion
from harl.frontend.target_text import HOW
from harl.search_policies.meta_schedule.targets import config_of

# The extensions that LLVM uses in arithmetic. A virtual machine hides many others, to no harm.
_INSTRUCTIONS = (
    *("avx", "amx", "sse", "ssse", "fma", "xop", "f16c", "bmi", "tbm", "gfni", "lzcnt", "popcnt"),
    *("movbe", "egpr", "ndd", "sve", "sme", "dotprod", "i8mm", "bf16", "fullfp16"),
)


def expand_tag(config: dict[str, Any] | str) -> dict[str, Any]:
    if isinstance(config, dict) and "kind" in config:
        return config
    overrides = {} if isinstance(config, str) else config
    tag, tags = config if isinstance(config, str) else config.get("tag"), tvm.target.list_tags()
    if tag is None:
        return {"kind": "llvm", **overrides}
    if tag not in tags:
        raise HarlError(f"Unknown target tag {tag!r}.{suggestion(str(tag), tags)} {HOW}")
    return config_of(tags[tag]) | overrides


def local_target(config: dict[str, Any], threads: int) -> Target:
    """Every spelling of one target gives the same result, so that a rerun finds its trials."""
    kind = str(config["kind"])
    if kind not in Target.list_kinds():
        known = [*Target.list_kinds(), "native"]
        hint = f" Did you mean 'llvm -mcpu={kind}'?" if _is_cpu(kind) else suggestion(kind, known)
        raise HarlError(f"Unknown target {kind!r}.{hint} {HOW}")
    if kind != "llvm":
        raise HarlError(f"harl.tune runs kernels on this machine's CPU, not on {kind!r}. {HOW}")

    config = {k: v for k, v in config.items() if k not in ("tag", "host") and v not in ("", [])}
    system = codegen.llvm_get_system_triple()
    triple = str(config.pop("mtriple", system))
    if _architecture(triple) != _architecture(system):
        raise HarlError(f"This machine, {system}, can't run code for {triple}. {HOW}")
    ours = codegen.llvm_get_system_cpu()
    cpu = str(config.get("mcpu", "native")).lower()
    cpu = ours if cpu == "native" else cpu
    if not _is_cpu(cpu):
        names = codegen.llvm_get_cpu_archlist(Target("llvm"))
        raise HarlError(
            f"Unknown CPU {config['mcpu']!r}.{suggestion(cpu, names)} "
            f"For this machine, type -mcpu={ours} or leave it out."
        )
    config |= {"mcpu": cpu, "num-cores": threads}
    if (missing := _missing(_target(config))) and cpu == ours:
        # A virtual machine may hide what the CPU's name promises. The user's own flags come last.
        config["mattr"] = [*(f"-{feature}" for feature in missing), *config.get("mattr", [])]
        missing = _missing(_target(config))
    if missing:
        raise HarlError(
            f"This machine ({ours}) can't run code for that target: it lacks "
            f"{', '.join(missing[:4])}. Type -mcpu={ours}, or leave the target out."
        )
    return _target(config)


def _target(config: dict[str, Any]) -> Target:
    try:
        return Target(config)
    except (ValueError, TypeError, RuntimeError) as error:
        raise HarlError(f"TVM refuses the target {config}: {brief(error)} {HOW}") from None


def _is_cpu(name: str) -> bool:
    return name == "generic" or name in codegen.llvm_get_cpu_archlist(Target("llvm"))


def _architecture(triple: str) -> str:
    return triple.partition("-")[0].replace("arm64", "aarch64")


def _missing(target: Target) -> list[str]:
    host = tvm.get_global_func("tvm.codegen.llvm.GetHostCPUFeatures")()
    lacking = {str(name) for name, present in host.items() if not int(present)}
    wanted = codegen.llvm_get_cpu_features(target)
    return sorted(name for name in lacking & set(wanted) if name.startswith(_INSTRUCTIONS))
