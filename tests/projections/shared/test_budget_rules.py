"""What budgets and the breaker refuse, and what the audit says of their streams."""

from datetime import timedelta

import pytest

from projections import events as ev
from projections.audit.run import audit_run
from projections.custody import Erased, Held, Released
from projections.evidence.events import SEALS_STREAM, SealAdded
from projections.halts import Halt
from projections.money import Usage
from projections.requests import StartRequest
from projections.rules import decide, gauges
from projections.shared.definitions import DEFINITIONS_STREAM
from projections.shared.events import BudgetRemoved, RunCounted, Tally
from projections.shared.settings import Breaker, Budget
from projections.shared.state import SharedState
from projections.state import fold
from tests.support.clock import Clock
from tests.support.history import STEP, Log, ask, chained
from tests.support.ledger_reader import audit_shared

AT = Clock().now
SPEND = Budget("b", max_cost="0.001", window="1h")
ONE_RUN = Budget("b", max_runs=1, window="1h")
METER = "budget:b:1:"


def places(log):
    return [finding[:3] for finding in log.findings()]


def test_a_budget_counts_what_all_runs_have_settled_and_hold_and_says_when_there_is_room():
    log = Log(SPEND)
    first = log.start("first").step().dispatch(ask()).answer(1, Usage(input=300, output=0))
    first.wait(1_000).dispatch(ask(200))
    second = log.start("second")
    assert second.decide(ask(500)) is None
    assert second.decide(ask(501)) == Halt(
        reason="limit_shared_cost",
        limit="max_cost",
        scope="budget:b",
        unit="micros",
        value=1_000,
        settled=300,
        held=200,
        requested=501,
        window_ms=3_600_000,
    )
    assert second.decide(ask(701)).room_at == AT + timedelta(hours=1)
    assert second.decide(ask(801)).room_at == AT + timedelta(hours=1, seconds=1)
    assert second.decide(ask(1_001)).room_at is None
    assert second.wait(3_599_000).decide(ask(800)) is None


def test_a_budget_needs_a_calls_worst_case():
    log = Log(SPEND)
    assert log.start("uncapped").decide(ask(1, None)).cause == "uncapped"
    assert log.start("capped", max_output_tokens_per_call=5).decide(ask(1, None)) is None


def test_a_budget_of_runs_refuses_the_start_after_the_last():
    log = Log(ONE_RUN)
    log.start("first")
    assert log.start("second").decide(StartRequest()) == Halt(
        reason="limit_shared_runs",
        limit="max_runs",
        scope="budget:b",
        unit="runs",
        value=1,
        settled=1,
        held=0,
        requested=1,
        window_ms=3_600_000,
        room_at=AT + timedelta(hours=1),
    )


def test_an_open_breaker_refuses_new_runs_only_and_until_it_has_cooled_down():
    log = Log(Breaker(max_average_steps=1, min_runs=1, cool_down="1s"))
    first = log.start("first").step().step()
    assert decide(first.state, STEP, first.at, first.shared_state(StartRequest())) is None
    second = log.start("second")
    assert second.decide(StartRequest()).reason == "breaker_open"
    assert second.wait(1_000).decide(StartRequest()) is None


@pytest.mark.parametrize(
    ("go_on", "then"),
    [
        (lambda run: run.refuse(StartRequest()), []),
        (lambda run: run.step().step(), [("second", 2, "halt_missed")]),
        (lambda run: run, [("second", 2, "missing_event")]),
    ],
)
def test_the_audit_expects_a_refused_start_to_be_halted_at_once(go_on, then):
    log = Log(ONE_RUN)
    log.start("first")
    go_on(log.start("second"))
    assert places(log) == then


def test_the_audit_finds_a_run_that_left_out_a_budget():
    log = Log(SPEND)
    log.start("run")
    log.change("run", 1, budgets={})
    assert places(log) == [("run", 1, "wrong_binding")]


def test_the_audit_finds_a_wrong_tally_and_an_echo_that_no_run_wrote():
    log = Log(ONE_RUN)
    log.start("run")
    assert log.audit(METER) == (METER, 1, None, [])
    log.streams[METER].append(RunCounted(at=AT, run_id="run", run_version=1, total=Tally(runs=2)))
    assert places(log) == [(METER, 2, "wrong_echo")]
    log.streams[METER].pop()
    log.change(METER, 1, total=Tally(runs=0))
    assert log.audit(METER).findings == [
        (
            METER,
            1,
            "wrong_echo",
            {"total": {"runs": 0, "steps": 0, "micros": 0}},
            {"total": {"runs": 1, "steps": 0, "micros": 0}},
        )
    ]


def test_a_stream_that_is_not_at_hand_is_a_finding():
    run = Log(SPEND).start("run")
    assert [finding[1:] for finding in audit_run("run", chained(run.events)).findings] == [
        (1, "inconsistent", "run.started", f"{DEFINITIONS_STREAM} is not at hand")
    ]


@pytest.mark.parametrize(
    ("stream", "events", "misplaced"),
    [
        (DEFINITIONS_STREAM, [BudgetRemoved(at=AT, name="b")], [1]),
        (SEALS_STREAM, [SealAdded(at=AT), RunCounted(at=AT)], [2]),
        (METER, [SealAdded(at=AT), ev.StepStarted(at=AT, step=1)], [1, 2]),
        ("custody:r", [kind(at=AT, by="x") for kind in (Held, Erased, Released, Erased)], [2]),
    ],
)
def test_an_event_that_has_no_place_in_its_stream_is_a_finding(stream, events, misplaced):
    audit = audit_shared(stream, chained(events, stream), Log())
    assert audit[:3] == (stream, len(events), None)
    assert [found[:3] for found in audit.findings] == [
        (stream, v, "inconsistent") for v in misplaced
    ]


def test_a_halt_says_what_its_budget_is_kept_apart_by():
    log = Log()
    budget = Budget("b", max_cost="0.001", window="1h", per="route")
    run = log.start("run")
    state = fold([run.started.model_copy(update={"budgets": {METER: budget}})])
    assert decide(state, ask(1_001), AT, SharedState({METER: log.meter(METER, 0)})).per == "route"


def test_a_budget_with_room_names_no_time_to_wait_for():
    run = Log(SPEND).start("run").step().dispatch(ask(1))
    *_, budget = gauges(run.state, ask(1), AT, run.shared_state(ask(1)))
    assert (budget.scope, budget.fires, budget.room_at) == ("budget:b", False, None)


def test_a_missed_refusal_of_a_start_is_reported_in_json_values():
    log = Log(ONE_RUN)
    log.start("first")
    log.start("second").step()
    [finding] = log.findings()
    assert finding.recorded == "the run was started"
    assert finding.replayed["room_at"] == "2026-11-02T10:00:00Z"
