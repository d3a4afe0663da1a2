from datetime import timedelta

import pytest

from projections import events as ev
from projections.money import Usage
from projections.requests import ExitRequest, RetryRequest, StartRequest, ToolRequest
from projections.rules import time_left
from tests.support.history import STEP, Log, ask

MAIL = ToolRequest(names=("mail",))


def family(**limits):
    log = Log()
    root = log.start("root", **limits)
    child = log.start("child", root)
    return root, child, log.start("grandchild", child)


def figures(halt):
    return halt and (halt.limit, halt.scope, halt.settled, halt.held, halt.requested)


@pytest.mark.parametrize(
    ("limits", "then"),
    [
        ({"max_total_tokens": 1_000}, (110 + 11, 220 + 22, 638)),
        ({"max_cost": "0.001297"}, (200 + 20, 400 + 40, 638)),
    ],
)
def test_a_limit_counts_what_the_run_and_its_descendants_have_settled_and_hold(limits, then):
    root, child, grandchild = family(**limits)
    root.step().dispatch(ask()).answer(1, Usage(input=100, output=10)).dispatch(ask(200, 20))
    grandchild.step().dispatch(ask()).answer(1, Usage(input=10, output=1)).dispatch(ask(20, 2))
    for run, scope in (root, "run"), (child, "ancestor:root"), (grandchild, "ancestor:root"):
        assert run.decide(ask(637)) is None
        assert figures(run.decide(ask(638))) == (*limits, scope, *then)


def test_a_late_outcome_replaces_a_sub_runs_estimate():
    root, child, _ = family(max_total_tokens=100)
    child.step().dispatch(ask(60)).fail(1, "ambiguous", provisional=True)
    assert figures(root.decide(ask(99)))[2:] == (60, 0, 99)
    child.answer(1, Usage(input=7, output=0))
    assert figures(root.decide(ask(99)))[2:] == (7, 0, 99)


@pytest.mark.parametrize(
    ("limits", "when", "limit"),
    [
        ({"max_model_calls": 3}, ask(), "max_model_calls"),
        ({"max_tool_calls": 3}, MAIL, "max_tool_calls"),
        ({"tools": {"mail": {"max_calls": 3}}}, MAIL, "max_calls"),
    ],
)
def test_calls_are_counted_over_the_whole_family(limits, when, limit):
    runs = family(**limits)
    for run in runs:
        assert run.decide(when) is None
        run.step().dispatch(ask()).start_tool("mail")
    assert figures(runs[1].decide(when)) == (limit, "ancestor:root", 3, 0, 1)


def test_steps_and_streaks_are_each_runs_own():
    root, child, _ = family(max_steps=1)
    root.step().observe("aaa")
    assert child.step().decide() is None


def test_an_ancestor_projects_a_call_with_the_cap_that_it_is_sent_with():
    log = Log()
    root = log.start("root", max_total_tokens=100, max_output_tokens_per_call=90)
    child = log.start("child", root, max_output_tokens_per_call=5)
    assert child.decide(ask(95, None)) is None
    assert child.decide(ask(96, None)).requested == 101


@pytest.mark.parametrize("root_has_ended", [False, True])
@pytest.mark.parametrize("limit", ["max_active_time", "max_elapsed_time"])
def test_an_ancestors_time_binds_all_but_a_successful_end(limit, root_has_ended):
    root, child, _ = family(**{limit: "2s"})
    if root_has_ended:
        root.wait(500).finish().wait(1_000)
    else:
        root.wait(1_500)
    assert time_left(child.state, child.at, child.shared_state(STEP)) == timedelta(seconds=0.5)
    retry = RetryRequest(call=1, retries=0, max_retry_after_ms=0, backoff_ms=500)
    assert figures(child.decide(retry)) == (limit, "ancestor:root", 1_500, 0, 500)
    child.wait(500)
    for request in StartRequest(), STEP, ask(), MAIL, ExitRequest(failed=True):
        assert figures(child.decide(request)) == (limit, "ancestor:root", 2_000, 0, 0)
    assert child.decide(ExitRequest(failed=False)) is None


@pytest.mark.parametrize(
    ("status", "reason", "stops"),
    [
        ("halted", "limit_steps", True),
        ("cancelled", "operator_cancelled", True),
        ("failed", "agent_error", False),
        ("completed", None, False),
    ],
)
def test_only_a_halted_or_cancelled_ancestor_stops_its_descendants(status, reason, stops):
    root, _, grandchild = family()
    root.finish(status, reason)
    halt = grandchild.decide()
    expected = (reason, "ancestor:root", "ancestor_ended") if stops else None
    assert (halt and (halt.reason, halt.scope, halt.cause)) == expected
    assert grandchild.decide(ExitRequest(failed=False)) is None


def test_a_sub_runs_halt_halts_the_parent_only_if_it_ends_the_parent_and_the_limit_binds_it():
    root, child, _ = family(max_total_tokens=1)
    child.refuse(ask(2))
    root.log.start("own", root, max_steps=1).step().refuse()
    halt = root.decide(ExitRequest(failed=True, halted_run="child"))
    assert (halt.reason, halt.scope, halt.via) == ("limit_tokens", "run", "child")
    assert root.decide(ExitRequest(failed=True, halted_run="own")) is None
    assert root.decide(ExitRequest(failed=True)) is None


def test_the_audit_holds_a_sub_run_to_its_ancestors_limits():
    root, child, grandchild = family(max_tool_calls=1)
    child.start_tool("mail").refuse(MAIL)
    assert root.log.findings() == []
    grandchild.start_tool("mail")
    assert [finding[:3] for finding in root.log.findings()] == [("grandchild", 2, "halt_missed")]


def test_the_audit_finds_an_echo_that_was_changed_or_that_no_sub_run_wrote():
    root, child, _ = family()
    child.start_tool("mail")
    root.log.change("root", 4, name="other")
    root.add(ev.ChildToolStarted, run_id="child", run_version=3, name="mail")
    assert [finding[:3] for finding in root.log.findings()] == [
        ("root", 5, "wrong_echo"),
        ("child", 3, "wrong_echo"),
    ]
