from itertools import permutations, product

import pytest

from projections.rules import gauges
from projections.streaks import WINDOW
from tests.support.history import STEP, History

FAILURES, LOOP = "repeated_tool_failures", "loop_detected"


def reason(given):
    halt = given.decide()
    return halt and halt.reason


@pytest.mark.parametrize(
    ("seen", "then"),
    [
        ("ab", None),
        ("abc", FAILURES),
        ("abCde", None),
        ("a?b", FAILURES),
        ("???", FAILURES),
        ("aaa", FAILURES),
        ("AA", None),
        ("AAA", LOOP),
        ("AABAA", None),
        ("AA?A", None),
        ("A?AAA", LOOP),
        ("ABABABAB", None),
    ],
)
def test_streaks_under_the_default_limits(seen, then):
    assert reason(History().step().observe(seen)) == then


@pytest.mark.parametrize("seen", ["AAAB", "abcD"])
def test_a_streak_that_is_broken_before_the_next_step_does_not_halt(seen):
    assert History().step().observe(seen).decide() is None


@pytest.mark.parametrize(("letter", "then"), [("A", LOOP), ("a", FAILURES)])
def test_a_step_without_an_observation_changes_neither_streak(letter, then):
    assert reason(History().step().observe(letter * 2).step().step().observe(letter)) == then


def test_an_interrupted_tool_is_a_failure():
    given = History().observe("ab").start_tool("c").finish_tool(3, "c", "interrupted")
    assert reason(given) == FAILURES


def test_invalid_decisions_are_never_a_loop():
    assert History(max_consecutive_tool_failures=9).observe("????").decide() is None


def test_a_halt_names_the_events_of_its_streak():
    assert History().observe("BAAA").decide().events == (5, 7, 9)
    assert History().observe("Ba?c").decide().events == (5, 6, 8)


@pytest.mark.parametrize("steps_between", [False, True])
@pytest.mark.parametrize(("started", "then"), [("BAAA", LOOP), ("AABA", None)])
def test_parallel_tools_count_in_the_order_that_they_started(started, then, steps_between):
    for finishing in permutations(range(4)):
        given = History()
        for name in started:
            given.start_tool(name)
        for place in finishing:
            if steps_between:
                given.step()
            given.finish_tool(place + 1, started[place])
        assert reason(given) == then, finishing


def test_a_tool_that_never_finishes_neither_hides_a_loop_nor_grows_the_state():
    given = History(max_steps=999, loop_threshold=200).start_tool("stuck")
    for _ in range(199):
        given.observe("A").step()
    assert len(given.state.streaks.waiting) == WINDOW
    assert given.decide() is None
    halt = given.observe("A").decide()
    assert (halt.settled, len(halt.events)) == (200, WINDOW)


@pytest.mark.parametrize("own", [2, 20])
def test_a_tool_with_its_own_threshold_ignores_the_runs(own):
    given = History(cycle_threshold=2, tools={"P": {"loop_threshold": own}})
    assert given.observe("P" * (own - 1)).decide() is None
    halt = given.observe("P").decide()
    assert (halt.limit, halt.scope, halt.value) == ("loop_threshold", "tool:P", own)
    assert given.observe("AAA").decide().scope == "run"


@pytest.mark.parametrize("block", ["AB", "ABC", "AAB", "ABAC", "ABCDEFGH"])
def test_a_cycle_fires_when_its_last_round_is_whole(block):
    given = History(cycle_threshold=3).observe("Z" + (block * 3)[:-1])
    assert given.decide() is None
    halt = given.observe(block[-1]).decide()
    assert (halt.reason, halt.limit, halt.period) == (LOOP, "cycle_threshold", len(block))
    assert halt.events == tuple(range(5, 5 + 6 * len(block), 2))


@pytest.mark.parametrize("seen", ["ABCDEFGHI" * 3, "ABAB?AB", "A?A?A?", "ABABABC"])
def test_what_is_no_cycle(seen):
    assert History(cycle_threshold=3).observe(seen).decide() is None


@pytest.mark.parametrize(
    "limits",
    [
        {},
        {"loop_threshold": 1},
        {"loop_threshold": 2, "max_consecutive_tool_failures": 1},
        {"cycle_threshold": 1},
        {"cycle_threshold": 2},
        {"tools": {"A": {"loop_threshold": 1}}},
    ],
)
def test_a_decision_leaves_out_no_gauge_that_fires(limits):
    for length in range(5):
        for seen in product("ABa", repeat=length):
            given = History(**limits).observe(seen)
            firing = (gauge.halt for gauge in gauges(given.state, STEP, given.at) if gauge.fires)
            assert given.decide() == next(firing, None)
