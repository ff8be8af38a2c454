"""A light kernel beside a heavy one. The cost model chooses its plan, and it isn't tuned."""

from collections.abc import Callable, Hashable, Sequence

from tvm import tirx

from harl.core.hardware import Hardware
from harl.graph.kernels.recipe import Recipe
from harl.graph.ops.tensor import Tensor
from harl.kernels.cpu.emitter import emitted
from harl.kernels.program import Program
from harl.kernels.rewrites import Rewrite
from harl.search_policies.sketches.plans.stored import StoredPlan
from harl.search_policies.sketches.plans.structures import first_structure
from harl.tir.printer import printed

_ATTRIBUTES = {"global_symbol": "main", "s_tir": True, "tirx.is_scheduled": True}


def planned(
    name: str,
    key: Hashable,
    program: Callable[[], Program],
    tensors: Sequence[Tensor],
    hardware: Hardware,
    rewrites: tuple[Rewrite, ...] = (),
) -> Recipe:
    """The last of the `tensors` is its result. The `program` has had the `rewrites` already."""
    parameters = [tirx.decl_buffer(t.shape, t.dtype, "buffer") for t in tensors]
    signature = tirx.PrimFunc(parameters, tirx.Evaluate(0)).with_attr(_ATTRIBUTES)

    def finish() -> tirx.PrimFunc:
        found = first_structure(program(), rewrites, hardware)
        instructions = StoredPlan.of(found, hardware).instructions
        nest = emitted(found.structure, found.knobs, hardware.cores, instructions)
        return printed(nest, signature)["main"]

    return Recipe(name, key, lambda: signature, tensors[:-1], tensors[-1:], finish=finish)
