import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from harl.core.sketch import Head, Limit, Term
from harl.search_policies.engine.space import NO_MOVE, Space
from tests.search_policies.engine.landscapes import gemm

extents = st.integers(1, 5000)


@settings(max_examples=40)
@given(extents, extents, extents, st.integers(0, 99))
def test_legal_moves_keep_extents_caps_and_limits(m, n, k, seed):
    limit = Limit("tile", (Term(slots=(2, 5)), Term(2, (7,))), 100)
    space, rng = Space(gemm(m, n, k, (limit,))), np.random.default_rng(seed)
    rows = space.sample(8, rng)
    for _ in range(10):
        after, legal = space.neighbours(rows)
        moves = np.stack([rng.choice(options, len(rows)) for options in space.heads], axis=1)
        moves[~np.take_along_axis(legal, moves, axis=1)] = NO_MOVE
        rows = space.step(rows, after, moves)
        for each in (rows, after[legal]):
            assert (each[:, :3].prod(1) == m).all()
            assert (each[:, 3:6].prod(1) == n).all()
            assert (each[:, 6:8].prod(1) == k).all()
            assert (each[:, [2, 5, 7]] <= 64).all()
            assert (each[:, 2] * each[:, 5] + 2 * each[:, 7] <= 100).all()


def test_a_tiling_move_takes_the_smallest_prime():
    space = Space(gemm(m=15))
    after, legal = space.neighbours(np.array([[15, 1, 1, 128, 1, 1, 64, 1, 0, 0, 1]]))
    reached = {tuple(row[:3]) for row in after[legal].tolist()}
    assert reached == {(15, 1, 1), (5, 3, 1), (5, 1, 3)}


def test_a_choice_steps_over_values_whose_loop_has_one_iteration():
    space = Space(gemm())
    row = np.array([[1, 96, 1, 128, 1, 1, 64, 1, 1, 0, 1]])
    assert space.canonical(row)[0, 8] == 0
    after, legal = space.neighbours(row)
    assert after[legal & (space.head == Head.PARALLEL)][:, 8].tolist() == [2]


def test_a_small_space_is_listed_whole():
    space = Space(gemm(6, 4, 3))
    assert len(np.unique(space.everything(), axis=0)) == space.size() == 9 * 6 * 2 * 36
