"""How often each node of a stage is computed, and how many instructions it takes."""

import functools
import math
from collections.abc import Iterator, Sequence

from harl.core.dtypes import is_float
from harl.kernels.expr import INDEX, Expr, Reduction, Var, nodes
from harl.kernels.program import Program, Scatter, Stage, loads_in

_FREE = ("const", "var", "load", "reduce", "result", "bitcast")
_SIMPLE = {"add", "sub", "min", "max", "lt", "le", "eq", "and", "or", "xor", "not", "shl", "shr"}
_SIMPLE |= {"select", "cast", "abs", "isnan", "floor", "ceil", "trunc", "rint", "linear"}
_INSTRUCTIONS = {"mul": 1, "fma": 1, "div": 8, "sqrt": 10, "rsqrt": 18, "exp": 11, "sigmoid": 20}
_INSTRUCTIONS |= {"tanh": 20, "erf": 22, "log": 18, "round": 4, "popcount": 4, "clz": 4}
_RARE_FUNCTION, _LIBRARY_CALL, _INTEGER_DIVISION = 80, 300, 6
_LOADED_EXTENT = 16


def instructions(node: Expr) -> float:
    """For one vector, in units of a multiplication."""
    if node.op in _FREE or node.op in _SIMPLE:
        return 0.7 * (node.op in _SIMPLE)
    if node.op in ("div", "mod", "floordiv", "floormod") and not is_float(node.dtype):
        return _INTEGER_DIVISION * (1 if node.args[1].op == "const" else 10)
    if node.dtype == "float64" and node.op not in ("mul", "fma", "div", "sqrt", "rsqrt"):
        return _LIBRARY_CALL
    return _INSTRUCTIONS.get(node.op, _RARE_FUNCTION)


def with_loops(values: Sequence[Expr]) -> Iterator[tuple[Expr, tuple[Expr, ...]]]:
    """Each node, with the reductions whose steps compute it, outermost first."""
    owners: dict[Var, Expr] = {}
    loops: dict[Expr, tuple[Expr, ...]] = {}
    for node in reversed(list(nodes(values))):
        around = [loops[owners[each]] for each in node.free if each in owners]
        outer = max(around, key=len, default=())
        if node.op == "reduce":
            owners |= dict.fromkeys((*node.value[0], *node.value[1]), node)
            loops[node] = (*outer, node)
        yield node, outer


def outermost(values: Sequence[Expr]) -> list[Reduction]:
    """The reductions that lie in no other's steps."""
    return [Reduction.of(x) for x, loops in with_loops(values) if x.op == "reduce" and not loops]


def mean_extents(program: Program, node: Expr) -> list[float]:
    """Of a reduction's axes. Where the data decide, it is a guess."""

    reduction = Reduction.of(node)

    def mean(extent: Expr) -> float:
        if extent.free <= program.sizes.keys() and not loads_in([extent]):
            return program.typical(extent)
        if extent.op == "select":  # A fallback, which ordinary data don't need.
            return 0
        if extent.high - extent.low < 2**24:
            return (max(extent.low, 0) + extent.high) / 2
        # As in a sparse matrix: the rows share out the array that their steps run along.
        steps = {a for a, own in zip(*reduction[:2], strict=True) if own is extent}
        arrays = [x for x in loads_in(reduction.updates) if x.args[1:] and steps & x.args[1].free]
        rows = [x for x in loads_in([extent]) if x.args[1:]]
        if not arrays or not rows:
            return _LOADED_EXTENT
        return program.typical(arrays[0].value.shape[0]) / program.typical(rows[0].value.shape[0])

    return list(map(mean, reduction.extents))


def steps(program: Program, loops: Sequence[Expr]) -> float:
    return math.prod(n for each in loops for n in mean_extents(program, each))


def elements(program: Program, stage: Stage) -> int:
    """For which its values are computed. A scatter does that once for all of its places."""
    scatter = scatter_of(stage)
    apart = (each for each in stage.axes if not scatter or each not in scatter.places)
    return math.prod(program.typical(each.extent) for each in apart)


def work(program: Program, stage: Stage) -> float:
    """The instructions and the loads for one element."""
    return sum(
        (instructions(node) * (node.dtype != INDEX) + (node.op == "load")) * steps(program, loops)
        for node, loops in with_loops(stage.values)
    )


@functools.lru_cache(maxsize=64)
def by_work(program: Program) -> list[int]:
    """The numbers of its stages, the one with the most work first."""
    totals = [work(program, each) * elements(program, each) for each in program.stages]
    return sorted(range(len(totals)), key=lambda number: -totals[number])


scatter_of = functools.lru_cache(maxsize=4096)(Scatter.of)
