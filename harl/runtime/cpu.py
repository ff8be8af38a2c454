"""This machine's CPU, and whether it can run a target's code."""

import tvm
from tvm.target import Target, codegen

from harl.core.errors import HarlError

# The extensions that LLVM uses in arithmetic. A virtual machine hides many others, to no harm.
_INSTRUCTIONS = (
    *("avx", "amx", "sse", "ssse", "fma", "xop", "f16c", "bmi", "tbm", "gfni", "lzcnt", "popcnt"),
    *("movbe", "egpr", "ndd", "sve", "sme", "dotprod", "i8mm", "bf16", "fullfp16", "fp16fml"),
)


def architecture(triple: str | None) -> str:
    """None is this machine."""
    name = str(triple or codegen.llvm_get_system_triple()).partition("-")[0]
    return "aarch64" if name == "arm64" else "arm" if name.startswith("arm") else name


def require_architecture(triple: str | None) -> None:
    if architecture(triple) != architecture(None):
        raise HarlError(
            f"This machine, {codegen.llvm_get_system_triple()}, can't run code for {triple}. To "
            "measure on a board, add --rpc HOST:PORT --key KEY, or rpc=harl.Rpc(...)."
        )


def missing_instructions(target: Target) -> list[str]:
    host = tvm.get_global_func("tvm.codegen.llvm.GetHostCPUFeatures")()
    lacking = {str(name) for name, present in host.items() if not int(present)}
    wanted = codegen.llvm_get_cpu_features(target)
    return sorted(name for name in lacking & set(wanted) if name.startswith(_INSTRUCTIONS))


def require_instructions(target: Target) -> None:
    if missing := missing_instructions(target):
        ours = codegen.llvm_get_system_cpu()
        raise HarlError(
            f"This machine ({ours}) can't run code for that target: it lacks "
            f"{', '.join(missing[:4])}. Type -mcpu={ours}, or leave the target out."
        )
