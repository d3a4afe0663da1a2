import asyncio
import threading

import pytest

from ledger import Halted, LedgerError, Limits, Usage
from ledger.gate.scope import find_scope
from tests.support import raw_sql
from tests.support.ledger_reader import findings, rows, types_of
from tests.support.processes import PATIENCE_SECONDS

WRITES = [
    "run.started",
    "step.started",
    "model.dispatched",
    "model.completed",
    "tool.started",
    "tool.finished",
    "decision.invalid",
    "step.finished",
    "run.finished",
]


async def agent(run, began):
    async with run, run.step():
        async with run.model_call("house", "hi", input_tokens=5, max_output_tokens=2) as call:
            began.append("model")
            call.record("yo", Usage(input=1, output=1))
        async with run.tool_call("look") as call:
            began.append("tool")
            await call.record("seen")
        await run.invalid_decision("nonsense")


class HeldWrite:
    """Holds the append of one event until the loop lets it go, which a blocked loop never does."""

    def __init__(self, book, event_type):
        self.reached, self.release = threading.Event(), threading.Event()
        store, append = book._context.store, book._context.store.append

        def held_append(records, changes):
            if records[0].type == event_type:
                self.reached.set()
                assert self.release.wait(PATIENCE_SECONDS), "the event loop was blocked"
            append(records, changes)

        store.append = held_append

    async def let_go_after(self, action):
        assert await asyncio.to_thread(self.reached.wait, PATIENCE_SECONDS)
        action()
        await asyncio.sleep(0)
        self.release.set()


def test_the_loop_runs_on_during_every_write(book, db):
    async def main():
        holds = [HeldWrite(book, event_type) for event_type in WRITES]
        task = asyncio.create_task(agent(run, []))
        for hold in holds:
            await hold.let_go_after(lambda: seen.append(types_of(db, run.id)))
        await task

    run, seen = book.run("r"), []
    asyncio.run(main())

    assert seen == [WRITES[:count] for count in range(len(WRITES))]
    assert types_of(db, run.id) == WRITES


@pytest.mark.parametrize(
    ("during", "began", "status", "cost_micros"),
    [
        ("run.started", [], "cancelled", 0),
        ("step.started", [], "cancelled", 0),
        ("model.dispatched", [], "cancelled", 0),
        ("model.completed", ["model"], "cancelled", 11),
        ("tool.started", ["model"], "cancelled", 11),
        ("tool.finished", ["model", "tool"], "cancelled", 11),
        ("decision.invalid", ["model", "tool"], "cancelled", 11),
        ("step.finished", ["model", "tool"], "cancelled", 11),
        ("run.finished", ["model", "tool"], "completed", 11),
    ],
)
def test_a_task_cancelled_during_a_write_leaves_nothing_open(
    book, db, during, began, status, cost_micros
):
    async def main():
        hold = HeldWrite(book, during)
        task = asyncio.create_task(agent(run, bodies))
        await hold.let_go_after(task.cancel)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task

    run, bodies = book.run("r"), []
    asyncio.run(main())

    assert bodies == began
    assert during in types_of(db, run.id)
    assert rows(db, "SELECT status, cost_micros, held_micros FROM runs") == [
        (status, cost_micros, 0)
    ]
    for table in ("steps", "model_calls", "tool_calls"):
        assert rows(db, f"SELECT * FROM {table} WHERE finished_at IS NULL") == []
    assert findings(db) == []


def test_a_call_cut_off_by_a_timeout_is_ambiguous_and_the_run_goes_on(book, db):
    async def main():
        async with book.run("r") as run:
            with pytest.raises(TimeoutError):
                async with asyncio.timeout(None) as limit:
                    async with run.model_call("house", "hi", input_tokens=5, max_output_tokens=2):
                        limit.reschedule(0)
                        await asyncio.Future()

    asyncio.run(main())

    assert rows(db, "SELECT outcome, cost_micros FROM model_calls") == [("ambiguous", 25)]
    assert rows(db, "SELECT status FROM runs") == [("completed",)]


def test_tasks_cannot_share_headroom(book, db):
    async def ask(run):
        async with run.model_call("house", "hi", input_tokens=200_000, max_output_tokens=10_000):
            sent.append(1)
            await asyncio.Future()

    async def main():
        async with book.run("r", Limits(max_cost="1")) as run, asyncio.TaskGroup() as group:
            for _ in range(40):
                group.create_task(ask(run))

    sent = []
    with pytest.raises(Halted, match="limit_cost"):
        asyncio.run(main())

    assert len(sent) <= 3
    assert rows(db, "SELECT model_calls, cost_micros, held_micros FROM runs") == [
        (3, 300_000 * len(sent), 0)
    ]
    assert findings(db) == []


def test_each_task_keeps_its_own_step(book, db):
    async def work(run, name, all_open):
        async with run.step():
            steps[name] = find_scope().step
            await all_open.wait()
            async with run.tool_call(name) as call:
                call.record(name)

    async def main():
        async with book.run("r") as run:
            all_open = asyncio.Barrier(3)
            await asyncio.gather(*(work(run, name, all_open) for name in "abc"))
        assert find_scope() is None

    steps = {}
    asyncio.run(main())

    assert dict(rows(db, "SELECT name, step FROM tool_calls")) == steps
    assert sorted(steps.values()) == [1, 2, 3]


def test_an_outcome_that_nobody_awaits_still_raises_on_leaving_its_block(book, db):
    async def main():
        async with book.run("r") as run:
            outage = raw_sql.writes_failing(db)
            with pytest.raises(LedgerError, match="cannot write"):
                async with run.tool_call("look") as call:
                    outage.__enter__()
                    call.record("seen")
            outage.__exit__(None, None, None)
            async with run.model_call("house", "hi") as call:
                call.record("yo", Usage(input=-1, output=0))
            pytest.fail("the agent went on after impossible usage")

    with pytest.raises(Halted, match="model_unavailable"):
        asyncio.run(main())
