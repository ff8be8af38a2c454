"""Reading a PrimFunc as a `Program`.

Its statements become a list of writes (`loops`). Each write is solved for the steps that reach a
given element (`writes`), and a buffer's writes are composed in order to give its stage. That is
right only if every other load sees an element's last value, which is checked.
"""

from collections.abc import Sequence

from tvm import tirx

from harl.kernels.expr import Buffer, Expr, Var, axis, const, select
from harl.kernels.program import Program, Scatter, Stage, UnsupportedError, loads_in
from harl.tir.reader.loops import Statements, Write
from harl.tir.reader.scans import scanned
from harl.tir.reader.writes import Solved, is_complete, reduced


def program_of(func: tirx.PrimFunc) -> Program:
    """It raises `UnsupportedError` for whatever a `Program` can't say exactly."""
    statements = Statements(func)
    families = _families(statements.writes)
    _require_final_loads(statements.writes, families, statements.arguments)
    stages, partial = [], set[Buffer]()
    for family in families:
        stage, is_whole = _composed(family)
        stages.append(stage)
        partial.update(() if is_whole else stage.outputs)
    stages = _with_scans(stages, statements.arguments)
    for stage in stages:
        if partial.intersection(stage.outputs):
            raise UnsupportedError(f"it may write only a part of {stage.name}")
        if any(each.free - {*stage.axes, *statements.sizes} for each in stage.values):
            raise UnsupportedError(f"the start of {stage.name} depends on its reduction's axis")
    return Program(statements.arguments, tuple(stages), statements.sizes)


def _families(writes: Sequence[Write]) -> list[list[Solved]]:
    """The writes of each stage, which has all the buffers that are ever stored together.

    The stages are in the order of their last writes.
    """
    together: dict[Buffer, frozenset[Buffer]] = {}
    for write in writes:
        joined = frozenset(write.values).union(*(together.get(each, ()) for each in write.values))
        together |= dict.fromkeys(joined, joined)
    families: dict[frozenset[Buffer], list[Solved]] = {}
    for write in writes:
        family = families.pop(key := together[next(iter(write.values))], [])
        axes = family[0].axes if family else _axes(write)
        families[key] = [*family, Solved(write, axes)]
    return list(families.values())


def _axes(write: Write) -> tuple[Var, ...]:
    names = (x.value if x in write.loops else f"axis{n}" for n, x in enumerate(write.indices))
    return tuple(map(axis, names, write.shape))


def _require_final_loads(
    writes: Sequence[Write], families: Sequence[Sequence[Solved]], arguments: Sequence[Buffer]
) -> None:
    """A write may load its own element, as its earlier writes left it. Others must be finished."""
    position = {write: number for number, write in enumerate(writes)}
    writers: dict[Buffer, list[Solved]] = {}
    for solved in (each for family in families for each in family):
        for buffer in solved.write.values:
            for earlier in writers.setdefault(buffer, []):
                if not earlier.precedes(solved.write, solved.write.indices, in_text=True):
                    raise UnsupportedError(f"it writes {buffer.name} by turns in several places")
            writers[buffer].append(solved)
    for solved in (each for family in families for each in family):
        write = solved.write
        for node in loads_in(solved.expressions):
            buffer, indices = node.value, node.args[1:]
            if buffer not in writers and buffer not in arguments:
                raise UnsupportedError(f"it reads {buffer.name}, which it never writes")
            if (buffer not in write.values or indices != write.indices) and not all(
                each.precedes(write, indices, in_text=position[each.write] < position[write])
                for each in writers.get(buffer, ())
            ):
                raise UnsupportedError(f"it reads {buffer.name} before it has finished writing it")


def _composed(family: Sequence[Solved]) -> tuple[Stage, bool]:
    """A stage from its writes, and whether they give every element a value."""
    axes, is_scatter = family[0].axes, False
    pieces: dict[Buffer, dict[Expr, Expr]] = {}  # A value for each test. A later one overrides.
    for solved in family:
        cover, own, reduction = solved.values()
        starts, used = [], frozenset[Var]().union(*(each.free for each in reduction.updates))
        for buffer, total in own.items():
            earlier = pieces.setdefault(buffer, {})
            if earlier and (last := next(reversed(earlier))) is cover:
                starts.append(earlier[last])
            elif is_complete(list(earlier), axes):
                starts.append(_merged(earlier))
            elif total in used or reduction.axes:
                raise UnsupportedError(f"it updates {buffer.name} in place, without a first value")
            else:
                starts.append(const(0, buffer.dtype))
        for buffer, value in zip(own, reduced(reduction, starts), strict=True):
            pieces[buffer].pop(cover, None)
            pieces[buffer][cover] = value
        moving = set(solved.write.loops) - solved.steps.keys()
        is_scatter |= any(not each.free.isdisjoint(moving) for each in solved.write.indices)
    stage = Stage(tuple(pieces), axes, tuple(map(_merged, pieces.values())))
    if is_scatter and Scatter.of(stage) is None:
        raise UnsupportedError(
            f"it stores to {stage.name} at computed indices, other than by adding, multiplying or "
            "taking a minimum or maximum"
        )
    return stage, all(is_complete(list(each), axes) for each in pieces.values())


def _merged(pieces: dict[Expr, Expr]) -> Expr:
    (_, merged), *later = pieces.items()
    for cover, value in later:
        merged = select(cover, value, merged)
    return merged


def _with_scans(stages: Sequence[Stage], arguments: Sequence[Buffer]) -> list[Stage]:
    """A stage that loads its own outputs, or a later stage's, begins a scan that ends there."""
    position = {each: number for number, stage in enumerate(stages) for each in stage.outputs}
    ordered, inlined = list[Stage](), set[Stage]()
    first, last, carried = 0, 0, set[Buffer]()
    for number, stage in enumerate(stages):
        ahead = {each.value for each in stage.loads if position.get(each.value, -1) >= number}
        carried |= ahead
        if number == (last := max([last, number, *map(position.__getitem__, ahead)])):
            scan, *rest = scanned(stages[first : last + 1], carried) if carried else [stage]
            ordered += [scan, *rest]
            inlined.update(rest)
            first, carried = number + 1, set()
    needed, kept = set(arguments), []
    for stage in reversed(ordered):
        if stage not in inlined or needed.intersection(stage.outputs):
            needed.update(each.value for each in stage.loads)
            kept.append(stage)
    return kept[::-1]
