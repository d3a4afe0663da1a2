"""Each check of the audit, on a run written by hand: silent on the truth, exact on a lie."""

import pytest

from projections import events as ev
from projections.audit.findings import NewerFormat
from projections.audit.run import audit_run
from projections.charges import Charge
from projections.money import Usage
from projections.requests import ApprovalCheck, RetryRequest, StepRequest
from projections.rules import RULES_VERSION
from tests.support.history import History, ask, chained

HOLD = Charge(basis="held", input_tokens=100, output_tokens=10, cost_micros=200)
ESTIMATE = HOLD.model_copy(update={"basis": "estimated"})
NOTHING = Charge(basis="refused", input_tokens=0, output_tokens=0, cost_micros=0)
RETRY = RetryRequest(call=1, retries=0, max_retry_after_ms=9_000, backoff_ms=500)
MAIL = {"step": 1, "index": 0, "name": "mail", "arguments": "a", "effect": "remote_mutation"}
TOO_MANY_STEPS = {"reason": "limit_steps", "limit": "max_steps", "value": 1, "settled": 1}


def in_flight(**limits):
    return History(**limits).step().dispatch(ask(100, 10), HOLD, max_output_tokens=10)


def refused_call(**limits):
    return in_flight(**limits).fail(1, "refused", NOTHING)


def judged(decision, **limits):
    return History(**limits).step().add(ev.PolicyDecided, decision=decision, **MAIL)


def waiting(**limits):
    return judged("require_approval", **limits).add(ev.ApprovalRequested, approval=1, **MAIL)


def granted():
    decided = waiting().add(ev.ApprovalDecided, approval=1, decision="approved")
    return decided.add(ev.RunResumed, owner="p")


def places(findings):
    return [finding[:2] for finding in findings]


def audit_records(records):
    return [finding[1:] for finding in audit_run("run", records).findings]


def test_a_true_run_has_no_finding_and_its_state_is_returned():
    given = refused_call(max_steps=1).add(ev.RetryScheduled, request=RETRY, wait_ms=500)
    given.observe("A").refuse()
    assert audit_run("run", chained(given.events)) == ("run", 9, given.state, [])


@pytest.mark.parametrize(
    ("status", "true", "false"),
    [(429, "refused", "ambiguous"), (504, "ambiguous", "refused")],
)
def test_a_failures_outcome_must_follow_from_its_status(status, true, false):
    charges = {"refused": NOTHING, "ambiguous": ESTIMATE}
    assert in_flight().fail(1, true, charges[true], status=status).findings() == []
    assert in_flight().fail(1, false, charges[false], status=status).findings() == [
        (4, "wrong_charge", {"outcome": false}, {"outcome": true})
    ]


def test_a_failure_without_a_status_may_have_either_outcome_but_only_that_outcomes_charge():
    assert in_flight().fail(1, "ambiguous", ESTIMATE).findings() == []
    assert places(in_flight().fail(1, "ambiguous", NOTHING).findings()) == [(4, "wrong_charge")]


@pytest.mark.parametrize("hidden", ["overrun_tokens", "overrun_micros"])
def test_an_overrun_cannot_be_hidden(hidden):
    usage, true = Usage(input=100, output=13), {"overrun_tokens": 3, "overrun_micros": 30}
    charge = Charge(basis="reported", input_tokens=100, output_tokens=13, cost_micros=230)
    assert in_flight().answer(1, usage, charge, **true).findings() == []
    assert in_flight().answer(1, usage, charge, **true | {hidden: 0}).findings() == [
        (4, "wrong_charge", {hidden: 0}, {hidden: true[hidden]})
    ]


@pytest.mark.parametrize("sent", [None, 9, 500])
def test_a_call_must_be_sent_with_the_cap_that_its_hold_assumes(sent):
    def findings(cap):
        given = History(max_output_tokens_per_call=10).step()
        return given.dispatch(ask(100, 500), HOLD, max_output_tokens=cap).findings()

    assert findings(10) == []
    assert findings(sent) == [
        (3, "wrong_charge", {"max_output_tokens": sent}, {"max_output_tokens": 10})
    ]


def test_a_hold_must_be_the_projection():
    given = History().step().dispatch(ask(101, 10), HOLD, max_output_tokens=10)
    recorded = {"input_tokens": 100, "cost_micros": 200}
    assert given.findings() == [
        (3, "wrong_charge", recorded, {"input_tokens": 101, "cost_micros": 201})
    ]


def test_a_call_needs_an_open_step():
    given = History().step().end_step(1).dispatch(ask(100, 10), HOLD, max_output_tokens=10)
    assert given.findings() == [(4, "inconsistent", "model.dispatched", "step 1 is not open")]


def test_a_retry_must_wait_as_long_as_its_request_says():
    given = refused_call().add(ev.RetryScheduled, request=RETRY, wait_ms=1)
    assert given.findings() == [(5, "wrong_numbers", {"wait_ms": 1}, {"wait_ms": 500})]


@pytest.mark.parametrize(
    "work",
    [
        lambda run: run.step(),
        lambda run: run.dispatch(ask(100, 10), HOLD, max_output_tokens=10),
        lambda run: run.add(ev.RetryScheduled, request=RETRY, wait_ms=500),
        lambda run: run.start_tool("b"),
        lambda run: run.add(ev.ToolEntered, call=1),
        lambda run: run.finish("failed", "agent_error"),
    ],
)
def test_work_that_was_due_a_halt_is_found(work):
    given = work(refused_call(max_elapsed_time="1s").start_tool("a").wait(1_000))
    [(version, kind, recorded, due)] = given.findings()
    assert (version, kind, recorded) == (6, "halt_missed", f"admitted as {given.events[-1].type}")
    assert (due["reason"], due["settled"]) == ("limit_elapsed_time", 1_000)


def test_a_tool_is_checked_against_its_own_limit():
    given = History(tools={"a": {"max_calls": 1}}).start_tool("a").start_tool("b").start_tool("a")
    assert places(given.findings()) == [(4, "halt_missed")]


def test_a_run_that_is_out_of_time_may_still_complete_or_be_closed_by_another():
    def late():
        return History(max_elapsed_time="1s").wait(1_000)

    assert late().finish().findings() == []
    assert late().finish("failed", "process_lost", abandoned=True).findings() == []


def test_a_run_cannot_complete_after_impossible_usage():
    given = in_flight().answer(1, Usage(input=-1, output=0), ESTIMATE).finish()
    assert places(given.findings()) == [(5, "halt_missed")]


def test_no_work_starts_after_the_end():
    given = History().step().finish().dispatch(ask(100, 10), HOLD, max_output_tokens=10)
    assert given.findings() == [
        (4, "halt_missed", "admitted as model.dispatched", "already completed")
    ]


def test_a_halt_must_have_been_due():
    halt = History(max_steps=1).step().refuse().events[-2:]
    given = History(max_steps=2).step()
    given.events += halt
    [(version, kind, recorded, replayed)] = given.findings()
    assert (version, kind, replayed) == (3, "halt_not_due", "the step request is admitted")
    assert recorded.items() >= TOO_MANY_STEPS.items()


def test_a_halt_must_have_the_true_reason_and_numbers():
    [(version, kind, recorded, due)] = (
        History(max_steps=1).step().refuse(reason="limit_cost").findings()
    )
    assert (version, kind, recorded["reason"]) == (3, "wrong_reason", "limit_cost")
    assert due.items() >= TOO_MANY_STEPS.items()
    assert History(max_steps=1).step().refuse(settled=7).findings() == [
        (3, "wrong_numbers", {"settled": 7}, {"settled": 1})
    ]


def test_a_loop_is_recorded_as_a_loop():
    assert History().observe("AAA").refuse().findings() == []
    given = History().observe("AAA")
    given.add(ev.LimitExceeded, request=StepRequest(), detail="", **vars(given.decide()))
    assert given.finish("halted", "loop_detected").findings() == [
        (8, "wrong_reason", {"type": "limit.exceeded"}, {"type": "loop.detected"})
    ]


def test_a_halt_is_followed_by_the_runs_end():
    records = chained(History(max_steps=1).step().refuse().events[:-1])
    [finding] = audit_run("run", records).findings
    assert finding[:4] == ("run", 4, "missing_event", "nothing")
    assert "run.finished" in finding.replayed


@pytest.mark.parametrize(
    ("status", "reason", "then"),
    [
        ("cancelled", "operator_cancelled", None),
        ("cancelled", "caller_cancelled", None),
        ("failed", "goal_failed", None),
        ("halted", "limit_cost", ("halt_not_due", "no halt was recorded before it")),
        ("failed", "bored", ("wrong_reason", "'bored' is no reason for which a run ends")),
        (
            "completed",
            "agent_error",
            ("wrong_reason", {"status": "failed", "reason": "agent_error"}),
        ),
        ("halted", None, ("wrong_reason", {"status": "completed", "reason": None})),
    ],
)
def test_an_end_must_have_the_status_of_its_reason(status, reason, then):
    expected = [(2, then[0], {"status": status, "reason": reason}, then[1])] if then else []
    assert History().finish(status, reason).findings() == expected


@pytest.mark.parametrize(
    ("rules", "reason", "abandoned", "is_true"),
    [
        (2, "process_lost", True, True),
        (2, "process_lost", False, False),
        (2, "agent_error", True, False),
        (2, "store_unavailable", False, True),
        (1, "agent_error", True, True),
        (1, "process_lost", True, False),
        (1, "store_unavailable", False, False),
    ],
)
def test_only_a_recovered_run_has_lost_its_process(rules, reason, abandoned, is_true):
    given = History().finish("failed", reason, abandoned=abandoned)
    given.events[0] = given.events[0].model_copy(update={"rules": rules})
    assert [finding[1] for finding in given.findings()] == ([] if is_true else ["wrong_reason"])


def test_a_halted_run_ends_for_the_reason_of_its_halt():
    given = History(max_steps=1).step().refuse()
    given.events.pop()
    [finding] = given.finish("cancelled", "operator_cancelled").findings()
    assert (finding[1], finding[3]) == (
        "wrong_reason",
        {"status": "halted", "reason": "limit_steps"},
    )


def test_a_driven_tool_starts_once_on_the_policys_word_and_only_with_those_arguments():
    assert judged("allow").start_tool("mail", index=0).findings() == []
    for given in (
        judged("allow").start_tool("mail", index=0).start_tool("mail", index=0),
        judged("allow").start_tool("mail", "other", index=0),
        judged("deny").start_tool("mail", index=0),
        judged("require_approval").start_tool("mail", index=0),
    ):
        [(version, kind, recorded, replayed)] = given.findings()
        assert (version, kind, recorded) == (len(given.events), "no_grant", "mail started")
        assert "unused grant" in replayed


def test_a_tool_that_was_held_back_cannot_start_outside_the_decision():
    assert judged("deny").start_tool("mail").findings() == [
        (4, "no_grant", "mail started", "the policy had not allowed it")
    ]
    assert judged("allow").start_tool("mail").findings() == []
    assert judged("deny").start_tool("mail", observed=True).findings() == []
    assert judged("deny").start_tool("outer").start_tool("mail").findings() == []


def test_an_approved_tool_names_its_grant():
    assert granted().start_tool("mail", index=0, approval=1).findings() == []
    assert granted().start_tool("mail", index=0, approval=2).findings() == [
        (7, "no_grant", {"approval": 2}, {"approval": 1})
    ]


def test_nothing_starts_while_a_run_waits_for_a_person():
    assert waiting().step().findings() == [
        (5, "no_grant", "admitted as step.started", "the run was waiting for a person")
    ]


@pytest.mark.parametrize("decision", ["approved", "skipped"])
def test_an_answer_or_a_resume_that_came_too_late_is_found(decision):
    given = waiting(approval_ttl="1s").wait(1_001)
    given.add(ev.ApprovalDecided, approval=1, decision=decision)
    assert places(given.findings()) == [(5, "halt_missed")]
    given = waiting(grant_ttl="1s").add(ev.ApprovalDecided, approval=1, decision="approved")
    assert places(given.wait(1_001).add(ev.RunResumed, owner="p").findings()) == [
        (6, "halt_missed")
    ]


@pytest.mark.parametrize(
    ("waited_ms", "then"),
    [(1_001, []), (1_000, [(5, "halt_not_due")]), (1_002, [(5, "wrong_numbers")])],
)
def test_an_approval_expires_only_when_its_time_is_over(waited_ms, then):
    expiry = waiting(approval_ttl="1s").wait(1_001).decide(ApprovalCheck())
    given = waiting(approval_ttl="1s").wait(waited_ms)
    given.add(ev.ApprovalDecided, approval=1, decision="expired", expiry=expiry)
    assert places(given.finish("cancelled", "approval_expired").findings()) == then


@pytest.mark.parametrize(
    ("lapse", "then"),
    [
        ({"expired_ms": 5, "seen_ms": 5}, []),
        ({"expired_ms": 6, "seen_ms": 5}, [(2, "wrong_takeover", {"expired_ms": 6, "seen_ms": 5})]),
        (None, [(2, "wrong_takeover", "no lapse")]),
    ],
)
def test_a_run_is_taken_over_only_after_its_lease_has_lapsed(lapse, then):
    findings = History().add(ev.RunResumed, owner="p", lapse=lapse).findings()
    assert [finding[:3] for finding in findings] == then


def test_an_edit_breaks_the_chain_where_it_was_made():
    first, second, third = chained(History().step().step().events)
    found = audit_records([first, second._replace(hash="x"), third])
    assert found[0] == (2, "broken_chain", {"hash": "x"}, {"hash": second.hash})


def test_a_gap_is_one_finding_and_later_halts_still_name_the_right_events():
    given = History().step().end_step(1).observe("aaa").refuse()
    records = chained(given.events)
    assert audit_records(records[:2] + records[3:]) == [
        (4, "missing_event", {"version": 4}, {"version": 3})
    ]


def test_a_version_that_is_no_number_is_reported_at_its_place():
    first, second, third = chained(History().step().step().events)
    assert audit_records([first, second._replace(version=b"two"), third]) == [
        (2, "missing_event", {"version": "b'two'"}, {"version": 2})
    ]


def test_an_event_that_cannot_follow_is_reported_and_the_replay_goes_on():
    findings = History(max_steps=1).end_step(4).step().step().findings()
    assert findings[0] == (2, "inconsistent", "step.finished", "step 4 is not open")
    assert places(findings[1:]) == [(4, "halt_missed")]


def test_a_run_without_its_start_is_reported_once():
    audit = audit_run("run", chained(History().step().step().events[1:]))
    assert (audit.state, [finding[:3] for finding in audit.findings]) == (
        None,
        [("run", 1, "inconsistent")],
    )


def under_rules(version):
    started, step = History().step().events
    return chained([started.model_copy(update={"rules": version}), step])


def test_later_rules_are_an_error_but_only_in_a_whole_chain():
    assert audit_records(under_rules(1)) == []
    first, second = later = under_rules(RULES_VERSION + 1)
    with pytest.raises(NewerFormat, match=f"event 1 of run: .* version {RULES_VERSION + 1} of"):
        audit_run("run", later)
    assert (2, "broken_chain") in places(audit_records([first, second._replace(hash="x")]))


def test_rules_that_never_were_are_a_finding():
    assert places(audit_records(under_rules(0)))[0] == (1, "inconsistent")


def test_an_answer_must_be_charged_for_its_usage():
    charge = Charge(basis="reported", input_tokens=100, output_tokens=10, cost_micros=1)
    assert in_flight().answer(1, Usage(input=100, output=10), charge).findings() == [
        (4, "wrong_charge", {"cost_micros": 1}, {"cost_micros": 200})
    ]


def test_an_expiry_without_its_numbers_is_a_finding():
    given = waiting().add(ev.ApprovalDecided, approval=1, decision="expired")
    assert given.finish("cancelled", "approval_expired").findings() == [
        (5, "halt_not_due", {}, "the approval had not expired")
    ]


def test_a_finding_holds_only_json_values():
    missed = History().observe("AAA").step()
    misnamed = History().observe("AAA").refuse(reason="limit_cost")
    for given in missed, misnamed:
        assert given.findings()[0][3]["events"] == [3, 5, 7]
