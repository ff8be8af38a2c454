"""Edits of a plan's structure, alone and in a search."""

import numpy as np
import pytest
from tvm import te

from harl.core.search_options import SearchOptions
from harl.core.trial import Origin
from harl.cost_models.features import Featuriser
from harl.search_policies.engine.learners import Learners
from harl.search_policies.engine.observation import Observer
from harl.search_policies.engine.search import Search
from harl.search_policies.engine.space import Space
from harl.search_policies.sketches.plans.edits import Change, edits_of
from harl.search_policies.sketches.plans.schedules import space_of
from tests.search_policies.sketches.test_plans import HARDWARE, inputs_of, module, output_of


def two_products():
    x, v, w = (te.placeholder(shape) for shape in ((45, 24), (24, 40), (40, 36)))
    k, n = te.reduce_axis((0, 24)), te.reduce_axis((0, 40))
    hidden = te.compute((45, 40), lambda i, j: te.sum(x[i, k] * v[k, j], k), "hidden")
    return x, v, w, te.compute((45, 36), lambda i, j: te.sum(hidden[i, n] * w[n, j], n), "out")


@pytest.fixture(scope="module")
def mod():
    return module(two_products())


@pytest.fixture(scope="module")
def sketch(mod):
    return space_of(mod, HARDWARE).sketches()[0]


def test_each_kind_of_edit_gives_another_kernel_with_the_same_output(mod, sketch):
    edits = edits_of(sketch.description.problem.structure, HARDWARE)
    numbers = {each.change: number for number, each in enumerate(edits)}
    assert numbers.keys() & {Change.FUSE, Change.UNFUSE}
    assert numbers.keys() >= {Change.PACK, Change.BLOCK, Change.VECTOR}
    start, inputs = np.array(sketch.description.starts[0]), inputs_of(mod)
    rows = [*np.eye(len(edits), dtype=int)[list(numbers.values())], np.ones(len(edits), int)]
    others = list(filter(None, (sketch.edited(row, start, {sketch.identity}) for row in rows)))
    assert len({each.identity for each in others}) >= 5
    for other in others:
        kernel = other.realise(np.array(other.description.starts[0])).candidate
        np.testing.assert_array_equal(
            output_of(kernel.mod, inputs), inputs[0] @ inputs[1] @ inputs[2]
        )


def test_no_legal_move_leaves_the_kernel_as_it_was(sketch):
    space = Space(sketch.description)
    rows = space.sample(32, np.random.default_rng(0))
    after, legal = space.neighbours(rows)
    before = space.canonical(rows)[np.nonzero(legal)[0]]
    assert (space.canonical(after[legal]) != before).any(axis=1).all()
    assert legal.sum(axis=1).min() >= 8


def test_the_agent_tells_all_of_a_plans_knobs_apart(sketch):
    space, rows = Space(sketch.description), np.zeros((1, sketch.description.width), np.int64)
    described = Featuriser(sketch.description, HARDWARE)(np.array(sketch.description.starts[:1]))
    slots = Observer(space)(rows, described, np.ones((1, len(space.head)), bool)).slots[0]
    assert len(np.unique(slots, axis=0)) == len(slots)
    np.testing.assert_allclose(np.square(described.profile).sum(), 1, 1e-5)


def searched(sketch, **options):
    """On a device where any other structure is twice as fast."""
    search, trials = Search([sketch], HARDWARE, Learners(0, None, SearchOptions(**options))), []
    for _ in range(4):
        trials += (batch := search.propose(6, among=np.array([True])))
        search.observe((each, (1 if each.sketch else 2) * 1e-5) for each in batch)
    return search, trials


def test_a_search_makes_new_structures_and_moves_to_a_faster_one(sketch):
    search, trials = searched(sketch, edits=True)
    assert len({each.identity for each in search.sketches}) == len(search.sketches) > 1
    assert all(each.sketch for each in trials[-6:])
    assert not search.propose(6, among=np.array([False]))


def test_it_makes_no_edit_unless_asked_and_its_walks_can_be_switched_off(sketch):
    search, trials = searched(sketch, walks=False)
    assert search.sketches == [sketch]
    assert not {Origin.AGENT, Origin.EDIT} & {each.origin for each in trials}
    assert search.take_update() is None
