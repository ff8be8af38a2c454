"""Programs whose indices, or whose extents, come from their data."""

import torch
from torch import Tensor
from torch.nn import functional
from tvm import te, tirx

from benchmarks.programs.program import Expr, Program, Size, dense, placeholders, summed


def _integers(name: str, like: Tensor) -> te.Tensor:
    return te.placeholder(tuple(like.shape), "int32", name)


def _sparse_product(block: int, size: Size) -> Program:
    """Each row's sum runs from its own start to the next row's, as in TVM's sparse tutorial."""
    length = block * (blocks := size(2048 // block))
    kept = (torch.rand(blocks, blocks) < 0.02).float().to_sparse_csr()
    starts, columns = kept.crow_indices().int(), kept.col_indices().int()
    values = torch.randn(len(columns), block, block)
    data, x = placeholders(values.shape, (length, width := size(128)))
    first, where = _integers("starts", starts), _integers("columns", columns)

    def element(i: Expr, j: Expr) -> Expr:
        row, k = i // block, te.reduce_axis((0, block), "k")
        n = te.reduce_axis((0, first[row + 1] - first[row]), "n")
        return te.sum(
            data[first[row] + n, i % block, k] * x[where[first[row] + n] * block + k, j], [n, k]
        )

    def function(values: Tensor, columns: Tensor, starts: Tensor, x: Tensor) -> Tensor:
        if block == 1:
            return torch.sparse_csr_tensor(starts, columns, values.flatten(), (length, length)) @ x
        return torch.sparse_bsr_tensor(starts, columns, values, (length, length)) @ x

    definition = [data, where, first, x, te.compute((length, width), element, "product")]
    inputs = [values, columns, starts, torch.randn(length, width)]
    return Program(definition, function, inputs, decided_by_data=True)


def csr(size: Size = int) -> Program:
    return _sparse_product(1, size)


def block_sparse(size: Size = int) -> Program:
    return _sparse_product(16, size)


def embedding_bag(size: Size = int) -> Program:
    rows, bags, length, width = map(size, (50_000, 1024, 32, 128))
    picks = torch.randint(rows, (bags, length), dtype=torch.int32)
    ids, (table,) = _integers("ids", picks), placeholders((rows, width))
    output = summed((bags, width), [length], lambda i, j, k: table[ids[i, k], j])
    inputs = [picks, torch.randn(rows, width)]
    return Program(
        [ids, table, output], lambda i, t: functional.embedding_bag(i, t, mode="sum"), inputs
    )


def histogram(size: Size = int) -> Program:
    given = torch.randint(256, (size(2**21),), dtype=torch.int32)
    levels = _integers("levels", given)

    def counted(inputs: list[tirx.Buffer], outputs: list[tirx.Buffer]) -> tirx.Stmt:
        (x,), (counts,), (b, i) = inputs, outputs, (tirx.Var(name, "int32") for name in "bi")
        cleared = tirx.BufferStore(counts, tirx.const(0), [b])
        added = tirx.BufferStore(counts, counts[x[i]] + 1, [x[i]])
        loops = (b, 256, cleared), (i, len(given), added)
        return tirx.SeqStmt([tirx.For(v, 0, n, tirx.ForKind.SERIAL, body) for v, n, body in loops])

    output = te.extern((256,), [levels], counted, "histogram", "int32")
    return Program([levels, output], lambda x: torch.bincount(x, minlength=256), [given])


def triangular(size: Size = int) -> Program:
    """A lower triangle times a matrix."""
    a, b = placeholders((512, 512), (512, 256), size=size)
    k = te.reduce_axis((0, size(512)), "k")
    output = te.compute(b.shape, lambda i, j: te.sum(a[i, k] * b[k, j], k, where=k <= i))
    return dense([a, b, output], lambda x, y: x.tril() @ y)


PROGRAMS = {e.__name__: e for e in (csr, block_sparse, embedding_bag, histogram, triangular)}
