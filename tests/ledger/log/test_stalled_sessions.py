"""A client that goes silent with a stream's lock must not stop everybody else for good."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from ledger import Budget, Ledger, StoreUnavailable, Usage
from ledger.log.connect import open_store
from ledger.log.postgres import stalled_sessions
from ledger.log.postgres import store as postgres_store
from ledger.log.statements import Statement
from ledger.log.store import Append
from ledger.log.streams import records_from
from projections.chain import Head, Record
from tests.conftest import PRICES
from tests.support.eventually import eventually
from tests.support.ledger_reader import findings, rows
from tests.support.relay import relay_to

BUDGET_STREAMS = "SELECT DISTINCT originator_id FROM events WHERE originator_id LIKE 'budget:%'"


@pytest.fixture(autouse=True)
def _short_waits(monkeypatch):
    monkeypatch.setattr(postgres_store, "_LONG_LOCK_WAIT_MS", 20)
    monkeypatch.setattr(postgres_store, "_CHECK_HOLDERS_EVERY_SECONDS", 0)


@pytest.fixture
def store(postgres_db):
    with closing(open_store(postgres_db, "create")) as store:
        yield store


def call(book):
    with book.run("r") as run, run.model_call("house", "hi", max_output_tokens=5) as request:
        request.record("yo", Usage(input=3, output=2))


def write_while_locked(url, stream, text):
    with closing(open_store(url, "write")) as store, store.locked(stream):
        store.execute([Statement("SELECT CAST(? AS TEXT)", [text])])


def test_a_host_that_vanishes_in_the_middle_of_a_request_loses_the_budgets_lock(
    postgres_db, monkeypatch
):
    monkeypatch.setattr(stalled_sessions, "SILENT_SECONDS", 0)
    with Ledger(postgres_db, prices=PRICES) as book:
        book.set_budget(Budget("all", max_cost="1", window="1d"))
        call(book)
        [(budget,)] = rows(postgres_db, BUDGET_STREAMS)
        with ThreadPoolExecutor() as pool, relay_to(postgres_db) as relay:
            relay.vanishes_at = b"the last words"
            lost = pool.submit(write_while_locked, relay.url, budget, "the last words")
            eventually(lambda: relay.vanishes_at, None)
            call(book)
            with pytest.raises(StoreUnavailable):
                lost.result()

    assert rows(postgres_db, "SELECT cost_micros FROM runs") == [(23,), (23,)]
    assert findings(postgres_db) == []


def test_a_holder_is_left_alone_until_it_has_been_silent_for_long(store, postgres_db):
    with closing(open_store(postgres_db, "write")) as waiter, store.locked("s"):
        waiter.timeout_seconds = 0.1
        with pytest.raises(StoreUnavailable), waiter.locked("s"):
            pass
        assert store.select("SELECT 1") == [(1,)]


@pytest.mark.parametrize("stream", "abcdef")  # their keys have both signs
def test_only_the_holder_of_the_lock_that_is_waited_for_is_ended(
    store, postgres_db, monkeypatch, stream
):
    monkeypatch.setattr(stalled_sessions, "SILENT_SECONDS", 0)
    with (
        closing(open_store(postgres_db, "write")) as waiter,
        closing(open_store(postgres_db, "write")) as bystander,
        bystander.locked("another"),
    ):
        with pytest.raises(StoreUnavailable), store.locked(stream), waiter.locked(stream):
            pass
        assert bystander.select("SELECT 1") == [(1,)]


def test_the_server_times_a_client_that_freezes_between_the_writes_of_a_group(store, postgres_db):
    states = []

    def decide(found):
        [(pid,)] = store.select("SELECT pg_backend_pid()")
        yield Append([Record("s", 1, "t", b"{}", "h")], [])
        states.extend(rows(postgres_db, "SELECT state FROM pg_stat_activity WHERE pid = ?", pid))
        assert store.select("SELECT count(*) FROM events") == [(1,)]

    store.read_then_append(["s"], {"s": records_from(store, "s", Head(0, ""))}, decide)

    assert states == [("idle in transaction",)]
