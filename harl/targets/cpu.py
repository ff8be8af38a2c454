"""Targets as TVM takes them; and this machine's CPU as one, complete and known to run here."""

from __future__ import annotations

from typing import Any

import tvm
from tvm.target import Target, codegen

from harl.core.errors import HarlError, brief, suggestion
from harl.targets.hardware import config_of
from harl.targets.text import HOW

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


def require_kind(config: dict[str, Any]) -> None:
    kind = str(config["kind"])
    if kind not in Target.list_kinds():
        known = [*Target.list_kinds(), "native"]
        hint = f" Did you mean 'llvm -mcpu={kind}'?" if _is_cpu(kind) else suggestion(kind, known)
        raise HarlError(f"Unknown target {kind!r}.{hint} {HOW}")
    if kind not in ("llvm", "cuda"):
        raise HarlError(f"harl.tune runs kernels on CPUs and CUDA GPUs, not on {kind!r}. {HOW}")


def tidied(config: dict[str, Any]) -> dict[str, Any]:
    return {k: v for k, v in config.items() if k not in ("tag", "host") and v not in ("", [])}


def local_target(config: dict[str, Any], threads: int) -> Target:
    """Every spelling of one target gives the same result, so that a rerun finds its trials."""
    config = tidied(config)
    if architecture(triple := config.pop("mtriple", None)) != architecture(None):
        raise HarlError(
            f"This machine, {codegen.llvm_get_system_triple()}, can't run code for {triple}. To "
            "measure on a board, add --rpc HOST:PORT --key KEY, or rpc=harl.Rpc(...)."
        )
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
    if (missing := _missing(parsed_target(config))) and cpu == ours:
        # A virtual machine may hide what the CPU's name promises. The user's own flags come last.
        config["mattr"] = [*(f"-{feature}" for feature in missing), *config.get("mattr", [])]
        missing = _missing(parsed_target(config))
    if missing:
        raise HarlError(
            f"This machine ({ours}) can't run code for that target: it lacks "
            f"{', '.join(missing[:4])}. Type -mcpu={ours}, or leave the target out."
        )
    return parsed_target(config)


def parsed_target(config: dict[str, Any]) -> Target:
    try:
        return Target(config)
    except (ValueError, TypeError, RuntimeError) as error:
        raise HarlError(f"TVM refuses the target {config}: {brief(error)} {HOW}") from None


def _is_cpu(name: str) -> bool:
    return name == "generic" or name in codegen.llvm_get_cpu_archlist(Target("llvm"))


def architecture(triple: str | None) -> str:
    """None is this machine."""
    name = str(triple or codegen.llvm_get_system_triple()).partition("-")[0]
    return "aarch64" if name == "arm64" else "arm" if name.startswith("arm") else name


def _missing(target: Target) -> list[str]:
    host = tvm.get_global_func("tvm.codegen.llvm.GetHostCPUFeatures")()
    lacking = {str(name) for name, present in host.items() if not int(present)}
    wanted = codegen.llvm_get_cpu_features(target)
    return sorted(name for name in lacking & set(wanted) if name.startswith(_INSTRUCTIONS))
