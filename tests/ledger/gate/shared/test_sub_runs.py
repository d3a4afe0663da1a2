from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from ledger import Budget, Call, Complete, Driver, Halted, Ledger, LedgerError, Limits, tool
from ledger.gate import operations
from ledger.gate.writer import RunWriter
from ledger.log.rebuild import rebuild
from ledger.log.schema import READ_MODELS
from tests.conftest import PRICES
from tests.ledger.gate.shared.work import holding, job, spend, take_steps
from tests.support.ledger_reader import events_of, findings, rows
from tests.support.processes import run_children


def asking_first(book):
    @tool(effect="remote_mutation")
    def refund() -> str:
        return "refunded"

    return Driver(book, lambda turn: Complete(1) if turn.steps else Call("refund", {}), [refund])


def test_a_parents_limits_see_its_childs_calls_and_stop_the_child(lite, sqlite_db):
    with pytest.raises(Halted, match="5 started") as own:
        with lite.run("parent", Limits(max_model_calls=5)) as parent:
            spend(parent, 1)
            spend(parent, 1)
            with pytest.raises(Halted, match=f"5 started .* is 5 for ancestor {parent.id}"):
                with lite.run("child", Limits(max_model_calls=99), parent=parent) as child:
                    for _ in range(4):
                        spend(child, 1)
            spend(parent, 1)

    assert own.value.run_id == parent.id
    totals = rows(sqlite_db, "SELECT parent_id, model_calls, cost_micros FROM runs ORDER BY id")
    assert totals == [(None, 2, 20_000), (parent.id, 3, 30_000)]


def test_siblings_three_deep_in_threads_and_processes_share_one_limit(book, db, clock):
    def siblings():
        with Ledger(db, prices=PRICES, clock=clock) as own, ThreadPoolExecutor(3) as pool:
            list(pool.map(lambda _: job(own, 10, parent=middle.id), range(6)))

    def read_models():
        return [rows(db, f"SELECT * FROM {table} ORDER BY 1, 2") for table in READ_MODELS]

    book.set_budget(Budget("all", max_cost="1.10", max_runs=2, window="1h"))
    with book.run("top", Limits(max_cost="1"), user="ann", tags={"deploy": "v1"}) as top:
        with holding(top, 20), book.run("middle", parent=top) as middle:
            assert run_children(siblings, 3) == [0] * 3
            clock.advance(seconds=1)

    assert rows(db, "SELECT sum(cost_micros), count(reason) FROM runs") == [(1_000_000, 10)]
    assert rows(db, "SELECT DISTINCT user_id FROM runs") == [("ann",)]
    assert job(book, 11).detail.startswith("$1.00 settled")
    live = read_models()
    assert rebuild(book._context.store) == (21, {})
    assert read_models() == live
    assert findings(db) == []


def test_a_child_inherits_the_cap_and_the_budgets_but_has_its_own_steps(lite, sqlite_db):
    lite.set_budget(Budget("each", max_cost="1", window="1h", per="route"))
    limits = Limits(max_steps=1, max_output_tokens_per_call=60_000)
    with lite.run("parent", limits, route="chat", tags={"a": "1", "b": "1"}) as parent:
        with lite.run("child", parent=parent, route="other", tags={"b": "2"}) as child:
            for number in range(3):
                with child.step(), child.tool_call("look", number):
                    pass
            with child.model_call("house", "hi", input_tokens=0) as call:
                assert call.max_output_tokens == 60_000
        take_steps(parent, 1)

    assert events_of(sqlite_db, child.id)[0].tags == {"a": "1", "b": "2"}
    assert job(lite, 41, route="chat").detail.startswith("$0.60 settled")


def test_a_child_spends_its_parents_tokens(lite):
    with lite.run("parent", Limits(max_total_tokens=2_000)) as parent:
        assert job(lite, 2, parent=parent) is None
        assert job(lite, 1, parent=parent).reason == "limit_tokens"


@pytest.mark.parametrize("parent_ends", [False, True])
@pytest.mark.parametrize("kind", ["active", "elapsed"])
def test_a_child_spends_its_parents_time_even_if_it_outlives_it(
    lite, sqlite_db, clock, kind, parent_ends
):
    with pytest.raises(Halted, match=f"limit_{kind}_time: .*1m had passed"), ExitStack() as outer:
        parent = outer.enter_context(lite.run("parent", Limits(**{f"max_{kind}_time": 60})))
        with lite.run("child", parent=parent) as child:
            clock.advance(seconds=10)
            if parent_ends:
                outer.close()
            clock.advance(seconds=20)
            with holding(child, 1) as call:
                assert call.timeout == 30
            clock.advance(seconds=30)
            take_steps(child, 1)

    times = rows(sqlite_db, "SELECT active_ms, elapsed_ms FROM runs WHERE name = 'parent'")
    assert times == [(10_000, 10_000) if parent_ends else (60_000, 60_000)]


def test_a_cancel_stops_every_descendant_and_a_call_in_flight_is_still_charged(lite):
    with pytest.raises(Halted, match="cancelled by ops"), lite.run("top") as top:
        with lite.run("middle", parent=top) as middle:
            with pytest.raises(Halted, match=f"operator_cancelled: its ancestor {top.id}"):
                with lite.run("leaf", parent=middle) as leaf:
                    with holding(leaf, 5):
                        RunWriter.load(lite._context, top.id).commit(
                            lambda draft: operations.cancel(draft, "ops", None)
                        )
                    take_steps(leaf, 1)

    assert job(lite, parent=middle).reason == "operator_cancelled"
    assert RunWriter.load(lite._context, top.id).state.descendants.settled.cost_micros == 50_000


def test_a_parent_that_has_completed_still_binds_and_an_unknown_one_is_an_error(lite):
    with lite.run("parent", Limits(max_cost="1")) as parent:
        spend(parent, 60)

    assert job(lite, 40, parent=parent.id) is None
    assert job(lite, 1, parent=parent.id).reason == "limit_cost"
    for unknown in "nope", "", "admin:limits", lite.run("not begun"):
        with pytest.raises(LedgerError, match="is no run of this ledger"):
            job(lite, parent=unknown)


def test_a_child_that_waits_for_a_person_uses_none_of_its_parents_active_time(lite, clock):
    driver = asking_first(lite)
    with lite.run("parent", Limits(max_active_time="1m")) as parent:
        paused = driver.run("child", "goal", parent=parent)
        clock.advance(hours=1)
        lite.approve(paused.run_id, by="ops")
        assert driver.resume(paused.run_id).status == "completed"
        take_steps(parent, 1)


def test_a_parent_whose_approval_expired_takes_its_children_along(lite, sqlite_db, clock):
    driver = asking_first(lite)
    parent = driver.run("parent", "goal", Limits(approval_ttl="1m")).run_id
    child = driver.run("child", "goal", parent=parent).run_id
    lite.approve(child, by="ops")
    clock.advance(minutes=2)

    assert driver.resume(parent).reason == driver.resume(child).reason == "approval_expired"
    assert job(lite, parent=parent).reason == "approval_expired"
    assert rows(sqlite_db, "SELECT * FROM tool_calls") == []
