"""How often each node of a stage is computed, and how many instructions it takes."""

import functools
import itertools
import math
from collections.abc import Sequence

from harl.core.dtypes import is_float
from harl.kernels.expr import INDEX, Expr, Reduction, Var, index, nodes, substituted, terms_of
from harl.kernels.program import Program, Scatter, Stage, loads_in

_FREE = ("const", "var", "load", "reduce", "result", "bitcast")
_SIMPLE = {"add", "sub", "min", "max", "lt", "le", "eq", "and", "or", "xor", "not", "shl", "shr"}
_SIMPLE |= {"select", "cast", "abs", "isnan", "floor", "ceil", "trunc", "rint", "linear"}
_SIMPLE |= {"spare"}
_INSTRUCTIONS = {"mul": 1, "fma": 1, "div": 8, "sqrt": 10, "rsqrt": 18, "exp": 11, "sigmoid": 20}
_INSTRUCTIONS |= {"tanh": 20, "erf": 22, "log": 18, "round": 4, "popcount": 4, "clz": 4}
_INSTRUCTIONS |= {"share": 11, "dot_uint8": 1, "dot_int8": 1, "dot_bfloat16": 1, "word": 8}
_RARE_FUNCTION, _LIBRARY_CALL, _INTEGER_DIVISION = 80, 300, 6
_LOADED_EXTENT = 16
_TAKEN = 0.92
"""Of spare steps. A causal mask leaves about half, and most other masks nearly all."""
_LONGEST_TABLE, _LARGEST_TABLE = 8, 216


def instructions(node: Expr) -> float:
    """For one vector, in units of a multiplication."""
    if node.op in _FREE or node.op in _SIMPLE:
        return 0.7 * (node.op in _SIMPLE)
    if node.op in ("div", "mod", "floordiv", "floormod") and not is_float(node.dtype):
        return _INTEGER_DIVISION * (1 if node.args[1].op == "const" else 10)
    if node.dtype == "float64" and node.op not in ("mul", "fma", "div", "sqrt", "rsqrt"):
        return _LIBRARY_CALL
    return _INSTRUCTIONS.get(node.op, _RARE_FUNCTION)


def with_loops(values: Sequence[Expr]) -> list[tuple[Expr, tuple[Expr, ...]]]:
    """Each node, with the reductions whose steps compute it, outermost first."""
    return _with_loops(tuple(values))


@functools.lru_cache(maxsize=1024)
def _with_loops(values: tuple[Expr, ...]) -> list[tuple[Expr, tuple[Expr, ...]]]:
    found = []
    owners: dict[Var, Expr] = {}
    loops: dict[Expr, tuple[Expr, ...]] = {}
    for node in reversed(list(nodes(values))):
        around = [loops[owners[each]] for each in node.free if each in owners]
        outer = max(around, key=len, default=())
        if node.op == "reduce":
            owners |= dict.fromkeys((*node.value[0], *node.value[1]), node)
            loops[node] = (*outer, node)
        found.append((node, outer))
    return found


def outermost(values: Sequence[Expr]) -> list[Reduction]:
    """The reductions that lie in no other's steps."""
    return [Reduction.of(x) for x, loops in with_loops(values) if x.op == "reduce" and not loops]


def mean_extents(program: Program, node: Expr) -> list[float]:
    """Of a reduction's axes. Where the data decide, it is a guess."""

    reduction = Reduction.of(node)

    def mean(extent: Expr) -> float:
        if extent.op == "spare":
            most = program.typical(extent.args[1])
            return most * _TAKEN if most > 1 else 1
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


@functools.lru_cache(maxsize=4096)
def work(program: Program, stage: Stage) -> float:
    """The instructions and the loads for one element."""
    total = sum(
        (instructions(node) * (node.dtype != INDEX) + (node.op == "load")) * steps(program, loops)
        for node, loops in with_loops(entries(stage, stage.values))
    )
    return total / math.prod(each.extent.value for each in table_axes(stage))


@functools.lru_cache(maxsize=4096)
def table_axes(stage: Stage) -> tuple[Var, ...]:
    """Short axes that pick among expressions, as the rows of a constant matrix do.

    They are unrolled whole, so that no test is left, and the entries share their subexpressions.
    """
    if stage.scan is not None or scatter_of(stage):
        return ()
    tests = (x.args[0].free for x in nodes(stage.values) if x.op == "eq" and len(x.free) == 1)
    tested = frozenset[Var]().union(*tests)
    found = tuple(a for a in stage.axes if a in tested and a.extent.high <= _LONGEST_TABLE)
    is_fixed = all(each.extent.op == "const" for each in found)
    fits = is_fixed and math.prod(each.extent.value for each in found) <= _LARGEST_TABLE
    return found if fits else ()


@functools.lru_cache(maxsize=4096)
def entries(stage: Stage, values: tuple[Expr, ...]) -> tuple[Expr, ...]:
    """These values at each index of the stage's table axes."""
    for each in table_axes(stage):
        places = ({each: index(n)} for n in range(each.extent.value))
        values = tuple(itertools.chain(*(substituted(values, at) for at in places)))
    return values


def branch_of(values: Sequence[Expr]) -> Expr | None:
    """A test of indices that picks one of two operands, as a concatenation's does."""
    (value, *others), test = values, values[0].args[0] if values[0].op == "select" else None
    if test is None or others or loads_in([test]) or outermost(values):
        return None
    return test if all(loads_in([each]) for each in value.args[1:]) else None


def branched_axes(values: Sequence[Expr]) -> set[Var]:
    """Those that its branches test."""
    if (test := branch_of(values)) is None:
        return set()
    return set(test.free).union(*(branched_axes([each]) for each in values[0].args[1:]))


def panel_of(node: Expr) -> tuple[Var, int] | None:
    """The axis and the width, if a load has the form `[n // width, ..., n % width]`."""
    indices = node.args[1:] if node.op == "load" else ()
    if len(indices) < 3 or indices[-1].op != "floormod" or indices[-1].args[1].op != "const":
        return None
    column, width = indices[-1].args[0], indices[-1].args[1].value
    is_apart = any(column // width in terms_of(each)[0] for each in indices[:-2])
    is_wide = width >= 4 and width.bit_count() == 1
    return (column, width) if isinstance(column, Var) and is_apart and is_wide else None


@functools.lru_cache(maxsize=4096)
def panels_of(stage: Stage) -> dict[Var, int]:
    """Its axes along which an operand lies in panels, with their widths."""
    found = filter(None, map(panel_of, stage.loads))
    return {column: width for column, width in found if column in stage.axes}


@functools.lru_cache(maxsize=64)
def by_work(program: Program) -> list[int]:
    """The numbers of its stages, the one with the most work first."""
    totals = [work(program, each) * elements(program, each) for each in program.stages]
    return sorted(range(len(totals)), key=lambda number: -totals[number])


scatter_of = functools.lru_cache(maxsize=4096)(Scatter.of)
