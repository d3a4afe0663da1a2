"""Where limits across runs meet operators, long runs and parents."""

import threading
from contextlib import ExitStack, closing
from contextvars import Context

import pytest

from ledger import Breaker, Budget, Halted, Ledger, Limits, Usage
from ledger.admin import breaker as breaker_admin
from ledger.context import LedgerContext
from ledger.gate.ownership import recover
from ledger.gate.writer import RunWriter
from ledger.log.connect import open_store
from ledger.log.statements import Statement
from ledger.queries.run.history import read_history
from ledger.queries.run.why import explain_history
from tests.ledger.gate.shared.work import holding
from tests.support.clock import Clock
from tests.support.ledger_reader import findings, rows


@pytest.fixture
def db(sqlite_db):
    return sqlite_db


@pytest.fixture
def operator(book, db):
    """The ledger as seen from a host whose clock is a year ahead."""
    ahead = Clock()
    ahead.advance(days=365)
    with closing(LedgerContext(open_store(db, "write"), ahead)) as context:
        yield context


def test_a_recovery_on_another_clock_slides_no_window(book, db, clock, operator):
    book.set_budget(Budget("hourly", max_cost=1, window="1h"))
    dead = Context().run(book.run("dead").__enter__)
    holding(dead, 90).__enter__()
    operator.store.execute([Statement("DELETE FROM leases")])
    recover(RunWriter.load(operator, dead.id))

    with pytest.raises(Halted, match="limit_shared_cost"), book.run("r") as run, holding(run, 90):
        pytest.fail("the budget was passed")
    clock.advance(hours=1)
    with book.run("r") as run, holding(run, 90):
        pass
    assert rows(db, "SELECT elapsed_ms FROM runs WHERE name = 'dead'") == [(0,)]
    assert findings(db) == []


def test_a_breaker_worked_on_another_clock_closes_and_still_cools_down(book, db, clock, operator):
    book.set_breaker(Breaker(max_average_steps=1, min_runs=1, cool_down="5m"))

    def trip():
        with book.run("r") as run, run.step(), run.step():
            assert book.breaker_is_open()

    trip()
    assert breaker_admin.close_breaker(operator, "ops", None)
    assert not book.breaker_is_open()
    trip()
    clock.advance(minutes=5)
    assert not book.breaker_is_open()
    assert findings(db) == []


@pytest.mark.parametrize("since", ["a window ago", "a closing"])
def test_the_steps_of_older_runs_are_not_blamed_on_the_new_ones(book, db, clock, operator, since):
    book.set_breaker(Breaker(max_average_steps=2, min_runs=2))
    with ExitStack() as stack:
        runs = [stack.enter_context(book.run("old")) for _ in range(20)]
        if since == "a closing":
            breaker_admin.open_breaker(operator, "ops", None)
            breaker_admin.close_breaker(operator, "ops", None)
        else:
            clock.advance(minutes=16)
        runs += [stack.enter_context(book.run("new")) for _ in range(2)]
        for run in runs * 2:
            with run.step():
                assert not book.breaker_is_open()
        with runs[0].step():
            assert book.breaker_is_open()
    assert findings(db) == []


def test_the_alert_may_wait_for_another_thread_that_uses_the_run(db):
    def alert(detail):
        helper = threading.Thread(target=run.invalid_decision, args=[detail], daemon=True)
        helper.start()
        helper.join(30)
        waited.append(helper.is_alive())

    waited = []
    with Ledger(db, on_breaker_open=alert) as book:
        book.set_breaker(Breaker(max_average_steps=1, min_runs=1))
        with book.run("r") as run, run.step(), run.step():
            assert waited == [False]


@pytest.mark.filterwarnings("ignore:.*turns that limit off")
@pytest.mark.parametrize(
    ("top_cost", "leaf_cost", "ends"),
    [(1, 0, ["halted"] * 3), (0, 1, ["failed", "failed", "halted"])],
)
def test_a_halt_that_escapes_halts_the_runs_whose_limit_it_was(
    book, db, clock, top_cost, leaf_cost, ends
):
    with pytest.raises(Halted) as halt, book.run("top", Limits(max_cost=top_cost)) as top:
        with book.run("middle", parent=top) as middle:
            with book.run("leaf", Limits(max_cost=leaf_cost), parent=middle) as leaf:
                with holding(leaf, 60) as first:
                    first.record("ok", Usage(input=0, output=60_000))
                holding(leaf, 60).__enter__()

    assert [status for (status,) in rows(db, "SELECT status FROM runs ORDER BY id")] == ends
    assert (halt.value.run_id, halt.value.reason) == (top.id if top_cost else leaf.id, "limit_cost")
    assert "$0.60 settled + $0.00 held + $0.60 requested" in halt.value.detail
    assert findings(db) == []
    for run in top, middle:
        assert explain_history(read_history(book._context.store, run.id), clock())["confirmed"]


@pytest.mark.parametrize("limits", [{"max_tool_calls": 2}, {"tools": {"mail": {"max_calls": 2}}}])
def test_a_sub_run_spends_its_ancestors_tool_calls(book, db, limits):
    sent = []
    with pytest.raises(Halted, match="limit_tool_calls"), book.run("p", Limits(**limits)) as parent:
        with parent.tool_call("mail"), book.run("c", parent=parent) as child:
            for number in range(5):
                with child.tool_call("mail", number):
                    sent.append(number)

    assert sent == [0]
    assert findings(db) == []
