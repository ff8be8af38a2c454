"""Targets as TVM takes them; and this machine's CPU as one, complete and known to run here."""

import tvm
from tvm.target import Target, codegen

from harl.core.errors import HarlError, brief, suggestion
from harl.runtime.cpu import missing_instructions, require_architecture, require_instructions
from harl.targets.hardware import config_of
from harl.targets.text import HOW, TargetConfig, target_config


def expanded(typed: object) -> TargetConfig:
    """A target as it was typed, with its tag's attributes."""
    overrides = target_config(typed)
    if "kind" in overrides or (tag := overrides.get("tag")) is None:
        return {"kind": "llvm", **overrides}
    tags = tvm.target.list_tags()
    if tag not in tags:
        raise HarlError(f"Unknown target tag {tag!r}.{suggestion(str(tag), tags)} {HOW}")
    return config_of(tags[tag]) | overrides


def require_kind(config: TargetConfig) -> None:
    kind = str(config["kind"])
    if kind not in Target.list_kinds():
        known = [*Target.list_kinds(), "native"]
        hint = f" Did you mean 'llvm -mcpu={kind}'?" if _is_cpu(kind) else suggestion(kind, known)
        raise HarlError(f"Unknown target {kind!r}.{hint} {HOW}")
    if kind not in ("llvm", "cuda"):
        raise HarlError(f"harl.tune runs kernels on CPUs and CUDA GPUs, not on {kind!r}. {HOW}")


def tidied(config: TargetConfig) -> TargetConfig:
    return {k: v for k, v in config.items() if k not in ("tag", "host") and v not in ("", [])}


def local_target(config: TargetConfig, threads: int) -> Target:
    """Every spelling of one target gives the same result, so that a rerun finds its trials."""
    config = tidied(config)
    require_architecture(config.pop("mtriple", None))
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
    if (missing := missing_instructions(parsed_target(config))) and cpu == ours:
        # A virtual machine may hide what the CPU's name promises. The user's own flags come last.
        config["mattr"] = [*(f"-{feature}" for feature in missing), *config.get("mattr", [])]
    require_instructions(target := parsed_target(config))
    return target


def parsed_target(config: TargetConfig) -> Target:
    try:
        return Target(config)
    except (ValueError, TypeError, RuntimeError) as error:
        raise HarlError(f"TVM refuses the target {config}: {brief(error)} {HOW}") from None


def _is_cpu(name: str) -> bool:
    return name == "generic" or name in codegen.llvm_get_cpu_archlist(Target("llvm"))
