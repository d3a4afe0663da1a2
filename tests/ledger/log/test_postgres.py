import secrets
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import pytest
from psycopg.conninfo import conninfo_to_dict

from ledger import Ledger, LedgerError, Usage
from ledger.log.connect import open_store
from ledger.queries.sql.query import ask
from tests.conftest import PRICES
from tests.support import raw_sql
from tests.support.ledger_reader import findings, rows, types_of
from tests.support.processes import PATIENCE_SECONDS
from tests.support.relay import relay_to
from tests.support.waits import skip_retry_pauses


@pytest.fixture
def relay(postgres_db):
    address = conninfo_to_dict(postgres_db)
    if address.get("host") not in ("127.0.0.1", "localhost"):
        pytest.skip("the relay needs a server on loopback")
    with relay_to(postgres_db) as relay:
        yield relay


def test_a_commit_whose_answer_was_lost_is_written_once(relay, postgres_db):
    with Ledger(relay.url, prices=PRICES) as book:
        relay.answers_to_lose = 1
        with book.run("lossy") as run:
            assert relay.answers_to_lose == 0
            relay.answers_to_lose = 1
            with run.model_call("house", "hi", max_output_tokens=5) as call:
                assert relay.answers_to_lose == 0
                relay.answers_to_lose = 1
                call.record("hello", Usage(input=3, output=2))
                assert relay.answers_to_lose == 0

    assert types_of(postgres_db, run.id) == [
        "run.started",
        "step.started",
        "model.dispatched",
        "model.completed",
        "run.finished",
    ]
    assert rows(postgres_db, "SELECT model_calls, cost_micros FROM runs") == [(1, 23)]


def test_a_ledger_outlives_restarts_of_its_server(own_server, monkeypatch):
    skip_retry_pauses(monkeypatch)
    monkeypatch.setattr("ledger.log.leases.RENEWAL_TIMEOUT_SECONDS", PATIENCE_SECONDS)
    with Ledger(own_server.url) as book, book.run("patient") as run:
        store = book._context.store
        with ExitStack() as held:
            for _ in range(3):
                held.enter_context(store.read_only_transaction())
        own_server.stop()
        own_server.start()
        book._context.heartbeat.renew()
        with run.step():
            pass

        own_server.stop()
        with pytest.raises(LedgerError, match="cannot write to the ledger"), run.step():
            pytest.fail("a step began without its event")
        own_server.start()
        with run.step():
            pass

    assert rows(own_server.url, "SELECT status, steps FROM runs") == [("completed", 2)]
    assert findings(own_server.url) == []


def test_a_run_does_not_wait_for_an_unrelated_one(postgres_db):
    def whole_run():
        with book.run("free", user="u-1") as run, run.step():
            return run.id

    with Ledger(postgres_db) as book, ThreadPoolExecutor(1) as pool:
        with book.run("stuck", user="u-1") as stuck, raw_sql.connect(postgres_db) as writer:
            writer.execute("BEGIN")
            writer.execute("INSERT INTO events VALUES (%s, 2, 'x', '', '')", [stuck.id])
            writer.execute("UPDATE run_rows SET steps = 1; DELETE FROM leases")
            free = pool.submit(whole_run).result(PATIENCE_SECONDS)

    assert types_of(postgres_db, free)[-1] == "run.finished"


def test_libpq_parameters_reach_every_connection(postgres_db):
    with closing(open_store(f"{postgres_db}&application_name=triage", "create")) as store:
        assert store.select("SHOW application_name") == [("triage",)]
        assert store.select("SELECT current_schema()")[0][0].startswith("test_")
    with pytest.raises(LedgerError, match="read-only"):
        Ledger(f"{postgres_db}&target_session_attrs=read-only")


def test_commits_are_durable_even_where_the_server_says_otherwise(postgres_db):
    with closing(open_store(f"{postgres_db}%20-csynchronous_commit%3Doff", "create")) as store:
        assert store.select("SHOW synchronous_commit") == [("on",)]


@pytest.fixture
def role(postgres_url):
    """A role with a schema of its own name."""
    name = f"test_{secrets.token_hex(6)}"
    raw_sql.execute(
        postgres_url, f"CREATE ROLE {name} LOGIN SUPERUSER", f"CREATE SCHEMA AUTHORIZATION {name}"
    )
    yield name
    raw_sql.execute(postgres_url, f"DROP OWNED BY {name} CASCADE", f"DROP ROLE {name}")


def test_the_ledger_is_the_one_in_the_first_schema(postgres_db, postgres_url, role):
    Ledger(postgres_db).close()
    later = postgres_db.rpartition("%3D")[2]
    tenant = postgres_db.replace(later, f"{role},{later}")

    with pytest.raises(LedgerError, match="there is no ledger"):
        open_store(tenant, "read")
    with pytest.raises(LedgerError, match=r"first schema .* does not exist"):
        Ledger(postgres_db.replace(later, f"misspelt,{later}"))
    raw_sql.execute(postgres_url, f'ALTER ROLE {role} SET search_path = "$user", {later}')
    with pytest.raises(LedgerError, match=f"search_path%3D{later} to use that one"):
        Ledger(f"{postgres_db}&options=&user={role}")
    with Ledger(tenant) as book, book.run("r") as run:
        pass

    assert rows(postgres_db, f"SELECT id FROM {role}.runs") == [(run.id,)]
    assert rows(postgres_db, "SELECT id FROM runs") == []


def test_times_are_in_utc_and_iso_form_whatever_the_session_says(postgres_db):
    local = f"{postgres_db}%20-cTimeZone%3DAsia/Tokyo%20-cDateStyle%3DGerman"
    moment = "CAST('2026-01-02 23:00Z' AS TIMESTAMPTZ)"
    with closing(open_store(local, "create")) as store:
        [(time, text)] = store.select(f"SELECT {moment}, CAST({moment} AS TEXT)")
        with ask(store, f"SELECT {moment}") as answer:
            [[asked]] = next(answer.pages)
    assert str(time) == str(asked) == f"{text}:00" == "2026-01-02 23:00:00+00:00"
