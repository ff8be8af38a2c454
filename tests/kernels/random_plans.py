"""Random plans of random programs. `python -m tests.kernels.random_plans 0 5000` checks so many."""

import dataclasses
import math
import sys
import traceback

import numpy as np
from msgspec.structs import replace

from harl.kernels import nest as n
from harl.kernels import structure as s
from harl.kernels.cpu.emitter import emitted
from harl.kernels.evaluator import evaluate
from harl.kernels.expr import INDEX, Buffer, index, substituted
from harl.kernels.plan import Knobs
from harl.kernels.rewrites import rewritten
from tests.kernels.agreement import assert_agrees
from tests.kernels.random_products import random_product
from tests.printing import run
from training.programs.families import random_program


def random_style(rng, stage):
    def pick(options):
        return options[rng.integers(len(options))]

    along = s.folds_along(stage) and rng.random() < 0.35
    vector = None if along else pick([None, *s.vector_axes(stage) * 4])
    row = pick([None, *[each for each in s.row_axes(stage) if each != vector] * 3])
    names = sorted({x.value.name for x in stage.loads if s.packed_buffer(stage, x.value.name)})
    packs = tuple((name, bool(rng.random() < 0.3)) for name in names if rng.random() < 0.2)
    slide = pick([None, *range(s.slide_count(stage))])
    style = s.Style(vector, bool(along), row, bool(rng.random() < 0.8), slide, packs)
    style = replace(style, kept=bool(rng.random() < 0.25) and s.may_share_tiles(stage))
    assert s.is_valid(stage, style)
    return style


def random_nest(rng, program, rewrites=()):
    cores = int(rng.choice([1, 2, 3, 8, 64]))
    usual = (
        each for each in ("keep", "recompute", "factor", "split", "rows") if rng.random() < 0.3
    )
    rewrites = rewrites or list(usual)
    program = rewritten(program, rewrites, cores, vector_bytes := int(rng.choice([16, 32, 64])))
    styles = [random_style(rng, each) for each in program.stages]
    if "online" in rewrites and rng.random() < 0.7:  # Its scan then keeps pace with the blocks.
        styles = [replace(each, fused=True) for each in styles]
        styles[-1] = replace(styles[-1], slide=len(program.stages[-1].axes))
    structure = s.Structure(program, styles, vector_bytes)
    knobs = Knobs(structure, structure.groups, cores)
    # Most are small, so that the kernel builds quickly.
    values = [x[int(len(x) * rng.random() ** (1 + (x[-1] < 33)))] for x in knobs.values.values()]
    values = dict(zip(knobs.values, knobs.canonical(np.array(values, int)).tolist(), strict=True))
    return emitted(structure, values, cores, {"fma"}, backwards=rng.random() < 0.2), (
        rewrites,
        structure,
        values,
    )


def with_bounds_checks(nest, counts):
    """An access outside its memory sets the element of one more argument."""
    faults, zero = n.Memory("faults", "int32"), n.Value(INDEX, 1, 0)
    sizes = {memory: n.Value(INDEX, 1, counts[memory.name]) for memory in nest.arguments}

    def checked(body):
        new = []

        def compute(op, dtype, lanes, *operands, picks=()):
            new.append(n.Compute(result := n.Value(dtype, lanes), op, operands, picks))
            return result

        for each in body:
            if isinstance(each, n.Loop | n.If):
                each = dataclasses.replace(each, body=checked(each.body))
            elif isinstance(each, n.Allocate) and not each.registers:
                sizes[each.memory] = each.size
            elif isinstance(each, n.Load | n.Store) and (to := each.address).memory in sizes:
                lanes = (each.result if isinstance(each, n.Load) else each.value).lanes
                at = compute("add", INDEX, to.base.lanes, to.base, n.Value(INDEX, 1, to.offset))
                if lanes > at.lanes:
                    steps = compute("iota", INDEX, lanes), n.Value(INDEX, 1, to.stride)
                    at = compute("add", INDEX, lanes, at, compute("mul", INDEX, lanes, *steps))
                ends = ("lt", at, zero), ("le", sizes[to.memory], at)
                bad = compute(
                    "or", "bool", lanes, *(compute(op, "bool", lanes, *x) for op, *x in ends)
                )
                bad = compute("and", "bool", lanes, bad, to.mask) if to.mask else bad
                while lanes := lanes // 2:
                    halves = [range(lanes), range(lanes, 2 * lanes)]
                    halves = [compute("shuffle", "bool", lanes, bad, picks=x) for x in halves]
                    bad = compute("or", "bool", lanes, *halves)
                new.append(n.If(bad, [n.Store(n.Value("int32", 1, 1), n.Address(faults, zero))]))
            new.append(each)
        return new

    return n.Nest([*nest.arguments, faults], nest.sizes, checked(nest.body))


def check(seed, bounds=False):
    rng = np.random.default_rng(seed)
    is_product = seed % 5 == 4
    program, inputs, sizes, *rewrites = (random_product if is_product else random_program)(rng)
    nest, _ = random_nest(rng, program, *rewrites)
    expected = evaluate(program, inputs, sizes)
    if bounds:
        values = {size: index(sizes[size.value]) for size in program.sizes}
        shapes = {x.name: substituted(x.shape, values) for x in program.arguments}
        counts = {name: math.prod(x.value for x in shape) for name, shape in shapes.items()}
        nest, faults = with_bounds_checks(nest, counts), Buffer("faults", "int32", (index(1),))
        program = dataclasses.replace(program, arguments=(*program.arguments, faults))
        inputs["faults"] = np.zeros(1, "int32")
        expected["faults"] = np.zeros(1, "int32")
    assert_agrees(run(nest, program, inputs, sizes), expected, cancels=is_product)


if __name__ == "__main__":
    failures = 0
    for seed in range(int(sys.argv[1]), int(sys.argv[2])):
        print(seed, end="\r", flush=True)
        try:
            check(seed, bounds=seed % 4 == 0)
        except Exception as error:
            failures += 1
            print(seed, "".join(traceback.format_exception(error)[-2:])[:600])
    sys.exit(failures)
