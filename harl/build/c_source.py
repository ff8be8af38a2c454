"""The C text of a network's library: its header, and its plans as tables for executor.c."""

import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from string import Template

import tvm

from harl.build.level import Level
from harl.build.plan import Plan, Storage, View
from harl.core.json_lines import Json
from harl.runtime.cpu import architecture
from harl.runtime.library import POOL
from harl.runtime.signature import Signature
from harl.sizes.shapes import ranges_of, sources_of
from harl.sizes.symbolic import to_json

_TENSORS = "user_tensor *in, user_tensor *out"
FUNCTIONS = {
    "create": ("int", "void **self, int threads", f"create(self, threads, network_plans, &{POOL})"),
    "shapes": ("int", _TENSORS, "shapes(network_plans[0], in, out)"),
    "run": ("int", f"void *self, {_TENSORS}", "run(self, in, out, 0)"),
    "timed": ("int", f"void *self, {_TENSORS}, double *seconds", "run(self, in, out, seconds)"),
    "free": ("void", "void *self", "free(self)"),
    "last_error": ("const char *", "void", "last_error()"),
}
"""Of each: its result, its parameters, and the executor's call that it stands for."""
# By CPUID's leaf, subleaf and register, or by Arm's word of HWCAP: the bit of each LLVM feature.
_BITS = {
    "x86_64": {
        (1, 0, 2): "sse3 0 ssse3 9 fma 12 sse4.1 19 sse4.2 20 movbe 22 popcnt 23 avx 28 f16c 29",
        (7, 0, 1): "bmi 3 avx2 5 bmi2 8 avx512f 16 avx512dq 17 avx512ifma 21 avx512cd 28 "
        "avx512bw 30 avx512vl 31",
        (7, 0, 2): "avx512vbmi 1 avx512vbmi2 6 gfni 8 avx512vnni 11 avx512bitalg 12 "
        "avx512vpopcntdq 14",
        (7, 0, 3): "avx512fp16 23",
        (7, 1, 0): "avxvnni 4 avx512bf16 5 avxifma 23",
        (7, 1, 3): "avxvnniint8 4 avxneconvert 5 avxvnniint16 10 egpr 21",
        (0x80000001, 0, 2): "lzcnt 5 sse4a 6 xop 11 fma4 16 tbm 21",
    },
    "aarch64": {
        (0, 0, 0): "fullfp16 10 rdm 12 dotprod 20 sve 22 fp16fml 23",
        (0, 0, 1): "sve2 1 i8mm 13 bf16 14 sme 23",
    },
}
_SAVED_REGISTERS = {"avx512": 0xE6, "avx": 0x6}


def header(plan: Plan, signature: Signature, prefix: str) -> str:
    def described(names: Iterable[object], views: Sequence[View]) -> str:
        pairs = enumerate(zip(names, views, strict=True))
        lines = (f"[{n}] {v.dtype} {list(v.shape)} {name or ''}" for n, (name, v) in pairs)
        return "\n".join(f"//   {_comment(line)}" for line in lines)

    outputs = [each.name for each in signature.outputs or ()]
    ranges = (f"{name} is from {low} to {high}" for name, (low, high) in signature.ranges.items())
    return Template(Path(__file__).with_name("header.h.in").read_text()).substitute(
        name=prefix,
        NAME=prefix.upper(),
        inputs=described((each.name for each in signature.inputs), plan.inputs),
        outputs=described(outputs, plan.outputs),
        ranges="".join(f"// {_comment(each)}.\n" for each in ranges),
        input_count=len(plan.inputs),
        output_count=len(plan.outputs),
    )


def kernels(number: int) -> str:
    """The start of the symbols of that level's kernels. All have the length of TVM's own."""
    return f"__level{number:02}_" if number else "__tvm_ffi_"


def plans(levels: Sequence[Level], prefix: str, places: Mapping[int, str]) -> str:
    """`places` has an expression for each weight, by its address in this process."""
    pointers = [f"&plan{number}" for number in range(len(levels))]
    lines = [
        '#include "executor.h"',
        "extern const char weights[];",
        *(line for number, each in enumerate(levels) for line in _tables(each, number, places)),
        f"const plan *const network_plans[] = {_row(*pointers, 0)};",
        *(
            f"{kind} {prefix}_{name}({taken}) {{ {'return' * (kind != 'void')} network_{call}; }}"
            for name, (kind, taken, call) in FUNCTIONS.items()
        ),
    ]
    return "\n".join(lines) + "\n"


def _tables(level: Level, number: int, places: Mapping[int, str]) -> list[str]:
    """The inputs' storages come first."""
    plan, signature = level.plan, level.signature
    storages, slots = dict.fromkeys(each.storage for each in plan.views), plan.slots()
    numbers = {each: n for n, each in enumerate(storages)}
    shapes, sizes, axes = [each.shape for each in plan.inputs], {0: 0}, list[int]()
    sources, starts = sources_of(shapes), dict[tuple[int, ...], int]()

    def place(size: int) -> int:
        return sizes.setdefault(size, len(sizes))

    def view(each: View) -> str:
        if each.shape not in starts:
            starts[each.shape] = len(axes)
            axes.extend(map(place, each.shape))
        dtype = tvm.DataType(each.dtype)
        kind = len(each.shape), int(dtype.type_code), int(dtype.bits)
        return _row(numbers[each.storage], starts[each.shape], *kind)

    def storage(each: Storage) -> str:
        weight = 0 if each.weight is None else places[each.weight.data_ptr()]
        return _row(slots.get(each, "NO_SLOT"), place(each.bytes), weight)

    names = [_literal(each.name) for each in signature.inputs]
    called = [kernels(number) + each.kernel if each.kernel else "0" for each in plan.steps]
    lists = {
        "view": list(map(view, plan.views)),
        "step": [_row(k, len(s.arguments)) for k, s in zip(called, plan.steps, strict=True)],
        "storage": list(map(storage, storages)),
        "symbol": [
            _row(_literal(name), s.number, s.axis, s.factor, s.offset, *ranges_of(shapes)[name])
            for name, s in sources.items()
        ],
        "feature": _features(level),
    }
    counts = {f"{name}s": len(rows) for name, rows in lists.items()} | {
        "threads": signature.target.get("num-cores", 1),
        "inputs": len(plan.inputs),
        "outputs": len(plan.outputs),
        "slots": max(slots.values(), default=0) + 1,
        "sizes": len(sizes),
        "axes": len(axes),
        "input_alignment": plan.input_alignment,
    }
    return [
        *(f"int {k}(void *, const void *, int32_t, void *);" for k in sorted({*called} - {"0"})),
        f"static void compute_sizes{number}(const int64_t *symbols, int64_t *sizes) {{",
        *(f"sizes[{n}] = {_expression(to_json(s), list(sources))};" for s, n in sizes.items()),
        "}",
        f"static const plan plan{number} = {{",
        *(f".{name} = {count}," for name, count in counts.items()),
        *(f".{name} = (const {name}[]){_row(*rows, '{0}')}," for name, rows in lists.items()),
        f".axis = (const int32_t[]){_row(*axes, 0)},",
        f".input_names = (const char *const[]){_row(*names, 0)},",
        f".compute_sizes = compute_sizes{number}}};",
    ]


def _features(level: Level) -> list[str]:
    target, wanted, rows = level.target, level.features, []
    for where, text in _BITS.get(architecture(target.attrs.get("mtriple")), {}).items():
        for name, bit in zip(text.split()[::2], text.split()[1::2], strict=True):
            saved = next((s for each, s in _SAVED_REGISTERS.items() if name.startswith(each)), 0)
            rows += [_row(_literal(name), *where, bit, saved)] * (name in wanted)
    return rows


def _expression(size: Json, symbols: Sequence[str]) -> str:
    if not isinstance(size, list):
        return f"symbols[{symbols.index(size)}]" if isinstance(size, str) else f"INT64_C({size})"
    operands = [_expression(each, symbols) for each in size[1:]]
    if size[0] in "+*":
        return f"({f' {size[0]} '.join(operands)})"
    return f"size_{'div' if size[0] == '//' else 'min'}({', '.join(operands)})"


def _row(*fields: object) -> str:
    return f"{{{', '.join(map(str, fields))}}}"


def _literal(text: str) -> str:
    return '"' + "".join(f"\\{byte:03o}" for byte in text[:80].encode(errors="replace")) + '"'


def _comment(text: str) -> str:
    """A backslash at its end, also as a trigraph, would carry the comment into the next line."""
    return json.dumps(text.strip())[1:-1].rstrip("\\/")
