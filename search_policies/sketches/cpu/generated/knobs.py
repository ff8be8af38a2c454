"""The products that a program can be seen as, and the values of each one's knobs."""

import math
from collections.abc import Iterator, Sequence

from harl.core.blocking import MAX_ROWS, Edges, Form, Knob, Pack, Problem
from harl.core.dtypes import roundings
from harl.core.hardware import Hardware
from harl.core.sketch import Choice, Head, Limit, Sketch, Term
from harl.search_policies.sketches.cpu.generated.byte_product import ByteProduct
from harl.search_policies.sketches.cpu.generated.product import Product
from harl.search_policies.sketches.cpu.generated.transforms import amplification
from harl.search_policies.sketches.program import Program
from harl.search_policies.sketches.settings import GENERATED
from harl.tir.dot_products import BYTES_KEY

_HEADS = {
    Head.UNROLL: (Knob.ROWS, Knob.VECTORS, Knob.UNROLL, Knob.EDGES),
    Head.PARALLEL: (Knob.ROW_BLOCKS, Knob.COLUMN_BLOCKS, Knob.DEPTH_JOBS, Knob.ROW_JOBS_FIRST),
    Head.COMPUTE_AT: (Knob.PACK_COLUMNS, Knob.PACK_ROWS, Knob.DEPTH_BLOCKS, Knob.ROW_TILES_FIRST),
}


def products_of(program: Program, hardware: Hardware) -> Iterator[Product]:
    """The columns are an axis of either operand: the output's last, or else the longest."""
    contraction = program.contraction
    lanes = hardware.lanes(contraction.item_bytes)
    if all(contraction.output.contiguous in use.axes for use in contraction.operands):
        return  # As in a depthwise convolution: a vector of either operand is used once.
    in_panels = [use for use in contraction.operands if use.panel]
    for use in in_panels or contraction.operands:
        own = [a for a in contraction.spatial if a in use.axes and len(contraction.wide(a)) == 1]
        if not own or (use.panel and use.contiguous not in own):
            continue
        last = use.contiguous if use.panel else contraction.output.contiguous
        column = max(own, key=lambda axis: (axis == last, contraction.extents[axis]))
        kinds = [(Form.DIRECT, 0), (Form.DOT, 0), *((Form.PACKED, n) for n in range(4))]
        for form, transformed in kinds:
            width = math.gcd(lanes, use.panel or 0)
            product = product_of(program, form, column, transformed, width, hardware.dot_product)
            if product.applies and _promises(product.problem):
                yield product


def product_of(
    program: Program, form: Form, column: int, transformed: int, lanes: int, instruction: str
) -> Product:
    kind = ByteProduct if program.dtypes[1] in ("int8", "uint8") else Product
    of_bytes = kind is ByteProduct or BYTES_KEY in program.func.attrs
    return kind(program, form, column, transformed, lanes, instruction * of_bytes)


def describe(name: str, problem: Problem, hardware: Hardware) -> Sketch:
    heads = {knob: head for head, knobs in _HEADS.items() for knob in knobs}
    values = _values(problem, hardware)
    for number, size in enumerate(_largest_tile(problem)):
        values[Knob(Knob.WINOGRAD_0 + number)] = range(2, size + 1)
    choices = [Choice(int(k), tuple(map(int, values[k])), heads.get(k, Head.OTHER)) for k in Knob]
    tile = Term(slots=(Knob.ROWS, Knob.VECTORS)), Term(slots=(Knob.VECTORS,))
    limit = Limit("registers", tile, hardware.registers - 1)
    return Sketch(name, (), tuple(choices), (), (limit,), problem=problem)


def fewest_products(problem: Problem) -> float:
    """Over the plain sum's multiplications, with the largest tile and no edge."""
    pairs = zip(_largest_tile(problem), problem.windows, strict=True)
    return math.prod((size + window - 1) / (size * window) for size, (_, window) in pairs)


def allows(problem: Problem, knobs: Sequence[int]) -> bool:
    """Whether a stored decision vector makes a right kernel, of a size that can be built."""
    values = _values(problem, Hardware(GENERATED.max_depth_jobs, registers=32))
    counts = Knob.ROW_BLOCKS, Knob.COLUMN_BLOCKS, Knob.DEPTH_BLOCKS, Knob.DEPTH_JOBS
    return all(
        1 <= knobs[knob] <= max(values[knob]) if knob in counts else knobs[knob] in values[knob]
        for knob in Knob
    )


def _promises(problem: Problem) -> bool:
    if problem.form is Form.DOT:
        few = min(problem.columns, math.prod(problem.rows)) <= GENERATED.dot_up_to * problem.lanes
        return few and problem.depth[-1] >= problem.lanes > 1 and not problem.in_panels
    if problem.form is Form.PACKED:
        windowed = problem.windows or len(problem.depth) > 1
        return (
            bool(windowed)
            and 2 * problem.depth[-1] >= problem.lanes
            and 1 not in _largest_tile(problem)
        )
    return True


def _largest_tile(problem: Problem) -> list[int]:
    """The largest of Winograd's that rounds no more than the check allows any kernel to."""
    windows, depth = [window for _, window in problem.windows], math.prod(problem.depth)
    sizes = [GENERATED.max_span + 1 - window for window in windows]
    # Fitted: the largest error of some million outputs, over their median, in epsilons.
    plain, allowed = 1.25 * math.sqrt(depth + 16), roundings(depth * math.prod(windows))
    while (
        sizes and 1 not in sizes and plain * math.prod(map(amplification, sizes, windows)) > allowed
    ):
        sizes[sizes.index(max(sizes))] -= 1
    return sizes


def _values(problem: Problem, hardware: Hardware) -> dict[Knob, Sequence[int]]:
    direct, packed, dot = (problem.form is form for form in (Form.DIRECT, Form.PACKED, Form.DOT))
    rows, both, cores = math.prod(problem.rows), (0, 1), hardware.cores
    steps = problem.depth[-1] // (problem.lanes if dot else 1)
    in_place = (problem.right.depth_step if dot else problem.right.free_step) == 1
    in_place &= not problem.interleaved
    # Fewer columns than a vector has are read one by one, which only a copy may do.
    in_place &= dot or problem.varying.columns is None or problem.varying.columns >= problem.lanes
    steps = steps if problem.varying.depth is None else 1
    packs = [Pack.NONE] * (in_place and not problem.windows) + [Pack.PER_JOB, Pack.SHARED]
    depth_blocks, outer = {1}, 1
    for extent in () if dot else problem.depth:
        most = min(extent, math.prod(problem.depth) // outer // GENERATED.min_block)
        depth_blocks |= {outer * count for count in _counts(most, cores)}
        outer *= extent
    sizes = [range(2, GENERATED.max_span + 2 - window) for _, window in problem.windows]
    parts = min(cores, GENERATED.max_depth_jobs, GENERATED.max_elements // problem.largest_copy)
    parts = parts if direct and problem.varying.columns is None else 1
    widest = min(
        GENERATED.max_vectors,
        problem.vectors,
        (hardware.registers - 1) // (2 * problem.operand_registers),
    )
    computed = problem.interleaved or problem.unpacks
    return {
        Knob.ROWS: range(1, min(MAX_ROWS, rows) + 1),
        Knob.VECTORS: range(1, widest + 1),
        Knob.UNROLL: [count for count in (1, 2, 3, 4) if steps % count == 0],
        Knob.ROW_BLOCKS: _counts(rows, cores),
        Knob.COLUMN_BLOCKS: _counts(problem.vectors, cores),
        Knob.DEPTH_BLOCKS: sorted(depth_blocks),
        Knob.DEPTH_JOBS: _counts(parts, cores),
        Knob.ROW_JOBS_FIRST: both,
        Knob.ROW_TILES_FIRST: both,
        Knob.PACK_COLUMNS: packs[: 1 + problem.unpacks]
        if problem.in_panels and not problem.windows
        else packs,
        Knob.PACK_ROWS: [Pack.PER_JOB, Pack.SHARED] if packed else [Pack.NONE],
        Knob.EDGES: list(Edges),
        Knob.PREFETCH_BLOCK: (0,) if dot or computed else both,
        Knob.PREFETCH_STEPS: GENERATED.prefetch_steps[: 1 if problem.unpacks else None],
        Knob.PREFETCH_OUTPUT: both if direct and problem.output.free_step == 1 else (0,),
        **dict(zip(list(Knob)[Knob.WINOGRAD_0 :], [*sizes, *[(1,)] * 3], strict=False)),
    }


def _counts(most: int, cores: int) -> list[int]:
    """Counts that grow by about half, and share evenly among the cores where they can."""
    counts = {base << shift for base in (1, 3, cores, 3 * cores) for shift in range(20)}
    return sorted({1, max(most, 1), *(count for count in counts if count <= most)})
