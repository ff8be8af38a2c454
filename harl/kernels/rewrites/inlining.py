"""Inlining, as far as the work that it repeats stays within a bound."""

from collections import defaultdict
from dataclasses import replace

from harl.kernels.expr import TRUE, Expr, Var, nodes, substituted, terms_of
from harl.kernels.program import Program, Stage, guarded
from harl.kernels.work import elements, outermost, scatter_of, steps, table_axes, with_loops, work

MOST_NODES = 400
"""In a stage that results. It keeps the time linear in the count of stages, and builds short."""
_DEEPEST = 2
"""Reductions inside one another."""


def inlined(program: Program, extra_work: float, *, nest: bool) -> Program:
    """Equal loads of a stage count once. Stages that nothing reads are dropped.

    With `nest`, a reduction may be inlined into the steps of another.
    """
    arguments = {each.name for each in program.arguments}
    kept: dict[int, Stage] = {}
    readers: defaultdict[str, set[int]] = defaultdict(set)
    for number, stage in reversed(list(enumerate(program.stages))):
        names = {each.name for each in stage.outputs}
        users = {user for name in names for user in readers[name]}
        new = None
        if stage.scan is None and not scatter_of(stage) and not names & arguments:
            old = {user: kept[user] for user in users}
            if not old or _pays(program, stage, list(old.values()), extra_work, nest):
                new = {user: inlined_into(stage, reader) for user, reader in old.items()}
                too_large = (len(list(nodes(each.values))) > MOST_NODES for each in new.values())
                new = None if any(too_large) else new
        new = {number: stage} if new is None else new
        kept |= new
        for each in stage.loads:
            readers[each.value.name] |= new.keys()
    return replace(program, stages=tuple(kept[number] for number in sorted(kept)))


def pruned(program: Program) -> Program:
    """Without the stages that nothing reads."""
    needed, kept = {each.name for each in program.arguments}, []
    for stage in reversed(program.stages):
        if any(each.name in needed for each in stage.outputs):
            needed.update(each.value.name for each in stage.loads)
            kept.append(stage)
    return replace(program, stages=tuple(reversed(kept)))


def _pays(program: Program, stage: Stage, readers: list[Stage], extra: float, nest: bool) -> bool:
    depth = max(len(loops) for _, loops in with_loops(stage.values))
    if table_axes(stage):
        return not depth and len(readers) == 1 and _extends_table(stage, readers[0])
    uses: dict[tuple[object, ...], float] = {}
    for reader in readers:
        for node, loops in with_loops(reader.values):
            if node.op != "load" or node.value not in stage.outputs:
                continue
            is_plain = node.args[0] is TRUE and all(map(_is_affine, node.args[1:]))
            if depth and (not is_plain or (loops and (not nest or depth + len(loops) > _DEEPEST))):
                return False
            if depth and scatter_of(reader):
                return False
            count = elements(program, reader) * steps(program, loops)
            # A border around a stage repeats none of its work.
            is_border = (
                not loops and node.free >= set(reader.axes) and all(map(_is_affine, node.args[1:]))
            )
            is_border &= node.args[0] is not TRUE and len(reader.axes) == len(stage.axes)
            uses[(reader, *node.args)] = (
                min(count, elements(program, stage)) if is_border else count
            )
    repeats = sum(uses.values()) / max(elements(program, stage), 1)
    if depth:
        return repeats <= 1 and len(readers) == 1
    is_view = stage.values[0].op == "load" and all(map(_is_affine, stage.values[0].args[1:]))
    added = max(work(program, stage) - 1, 0 if is_view else 1) * (repeats - 1)
    return added <= extra


def _extends_table(stage: Stage, reader: Stage) -> bool:
    """Whether the two become one table, whose entries share all that the stage computes."""
    loads = [each for each in reader.loads if each.value in stage.outputs]
    is_plain = all(i.op == "const" or i in reader.axes for each in loads for i in each.args[1:])
    if not is_plain or not table_axes(reader) or outermost(reader.values):
        return False
    tables, used = table_axes(inlined_into(stage, reader)), loads[0].free
    is_whole = len(tables) == len(table_axes(stage)) + len(table_axes(reader))
    return is_whole and used >= set(reader.axes) - set(table_axes(reader))


def _is_affine(index: Expr) -> bool:
    return all(isinstance(atom, Var) for atom in terms_of(index)[0])


def inlined_into(stage: Stage, reader: Stage) -> Stage:
    def change(node: Expr) -> Expr:
        if node.op != "load" or node.value not in stage.outputs:
            return node
        value = stage.values[stage.outputs.index(node.value)]
        values = substituted([value], dict(zip(stage.axes, node.args[1:], strict=True)))
        return (values if node.args[0] is TRUE else guarded(values))[0]

    return reader.changed(change)
