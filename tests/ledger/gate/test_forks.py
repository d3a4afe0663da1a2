"""A fork in the middle of a run, as a process pool makes one."""

import asyncio
import threading

from ledger import Budget, Ledger, Usage
from tests.conftest import PRICES
from tests.support.ledger_reader import findings, rows
from tests.support.processes import PATIENCE_SECONDS, children, run_children


async def spend(run, output_tokens):
    async with run.model_call("house", "hi", max_output_tokens=50) as call:
        call.record("yo", Usage(input=0, output=output_tokens))


def test_a_child_forked_during_a_commit_can_use_the_run_and_start_sub_runs(db, clock):
    armed, committing, forked = threading.Event(), threading.Event(), threading.Event()

    def slow_clock():
        if armed.is_set():
            armed.clear()
            committing.set()
            forked.wait(PATIENCE_SECONDS)
        return clock()

    async def in_the_child(run):
        await spend(run, 10)
        async with book.run("sub", parent=run) as sub:
            await spend(sub, 20)

    async def in_the_parent():
        async with book.run("parent") as run:
            async with (
                run.model_call("house", "hi", max_output_tokens=50) as first,
                run.tool_call("look") as second,
            ):
                armed.set()
                first.record("yo", Usage(input=0, output=1))
                assert committing.wait(PATIENCE_SECONDS)
                second.record("queued behind the first")
                with children(lambda: asyncio.run(in_the_child(run))) as [child]:
                    forked.set()
            assert child.exitcode == 0
            await spend(run, 2)

    with Ledger(db, prices=PRICES, clock=slow_clock) as book:
        book.set_budget(Budget("all", max_cost="1", window="1h"))
        asyncio.run(in_the_parent())

    costs = rows(db, "SELECT name, status, cost_micros FROM runs ORDER BY id")
    assert costs == [("parent", "completed", 130), ("sub", "completed", 200)]
    assert findings(db) == []


def test_the_same_request_at_the_same_instant_on_both_sides_of_a_fork_counts_twice(book, db):
    def send():
        with run.tool_call("send") as call:
            call.record("sent")

    with book.run("parent") as run:
        assert run_children(send) == [0]
        send()

    assert rows(db, "SELECT tool_calls FROM runs") == [(2,)]
    assert findings(db) == []
