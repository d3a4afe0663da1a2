"""A breaker that is set, changed or removed after a run began."""

import pytest

from cli.main import main
from ledger import Breaker, Halted, Ledger, Usage
from tests.conftest import PRICES
from tests.support.ledger_reader import findings


@pytest.fixture
def book(db):
    with Ledger(db, prices=PRICES) as book:
        yield book


def step(run, output_tokens=1):
    with run.step(), run.model_call("house", "hi", max_output_tokens=output_tokens) as call:
        call.record("yo", Usage(input=1, output=output_tokens))


def turn(book, **call):
    with book.run("chat", key="k") as run:
        step(run, **call)
    return run


def test_an_operator_stops_a_conversation_that_is_older_than_the_breaker(book, db):
    run = turn(book)
    assert main(["--db", db, "breaker", "open", "--by", "ops"]) == 0

    with pytest.raises(Halted, match="breaker_open"):
        turn(book)

    book.set_breaker(None)
    turn(book)
    assert main(["--db", db, "why", run.id]) == 0
    assert findings(db) == []


def test_a_conversation_trips_the_threshold_of_today(book, db):
    book.set_breaker(Breaker(max_cost_per_hour="100", window="1h", min_runs=1))
    turn(book)
    book.set_breaker(Breaker(max_cost_per_hour="0.005", window="1h", min_runs=1))

    turn(book, output_tokens=1_000)

    assert (book.breaker_is_open(), findings(db)) == (True, [])


def test_a_live_run_is_counted_once_along_with_its_steps(book, db):
    with book.run("long") as run:
        step(run)
        book.set_breaker(Breaker(max_average_steps=2, min_runs=1))
        is_open = []
        for _ in range(4):
            step(run)
            is_open.append(book.breaker_is_open())

    assert (is_open[:2], is_open[-1], findings(db)) == ([False, False], True, [])
