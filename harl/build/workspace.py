"""The scratch memory that a kernel asks the runtime for, read off its lowered program."""

from collections.abc import Iterator

import tvm
from tvm import tirx

from harl.build.lowering import passes_for
from harl.build.pass_context import Passes
from harl.core.goal import Goal
from harl.core.hardware import STACK_BYTES
from harl.search_policies.describe.slopes import evaluate
from harl.search_policies.sketches.plans.schedules import Scheduled
from harl.tir.blocks import identity
from harl.tir.traces import ignoring_schedule_errors
from harl.tir.variables import Variables

_ALLOCATING_PASS = "tirx.LowerTVMBuiltin"


@tvm.instrument.pass_instrument
class Meter:
    """Among a build's instruments, it finds the most that the kernel holds at once."""

    def __init__(self, target: tvm.target.Target, func: tirx.PrimFunc | None) -> None:
        """Where the function's sizes vary, that is at the end of its cell."""
        self._threads = int(target.attrs.get("num-cores", 1))
        self._least = STACK_BYTES if target.kind.name == "llvm" else 0
        self.found: list[int] = []
        self._largest = Variables.of(func).largest if func else {}
        self._bound: dict[int, tvm.ir.Expr] = {}

    def run_before_pass(self, mod: tvm.IRModule, info: tvm.transform.PassInfo) -> None:
        if info.name == _ALLOCATING_PASS:
            self.found += [self._peak(func.body) for func in mod.functions.values()]

    def _peak(self, node: tirx.Stmt) -> int:
        """A buffer lives to the end of the sequence that allocates it."""
        if isinstance(node, tirx.For):
            threads = self._threads if node.kind == tirx.ForKind.PARALLEL else 1
            return self._peak(node.body) * min(threads, self._count(node.extent, threads))
        if isinstance(node, tirx.IfThenElse):
            return max(self._peak(node.then_case), self._peak(node.else_case))
        if not isinstance(node, tirx.SeqStmt | tirx.AllocBuffer):
            return self._peak(node.body) if hasattr(node, "body") else 0
        held = peak = 0
        for statement in _flat(node):
            if isinstance(statement, tirx.AllocBuffer):
                size = statement.buffer.dtype.itemsize
                for extent in statement.buffer.shape:
                    size *= self._count(extent)
                on_stack = size < self._least and statement.buffer.scope() == "global"
                held += 0 if on_stack else size
                peak = max(peak, held)
            elif isinstance(statement, tirx.Bind):
                self._bound[identity(statement.var)] = statement.value
            elif not isinstance(statement, tirx.BufferStore):
                peak = max(peak, held + self._peak(statement))
        return peak

    def _count(self, extent: tvm.ir.Expr, unknown: int = 1) -> int:
        return evaluate(extent, self._value) or unknown

    def _value(self, var: tirx.Var) -> int | None:
        """Lowering makes the sizes anew, so they are known by their names. It also binds common
        subexpressions to variables."""
        if (size := self._largest.get(str(var.name))) is not None:
            return size
        return evaluate(self._bound.get(identity(var)), self._value)


class Cap:
    """It keeps a schedule that needs too much from being built."""

    def __init__(self, goal: Goal, target: tvm.target.Target) -> None:
        self._goal, self._target = goal, target
        self.needs: list[int] = []
        """Those of the schedules that it has refused."""

    def admits(self, schedule: Scheduled) -> bool:
        if self._goal.max_workspace_bytes is None:
            return True
        with ignoring_schedule_errors():  # Its build will then say what is wrong.
            need = workspace_bytes(schedule.mod, self._target)
            if not self._goal.admits(need):
                self.needs.append(need)
                return False
        return True


def workspace_bytes(mod: tvm.IRModule, target: tvm.target.Target) -> int:
    bound = tirx.transform.BindTarget(target.with_host(target.host or target))(mod)
    with passes_for(mod, Passes.current()).without("tirx.CommonSubexprElim").context([]):
        lowered = tirx.get_default_tir_pipeline(target)[0](bound)
    meter = Meter(target, mod["main"])
    hosts = [f for f in lowered.functions.values() if f.attrs["target"].kind.name == "llvm"]
    return max((int(meter._peak(func.body)) for func in hosts), default=0)


def _flat(node: tirx.Stmt) -> Iterator[tirx.Stmt]:
    if isinstance(node, tirx.SeqStmt):
        for child in node.seq:
            yield from _flat(child)
    else:
        yield node
