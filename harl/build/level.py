"""A network's or an operator's code for one kind of CPU. A file may hold several such levels."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import tvm
from tvm.target import codegen

from harl.build.objects import write_objects
from harl.build.plan import Plan
from harl.core.errors import HarlError
from harl.core.scratch import scratch_folder
from harl.runtime.cpu import architecture
from harl.runtime.executor import MOST_AXES
from harl.runtime.signature import Signature

MOST_LEVELS = 100


@dataclass(frozen=True, eq=False)
class Level:
    kernels: Sequence[tvm.runtime.Module]
    """LLVM's modules."""
    plan: Plan
    signature: Signature

    @cached_property
    def objects(self) -> list[bytes]:
        with scratch_folder() as folder:
            return [each.read_bytes() for each in write_objects(self.kernels, folder)]

    @cached_property
    def target(self) -> tvm.target.Target:
        return tvm.target.Target(self.signature.target)

    @property
    def features(self) -> set[str]:
        return set(map(str, codegen.llvm_get_cpu_features(self.target)))

    @property
    def calls_tvm(self) -> bool:
        """Whether a kernel calls into TVM's own libraries."""
        return any(b"GetFuncFromEnv" in each for each in self.objects)

    @property
    def axes(self) -> int:
        """That the executor's struct of a tensor has room for."""
        return max(MOST_AXES, *(len(each.shape) for each in self.plan.inputs + self.plan.outputs))

    @property
    def weights(self) -> dict[int, tvm.runtime.Tensor]:
        """By their addresses."""
        found = (each.storage.weight for each in self.plan.views)
        return {each.data_ptr(): each for each in found if each is not None}


def require_sequence(fallbacks: object, kind: type) -> None:
    if not isinstance(fallbacks, Sequence) or not all(isinstance(x, kind) for x in fallbacks):
        raise HarlError(
            "fallbacks must be a list of other results of the same call, each for another CPU. "
            "Get one with a target such as 'llvm -mcpu=x86-64-v3', and max_trials=0."
        )


def ordered(levels: Sequence[tuple[Level | None, Hashable]]) -> list[Level]:
    """Those that need the most come first. Each is given with what identifies its work.

    None stands for a GPU's result.
    """
    found = [each for each, _ in levels if each is not None]
    if len(found) < len(levels):
        raise HarlError("A standalone export, or one with fallbacks, is for CPUs and not a GPU.")
    if len(found) > MOST_LEVELS:
        raise HarlError(f"A file holds at most {MOST_LEVELS} kinds of CPU.")
    if len({architecture(each.target.attrs.get("mtriple")) for each in found}) > 1:
        raise HarlError("The fallbacks are for another architecture. Export a file for each.")
    calls = {replace(each.signature, target={}).to_json() for each in found}
    if len(calls) > 1 or len({work for _, work in levels}) > 1:
        raise HarlError(
            "A fallback has other inputs, operators or weights. Tune the same work for each CPU."
        )
    if found[1:] and any(each.calls_tvm for each in found):
        raise HarlError("A kernel calls into TVM's own libraries, so it can't have fallbacks.")
    return sorted(found, key=lambda each: -len(each.features))
