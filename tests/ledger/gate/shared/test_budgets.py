import asyncio
import os
import signal
from datetime import timedelta

import pytest

from ledger import Budget, Complete, Driver, Halted, Ledger, LedgerError, Limits, Usage
from ledger.gate.ownership import recover
from ledger.gate.writer import RunWriter
from projections.zero import warn_once
from tests.conftest import PRICES
from tests.ledger.gate.shared.work import holding, job, spend, take_steps
from tests.support import raw_sql
from tests.support.ledger_reader import events_of, findings, rows, types_of
from tests.support.processes import run_children

HOURLY = Budget("hourly", max_cost="1", window="1h")


def test_a_refusal_names_the_budget_that_was_hit_and_its_numbers(lite, sqlite_db, clock):
    lite.set_budget(Budget("hourly", max_cost="12", window="1h"))
    lite.set_budget(Budget("each", max_cost="1", window="1d", per="user"))
    assert job(lite, 50, user="ann") is None
    clock.advance(minutes=5)
    with lite.run("other", user="ann") as other, holding(other, 30):
        halt = job(lite, 21, limits=Limits(max_cost="5"), user="ann")
        assert job(lite, 20, user="ann") is None
        later = job(lite, 31, user="ann")

    assert (halt.reason, halt.detail) == (
        "limit_shared_cost",
        "$0.50 settled + $0.30 held + $0.21 requested = $1.01, and max_cost is $1.00 for budget "
        "each, per user, in 1d; calls in flight hold the rest, so try again when they have ended",
    )
    assert later.detail.endswith("; there is room again at 2026-11-03 09:00:00 UTC")
    assert (halt.retryable, later.retryable) == (True, False)
    event = events_of(sqlite_db, halt.run_id)[-2]
    assert (event.scope, event.limit, event.value) == ("budget:each", "max_cost", 1_000_000)
    assert (event.settled, event.held, event.requested) == (500_000, 300_000, 210_000)
    event = events_of(sqlite_db, later.run_id)[-2]
    clock.now = event.room_at - timedelta(microseconds=1)
    assert job(lite, 21, user="ann")
    clock.now = event.room_at
    assert job(lite, 21, user="ann") is None


def test_a_batch_makes_no_call_once_the_budget_is_gone(lite, sqlite_db):
    lite.set_budget(Budget("batch", max_cost="1.80", window="1h"))

    halts = [job(lite, 30) for _ in range(100)]

    assert [halt and halt.reason for halt in halts] == [None] * 6 + ["limit_shared_cost"] * 94
    assert rows(sqlite_db, "SELECT count(*) FROM model_calls") == [(6,)]


@pytest.mark.parametrize(
    ("per", "one", "another"),
    [
        ("user", {"user": "ann"}, {"user": "bob"}),
        ("route", {"route": "chat"}, {"route": "batch"}),
        ("tag:deploy", {"tags": {"deploy": ""}}, {"tags": {"deploy": "v:2"}}),
    ],
)
def test_each_value_has_its_own_budget_and_a_run_with_none_is_not_bound(lite, per, one, another):
    lite.set_budget(Budget("each", max_cost="1", window="1h", per=per))

    assert job(lite, 100, **one) is job(lite, 100, **another) is None
    assert job(lite, 1, **one).reason == job(lite, 1, **another).reason == "limit_shared_cost"
    assert job(lite, 500, tags={"team": "a"}) is None


def test_the_same_definition_writes_nothing(lite, sqlite_db):
    lite.set_budget(HOURLY, by="ann")
    with Ledger(sqlite_db) as other:
        warn_once.cache_clear()
        with pytest.warns(UserWarning, match="max_runs=0"):
            other.set_budget(Budget("hourly", max_cost=1.0, window=3600, max_runs=0), by="bob")

    assert [event.by for event in events_of(sqlite_db, "admin:limits")] == ["ann"]


def test_a_new_limit_keeps_the_spend_and_a_new_budget_starts_empty(lite):
    assert job(lite, 500) is None
    lite.set_budget(HOURLY)
    assert job(lite, 100) is None
    lite.set_budget(Budget("hourly", max_cost="1.50", window="2h"))
    assert job(lite, 51).detail.startswith("$1.00 settled")
    with pytest.raises(LedgerError, match="did you mean 'hourly'"):
        lite.remove_budget("hourli")
    lite.remove_budget("hourly")
    assert job(lite, 500) is None
    lite.set_budget(HOURLY)
    assert job(lite, 100) is None
    assert job(lite, 1)


def test_a_hold_gives_back_what_its_call_did_not_use(lite):
    lite.set_budget(HOURLY)
    with lite.run("r") as run:
        with holding(run, 100) as call:
            call.failed(ConnectionRefusedError())
        with holding(run, 100) as call:
            call.record("ok", Usage(input=0, output=10_000))
        with pytest.raises(TimeoutError), holding(run, 20):
            raise TimeoutError

    assert job(lite, 71).detail.startswith("$0.30 settled + $0.00 held")


@pytest.mark.parametrize("recovered", [False, True])
def test_a_dead_hold_stays_until_it_leaves_the_window(lite, sqlite_db, clock, recovered):
    def die_in_a_call():
        with lite.run("dead") as run, holding(run, 90):
            os.kill(os.getpid(), signal.SIGKILL)

    lite.set_budget(HOURLY)
    assert run_children(die_in_a_call) == [-signal.SIGKILL]
    clock.advance(minutes=30)
    if recovered:
        raw_sql.execute(sqlite_db, "DELETE FROM leases")
        [(dead,)] = rows(sqlite_db, "SELECT id FROM runs")
        assert recover(RunWriter.load(lite._context, dead)).model_calls == (1,)
    clock.advance(minutes=30, microseconds=-1)

    detail = job(lite, 11).detail
    assert f"$0.90 {'settled' if recovered else 'held'}" in detail
    assert ("10:00:00" if recovered else "calls in flight") in detail
    clock.advance(microseconds=1)
    assert job(lite, 100) is None


def test_a_call_whose_worst_case_is_unknown_is_refused_only_by_a_cost_budget(lite):
    def call(model, cap):
        with lite.run("r") as run, run.model_call(model, "hi", max_output_tokens=cap):
            pass

    lite.set_budget(Budget("starts", max_runs=99, window="1h"))
    call("mystery", None)
    lite.set_budget(HOURLY)
    call("free", None)
    with pytest.raises(Halted, match="budget hourly in 1h, and no price is known"):
        call("mystery", 5)
    with pytest.raises(Halted, match="budget hourly in 1h, and the request has no output cap"):
        call("house", None)
    assert job(lite, 101).detail.endswith("the request alone is over that limit")


def test_a_refused_start_is_a_halted_run_with_no_steps_and_is_not_counted(book, db, clock):
    async def start():
        async with book.run("async"):
            pytest.fail("the run began")

    book.set_budget(Budget("starts", max_runs=1, window="1h"))
    assert job(book) is None
    clock.advance(minutes=30)
    halt = job(book)
    with pytest.raises(Halted, match=r"1 started \+ 1 requested, and max_runs is 1 .* 10:00:00"):
        asyncio.run(start())
    outcome = Driver(book, lambda turn: Complete("ran")).run("driven", "goal")

    assert (outcome.status, outcome.reason) == ("halted", "limit_shared_runs")
    assert types_of(db, halt.run_id) == ["run.started", "limit.exceeded", "run.finished"]
    refused = rows(db, "SELECT reason, steps FROM runs WHERE status = 'halted'")
    assert refused == [("limit_shared_runs", 0)] * 3
    assert rows(db, "SELECT * FROM leases") == []
    clock.advance(minutes=30)
    assert job(book) is None
    assert findings(db) == []


def test_without_budgets_a_step_reads_nothing_and_takes_no_lock(lite, sqlite_db, monkeypatch):
    lite.set_budget(Budget("each", max_cost="1", window="1h", per="user"))
    with lite.run("no user") as run, monkeypatch.context() as patch:
        for name in "select", "locked":
            patch.setattr(lite._context.store, name, lambda *a: pytest.fail(f"it needed {a}"))
        take_steps(run, 2)
        spend(run, 500)

    assert [event.saw for event in events_of(sqlite_db, run.id) if event.saw] == []


def test_a_new_process_reads_a_bounded_part_of_a_long_history(lite, sqlite_db, clock):
    lite.set_budget(Budget("hourly", max_cost="3", window="1h"))
    with lite.run("long", Limits(max_steps=999)) as run:
        for _ in range(300):
            spend(run, 1)
    with Ledger(sqlite_db, prices=PRICES, clock=clock) as fresh:
        store, fetched = fresh._context.store, []
        select = store.select
        store.select = lambda *query: fetched.extend(found := select(*query)) or found

        assert job(fresh, 1).detail.startswith("$3.00 settled")
    assert len(fetched) < 64 + 30
