from tvm import te

from harl.tir.blocks import blocks_of
from harl.tir.operator import operator_of


def test_a_gathered_index_moves_only_with_the_axes_that_choose_it():
    ids, table = te.placeholder((8, 4), "int32", "ids"), te.placeholder((100, 32), name="table")
    k = te.reduce_axis((0, 4))
    bags = te.compute((8, 32), lambda i, j: te.sum(table[ids[i, k], j], k))
    (block,) = blocks_of(operator_of([ids, table, bags]).mod)
    place = [each.buffer for each in block.operands].index("table")
    assert [block.axis_slopes(axis)[place] for axis in range(3)] == [(100, 0), (0, 1), (100, 0)]
