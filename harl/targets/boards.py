"""The CPU target of a run on boards, and whether a board can run a target."""

from __future__ import annotations

import os
import re
import shutil
from dataclasses import dataclass

from tvm.target import Target, codegen

from harl.core.errors import HarlError, suggestion
from harl.runtime.cpu import architecture
from harl.runtime.threads import VARIABLE
from harl.targets.cpu import parsed_target, tidied
from harl.targets.cuda import gpu_unfit
from harl.targets.device_info import BoardInfo, Platform
from harl.targets.text import TargetConfig

LINKER_VARIABLE = "TVM_NDK_CC"
# LLVM's names of the extensions that it uses in arithmetic, and their flags in /proc/cpuinfo.
_FLAGS = {
    "x86_64": {
        **{name: name for name in ("ssse3", "sse4a", "avx", "avx2", "fma", "fma4", "xop", "f16c")},
        **{f"avx512{name}": f"avx512{name}" for name in ("f", "bw", "dq", "vl", "vbmi")},
        **{f"avx512{name}": f"avx512_{name}" for name in ("vnni", "bf16", "fp16")},
        "sse4.2": "sse4_2",
        "bmi2": "bmi2",
        "avxvnni": "avx_vnni",
        **{f"amx-{name}": f"amx_{name}" for name in ("tile", "int8", "bf16")},
    },
    "aarch64": {
        **{name: name for name in ("i8mm", "bf16", "sve", "sve2", "sme")},
        "neon": "asimd",
        "dotprod": "asimddp",
        "fullfp16": "asimdhp",
        "fp16fml": "asimdfhm",
    },
}
_X86_LEVELS = {"avx512vl": "x86-64-v4", "avx2": "x86-64-v3", "sse4_2": "x86-64-v2"}


@dataclass(frozen=True)
class Demands:
    """What a target asks of a board."""

    threads: int = 1
    flags: frozenset[str] = frozenset()
    gpu_arch: str | None = None

    @classmethod
    def of(cls, target: Target) -> Demands:
        if target.kind.name == "cuda":
            return cls(gpu_arch=str(target.attrs["arch"]))
        known = _FLAGS.get(architecture(target.attrs.get("mtriple")), {})
        flags = {known[name] for name in codegen.llvm_get_cpu_features(target) if name in known}
        return cls(int(target.attrs["num-cores"]), frozenset(flags))

    def unmet(self, info: BoardInfo) -> str | None:
        if self.gpu_arch is not None:
            return gpu_unfit(self.gpu_arch, info.gpu)
        if info.flags and (lacking := sorted(self.flags - info.flags)):
            return f"it lacks {', '.join(lacking[:4])}"
        if info.threads < self.threads:
            return (
                f"its server runs {info.threads} thread(s), not {self.threads}; "
                f"start it with {VARIABLE}={self.threads}"
            )
        return None


def board_triple(typed: str | None, platform: Platform, board: str) -> str | None:
    """The triple to compile for; None for this machine's."""
    found, android = platform.architecture, platform.system == "android"
    if platform.system == "apple" or re.search("apple|darwin", typed or ""):
        raise HarlError(
            f"The board {board} is taken for an Apple device, and HARL can't link for those. It "
            "serves boards with Linux or Android."
        )
    if android and (found == architecture(None) or "android" not in (typed or "android")):
        raise HarlError(
            f"The board {board} runs Android on {found}. HARL serves that only with a triple such "
            "as aarch64-linux-android, from a machine of another architecture."
        )
    if typed and found and architecture(typed) != found:
        raise HarlError(
            f"The board {board} is {found}, and can't run code for {typed}. Leave the target out "
            "to have it detected."
        )
    if (found or architecture(typed)) == architecture(None):
        return None
    if typed is None and found not in _FLAGS:
        raise HarlError(
            f"The board {board} is {found}, which has several conventions. Name its target, such "
            "as 'llvm -mtriple=armv7l-linux-gnueabihf -mattr=+neon'."
        )
    return typed or f"{found}-linux-{'android' if android else 'gnu'}"


def cross_compiler(triple: str | None) -> str | None:
    """None where this machine's own compiler serves."""
    if triple is None:
        return None
    debian = f"{architecture(triple)}-linux-{triple.rpartition('-')[2]}"
    named = os.environ.get(LINKER_VARIABLE)
    for name in [named] if named else [f"{debian}-gcc", f"{triple}-gcc"]:
        if path := shutil.which(name):
            return path
    if "android" in triple:
        raise HarlError(
            f"No cross compiler for {triple} was found{f' at {named}' if named else ''}. Set "
            f"{LINKER_VARIABLE} to the Android NDK's, such as "
            f"{architecture(triple)}-linux-android28-clang."
        )
    raise HarlError(
        f"No cross compiler for {triple} was found{f' at {named}' if named else ''}. Install one "
        f"on this machine (apt install gcc-{debian.replace('_', '-')}), or name it in "
        f"{LINKER_VARIABLE}."
    )


def linker_for(target: Target) -> str | None:
    triple = (target.host or target).attrs.get("mtriple")
    return cross_compiler(None if architecture(triple) == architecture(None) else str(triple))


def board_target(config: TargetConfig, triple: str | None, info: BoardInfo) -> Target:
    """What the user typed, completed from what the board says."""
    config = {key: value for key, value in tidied(config).items() if key != "mtriple"}
    config |= {"mtriple": triple} if triple else {}
    cpus = codegen.llvm_get_cpu_archlist(Target({"kind": "llvm", "mtriple": triple or ""}))
    typed = str(config.get("mcpu", "native")).lower()
    if typed not in ("native", "generic", *cpus):
        raise HarlError(f"Unknown CPU {config['mcpu']!r}.{suggestion(typed, cpus)}")
    config["mcpu"] = typed
    config["num-cores"] = min(config.get("num-cores") or info.threads, info.threads)
    if typed == "native":
        config["mcpu"] = info.cpu if info.cpu in cpus else _plain_cpu(info)
        promised = set(codegen.llvm_get_cpu_features(parsed_target({**config, "mattr": []})))
        # The board's flags overrule what its CPU's name promises, and the user overrules both.
        changes = [
            f"{'-' if name in promised else '+'}{name}"
            for name, flag in _FLAGS.get(architecture(triple), {}).items()
            if info.flags and (name in promised) != (flag in info.flags)
            if not re.match("sve|sme", name) or name in promised
        ]
        config = tidied(config | {"mattr": [*changes, *config.get("mattr", [])]})
    return parsed_target(config)


def _plain_cpu(info: BoardInfo) -> str:
    return next((cpu for flag, cpu in _X86_LEVELS.items() if flag in info.flags), "generic")
