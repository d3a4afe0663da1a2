"""A client that goes silent with a stream's lock must not stop everybody else for good."""

import secrets
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, nullcontext

import psycopg
import pytest

from ledger import Budget, Ledger, StoreUnavailable, Usage
from ledger.log import deadline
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
LAST_WORDS = Statement("SELECT CAST(? AS TEXT)", ["the last words"])
TAKE_KEY = Statement("INSERT INTO run_keys (run_id, digest) VALUES ('r', 'd')")
RENEW_LEASE = Statement("UPDATE leases SET expires_ms = expires_ms + 1")
LOCK_LEASES = Statement("LOCK TABLE leases")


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


@contextmanager
def vanished(url, stream, *statements):
    """A client that has run these statements under a stream's lock, and is cut off mid-request."""

    def write():
        with closing(open_store(relay.url, "write")) as store, store.locked(stream):
            store.execute([*statements, LAST_WORDS])

    waits = "SELECT 1 FROM pg_stat_activity WHERE wait_event = 'ClientRead' AND state = 'active'"
    waits += " AND query = 'SELECT CAST($1 AS TEXT)' AND application_name = ?"
    name = secrets.token_hex(6)
    with ThreadPoolExecutor() as pool, relay_to(f"{url}&application_name={name}") as relay:
        relay.vanishes_at = b"the last words"
        lost = pool.submit(write)
        eventually(lambda: rows(url, waits, name), [(1,)])
        try:
            yield lambda: not rows(url, waits, name)
        finally:
            rows(url, waits.replace("1", "pg_terminate_backend(pid)", 1), name)
        with pytest.raises(StoreUnavailable):
            lost.result()


def test_a_host_that_vanishes_in_the_middle_of_a_request_loses_the_budgets_lock(
    postgres_db, monkeypatch
):
    monkeypatch.setattr(stalled_sessions, "SILENT_SECONDS", 0)
    with Ledger(postgres_db, prices=PRICES) as book:
        book.set_budget(Budget("all", max_cost="1", window="1d"))
        call(book)
        [(budget,)] = rows(postgres_db, BUDGET_STREAMS)
        with vanished(postgres_db, budget):
            call(book)

    assert rows(postgres_db, "SELECT cost_micros FROM runs") == [(23,), (23,)]
    assert findings(postgres_db) == []


def lock_a_second_stream(store):
    with store.locked("held"):
        pass


def lock_tables(store):
    store.execute(map(Statement, store.lock_tables_statements(["leases"])))


@pytest.mark.parametrize(
    ("held", "wait"),
    [
        ([], lock_a_second_stream),
        ([RENEW_LEASE], lambda store: store.execute([RENEW_LEASE])),
        ([TAKE_KEY], lambda store: store.execute([TAKE_KEY])),
        ([LOCK_LEASES], lambda store: store.select("SELECT * FROM leases")),
        ([RENEW_LEASE], lock_tables),
    ],
    ids=["stream", "row", "unique key", "table", "migration"],
)
def test_any_lock_is_taken_back(store, postgres_db, monkeypatch, held, wait):
    monkeypatch.setattr(stalled_sessions, "SILENT_SECONDS", 0)
    monkeypatch.setattr(postgres_store, "_TABLE_LOCK_WAIT_SECONDS", 0.02)
    store.execute([Statement("INSERT INTO leases VALUES ('r', 'o', 0)")])
    with vanished(postgres_db, "held", *held) as is_ended:
        store.transact(["own"], lambda: wait(store))
        eventually(is_ended, True)


def test_a_wait_for_a_lock_leaves_time_to_end_its_holder(store, monkeypatch):
    monkeypatch.setattr(postgres_store, "_LONG_LOCK_WAIT_MS", 60_000)
    with deadline.within(20):
        [(lock_ms,)] = store.select("SELECT setting FROM pg_settings WHERE name = 'lock_timeout'")
    assert int(lock_ms) <= 10_000


def test_a_wait_for_a_stream_ends_no_writer_of_other_streams(store, postgres_db, monkeypatch):
    monkeypatch.setattr(stalled_sessions, "SILENT_SECONDS", 0)
    with vanished(postgres_db, "another", TAKE_KEY) as is_ended, vanished(postgres_db, "held"):
        lock_a_second_stream(store)
        assert not is_ended()


@pytest.mark.parametrize("is_restoring", [False, True])
def test_another_programs_lock_on_a_table_is_left_alone(
    store, postgres_db, monkeypatch, is_restoring
):
    monkeypatch.setattr(stalled_sessions, "SILENT_SECONDS", 0)
    store.timeout_seconds = 0.1
    with psycopg.connect(postgres_db) as other:
        other.execute(LOCK_LEASES.sql)
        copy = other.cursor().copy("COPY leases FROM stdin") if is_restoring else nullcontext()
        with copy, pytest.raises(StoreUnavailable):
            store.execute([RENEW_LEASE])
        assert other.execute("SELECT 1").fetchall() == [(1,)]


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
