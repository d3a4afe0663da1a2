import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from ledger import Halted, Ledger, LedgerError, Limits, Usage
from tests.support.ledger_reader import events_of, findings, rows, types_of
from tests.support.processes import PATIENCE_SECONDS


def ending(db):
    assert findings(db) == []
    (row,) = rows(db, "SELECT status, reason FROM runs")
    return row


def enter(block):
    with block:
        pass


def test_a_swallowed_halt_refuses_everything_and_is_raised_again_at_the_end(book, db):
    with pytest.raises(Halted) as last, book.run("r", Limits(max_steps=1)) as run:
        enter(run.step())
        with pytest.raises(Halted) as first:
            enter(run.step())
        logged = types_of(db, run.id)
        for block in (run.step(), run.model_call("free", "hi"), run.tool_call("look")):
            with pytest.raises(Halted) as again, block:
                pytest.fail("work began after the halt")
            assert again.value is first.value
        with pytest.raises(Halted):
            run.invalid_decision("late")

    assert last.value is first.value
    assert types_of(db, run.id) == logged
    assert logged[-2:] == ["limit.exceeded", "run.finished"]
    assert ending(db) == ("halted", "limit_steps")


@pytest.mark.parametrize(
    ("raised", "leaves"), [(ValueError, Halted), (KeyboardInterrupt, KeyboardInterrupt)]
)
def test_a_halt_outranks_a_later_error_but_not_an_interrupt(book, db, raised, leaves):
    with pytest.raises(leaves), book.run("r", Limits(max_steps=1)) as run:
        with suppress(Halted):
            enter(run.step())
            enter(run.step())
        raise raised

    assert ending(db) == ("halted", "limit_steps")


def test_calls_in_flight_at_a_halt_still_record_and_are_charged(book, db):
    with pytest.raises(Halted), book.run("r", Limits(max_model_calls=1)) as run, run.step():
        with run.model_call("house", "hi") as call, run.tool_call("look") as tool:
            with pytest.raises(Halted):
                enter(run.model_call("house", "hi"))
            call.record("yo", Usage(input=7, output=3))
            tool.record("seen")

    assert types_of(db, run.id)[-3:] == ["run.finished", "model.completed", "tool.finished"]
    assert rows(db, "SELECT cost_micros, held_micros FROM runs") == [(37, 0)]
    assert ending(db) == ("halted", "limit_model_calls")


def test_threads_cannot_share_headroom(book, db):
    everyone_has_asked = threading.Barrier(32, timeout=PATIENCE_SECONDS)

    def ask(_):
        try:
            with run.model_call("house", "hi", input_tokens=200_000, max_output_tokens=10_000):
                everyone_has_asked.wait()
                return "sent"
        except Halted as halted:
            everyone_has_asked.wait()
            return halted

    with pytest.raises(Halted) as halt, book.run("r", Limits(max_cost="1")) as run:
        with ThreadPoolExecutor(32) as pool:
            results = list(pool.map(ask, range(32)))

    assert (results.count("sent"), results.count(halt.value)) == (3, 29)
    assert halt.value.detail.startswith("$0.00 settled + $0.90 held + $0.30 requested = $1.20")
    assert rows(db, "SELECT model_calls, cost_micros FROM runs") == [(3, 900_000)]
    assert ending(db) == ("halted", "limit_cost")


def test_an_exception_fails_the_run_and_propagates(book, db):
    with pytest.raises(KeyError), book.run("r") as run, run.step():
        with run.model_call("house", "hi", input_tokens=5, max_output_tokens=2):
            with run.tool_call("look"):
                raise KeyError("gone")

    assert rows(db, "SELECT outcome FROM tool_calls") == [("tool_error",)]
    assert rows(db, "SELECT outcome, cost_micros FROM model_calls") == [("ambiguous", 25)]
    assert events_of(db, run.id)[-1].error_type == "KeyError"
    assert ending(db) == ("failed", "agent_error")


def test_the_halt_of_an_inner_run_is_a_failure_of_the_outer_one(book, db):
    with pytest.raises(Halted) as halt, book.run("outer"):
        with book.run("inner", Limits(max_steps=1)) as inner:
            enter(inner.step())
            enter(inner.step())

    assert halt.value.run_id == inner.id
    assert rows(db, "SELECT status FROM runs ORDER BY id") == [("failed",), ("halted",)]


@pytest.mark.parametrize("kind", ["active", "elapsed"])
def test_an_exception_after_a_time_limit_is_that_limits_halt(book, db, clock, kind):
    with pytest.raises(Halted) as halt, book.run("r", Limits(**{f"max_{kind}_time": 10})) as run:
        with run.step(), run.model_call("house", "hi") as call:
            clock.advance(seconds=call.timeout)
            raise TimeoutError

    assert halt.value.retryable
    assert isinstance(halt.value.__cause__, TimeoutError)
    assert ending(db) == ("halted", f"limit_{kind}_time")


def test_each_call_is_handed_the_time_that_remains(book, clock):
    with book.run("r", Limits(max_active_time=10, max_elapsed_time=30)) as run:
        clock.advance(seconds=5)
        with run.step():
            clock.advance(seconds=2.5)
            with run.model_call("free", "hi") as call:
                assert call.timeout == 7.5
        clock.advance(seconds=20)
        with run.step(), run.tool_call("look") as call:
            assert call.timeout == 2.5
    with book.run("r") as run, run.tool_call("look") as call:
        assert call.timeout is None


@pytest.mark.parametrize(
    "usage", [Usage(input=-1, output=1), Usage(input=5, output=1, cached_input=3, cache_write=3)]
)
def test_impossible_usage_costs_the_projection_and_halts(book, db, usage):
    with pytest.raises(Halted), book.run("r") as run:
        with run.model_call("house", "hi", input_tokens=5, max_output_tokens=2) as call:
            with pytest.raises(Halted, match="impossible usage"):
                call.record("yo", usage)

    assert rows(db, "SELECT basis, cost_micros FROM model_calls") == [("estimated", 25)]
    assert ending(db) == ("halted", "model_unavailable")


def test_a_halt_tells_its_story_even_from_another_process(sqlite_db):
    with Ledger(sqlite_db, messages={"limit_tool_calls": "Too much."}) as book:
        with pytest.raises(Halted) as halt, book.run("r", Limits(max_tool_calls=2)) as run:
            found = ["first"]
            with run.tool_call("search", {"q": 1}) as call:
                call.record(found)
            found.append("added later")
            with run.tool_call("search") as call:
                call.failed("no")
            enter(run.tool_call("search"))

    for halted in (halt.value, pickle.loads(pickle.dumps(halt.value))):
        assert vars(halted) == {
            "reason": "limit_tool_calls",
            "detail": "2 started + 1 requested, and max_tool_calls is 2",
            "run_id": run.id,
            "message": "Too much.",
            "retryable": False,
            "partial": [("search", {"q": 1}, "tool_result", ["first"])],
        }
        assert f"haltledger why {run.id}" in str(halted)


def test_a_run_that_has_ended_takes_no_more_work(book, db):
    with book.run("r") as run:
        pass
    with pytest.raises(LedgerError, match="has ended as completed"):
        enter(run.model_call("house", "hi"))
    assert types_of(db, run.id) == ["run.started", "run.finished"]
