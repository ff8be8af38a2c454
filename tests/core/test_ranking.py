import math

from hypothesis import given
from hypothesis import strategies as st

from harl.core.goal import Goal
from harl.core.ranking import Ranking, Record


def ranking_of(goal=None, **latencies_s):
    ranking = Ranking(goal or Goal())
    for name, latency_s in latencies_s.items():
        ranking.add(Record(name, [], latency_s))
    return ranking


def finalists(ranking):
    return [record.id for record in ranking.finalists()]


def test_only_a_clear_win_replaces_the_incumbent_and_a_lucky_tie_is_a_finalist():
    ranking = ranking_of(first=1.0, slow=2.0)
    ranking.add(Record("lucky", [], 0.97, margin=1.05))
    assert (ranking.incumbent.id, finalists(ranking)) == ("first", ["first", "lucky"])
    ranking.add(Record("clear", [], 0.9, margin=1.05))
    assert ranking.incumbent.id == "clear"


def test_a_kernel_that_was_quick_is_a_finalist_however_the_scale_has_slipped():
    ranking = Ranking(Goal())
    for number in range(10):
        ranking.add(Record(str(number), [], 0.5**number, quickest_s=1e-3 if number else 1e-4))
    assert finalists(ranking) == ["9", "0"]


@given(st.floats(0.01, 100))
def test_a_kernel_slower_than_one_that_the_winner_beat_does_not_displace_it(final_s):
    ranking = ranking_of(beaten=1.0, winner=1.1)
    ranking.confirm(Record("winner", []), final_s)
    assert (ranking.settled, ranking.latency_s) == (True, final_s)
    ranking.add(Record("between", [], 1.05))
    assert (ranking.incumbent.id, ranking.settled) == ("winner", False)
    assert finalists(ranking) == ["winner", "between"]
    ranking.add(Record("faster", [], 0.95))
    assert (ranking.incumbent.id, ranking.latency_s) == ("faster", 0.95)


def test_a_rejected_winner_leaves_its_place_to_the_best_of_all_others():
    ranking = ranking_of(a=1.0, b=1.2, failed=math.inf)
    ranking.confirm(Record("a", []), 5.0)
    ranking.reject("a")
    assert (ranking.incumbent.id, ranking.settled) == ("b", False)
    ranking.reject("b")
    assert (ranking.incumbent, finalists(ranking)) == (None, [])


def test_a_record_from_elsewhere_never_wins_on_its_word():
    ranking = ranking_of(ours=1.0)
    ranking.offer(Record("stock", [], 1e-12))
    assert (ranking.incumbent.id, finalists(ranking)) == ("ours", ["ours", "stock"])
    ranking.confirm(Record("stock", [], 1e-12), 0.5)
    assert (ranking.incumbent.latency_s, ranking.latency_s) == (1.0, 0.5)


def test_the_goal_decides():
    for goal, best in [(Goal(), "fast"), (Goal(0.5, 0.5), "small"), (Goal(1, 0, 0, 99), "small")]:
        ranking = Ranking(goal)
        ranking.add(Record("fast", [], 1.0, workspace_bytes=2**20))
        ranking.add(Record("small", [], 2.0, workspace_bytes=0))
        assert ranking.incumbent.id == best
