from contextlib import ExitStack

import pytest

from ledger import Breaker, Budget, Ledger
from ledger.admin.breaker import close_breaker, open_breaker
from tests.conftest import PRICES
from tests.ledger.gate.shared.work import job, spend, take_steps
from tests.support.ledger_reader import events_of, findings, rows
from tests.support.processes import forking, run_children


def test_a_bad_deploy_opens_the_breaker_long_before_the_budget_is_gone(lite, sqlite_db, clock):
    def serve(steps):
        clock.advance(seconds=30)
        if lite.breaker_is_open():
            return "cheap"
        with lite.run("agent") as run:
            for _ in range(steps):
                spend(run, 1)
        return "agent"

    lite.set_budget(Budget("hourly", max_cost="12", window="1h"))
    lite.set_breaker(Breaker(max_average_steps=5))

    assert [serve(3) for _ in range(20)] == ["agent"] * 20
    # The window holds 30 runs, and the eleventh bad one takes it from 150 steps to 156.
    assert [serve(9) for _ in range(20)] == ["agent"] * 11 + ["cheap"] * 9
    assert rows(sqlite_db, "SELECT sum(cost_micros) FROM runs") == [(1_590_000,)]


def test_runs_in_progress_count_once_there_are_enough_and_may_finish(lite):
    lite.set_breaker(Breaker(max_average_steps=2, min_runs=3))
    with ExitStack() as runs:
        first, _ = (runs.enter_context(lite.run("stuck")) for _ in range(2))
        take_steps(first, 6)
        assert not lite.breaker_is_open()
        runs.enter_context(lite.run("third"))
        assert not lite.breaker_is_open()  # exactly on the threshold
        take_steps(first, 1)
        assert "opened at 2.334 steps a run over 15m" in job(lite).detail
        take_steps(first, 1)
        assert job(lite, parent=first) is None


def test_spend_opens_it_and_it_starts_afresh_after_the_cool_down(lite, sqlite_db, clock):
    lite.set_breaker(Breaker(max_cost_per_hour="4", min_runs=0, cool_down="5m"))
    assert job(lite, 100) is job(lite, 1) is None
    assert job(lite).detail == (
        "the breaker opened at $4.04 an hour over 15m, and max_cost_per_hour is $4.00; "
        "there is room again at 2026-11-02 09:05:00 UTC"
    )
    clock.advance(minutes=5, microseconds=-1)
    assert lite.breaker_is_open()
    clock.advance(microseconds=1)
    written = rows(sqlite_db, "SELECT count(*) FROM events")
    assert not lite.breaker_is_open()
    assert rows(sqlite_db, "SELECT count(*) FROM events") == written
    assert job(lite, 100) is job(lite, 1) is None
    assert lite.breaker_is_open()


def test_without_a_cool_down_only_an_operator_closes_it(lite, clock):
    lite.set_breaker(Breaker(max_average_steps=2, min_runs=1, cool_down=None, window="30d"))
    job(lite, steps=9)
    clock.advance(days=7)
    assert job(lite).detail.endswith("haltledger breaker close")

    assert [close_breaker(lite._context, "ann", None) for _ in range(2)] == [True, False]
    assert job(lite, steps=2) is None
    assert not lite.breaker_is_open()


@pytest.mark.parametrize("tripped", [False, True])
def test_a_breaker_opened_by_hand_outlasts_the_cool_down(lite, clock, tripped):
    assert not close_breaker(lite._context, "ann", None)
    if tripped:
        lite.set_breaker(Breaker(max_average_steps=1, min_runs=1))
        job(lite, steps=2)
    assert [open_breaker(lite._context, "ann", "incident") for _ in range(2)] == [True, False]
    clock.advance(days=1)

    assert job(lite).detail.startswith("an operator opened the breaker")
    lite.set_breaker(None)
    assert job(lite) is None


def test_the_same_breaker_writes_nothing(lite, sqlite_db):
    lite.set_breaker(None)
    lite.set_breaker(Breaker(max_average_steps=4.5))
    lite.set_breaker(Breaker(max_average_steps="4.50", window=900))

    assert len(events_of(sqlite_db, "admin:limits")) == 1


def test_the_alert_fires_once_across_processes_and_may_raise(book, db, clock):
    alerts, together = forking.Value("i"), forking.Barrier(4)

    def alert(detail):
        with alerts.get_lock():
            alerts.value += "max_average_steps is 3" in detail
        raise OSError("the pager is down")

    def work():
        with Ledger(db, prices=PRICES, clock=clock, on_breaker_open=alert) as own:
            with own.run("r") as run:
                together.wait()
                take_steps(run, 8)

    book.set_breaker(Breaker(max_average_steps=3, min_runs=4))

    assert run_children(work, 4) == [0] * 4
    assert (alerts.value, book.breaker_is_open()) == (1, True)
    assert findings(db) == []
