"""What the emitter's loop nests must look like, for a kernel to be fast."""

import dataclasses

import numpy as np
import pytest

from harl.kernels import nest as n
from harl.kernels.cpu.emitter import emitted
from harl.kernels.evaluator import evaluate
from harl.kernels.expr import (
    INDEX,
    Buffer,
    Reduction,
    Var,
    apply,
    axis,
    cast,
    const,
    index,
    load,
    select,
    spare,
)
from harl.kernels.plan import Knobs
from harl.kernels.program import Program, folded, stage_of
from harl.kernels.rewrites import rewritten
from harl.kernels.structure import Structure, Style
from harl.kernels.work import table_axes
from tests.kernels.agreement import assert_agrees
from tests.kernels.random_plans import with_bounds_checks
from tests.printing import run

ZERO = const(0, "float32")


def buffer(name, *shape, dtype="float32"):
    return Buffer(name, dtype, tuple(map(index, shape)))


def program_of(inputs, *stages):
    return Program((*inputs, *stages[-1].outputs), stages)


def nest_of(program, style, **wanted):
    structure = Structure(program, [style], 32)
    knobs = Knobs(structure, structure.groups, 2)
    names = {slot: str(slot).partition(":")[2] for slot in knobs.values}
    assert wanted.keys() <= set(names.values())
    values = {
        x: wanted.get(names[x], own[-1 if "tile" in names[x] else 0])
        for x, own in knobs.values.items()
    }
    return emitted(structure, values, 2, {"fma"})


def statements(body):
    for each in body:
        yield each
        yield from statements(getattr(each, "body", ()))


def small_integers(*buffers):
    rng, shapes = np.random.default_rng(0), ([size.value for size in x.shape] for x in buffers)
    return {
        x.name: rng.integers(0, 9, s).astype(x.dtype) for x, s in zip(buffers, shapes, strict=True)
    }


def panel_product(batch, rows, columns):
    x, w = buffer("x", rows, batch, 24), buffer("w", batch, -(-columns // 8), 24, 8)
    i, b, j, k = axis("i", rows), axis("b", batch), axis("j", columns), axis("k", 24)
    term = load(x, [i, b, k]) * load(w, [b, j // 8, k, j % 8])
    return program_of([x, w], stage_of("y", [i, b, j], folded("add", [k], term, ZERO)))


@pytest.mark.parametrize(("tile", "vectors"), [(40, 5), (48, 4), (24, 2)])
def test_a_clipped_tile_reads_a_panel_in_whole_vectors(tile, vectors):
    program = panel_product(2, 6, 76)
    nest = nest_of(program, Style(2, row=0), tile2=tile, vectors=vectors, rows=2)
    loads = [x for x in statements(nest.body) if isinstance(x, n.Load)]
    assert {x.address.base.lanes for x in loads if x.address.memory.name == "w"} == {1}
    inputs = small_integers(*program.arguments[:2])
    assert_agrees(run(nest, program, inputs), evaluate(program, inputs))


@pytest.mark.parametrize(("vector_outside", "order"), [(False, [1, 0, 2]), (True, [1, 2, 0])])
def test_the_rows_that_share_a_panel_follow_one_another(vector_outside, order):
    (group,) = Structure(panel_product(3, 6, 32), [Style(2, row=0)], 32).groups
    assert group.last.loop_order(vector_outside=vector_outside) == order


@pytest.mark.parametrize(("rows", "fetches"), [(2, 1), (4, 2), (8, 3)])
def test_however_few_tiles_share_a_panel_they_prefetch_all_of_the_next(rows, fetches):
    knobs = {"rows": rows, "vectors": 3, "vector_outside": 1, "prefetch": 1}
    nest = nest_of(panel_product(2, 8, 48), Style(2, row=0), **knobs)
    assert sum(isinstance(each, n.Prefetch) for each in statements(nest.body)) == fetches


def test_gathered_rows_are_prefetched_with_no_read_past_their_indices():
    ids, table = buffer("ids", 5, 7, dtype="int32"), buffer("table", 9, 20)
    i, j, k = axis("i", 5), axis("j", 20), axis("k", 7)
    term = load(table, [cast(load(ids, [i, k]), INDEX), j])
    program = program_of([ids, table], stage_of("y", [i, j], folded("add", [k], term, ZERO)))
    nest = nest_of(program, Style(1, row=0), ahead=24, rows=2, vectors=2)
    fetched = {x.address.memory.name for x in statements(nest.body) if isinstance(x, n.Prefetch)}
    assert fetched == {"table"}
    inputs, clean = small_integers(ids, table), {"faults": np.zeros(1, "int32")}
    nest, expected = (
        with_bounds_checks(nest, {"ids": 35, "table": 180, "y": 100}),
        evaluate(program, inputs),
    )
    faults = buffer("faults", 1, dtype="int32")
    program = dataclasses.replace(program, arguments=(*program.arguments, faults))
    assert_agrees(run(nest, program, inputs | clean), expected | clean)


@pytest.mark.parametrize("shift", [-1, 1, 6])
def test_a_load_that_is_masked_off_points_into_its_buffer(shift):
    x, i, j = buffer("x", 12, 16), axis("i", 12), axis("j", 16)
    inside = (i + shift >= 0) & (i + shift < 12)
    value = select(inside, load(x, [i + shift, j], inside), ZERO) + load(x, [i, j])
    program = program_of([x], stage_of("y", [i, j], value))
    nest = nest_of(program, Style(1, row=0), rows=2)

    def unmasked(each):
        if isinstance(each, n.Load):
            return dataclasses.replace(each, address=dataclasses.replace(each.address, mask=None))
        if hasattr(each, "body"):
            return dataclasses.replace(each, body=list(map(unmasked, each.body)))
        return each

    assert any(isinstance(each, n.Load) and each.address.mask for each in statements(nest.body))
    inputs, clean = small_integers(x), {"faults": np.zeros(1, "int32")}
    expected, faults = evaluate(program, inputs), buffer("faults", 1, dtype="int32")
    nest = with_bounds_checks(unmasked(nest), {"x": 192, "y": 192})
    program = dataclasses.replace(program, arguments=(*program.arguments, faults))
    assert_agrees(run(nest, program, inputs | clean), expected | clean)


def test_a_transform_along_two_axes_becomes_one_table():
    def butterfly(row, element):
        return select(apply("eq", row, 0), element(0) + element(1), element(0) - element(1))

    x, (a, b, c) = (
        buffer("x", 2, 2, 19),
        (axis(name, size) for name, size in zip("abc", (2, 2, 19), strict=True)),
    )
    down = stage_of("down", [a, b, c], butterfly(a, lambda i: load(x, [i, b, c])))
    across = stage_of("y", [a, b, c], butterfly(b, lambda j: load(down.outputs[0], [a, j, c])))
    program, inputs = program_of([x], down, across), small_integers(x)
    (stage,) = (new := rewritten(program, (), 2, 32)).stages
    assert len(table_axes(stage)) == 2
    assert_agrees(run(nest_of(new, Style(2)), new, inputs), evaluate(program, inputs))


@pytest.mark.parametrize("columns", [10, 11, 12, 18, 19, 20, 26, 27])
def test_a_sum_is_spared_only_if_no_lane_of_any_vector_wants_it(columns):
    x, mask = buffer("x", 5, columns), buffer("mask", columns, dtype="bool")
    j, k, total = axis("j", columns), axis("k", 5), Var("total", "float32")
    wanted = load(mask, [j])
    steps = (k,), (spare(wanted, k.extent),), (total,), (ZERO,), (total + load(x, [k, j]),)
    value = select(wanted, Reduction(*steps).results()[0], ZERO)
    program = program_of([x, mask], stage_of("y", [j], value))
    inputs = small_integers(x) | {"mask": np.arange(columns) == 6}
    nest = nest_of(program, Style(0), vectors=-(-columns // 8))
    assert_agrees(run(nest, program, inputs), evaluate(program, inputs))


@pytest.mark.parametrize(
    ("reducer", "term", "products"),
    [
        ("min", lambda a, b: a + b, 1),
        ("add", lambda a, b: apply("abs", a - b), 1),
        ("add", lambda a, b: (a - b) * (a - b), 1),
        ("add", lambda a, b: apply("max", a, b), 0),
    ],
    ids=["min-plus", "Manhattan", "Euclid", "no sum in the term"],
)
def test_idle_multipliers_take_a_terms_sum_and_change_no_value(reducer, term, products):
    x, w, i, j, k = buffer("x", 4, 5), buffer("w", 5, 8), axis("i", 4), axis("j", 8), axis("k", 5)
    value = folded(reducer, [k], term(load(x, [i, k]), load(w, [k, j])), const(9, "float32"))
    program = program_of([x, w], stage_of("y", [i, j], value))
    nest = nest_of(program, Style(vector=1, row=0), rows=1, unroll=1)
    assert sum(getattr(each, "op", "") == "fma" for each in statements(nest.body)) == products
    inputs = small_integers(x, w)
    inputs["x"][0, 0], inputs["w"][1, 1] = np.inf, 2.0**-140
    np.testing.assert_array_equal(run(nest, program, inputs)["y"], evaluate(program, inputs)["y"])
