"""The kernels of a batch of matrix products.

[a kernel for each stage before]
blocks: batch, parts of the sum, groups of rows, columns, rows
  start the first tiles on their way to shared memory
  turns
    wait for this turn's tiles; barrier
    start a later turn's, into the stage that the last turn has read
    multiply
  write back, through the epilogue
[a kernel that adds up the parts, and has the epilogue]
[a kernel for each stage after]
"""

import math
from collections.abc import Sequence

import tvm
from tvm import tirx

from harl.core.gpu import VECTOR_BYTES
from harl.core.gpu_tiles import MatmulKnob, Tiles
from harl.search_policies.sketches.gpu import instructions
from harl.search_policies.sketches.gpu.code import GpuCode, address
from harl.search_policies.sketches.gpu.cores import ScalarCores, Sums, TensorCores
from harl.search_policies.sketches.gpu.product import Product
from harl.search_policies.sketches.gpu.program import at, axes_by_dimension, place_of
from harl.search_policies.sketches.gpu.tiles import SharedTile, Work
from harl.tir.blocks import Block, limit
from harl.tir.indices import Expr, Index, ceil, uneven


def kernel(product: Product, tiles: Tiles) -> tvm.IRModule:
    """`tiles` are those of one decision vector."""
    program, problem, code, parts = product.program, product.problem, GpuCode(), None
    stages = *product.before, program.last, *program.after
    written = [block.node.body.buffer for block in stages]
    scratch = [b for b in program.func.body.block.alloc_buffers if any(map(b.same_as, written))]
    if tiles.split > 1:
        shape = [
            int(tiles.split),
            *map(product.count, (product.batch, product.rows, product.columns)),
        ]
        scratch.append(parts := tirx.decl_buffer(shape, f"float{8 * problem.sum_bytes}", "parts"))
    for block in product.before:
        _write_stage(code, block)
    _write_product(code, product, tiles, parts)
    if parts is not None:
        _add_up(code, product, parts)
    for block in program.after:
        _write_stage(code, block)
    return code.module(program.func, scratch)


def _write_product(code: GpuCode, product: Product, tiles: Tiles, parts: tirx.Buffer) -> None:
    problem, height = product.problem, int(tiles.group)
    groups = ceil(product.count(product.rows), int(tiles.rows) * height)
    across = ceil(product.count(product.columns), int(tiles.columns))
    grid = [product.count(product.batch), int(tiles.split), groups, across, height]
    turns = ceil(ceil(product.count(product.depth), int(tiles.depth)), int(tiles.split))
    resident = int(tiles.knobs[MatmulKnob.RESIDENT])
    for block, thread in code.launch(math.prod(grid), int(tiles.threads), resident):
        number, part, group, column, row = code.split(block, grid)
        corner = (group * height + row) * int(tiles.rows), column * int(tiles.columns)
        shared = code.shared(int(tiles.shared_bytes))
        batch = code.split(number, product.sizes(product.batch))
        work = Work(code, product, tiles, thread, shared, batch, part * turns, turns)
        operands = [SharedTile(work, right=bool(i), first=corner[i]) for i in range(2)]
        cores = (TensorCores if problem.tensor_cores else ScalarCores)(work, operands)
        _pipeline(work, operands, cores)
        for row, column, width, total in cores.results():
            sums = code.opaque(corner[0] + row), code.opaque(corner[1] + column), width, total
            _write_back(work, sums, None if parts is None else (parts, part, number))


def _pipeline(work: Work, operands: Sequence[SharedTile], cores: ScalarCores | TensorCores) -> None:
    """The one barrier of a turn also ends the turn before, so that its stage may be written."""
    code, tiles, turns = work.code, work.tiles, work.turns
    buffers, direct = int(tiles.buffers), any(x.direct for x in operands)
    ahead = int(tiles.knobs[MatmulKnob.STAGES]) - 1
    for turn in code.unrolled(ahead):
        for operand in operands:
            operand.fetch(turn, turn)
        for operand in operands:
            operand.put(turn)
        if direct:
            code.call(instructions.commit())
    for turn in code.rolled(turns):
        if direct:
            code.call(instructions.wait(ahead - 1))
        code.barrier()
        now, later = (code.split(each, [turns, buffers])[1] for each in (turn, turn + ahead))
        fetching = () if isinstance(turns, int) and ahead >= turns else operands
        for operand in fetching:
            with code.only_if([turn < turns - ahead]):
                operand.fetch(turn + ahead, later)
        if direct:
            code.call(instructions.commit())
        cores.multiply(now)
        for operand in fetching:
            with code.only_if([turn < turns - ahead]):
                operand.put(later)


def _write_back(work: Work, sums: Sums, part: "tuple[tirx.Buffer, Index, Index] | None") -> None:
    """To the output, or where blocks share a sum to this block's `part`."""
    code, product, problem = work.code, work.product, work.product.problem
    row, first, width, total = sums
    rows, columns = product.count(product.rows), product.count(product.columns)
    plain = math.gcd(columns, VECTOR_BYTES // problem.sum_bytes) if isinstance(columns, int) else 1
    vector = math.gcd(width, plain if part else problem.output_vector)
    for number in code.unrolled(width // vector):
        column = first + number * vector
        inside = [row < rows] * (uneven(rows, int(work.tiles.rows)) or not isinstance(rows, int))
        inside += [column < columns] * uneven(columns, int(work.tiles.columns))
        with code.only_if(inside):
            values = [total(number * vector + lane) for lane in range(vector)]
            if part:
                _store(code, part[0][part[1], part[2], row, column], values)
                continue
            axes = dict(zip(product.batch, work.batch, strict=True))
            axes |= product.axes(code, product.rows, row)
            axes |= product.axes(code, product.columns, column)
            lanes = [axes | {a: axes[a] + i for a in product.columns[-1:]} for i in range(vector)]
            results = list(map(product.program.result, lanes, values))
            _store(code, product.program.place(lanes[0]), results)


def _store(code: GpuCode, place: Expr, values: Sequence[Expr]) -> None:
    """From that place on, as one vector."""
    if len(values) == 1:
        code.store(place.source, place.indices, values[0])
        return
    held = code.buffer("outputs", [len(values)], str(place.source.dtype))
    for lane, value in enumerate(values):
        code.store(held, [lane], value)
    code.call(instructions.store(len(values)), tirx.address_of(place), address(held, 0))


def _add_up(code: GpuCode, product: Product, parts: tirx.Buffer) -> None:
    """Always in one order, so that a kernel gives the same bits at each call."""
    count, *extents = map(limit, parts.shape)
    for index in code.elements(extents):
        first, *rest = (parts[(part, *index)] for part in range(count))
        axes: dict[int, Index] = {}
        for group, number in zip(
            (product.batch, product.rows, product.columns), index, strict=True
        ):
            axes |= product.axes(code, group, number)
        value = product.program.result(axes, code.bind(sum(rest, first)))
        _store(code, product.program.place(axes), [value])


def _write_stage(code: GpuCode, block: Block) -> None:
    for index in code.elements(list(map(limit, block.node.body.buffer.shape))):
        axes = dict(zip(axes_by_dimension(block), index, strict=True))
        value = at(block, block.node.body.value, axes)
        code.store(block.node.body.buffer, place_of(block, axes), value)
