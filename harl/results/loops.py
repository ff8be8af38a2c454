"""A plan as a short loop nest, for people to read."""

import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from harl.core import units
from harl.core.dtypes import bits
from harl.kernels import plan as cpu
from harl.kernels.expr import Expr, Reduction, Var, nodes, terms_of
from harl.kernels.gpu import plan as gpu
from harl.kernels.program import Fold, Program, Stage, loads_in
from harl.kernels.structure import Group, Member
from harl.kernels.work import mean_extents, outermost

_INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/", "floordiv": "//", "floormod": "%"}
_INFIX |= {"lt": "<", "le": "<=", "eq": "==", "and": "&", "or": "|"}
_TOTALS = {"add": "sum", "mul": "product"}
_MOST_NODES, _MOST_LETTERS = 40, 64
"""A longer expression is shown by what it reads."""
_Line = tuple[int, str, str]
"""Its depth, its code and its comment."""
_Names = Mapping[Expr, str]


def loops_of(knobs: cpu.KnobSpace, values: Sequence[int], cores: int) -> list[str]:
    """`values` are those of the knobs."""
    lines, program = list[_Line](), knobs.structure.program
    for group, plan in zip(knobs.groups, knobs.plans(np.array([values], np.int64)), strict=True):
        assert isinstance(plan, cpu.GroupPlan | gpu.BlockPlan)
        lines += _group(program, group, plan, cores)
    codes = ["  " * depth + code for depth, code, _ in lines]
    width = min(max(map(len, codes)), _MOST_LETTERS)
    pairs = zip(codes, lines, strict=True)
    return [f"{code:<{width}}  # {note}" if note else code for code, (_, _, note) in pairs]


def _group(
    program: Program, group: Group, plan: cpu.GroupPlan | gpu.BlockPlan, cores: int
) -> Iterator[_Line]:
    names = list(_named([*group.last.stage.axes, *group.blocked[:1]]).values())
    tiles = [each.item() for each in plan.tile]
    cut = [
        n for n in group.cut_axes if n < len(group.last.stage.axes) and tiles[n] < plan.extents[n]
    ]
    if isinstance(plan, cpu.GroupPlan):
        threads = min(cores, plan.jobs.item()) if plan.threads.item() else 1
        note = f"{units.count(plan.jobs.item(), 'tile')}, on {units.count(threads, 'thread')}"
        cut, steps = cut[:: -1 if plan.columns_first.item() else 1], [n.item() for n in plan.step]
    else:
        note = f"{units.count(plan.blocks.item(), 'block')} of {plan.threads.item()} threads"
        steps, tiles = tiles, [*tiles[: len(group.last.stage.axes)], plan.extents[-1]]
    loops = [(f"for {names[n]}_tile in range(0, {plan.extents[n]}, {tiles[n]}):", "") for n in cut]
    loops = [(loops[0][0], note), *loops[1:]] if loops else [("for tile in range(1):", note)]
    if group.in_lockstep and (n := group.slide) is not None:
        loops.insert(
            0, (f"for {names[n]} in range({plan.extents[n]}):", "the threads meet after each")
        )
    yield from ((depth, *each) for depth, each in enumerate(loops))
    slide = None if group.in_lockstep else group.slide
    slides = slide is not None and steps[slide] < tiles[slide]
    for sliding in (False, True):
        if sliding and slides and slide is not None:
            how = "the reduction, in blocks" if group.blocked else "the tile slides"
            yield (
                len(loops),
                f"for {names[slide]}_step in range(0, {tiles[slide]}, {steps[slide]}):",
                how,
            )
        for number, member in enumerate(group.members):
            if group.slides[number] == sliding:
                block = steps[-1] if group.blocked and member is group.last else None
                own = _member(program, member, plan.members[number], block)
                where = _storage(program, group, number, plan.members[number])
                *body, (depth, code, _) = own
                for each in [*body, (depth, code, where)]:
                    yield each[0] + len(loops) + (sliding and slides), *each[1:]


def _member(
    program: Program, member: Member, plan: cpu.MemberPlan | gpu.MemberPlan, block: int | None
) -> Iterator[_Line]:
    stage, style, notes = member.stage, member.style, dict[int | None, tuple[int, str]]()
    reductions = outermost(stage.values)
    inner = [a for x in nodes(stage.values) if x.op == "reduce" for a in Reduction.of(x).axes]
    names = _named([*stage.axes, *inner])
    if isinstance(plan, cpu.MemberPlan):
        extents, order = (
            plan.computed,
            member.loop_order(vector_outside=bool(plan.vector_outside.item())),
        )
        rows, vectors = plan.rows.item(), plan.vectors.item()
        lanes = f"{units.count(vectors, 'vector')} of {member.lanes} lanes"
        notes = {style.row: (rows, f"{rows} rows in registers" * (rows > 1))}
        notes[style.vector] = vectors * member.lanes, lanes
    else:
        extents, order, lanes = plan.extents, list(range(len(stage.axes))), "shared among threads"
        owner = "each warp, on tensor cores" if style.tensor else "each thread"
        notes = {
            n: (x.item(), f"{x.item()} for {owner}") for n, x in enumerate(plan.counts) if x > 1
        }
    depth = 0
    for number in (n for n in order if extents[n].item() > 1):
        step, note = notes.get(number, (1, ""))
        span = f"0, {extents[number].item()}, {step}" if step > 1 else extents[number].item()
        note = note or "in order: a scan" * (stage.axes[number] is stage.scan)
        yield depth, f"for {names[stage.axes[number]]} in range({span}):", note
        depth += 1
    for reduction in reductions:
        fold = Fold.of(reduction)
        total = _TOTALS.get(fold.op, fold.op) if fold else "state"
        total += str(reductions.index(reduction) + 1) * (len(reductions) > 1)
        names |= dict.fromkeys(reduction.results(), total)
        sizes = [round(each) for each in mean_extents(program, reduction.results()[0].args[0])]
        sizes[:1] = sizes[:1] if block is None else [block]
        unroll = plan.unroll[0].item()
        note = lanes if style.along else f"unrolled {unroll} times" * (unroll > 1)
        for level, (own, size) in enumerate(zip(reduction.axes, sizes, strict=True), 1):
            yield (
                depth + level - 1,
                f"for {names[own]} in range({size}):",
                note * (level == len(sizes)),
            )
        term = _shown([fold.term] if fold else reduction.updates, names)
        op = fold.op if fold else "step"
        update = f"{total} += {term}" if op == "add" else f"{total} = {op}({total}, {term})"
        yield depth + len(sizes), update, "in registers"
    yield depth, f"{_places(stage, names)} = {_shown(stage.values, names)}", ""


def _storage(
    program: Program, group: Group, number: int, plan: cpu.MemberPlan | gpu.MemberPlan
) -> str:
    member = group.members[number]
    what = "a packed copy, stored" if member.is_pack else "stored"
    if member.stage.name in {each.name for each in program.arguments}:
        return "stored in the output"
    is_whole = member in group.kept
    sizes = [program.typical(a.extent) for a in member.stage.axes]
    sizes = sizes if is_whole else [each.item() for each in plan.held]
    size = units.size(math.prod(sizes) * sum(bits(x.dtype) // 8 for x in member.stage.outputs))
    where = "shared memory" if isinstance(plan, gpu.MemberPlan) else "the thread's scratch memory"
    where = "a ring buffer" if group.rings[number] is not None else where
    return f"{what} {'whole, in the workspace' if is_whole else f'in {where}'} ({size})"


def _named(axes: Sequence[Var]) -> dict[Expr, str]:
    """No two have one name."""
    names: dict[Expr, str] = {}
    for each in dict.fromkeys(axes):
        typed = str(each.value).removeprefix("v_")
        name = next(x for x in (typed, typed[:1], "i") if x.isidentifier() and len(x) < 8)
        names[each] = f"{name}_{len(names)}" if name in names.values() else name
    return names


def _places(stage: Stage, names: _Names) -> str:
    return ", ".join(f"{x.name}[{', '.join(names[a] for a in stage.axes)}]" for x in stage.outputs)


def _shown(values: Sequence[Expr], names: _Names) -> str:
    parts = list(nodes(values, lambda each: each not in names))
    if len(parts) <= _MOST_NODES and not any(x.op == "result" and x not in names for x in parts):
        text = ", ".join(_text(each, names, outermost=True) for each in values)
        if len(text) <= _MOST_LETTERS:
            return text
    read = [names[x] for x in parts if x.op == "result" and x in names]
    read += [x.value.name for x in parts if x.op == "load"]
    read = read or [x.value.name for x in loads_in(values)]
    return f"f({', '.join(dict.fromkeys(read))})"


def _text(x: Expr, names: _Names, *, outermost: bool = False) -> str:
    if x in names or x.op in ("const", "var"):
        return names.get(x) or (f"{x.value:g}" if isinstance(x.value, float) else str(x.value))
    if x.op == "load":
        return f"{x.value.name}[{', '.join(_text(i, names, outermost=True) for i in x.args[1:])}]"
    if x.op == "linear":
        terms, constant = terms_of(x)
        parts = [f"{n} * " * (n != 1) + _text(each, names) for each, n in terms.items()]
        text = " + ".join([*parts, *[str(constant)] * bool(constant)]).replace("+ -", "- ")
    elif x.op in _INFIX:
        text = f" {_INFIX[x.op]} ".join(_text(each, names) for each in x.args)
    else:
        operands = ", ".join(_text(each, names, outermost=True) for each in x.args)
        return f"{x.dtype if x.op == 'cast' else x.op}({operands})"
    return text if outermost else f"({text})"
