"""What differs when the ledger is on a server that several hosts share."""

import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from ledger import Breaker, Budget, Call, Driver, Ledger, LedgerError, tool
from ledger.admin.breaker import open_breaker
from ledger.gate.shared_streams import lock_streams
from tests.conftest import PRICES
from tests.ledger.gate.shared.work import job
from tests.support.ledger_reader import events_of, findings, rows
from tests.support.processes import PATIENCE_SECONDS
from tests.support.relay import relay_to


def test_a_user_waits_only_for_their_own_budget(postgres_db):
    with Ledger(postgres_db, prices=PRICES) as book, ThreadPoolExecutor(2) as pool:
        book.set_budget(Budget("each", max_cost="1", max_runs=9, window="1h", per="user"))
        with book.run("first", user="ann") as run:
            anns = events_of(postgres_db, run.id)[0].budgets
        with Ledger(postgres_db) as other_host, lock_streams(other_host._context.store, anns):
            ann = pool.submit(job, book, 30, user="ann")
            while not rows(postgres_db, "SELECT 1 FROM pg_locks WHERE NOT granted"):
                assert not ann.done()
            assert pool.submit(job, book, 30, user="bob").result(PATIENCE_SECONDS) is None
            assert not ann.done()
        assert ann.result(PATIENCE_SECONDS) is None


@pytest.mark.parametrize(("skew", "side"), [(90, "ahead of"), (-90, "behind")])
def test_a_host_with_a_wrong_clock_cannot_move_a_window(db, book, monkeypatch, skew, side):
    def set_clock(seconds):
        shifted = SimpleNamespace(time=lambda: time.time() + seconds)
        monkeypatch.setattr("ledger.context.time", shifted)

    @tool(effect="remote_mutation")
    def refund() -> None: ...

    set_clock(skew)
    assert job(book) is None
    book.set_budget(Budget("hourly", max_cost="1", window="1h"))
    set_clock(skew / 2)
    driver = Driver(book, lambda turn: Call("refund", {}), [refund])
    paused = driver.run("driven", "goal").run_id
    book.approve(paused, by="ops")
    set_clock(skew)

    if not db.startswith("postgres"):
        assert job(book) is None
        return
    for action in (
        lambda: job(book),
        lambda: driver.resume(paused),
        lambda: open_breaker(book._context, "ops", None),
    ):
        with pytest.raises(LedgerError, match=f"clock is 90 s {side} the server's .* NTP"):
            action()
    assert rows(db, "SELECT status FROM runs ORDER BY id") == [("completed",), ("waiting",)]


def test_a_commit_under_the_lock_counts_once_if_only_its_answer_is_lost(postgres_db):
    alerts = []
    with (
        relay_to(postgres_db) as relay,
        Ledger(relay.url, prices=PRICES, on_breaker_open=alerts.append) as book,
    ):
        book.set_budget(Budget("hourly", max_cost="1", window="1h"))
        book.set_breaker(Breaker(max_cost_per_hour="1", min_runs=1))
        with book.run("parent") as parent:
            relay.answers_to_lose = 4  # the start, the call, its reply and the end
            assert job(book, 30, parent=parent) is None
            assert relay.answers_to_lose == 0
            assert job(book, 71, parent=parent).detail.startswith("$0.30 settled + $0.00 held")

    assert len(alerts) == 1
    assert rows(postgres_db, "SELECT cost_micros FROM model_calls") == [(300_000,)]
    assert findings(postgres_db) == []
