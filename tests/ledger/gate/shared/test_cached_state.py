"""A call is decided by the shared streams as last seen, and its commit proves them unchanged."""

import pytest

from ledger import Breaker, Budget, Halted, Ledger, Limits
from ledger.admin.cancel import cancel_run
from tests.conftest import PRICES
from tests.ledger.gate.shared.work import holding, job, spend
from tests.support.ledger_reader import findings, rows
from tests.support.relay import relay_to

LONG = Limits(max_steps=999)


@pytest.fixture
def relay(postgres_db):
    with relay_to(postgres_db) as opened:
        yield opened
    assert findings(postgres_db) == []


@pytest.fixture
def near(relay, clock):
    with Ledger(relay.url, prices=PRICES, clock=clock) as opened:
        yield opened


@pytest.fixture
def other_host(db, book, clock):
    with Ledger(db, prices=PRICES, clock=clock) as opened:
        yield opened
    assert findings(db) == []


def trips(relay, work, *arguments):
    before = relay.round_trips
    work(*arguments)
    return relay.round_trips - before


def test_a_call_under_budgets_the_breaker_and_a_parent_takes_two_round_trips(relay, near, clock):
    near.set_budget(Budget("all", max_cost="9", window="1m"))
    near.set_budget(Budget("each", max_cost="9", window="1h", per="user"))
    near.set_breaker(Breaker(max_cost_per_hour="999"))
    counts = []
    with near.run("parent", LONG, user="ann") as parent, near.run("a", LONG, parent=parent) as run:
        for number in range(40):
            clock.advance(seconds=7)  # so the edge of a window passes earlier calls
            counts.append(trips(relay, spend, parent if number % 3 == 2 else run, 1))
        assert counts[1:] == [2] * 39  # the first reads the budgets

        near.set_budget(Budget("all", max_cost="8", window="1m"))
        spend(run, 1)  # finds the change, for all the runs of its process
        assert trips(relay, spend, parent, 1) == 2


def test_the_edge_of_a_window_that_another_host_filled_is_read_ahead(
    relay, near, postgres_db, clock
):
    with Ledger(postgres_db, prices=PRICES, clock=clock) as far, far.run("b", LONG) as run:
        far.set_budget(Budget("all", max_cost="9", window="100s"))
        for _ in range(70):
            clock.advance(seconds=1)
            spend(run, 1)
    clock.advance(seconds=30)
    counts = []
    with near.run("a", LONG) as run:
        for _ in range(30):
            clock.advance(seconds=2)
            counts.append(trips(relay, spend, run, 1))
    assert counts[1:].count(2) >= 28 and sum(counts[1:]) <= 2 * 29 + 1


def test_a_refusal_takes_one_round_trip(relay, near):
    near.set_budget(Budget("all", max_cost="1", window="1h"))
    with pytest.raises(Halted), near.run("a") as run:
        spend(run, 100)
        assert trips(relay, pytest.raises, Halted, spend, run, 1) == 1


def test_a_host_that_takes_turns_with_another_reads_and_commits_in_two_trips(
    relay, near, postgres_db, clock
):
    near.set_budget(Budget("all", max_cost="9", window="1h"))
    counts = []
    with Ledger(postgres_db, prices=PRICES, clock=clock) as far, near.run("a", LONG) as run:
        spend(run, 1)
        for _ in range(3):
            job(far, 1)
            before = relay.round_trips
            with holding(run, 1) as call:
                counts.append(relay.round_trips - before)
                job(far, 1)
                call.failed("not sent")
        assert counts == [4, 2, 2]  # the first learns of the other by a conflict
        assert [trips(relay, spend, run, 1) for _ in range(3)] == [4, 4, 2]


def test_what_another_host_spent_refuses_a_call(book, other_host):
    book.set_budget(Budget("all", max_cost="1", window="1h"))
    with pytest.raises(Halted, match=r"\$0.90 settled"), book.run("a") as run:
        spend(run, 10)
        assert job(other_host, 80) is None
        spend(run, 11)


def test_a_hold_that_another_host_has_freed_refuses_nothing(db, book, other_host):
    book.set_budget(Budget("all", max_cost="1", window="1h"))
    with other_host.run("b") as theirs, book.run("a") as run:
        with holding(theirs, 90) as call:
            spend(run, 5)
            spend(run, 5)
            call.failed("not sent")
        spend(run, 90)
    assert rows(db, "SELECT SUM(cost_micros) FROM model_calls") == [(1_000_000,)]


def test_a_parent_that_another_host_has_cancelled_refuses_a_step(book, other_host):
    with pytest.raises(Halted), book.run("parent") as parent, book.run("a", parent=parent) as run:
        spend(run, 1)
        cancel_run(other_host._context, parent.id, "ops", None)
        with run.step():
            pytest.fail("the step began")
