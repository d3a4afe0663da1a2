"""A log loses its last commits, as in a failover or a restore, under a process that knows them."""

from contextlib import contextmanager

import pytest

from ledger import Breaker, Budget, Halted, Ledger, LedgerError, Limits, Usage
from ledger.admin.breaker import open_breaker
from ledger.gate.handle import writer_of
from ledger.log.schema import SCHEMA
from ledger.log.schema_parts import Table
from tests.conftest import PRICES
from tests.ledger.gate.shared.work import holding, job, spend
from tests.support import raw_sql
from tests.support.ledger_reader import findings, rows

LONG = Limits(max_steps=999)
LOST = "no longer has event .* restore or a failover"


@pytest.fixture
def other_host(db, book, clock):
    book.set_budget(Budget("all", max_cost="1", window="1h"))
    book.set_breaker(Breaker(max_cost_per_hour="999"))
    with Ledger(db, prices=PRICES, clock=clock) as opened:
        yield opened
    assert findings(db) == []


@contextmanager
def lost(db):
    """Whatever is committed in this block is gone after it."""
    tables = [table.name for table in SCHEMA if isinstance(table, Table)]
    raw_sql.execute(db, *(f"CREATE TABLE old_{name} AS SELECT * FROM {name}" for name in tables))
    yield
    trigger = "events_append_only ON events" if raw_sql.is_postgres(db) else "events_no_delete"
    steps = ("DELETE FROM {0}", "INSERT INTO {0} SELECT * FROM old_{0}")
    restore = [step.format(name) for name in tables for step in steps]
    raw_sql.execute(db, "BEGIN", f"DROP TRIGGER {trigger}", *restore, "COMMIT")


def spend_often(book, calls):
    with book.run("busy", LONG) as run:
        for _ in range(calls):
            with holding(run, 1) as call:
                call.record("ok", Usage(input=0, output=0))


@pytest.mark.parametrize("calls_since", [0, 1, 3], ids=["shorter", "as long", "longer"])
def test_a_run_goes_on_from_what_the_log_has(db, book, other_host, calls_since):
    with pytest.raises(Halted, match=r"\$1.00 settled"), book.run("a") as run:
        spend(run, 10)
        with lost(db):
            job(book, 80)
        if calls_since:
            spend_often(other_host, calls_since)
        spend(run, 90)
        spend(run, 1)


@pytest.mark.parametrize("is_dropped", [False, True], ids=["remembered", "meter dropped"])
def test_the_edge_of_a_window_is_not_taken_from_lost_events(
    db, book, other_host, clock, monkeypatch, is_dropped
):
    with pytest.raises(Halted, match=r"\$1.00 settled"), book.run("a") as run:
        with lost(db):
            job(book, 80)
            spend_often(book, 3)  # which looks back at those events
        if is_dropped:
            with monkeypatch.context() as patch:
                patch.setattr("ledger.log.stream_cache._KEPT_STATES", 1)
                for stream in "budget:x:1:", "budget:y:1:":
                    book._context.streams.folded_meter(stream)
        spend_often(other_host, 1)
        clock.advance(minutes=40)
        job(other_host, 90)
        spend_often(other_host, 34)  # so that the next read starts at a checkpoint
        clock.advance(minutes=40)
        spend(run, 10)
        spend(run, 1)


def test_a_run_whose_events_are_lost_stops_and_damages_nothing(db, book, other_host, caplog):
    with pytest.raises(LedgerError, match=LOST), book.run("a") as run:
        with lost(db):
            spend(run, 10)
            call = holding(run, 10).__enter__()
        before = rows(db, "SELECT COUNT(*) FROM events")
        call.record("ok", Usage(input=0, output=1))
    assert rows(db, "SELECT COUNT(*) FROM events") == before
    assert "not booked" in caplog.text
    assert not writer_of(run).is_behind
    assert job(book, 100) is None


def test_a_run_that_shares_nothing_notices_too(db, book):
    with pytest.raises(LedgerError, match=LOST), book.run("a") as run:
        with lost(db):
            spend(run, 1)
        with run.step():
            pytest.fail("the step began")
    assert findings(db) == []


def test_a_parent_goes_on_if_only_a_sub_run_is_lost(db, book, other_host):
    with book.run("parent", Limits(max_cost="1")) as parent:
        with lost(db):
            job(book, 80, parent=parent)
        spend(parent, 50)
        assert job(book, 50, parent=parent) is None


def test_a_parent_notices_its_loss_though_a_sub_run_has_gone_past_it(db, book, other_host):
    with pytest.raises(LedgerError, match=LOST), book.run("parent") as parent:
        with lost(db):
            spend(parent, 1)
        assert job(book, 1, steps=3, parent=parent) is None
        spend(parent, 1)


@pytest.mark.parametrize("is_replaced", [False, True])
def test_a_lost_change_of_a_budget_binds_nobody(db, book, other_host, is_replaced):
    with pytest.raises(Halted, match=r"\$2.00" if is_replaced else r"\$1.00"), book.run("a") as run:
        with lost(db):
            book.set_budget(Budget("all", max_cost="9", window="1h"))
        if is_replaced:
            other_host.set_budget(Budget("all", max_cost="2", window="1h"))
        spend(run, 300)


def test_an_operator_goes_on_from_the_log(db, book, other_host):
    with lost(db):
        book.set_budget(Budget("more", max_cost="9", window="1h"))
        job(book, 1)
    open_breaker(book._context, "ops", None)
    book.set_budget(Budget("other", max_cost="9", window="1h"))
    assert job(other_host, 1) is not None
