from datetime import datetime
from types import SimpleNamespace

import pytest

from ledger import Ledger, LedgerError, Limits, Usage
from tests.support import raw_sql
from tests.support.ledger_reader import findings, rows, types_of


def model_call(run):
    """It holds 25 micro-dollars."""
    return run.model_call("house", "hi", input_tokens=5, max_output_tokens=2)


def test_intent_and_outcome_are_each_durable_before_the_caller_goes_on(book, db):
    with book.run("r") as run:
        with model_call(run) as call:
            assert rows(db, "SELECT held_micros, cost_micros FROM runs") == [(25, 25)]
            call.record("yo", Usage(input=1, output=1))
            assert rows(db, "SELECT held_micros, cost_micros FROM runs") == [(0, 11)]
        with run.tool_call("look") as call:
            assert types_of(db, run.id)[-1] == "tool.started"
            call.record("seen")
            assert types_of(db, run.id)[-1] == "tool.finished"


def test_each_outcome_is_charged_by_what_is_known_of_it(book, db):
    with book.run("r") as run:
        for report in (
            lambda call: call.record("yo", Usage(input=0, output=0)),
            lambda call: call.record("yo"),
            lambda call: None,
            lambda call: call.failed(ConnectionRefusedError()),
            lambda call: call.failed(SimpleNamespace(status_code=429)),
            lambda call: call.failed(SimpleNamespace(status_code=504)),
            lambda call: call.failed(SimpleNamespace(status_code=10**30)),
        ):
            with model_call(run) as call:
                report(call)

    assert rows(db, "SELECT basis, status, cost_micros FROM model_calls ORDER BY call") == [
        ("reported", None, 0),
        ("estimated", None, 25),
        ("estimated", None, 25),
        ("refused", None, 0),
        ("refused", 429, 0),
        ("estimated", 504, 25),
        ("refused", None, 0),
    ]
    assert findings(db) == []


def test_a_request_holds_a_third_of_its_bytes_and_the_lower_cap(book, db):
    with book.run("r", Limits(max_output_tokens_per_call=8)) as run:
        with run.model_call("house", {"q": "éé"}, max_output_tokens=100) as call:
            assert call.max_output_tokens == 8
            assert rows(db, "SELECT input_tokens, output_tokens FROM runs") == [(12 // 3 + 1, 8)]


def test_an_outcome_after_the_end_of_its_run_replaces_the_estimate(book, db):
    with book.run("r") as run:
        call = model_call(run).__enter__()
    assert rows(db, "SELECT estimated_micros, cost_micros FROM runs") == [(25, 25)]

    call.record("yo", Usage(input=1, output=1))

    assert rows(db, "SELECT estimated_micros, cost_micros FROM runs") == [(0, 11)]
    assert findings(db) == []


def test_an_outcome_that_could_not_be_written_is_an_error_and_is_booked_later(book, db):
    with book.run("r") as run, model_call(run) as call:
        with raw_sql.writes_failing(db), pytest.raises(LedgerError, match="cannot write"):
            call.record("yo", Usage(input=1, output=1))

    assert rows(db, "SELECT outcome, cost_micros FROM model_calls") == [("answered", 11)]
    assert findings(db) == []


def entered_twice(book, run):
    with run:
        pass


def recorded_twice(book, run):
    with run.tool_call("look") as call:
        call.record(1)
        call.failed(2)


def usage_as_a_dict(book, run):
    with model_call(run) as call:
        call.record("yo", {"input": 1})


@pytest.mark.parametrize(
    ("misuse", "error", "advice"),
    [
        (entered_twice, RuntimeError, "already entered"),
        (recorded_twice, LedgerError, "already has its outcome"),
        (usage_as_a_dict, TypeError, r"give Usage\("),
        (lambda book, _: book.run(Limits(max_cost=1)), TypeError, "name is a Limits"),
        (lambda book, _: book.run("r", {"max_cost": 1}), TypeError, r"give Limits\("),
        (lambda book, _: book.run("r", tags=["a"]), TypeError, "give a dict"),
        (lambda book, _: book.run("r").step().__enter__(), LedgerError, "has not begun"),
        (lambda book, _: book.run("r").tool_call("t").record(1), LedgerError, "has not begun"),
        (lambda _, run: model_call(run).record("yo"), LedgerError, "has not begun"),
        (lambda _, run: run.model_call({}, "house"), TypeError, "the model is a dict"),
        (lambda _, run: run.tool_call(print), TypeError, "give a string"),
        (lambda _, run: run.model_call("m", 1, input_tokens=-1), ValueError, "whole number"),
        (lambda _, run: run.model_call("m", 1, max_output_tokens="9"), ValueError, "whole number"),
    ],
)
def test_misuse_is_explained_and_spoils_nothing(sqlite_db, misuse, error, advice):
    with Ledger(sqlite_db) as book, book.run("r") as run, pytest.raises(error, match=advice):
        misuse(book, run)

    assert rows(sqlite_db, "SELECT status FROM runs") == [("completed",)]
    assert findings(sqlite_db) == []


def test_a_naive_clock_is_explained(sqlite_db):
    with Ledger(sqlite_db, clock=datetime.now) as book:
        with pytest.raises(LedgerError, match="aware datetime"), book.run("r"):
            pytest.fail("the run began")


def test_a_closed_ledger_is_explained(book):
    book.close()
    with pytest.raises(LedgerError, match="this ledger is closed"), book.run("r"):
        pytest.fail("the run began")
