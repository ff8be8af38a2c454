"""It stands for nvcc. Its "cubin" is a library for the CPU, with the real cubin after it."""

import os
import re
import shlex
import struct
import subprocess
import sys
from pathlib import Path

_ASM = re.compile(r'asm volatile\("([\w.]+)([^"]*)"\s*:(.*?)\);', re.DOTALL)
_OPERAND = re.compile(r'"([=+]?)[rlfn]"\(([^()]*)\)')
_SHARED = re.compile(
    r"(extern )?__shared__ (?:\w+\(\d+\) )*([\w ]+?) (\w+)\[(\d*)\];",
)
_KERNEL = re.compile(r'extern "C" __global__ void (?:__launch_bounds__\([^)]*\) )?(\w+)\(')
_INTRINSICS = "expf|exp10f|logf|log2f|log10f|powf|sinf|cosf|tanf"


def translated(source: str, *, fast_math: bool = False) -> str:
    """CUDA as C++. An instruction becomes a call, with its operands in the order of its text."""

    def instruction(match: re.Match[str]) -> str:
        operands = [f"{'out' if kind else 'in'}_({x})" for kind, x in _OPERAND.findall(match[3])]
        given = ", ".join(operands[int(number)] for number in re.findall(r"%(\d+)", match[2]))
        return f"PTX({match[1].replace('.', '_')}, {given});"

    def shared(match: re.Match[str]) -> str:
        _, kind, name, count = match.groups()
        size = f"{count or 0} * sizeof({kind})"
        return f"{kind}* {name} = ({kind}*)emulated_shared(__LINE__, {size});"

    source = re.sub(rf"\b(?:__){'?' * fast_math}({_INTRINSICS})\b", r"fast_\1", source)
    entries = "".join(f"ENTRY({name})\n" for name in dict.fromkeys(_KERNEL.findall(source)))
    return f"{_SHARED.sub(shared, _ASM.sub(instruction, source))}\n{entries}"


def main(nvcc: str, compiler: str, driver: str, *arguments: str) -> int:
    if "-o" not in arguments or not {"--cubin", "--fatbin"} & {*arguments}:
        return subprocess.call([nvcc, *arguments])
    output, source = Path(arguments[arguments.index("-o") + 1]), Path(arguments[-1])
    if os.environ.get("EMULATED_CUBINS") and (status := subprocess.call([nvcc, *arguments])):
        return status
    cubin = output.read_bytes() if output.exists() else b""
    code, library = output.with_suffix(".cpp"), output.with_suffix(".so")
    code.write_text(translated(source.read_text(), fast_math="--use_fast_math" in arguments))
    subprocess.run([*shlex.split(compiler), "-c", code, "-o", output], check=True)
    subprocess.run(["gcc", "-shared", "-zdefs", output, driver, "-lm", "-o", library], check=True)
    arch, body = int(re.findall(r"sm_(\d+)", " ".join(arguments))[0]), library.read_bytes()
    output.write_bytes(struct.pack("<8sqq", b"EMULATED", arch, len(body)) + body + cubin)
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
