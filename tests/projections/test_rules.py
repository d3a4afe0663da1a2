from datetime import timedelta

import pytest

from projections import events as ev
from projections.halts import Halt
from projections.money import Rates, Usage
from projections.requests import (
    ApprovalCheck,
    ExitRequest,
    ProceedRequest,
    RetryRequest,
    ToolRequest,
    UsageCheck,
)
from projections.rules import gauges, time_left
from tests.support.history import STEP, History, ask

FREE = Rates(input=0, output=0)


def tools(*names):
    return ToolRequest(names=names)


def retry(**fields):
    usual = {"call": 1, "retries": 0, "max_retry_after_ms": 60_000, "backoff_ms": 1_000}
    return RetryRequest(**usual | fields)


def figures(halt):
    return halt and (halt.reason, halt.limit, halt.value, halt.settled, halt.held, halt.requested)


def test_fifty_steps_are_allowed_by_default_and_no_more():
    given = History()
    for _ in range(49):
        given.step()
    assert given.decide() is None
    assert figures(given.step().decide()) == ("limit_steps", "max_steps", 50, 50, 0, 1)


def test_the_last_step_can_still_call_models_and_tools():
    given = History(max_steps=1).step().observe("aaa")
    assert given.decide(ask()) is None
    assert given.decide(tools("a")) is None


@pytest.mark.parametrize("when", [STEP, ask(), tools("a"), ProceedRequest(), retry(backoff_ms=0)])
@pytest.mark.parametrize("kind", ["active", "elapsed"])
def test_a_time_limit_fires_on_being_reached(kind, when):
    given = History(**{f"max_{kind}_time": "2s"}).step().wait(1_999.999)
    assert given.decide(when) is None
    then = given.wait(0.001).decide(when)
    assert figures(then) == (f"limit_{kind}_time", f"max_{kind}_time", 2_000, 2_000, 0, 0)


def test_active_time_runs_once_while_any_step_is_open_and_elapsed_time_always():
    given = History().wait(1).step().wait(10).step().wait(100).end_step(1).wait(1_000).end_step(2)
    active, elapsed = given.state.times_at(given.wait(10_000).at)
    assert (active, elapsed) == (timedelta(milliseconds=1_110), timedelta(milliseconds=11_111))


def test_time_stands_still_until_a_clock_that_stepped_back_has_caught_up():
    given = History(max_active_time="2s").step().wait(1_000).observe("A").wait(-5_000).observe("B")
    assert given.state.times_at(given.at) == (timedelta(seconds=1), timedelta(seconds=1))
    assert given.wait(5_999).decide() is None
    assert given.wait(1).decide().reason == "limit_active_time"


def test_work_is_handed_the_nearer_time_limit_and_never_less_than_nothing():
    given = History(max_active_time="5s", max_elapsed_time="8s")
    assert time_left(given.state, given.at) == timedelta(seconds=5)
    assert time_left(given.wait(4_000).state, given.at) == timedelta(seconds=4)
    assert time_left(given.wait(9_000).state, given.at) == timedelta()
    assert time_left(History().state, given.at) is None


def test_an_exception_after_a_time_limit_is_that_halt_but_a_success_stands():
    given = History(max_elapsed_time="1s").wait(999)
    assert given.decide(ExitRequest(failed=True)) is None
    assert given.wait(1).decide(ExitRequest(failed=True)).reason == "limit_elapsed_time"
    assert given.decide(ExitRequest(failed=False)) is None


def test_refused_and_open_attempts_count_as_model_calls():
    given = History(max_model_calls=2).step().dispatch(ask()).fail(1, "refused")
    assert given.decide(ask()) is None
    then = given.dispatch(ask()).decide(ask())
    assert figures(then) == ("limit_model_calls", "max_model_calls", 2, 2, 0, 1)


@pytest.mark.parametrize(
    ("limits", "then"),
    [
        ({"max_total_tokens": 1_000}, ("limit_tokens", "max_total_tokens", 1_000, 110, 520, 371)),
        ({"max_cost": "0.0019"}, ("limit_cost", "max_cost", 1_900, 200, 700, 1_001)),
    ],
)
def test_settled_held_and_requested_may_land_on_the_limit_but_not_pass_it(limits, then):
    given = History(**limits).step().dispatch(ask(400, 50)).answer(1, Usage(input=100, output=10))
    given.dispatch(ask(500, 20))
    assert given.decide(ask(300, 70)) is None
    assert figures(given.decide(ask(301, 70))) == then


def test_an_outcome_gives_back_what_its_hold_did_not_use():
    given = History(max_total_tokens=1_000).step().dispatch(ask(600))
    assert given.decide(ask(600)).held == 600
    assert given.answer(1, Usage(input=400, output=0)).decide(ask(600)) is None


@pytest.mark.parametrize(
    ("limits", "when", "then"),
    [
        ({}, ask(1, None, None), None),
        ({"max_total_tokens": 99}, ask(1, None), ("limit_tokens", "uncapped")),
        ({"max_total_tokens": 99}, ask(1, None, FREE), ("limit_tokens", "uncapped")),
        ({"max_total_tokens": 99}, ask(1, 1, None), None),
        ({"max_total_tokens": 99}, ask(1, 1, opaque=True), ("limit_tokens", "opaque")),
        ({"max_cost": 1}, ask(1, None), ("limit_cost", "uncapped")),
        ({"max_cost": 1}, ask(1, None, FREE), None),
        ({"max_cost": 1}, ask(1, 1, None), ("limit_cost", "unpriced")),
        ({"max_cost": 1}, ask(1, 1, None, opaque=True), ("limit_cost", "opaque")),
        ({"max_cost": 1, "max_output_tokens_per_call": 5}, ask(1, None), None),
    ],
)
def test_a_call_with_no_known_worst_case_is_refused_only_by_a_limit_that_needs_it(
    limits, when, then
):
    halt = History(**limits).step().decide(when)
    assert (halt and (halt.reason, halt.cause)) == then


def test_tools_count_from_their_start_and_a_batch_is_all_or_none():
    given = History(max_tool_calls=3).start_tool("a")
    assert given.decide(tools("a", "b")) is None
    then = given.decide(tools("a", "b", "c"))
    assert figures(then) == ("limit_tool_calls", "max_tool_calls", 3, 1, 0, 3)


def test_a_tool_has_its_own_count():
    given = History(tools={"mail": {"max_calls": 2}}).observe("AB").start_tool("mail")
    assert given.decide(tools("mail", "A", "A")) is None
    assert given.decide(tools("mail", "A", "mail")) == Halt(
        reason="limit_tool_calls",
        limit="max_calls",
        scope="tool:mail",
        unit="calls",
        value=2,
        settled=1,
        held=0,
        requested=2,
    )


TIME = {"max_active_time": 1, "max_elapsed_time": 1}
STREAKS = {"max_consecutive_tool_failures": 3, "loop_threshold": 2, "cycle_threshold": 2}


@pytest.mark.parametrize(
    ("when", "in_order"),
    [
        (STEP, {"max_steps": 1, **STREAKS, **TIME}),
        (ask(9, 9), {**TIME, "max_model_calls": 1, "max_total_tokens": 1, "max_cost": "0.00001"}),
        (tools("a"), {**TIME, "max_tool_calls": 1}),
    ],
)
def test_the_first_limit_in_the_table_wins(when, in_order):
    for first, name in enumerate(in_order):
        lifted = dict.fromkeys(list(in_order)[:first], 999)
        given = History(**in_order | lifted).step().dispatch(ask()).observe("abbabb").wait(1_000)
        assert given.decide(when).limit == name


@pytest.mark.parametrize("when", [STEP, ask(), tools("a"), UsageCheck(), ExitRequest(failed=False)])
def test_a_halt_is_the_answer_to_every_later_request(when):
    given = History(max_total_tokens=10).step().dispatch(ask(10))
    halt = given.decide(ask(1))
    given.add(ev.LimitExceeded, request=ask(1), detail="", **vars(halt)).fail(1, "refused")
    assert given.decide(when) == halt


@pytest.mark.parametrize(
    ("allowed", "refused", "limit"),
    [
        (retry(retries=1, max_retries=2), retry(retries=2, max_retries=2), "max_retries"),
        (retry(retries=9), retry(max_retries=0), "max_retries"),
        (retry(retry_after_ms=60_000), retry(retry_after_ms=60_001), "max_retry_after"),
        (retry(deadline_ms=1_001), retry(deadline_ms=1_000), "deadline"),
        (retry(backoff_ms=99_999), retry(backoff_ms=100_000), "max_active_time"),
    ],
)
def test_a_retry_that_cannot_be_waited_for_makes_the_model_unavailable(allowed, refused, limit):
    given = History(max_active_time="110s").step().wait(10_000)
    assert given.decide(allowed) is None
    then = given.decide(refused)
    assert (then.reason, then.limit) == ("model_unavailable", limit)


@pytest.mark.parametrize(("asked_ms", "wait_ms"), [(None, 1_000), (999, 1_000), (1_001, 1_001)])
def test_a_retry_waits_for_the_provider_or_the_backoff_whichever_is_longer(asked_ms, wait_ms):
    assert retry(retry_after_ms=asked_ms).wait_ms == wait_ms


@pytest.mark.parametrize(
    ("limit", "when", "unit"),
    [
        ("max_steps", STEP, "steps"),
        ("max_model_calls", ask(), "calls"),
        ("max_total_tokens", ask(2), "tokens"),
        ("max_tool_calls", tools("a"), "calls"),
    ],
)
def test_a_halt_names_its_unit_and_scope(limit, when, unit):
    halt = History(**{limit: 1}).step().dispatch(ask()).start_tool("a").decide(when)
    assert (halt.limit, halt.unit, halt.scope) == (limit, unit, "run")


def test_once_the_cost_is_passed_only_rules_1_refuse_a_free_call():
    given = History(max_cost="0.000001").step().dispatch(ask()).answer(1, Usage(input=2, output=0))
    assert given.decide(ask(1, None, FREE)) is None
    given.events[0] = given.events[0].model_copy(update={"rules": 1})
    halt = given.decide(ask(1, None, FREE))
    assert (halt.reason, halt.settled, halt.requested, halt.cause) == ("limit_cost", 2, 0, None)


def test_time_is_counted_in_whole_milliseconds():
    assert History(max_elapsed_time="1s").wait(1_000.9).decide().settled == 1_000


def test_a_runs_own_time_stops_at_its_end():
    given = History(max_elapsed_time="5s").wait(1_000).finish().wait(9_000)
    assert time_left(given.state, given.at) == timedelta(seconds=4)


@pytest.mark.parametrize("limit", ["approval_ttl", "grant_ttl"])
def test_an_approval_expires_just_after_its_time(limit):
    call = {"step": 1, "index": 0, "name": "mail", "arguments": "a", "effect": "destructive"}
    given = History(**{limit: "1s"}).step().add(ev.ApprovalRequested, approval=1, **call)
    if limit == "grant_ttl":
        given.wait(5_000).add(ev.ApprovalDecided, approval=1, decision="approved")
    assert [gauge.settled for gauge in gauges(given.state, ApprovalCheck(), given.at)] == [0]
    assert given.wait(1_000.9).decide(ApprovalCheck()) is None
    halt = given.wait(0.1).decide(ApprovalCheck())
    assert (*figures(halt), halt.unit) == ("approval_expired", limit, 1_000, 1_001, 0, 0, "wait_ms")
