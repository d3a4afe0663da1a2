"""What other processes can see of a run, and do to it."""

import os
import signal
import threading
from contextlib import closing
from functools import partial

import pytest

from ledger import Halted, Ledger, LedgerError, Usage
from ledger.context import LedgerContext
from ledger.gate import operations
from ledger.gate.writer import RunWriter
from ledger.log.connect import open_store
from tests.support import raw_sql
from tests.support.ledger_reader import findings, rows, types_of
from tests.support.processes import PATIENCE_SECONDS, run_children


def cancel(db, run_id):
    with closing(LedgerContext(open_store(db, "write"))) as context:
        return RunWriter.load(context, run_id).commit(
            partial(operations.cancel, by="ops", note="enough")
        )


def let_leases_lapse(db):
    raw_sql.execute(db, "UPDATE leases SET expires_ms = expires_ms - 30001")


def test_a_cancel_from_another_process_takes_effect_at_the_next_check(book, db):
    with pytest.raises(Halted, match="operator_cancelled: cancelled by ops"), book.run("r") as run:
        with run.model_call("house", "hi") as call:
            assert run_children(lambda: cancel(db, run.id)) == [0]
            call.record("yo", Usage(input=1, output=1))
        with run.tool_call("look"):
            pytest.fail("a tool began after the cancel")

    assert types_of(db, run.id)[-2:] == ["run.finished", "model.completed"]
    assert rows(db, "SELECT status, cost_micros FROM runs") == [("cancelled", 11)]
    assert findings(db) == []


def test_a_request_that_loses_to_a_cancel_leaves_nothing_behind(book, db):
    with pytest.raises(Halted), book.run("r") as run:
        assert cancel(db, run.id)
        with run.model_call("house", "never sent"):
            pytest.fail("the call was dispatched")

    assert rows(db, "SELECT data FROM content") == [(b'"enough"',)]
    assert rows(db, "SELECT * FROM steps") == rows(db, "SELECT * FROM model_calls") == []


def test_a_cancel_is_noticed_on_leaving_the_run_and_only_counts_once(book, db):
    with pytest.raises(Halted, match="operator_cancelled"), book.run("r") as run:
        assert [cancel(db, run.id), cancel(db, run.id)] == [True, False]

    assert types_of(db, run.id) == ["run.started", "run.finished"]
    with pytest.raises(LedgerError, match="there is no run nope"):
        cancel(db, "nope")


def test_a_killed_run_is_interrupted_once_its_lease_lapses_and_keeps_its_hold(book, db):
    def die_in_a_call():
        with book.run("r") as run:
            with run.model_call("house", "hi", input_tokens=5, max_output_tokens=2):
                os.kill(os.getpid(), signal.SIGKILL)

    assert run_children(die_in_a_call) == [-signal.SIGKILL]
    assert rows(db, "SELECT status FROM runs") == [("running",)]
    let_leases_lapse(db)

    assert rows(db, "SELECT status, held_micros FROM runs") == [("interrupted", 25)]
    assert findings(db) == []


def test_a_live_runs_lease_is_renewed_even_after_a_failed_renewal(db, monkeypatch, caplog):
    monkeypatch.setattr("ledger.log.leases.RENEW_SECONDS", 0.01)
    monkeypatch.setattr("ledger.log.leases.RETRY_SECONDS", 0.01)
    lapsed, renewed, failures = threading.Event(), threading.Event(), [LedgerError("outage")]

    def watched_execute(statements):
        lapsed.wait(PATIENCE_SECONDS)
        if failures:
            raise failures.pop()
        execute(statements)
        renewed.set()

    with Ledger(db) as book:
        execute, book._context.store.execute = book._context.store.execute, watched_execute
        with book.run("r"):
            let_leases_lapse(db)
            assert rows(db, "SELECT status FROM runs") == [("interrupted",)]
            lapsed.set()
            assert renewed.wait(PATIENCE_SECONDS)
            assert rows(db, "SELECT status FROM runs") == [("running",)]

    assert "a lease was not renewed: outage" in caplog.text
    assert rows(db, "SELECT * FROM leases") == []


def test_a_forked_child_does_not_keep_its_parents_runs_alive(book, db):
    def child():
        with book.run("child"):
            book._context.heartbeat.renew()

    with book.run("parent"):
        let_leases_lapse(db)
        assert run_children(child) == [0]
        assert rows(db, "SELECT status FROM runs WHERE name = 'parent'") == [("interrupted",)]
