"""Kernels that pass large tensors to one another become one program of several stages.

The generator then decides which of those stages share their tiles, so that a convolution, its norm,
its activation and its pooling can run with no intermediate leaving the cache. Tiny kernels are
joined too, to save their calls.
"""

import math
from collections import defaultdict
from collections.abc import Sequence

from harl.core.dtypes import HALVES, bits
from harl.core.errors import HarlError
from harl.core.hardware import Hardware
from harl.graph.graph import Alone, Graph, is_weight, rewrite, stored_as
from harl.graph.kernels import serial
from harl.graph.ops.primitives import (
    Alternative,
    Concat,
    Contiguous,
    Contract,
    Dilate,
    Gather,
    Map,
    Pad,
    Permute,
    Reduce,
    Reshape,
    Scan,
    View,
)
from harl.graph.ops.recurrent import Recurrence
from harl.graph.ops.tensor import Tensor
from harl.graph.passes.fusion import Kernel, attends
from harl.graph.settings import GRAPH
from harl.kernels.expr import LARGEST
from harl.sizes.symbolic import varies

_CALLER = -1
"""It reads the outputs, after all the regions."""
_COPIES = Permute, Contiguous, View
_PLAIN = *_COPIES, Map, Pad, Dilate, Concat, Gather, Reduce, Contract


def with_forms_chosen(graph: Graph, hardware: Hardware) -> Graph:
    """An operator takes its form for the generator where its usual one has a large intermediate.

    A recurrent layer is unrolled where the generator has no scan for it.
    """

    def chosen(t: Tensor, _: Alone) -> Tensor:
        if isinstance(t.op, Recurrence) and (hardware.gpu is not None or t.dtype in HALVES):
            if varies(t.shape[0]):
                raise HarlError(
                    f"{t.origin} has a count of steps that varies, which needs a CPU, and float32 "
                    "or float64. Give the sequence a fixed length."
                )
            return t.op.unrolled(t.operands)
        if not isinstance(t.op, Alternative):
            return t
        usual, *operands = t.operands
        suits = t.dtype == "float32" and t.op.largest <= LARGEST
        return (
            t.op.form(*operands) if suits and _is_large(t.op.intermediate * 4, hardware) else usual
        )

    return rewrite(graph, chosen)


def in_regions(
    kernels: Sequence[Kernel], graph: Graph, hardware: Hardware, *, is_function: bool = False
) -> list[tuple[Kernel, Sequence[Kernel]]]:
    """From the outputs back, a kernel joins the region that alone reads it.

    Each region comes with its kernels, if it may be the faster to call those one by one.

    On a CPU, a function is fused more. If it is short, all its plain kernels join, whatever their
    sizes and their products. And a kernel may join a region that reads the same data, which then
    has several results.
    """
    fuses_more = is_function and hardware.gpu is None
    joins = _joins_whole if fuses_more and len(kernels) <= GRAPH.most_kernels else _joins
    regions: list[list[Kernel]] = []
    readers = defaultdict[Tensor, set[int]](set, {stored_as(t): {_CALLER} for t in graph.results})
    for kernel in reversed(kernels):
        number = max(own := readers[kernel.result], default=_CALLER)
        if own != {number} or number == _CALLER or not joins(kernel, regions[number], hardware):
            # These run no later than its first reader.
            in_time = range(max(number, 0), len(regions)) if fuses_more else ()
            number = next((n for n in in_time if _shares(kernel, regions[n])), len(regions))
        if number == len(regions):
            regions.append([])
        regions[number].append(kernel)
        for each in kernel.parameters:
            readers[stored_as(each)].add(number)

    def finished(number: int) -> tuple[Kernel, Sequence[Kernel]]:
        region = regions[number][::-1]
        others = [each.result for each in region[:-1] if readers[each.result] != {number}]
        return _merged(region, others, hardware), region * _may_part(region, hardware)

    return list(map(finished, reversed(range(len(regions)))))


def _shares(kernel: Kernel, region: Sequence[Kernel]) -> bool:
    """Whether they have no products, and the region reads one of the kernel's largest tensors."""
    every = kernel, *region
    if len(region) >= GRAPH.most_kernels or _products(every) or not all(map(is_plain, every)):
        return False
    if any(x.result.dtype == "bfloat16" or any(map(serial.is_stage, x.members)) for x in every):
        return False
    own = list(map(stored_as, (*kernel.parameters, kernel.result)))
    read = {stored_as(t) for each in region for t in each.parameters}
    return any(2 * t.size >= max(x.size for x in own) for t in read.intersection(own))


def _may_part(kernels: Sequence[Kernel], hardware: Hardware) -> bool:
    """Whether they were joined only for the size of their tensors."""
    is_bound = any(isinstance(each.result.op, Dilate | Scan) for each in kernels)
    return len(kernels) > 1 and not is_bound and any(_moves_much(x, hardware) for x in kernels)


def _is_large(size_bytes: int, hardware: Hardware) -> bool:
    return hardware.gpu is None and size_bytes > GRAPH.cached_bytes


def _moves_much(kernel: Kernel, hardware: Hardware) -> bool:
    data = (t for t in (*kernel.parameters, kernel.result) if not is_weight(t))
    return _is_large(max(t.size * bits(t.dtype) // 8 for t in data), hardware)


def _is_tiny(kernel: Kernel) -> bool:
    """Whether it takes less time than its call."""
    tensors = *kernel.parameters, *kernel.members
    return not _products([kernel]) and all(t.size <= GRAPH.tiny_elements for t in tensors)


def _products(kernels: Sequence[Kernel]) -> list[Tensor]:
    return [t for each in kernels for t in each.members if isinstance(t.op, Contract)]


def is_plain(kernel: Kernel) -> bool:
    """Whether it has fixed sizes, and any product of its is an ordinary one."""
    tensors = *kernel.parameters, *kernel.members
    if any(varies(*t.shape, *t.op.sizes) for t in tensors):
        return False
    if any(t.operands[0].dtype != "float32" or attends(t) for t in _products([kernel])):
        return False
    fits = all(t.size <= LARGEST for t in (*kernel.parameters, kernel.result))
    return fits and all(isinstance(t.op, _PLAIN) or serial.is_stage(t) for t in kernel.members)


def _is_thin(kernel: Kernel) -> bool:
    """Whether its sums are so short that moving their results takes as long as computing them."""
    is_dilated = any(isinstance(t.op, Dilate) for t in kernel.parameters)
    for t in _products([kernel]):
        assert isinstance(t.op, Contract)
        sizes = zip(t.op.left, t.operands[0].shape, strict=True)
        if math.prod(size for label, size in sizes if label in t.op.terms) > GRAPH.thin_terms:
            return is_dilated
    return True


def _joins(kernel: Kernel, region: Sequence[Kernel], hardware: Hardware) -> bool:
    if isinstance(kernel.result.op, Dilate):
        return True
    if kernel.result.dtype == "bfloat16":  # TVM can't compile such a buffer inside a kernel.
        return False
    if not all(is_plain(each) and _is_thin(each) for each in (kernel, region[0])):
        return False
    if len(region) >= GRAPH.most_kernels or len(_products([kernel, *region])) > 1:
        return False
    is_copy = all(isinstance(t.op, _COPIES) for t in kernel.members)
    is_tiny = hardware.gpu is None and all(map(_is_tiny, (kernel, *region)))
    # A scan of floats lies between two casts, which then store nothing.
    scans = any(isinstance(each.result.op, Scan) for each in (kernel, region[-1]))
    return (
        _moves_much(kernel, hardware)
        or (scans and hardware.gpu is None)
        or is_tiny
        or (is_copy and len(region) > 1 and not _is_tiny(region[0]))
    )


def _joins_whole(kernel: Kernel, region: Sequence[Kernel], hardware: Hardware) -> bool:
    """A product of constant weights may take one of Winograd's algorithms, if it stays alone.

    Convolutions stay apart too, since each then gets its own rewrite and layout.
    """
    are_plain = all(map(is_plain, (kernel, region[0]))) and kernel.result.dtype != "bfloat16"
    products = _products([kernel, *region])
    is_free = all(t.operands[1].value is None for t in products)
    is_free &= sum(isinstance(t.op, Contract) and t.op.windowed for t in products) < 2
    return (are_plain and is_free) or _joins(kernel, region, hardware)


def _merged(kernels: Sequence[Kernel], others: Sequence[Tensor], hardware: Hardware) -> Kernel:
    first = kernels[0]
    if len(kernels) == 1 and not (
        is_plain(first) and not _products(kernels) and _moves_much(first, hardware)
    ):
        return first
    results = [each.result for each in kernels]
    members, parameters = dict[Tensor, None](), dict[Tensor, None]()
    for kernel in kernels:
        for t in kernel.parameters:
            chain = [t]
            while isinstance(chain[0].op, Reshape):
                chain.insert(0, chain[0].operands[0])
            members |= dict.fromkeys(chain if chain[0] in results else [])
            parameters |= {} if chain[0] in results else {t: None}
        members |= dict.fromkeys(kernel.members)
    return Kernel(list(members), list(parameters), results, others)
