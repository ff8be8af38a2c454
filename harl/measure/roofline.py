"""Kernels that take a task's arguments, and do only its arithmetic, or only its memory traffic.

Timed in turn with the task's incumbent, they say how much faster a schedule of it could be.
"""

import math

import tvm
from tvm.script import tirx

from harl.core.hardware import Hardware
from harl.kernels.rewrites import rewritten, winograd
from harl.measure.arguments import arguments_of
from harl.measure.check import Role
from harl.search_policies.sketches.contraction import contraction_of
from harl.search_policies.sketches.plans.schedules import read
from harl.search_policies.sketches.settings import RULES
from harl.tir.blocks import blocks_of
from harl.tir.variables import is_varying

_KERNEL = """
@T.prim_func(s_tir=True)
def main({parameters}):
    T.func_attr({{"tirx.noalias": True}})
{flattened}
    for core in T.parallel({cores}):
        sums = T.alloc_buffer(({chains}, {lanes}), "float32")
        for chain in T.unroll({chains}):
            for lane in T.vectorized({lanes}):
                sums[chain, lane] = flat0[lane] + T.Cast("float32", chain)
{body}
        for chain in T.unroll(1, {chains}):
            for lane in T.vectorized({lanes}):
                sums[0, lane] = sums[0, lane] + sums[chain, lane]
        for lane in T.vectorized({lanes}):
            flat{output}[core * {lanes} + lane] = sums[0, lane]
"""
_LOOP = """
        for step in range({steps}):
            for chain in T.unroll({chains}):
                for lane in T.vectorized({lanes}):
                    {statement}
"""


def roofline_kernels(mod: tvm.IRModule, hardware: Hardware) -> list[tvm.IRModule]:
    """None unless all arguments are float32 of fixed shapes, and the last is an output."""
    if is_varying(mod["main"]):
        return []
    arguments, cores, lanes = arguments_of(mod), hardware.cores, hardware.lanes(4)
    sizes = [math.prod(each.shape) for each in arguments]
    if {each.dtype for each in arguments} != {"float32"} or arguments[-1].role is not Role.OUTPUT:
        return []
    if min(sizes[0], sizes[-1]) < cores * lanes:
        return []

    def kernel(chains: int, loops: list[tuple[int, str]]) -> tvm.IRModule:
        """Each loop has a count of elements, which the cores share, and a statement for one."""
        body, shape = "", {"chains": chains, "lanes": lanes}
        for count, statement in loops:
            if steps := count // (cores * chains * lanes):
                at = f"((core * {steps} + step) * {chains} + chain) * {lanes} + lane"
                body += _LOOP.format(steps=steps, statement=statement.format(at=at), **shape)
        parameters = (f'a{i}: T.Buffer({a.shape}, "float32")' for i, a in enumerate(arguments))
        flattened = (
            f'    flat{i} = T.decl_buffer(({size},), "float32", data=a{i}.data)'
            for i, size in enumerate(sizes)
        )
        text = _KERNEL.format(
            parameters=", ".join(parameters),
            flattened="\n".join(flattened),
            body=body,
            cores=cores,
            output=len(sizes) - 1,
            **shape,
        )
        return tvm.IRModule({"main": tvm.script.from_source(text, {"T": tirx})})

    moves = [
        (size, f"flat{i}[{{at}}] = sums[chain, lane]")
        if argument.role is Role.OUTPUT
        else (size, f"sums[chain, lane] = sums[chain, lane] + flat{i}[{{at}}]")
        for i, (argument, size) in enumerate(zip(arguments, sizes, strict=True))
    ]
    products = sum(block.iterations for block in blocks_of(mod) if contraction_of(block))
    if not isinstance(program := read(mod), str):
        plain = rewritten(program, (), cores, hardware.vector_bytes)
        products = int(products * winograd.fewest_products(plain))
    multiply_add = "sums[chain, lane] = sums[chain, lane] * T.float32(0.75) + T.float32(1)"
    kernels = [kernel(RULES.sums, moves)]
    return kernels + [kernel(hardware.registers // 2, [(products, multiply_add)])] * bool(products)
