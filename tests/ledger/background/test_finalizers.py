"""Work that Python cleans up, wherever the collector happens to strike."""

import asyncio
import gc
import tracemalloc
from itertools import chain, repeat

import pytest
from openai import OpenAI

from ledger import Budget, Halted, Ledger, LedgerError, Limits
from ledger.background import generator_runs
from ledger.gate import partial_results
from ledger.log import leases
from tests.conftest import PRICES
from tests.support.eventually import eventually
from tests.support.ledger_reader import findings, rows
from tests.support.processes import run_children
from tests.support.provider import chat_reply, sse, streamed

ENDS = "SELECT name, status, reason, held_micros FROM runs ORDER BY id"
HUNG_UP = ("dropped", "cancelled", "caller_cancelled", 0)
WORD = {"id": "c", "choices": [{"index": 0, "delta": {"content": "hi"}}]}


@pytest.mark.parametrize("in_a_cycle", [False, True], ids=["last reference", "collector"])
def test_a_generator_dropped_inside_another_runs_commit_is_cancelled(
    db, clock, provider, in_a_cycle
):
    def answer():
        with book.run("dropped") as run, run.step():
            try:
                yield from client.chat.completions.create(
                    model="house", messages=[], max_tokens=5, stream=True
                )
            finally:
                with pytest.raises(LedgerError, match="finalizer"), run.tool_call("late"):
                    pass
                refusals.append("late")

    def clock_that_drops_it():
        if armed and next(armed[0]):
            held.clear()
            gc.collect()
        return clock()

    armed, refusals = [], []
    provider.script = lambda request: streamed(sse(WORD, WORD))
    with Ledger(db, prices=PRICES, clock=clock_that_drops_it) as book:
        book.set_budget(Budget("all", max_cost="1", window="1h"))
        client = book.wrap(OpenAI(base_url=provider.url, api_key="fake"))
        held = [[answer()]]
        next(held[0][0])
        if in_a_cycle:
            held[0].append(held[0])
        with book.run("other") as run:
            armed.append(chain([False, True], repeat(False)))  # the reading under the lock
            with run.model_call("house", "hi", max_output_tokens=1):
                pass

    assert refusals == ["late"]
    assert rows(db, ENDS) == [HUNG_UP, ("other", "completed", None, 0)]
    assert findings(db) == []


def test_a_generator_that_is_closed_has_ended_its_run(book, db):
    def plain():
        with book.run("dropped"):
            yield

    async def concurrent():
        async with book.run("dropped"):
            yield

    async def main():
        await anext(words := concurrent())
        await words.aclose()

    next(words := plain())
    words.close()
    asyncio.run(main())

    eventually(lambda: rows(db, ENDS), [HUNG_UP] * 2)


def test_an_idle_process_finds_a_generator_that_was_dropped_in_a_cycle(db, monkeypatch):
    def answer():
        with book.run("dropped"):
            yield

    monkeypatch.setattr(leases, "RENEW_SECONDS", 0.05)
    monkeypatch.setattr(generator_runs, "QUIET_SECONDS", 0)
    with Ledger(db) as book:
        response = [answer()]
        next(response[0])
        response.append(response)
        gc.collect()  # it is now old, as in a server, and only a full collection finds it
        del response

        eventually(lambda: rows(db, ENDS), [HUNG_UP])


def test_a_task_dropped_with_its_loop_is_cancelled(book, db):
    async def job(inside):
        async with book.run("dropped") as run, run.model_call("house", "hi", max_output_tokens=9):
            inside.set_result(None)
            await asyncio.Future()

    loop = asyncio.new_event_loop()
    task = loop.create_task(job(inside := loop.create_future()))
    loop.run_until_complete(inside)
    loop.close()
    del task

    gc.collect()

    eventually(lambda: rows(db, ENDS), [HUNG_UP])


def test_a_run_that_nothing_refers_to_stops_renewing_its_lease(book, db):
    async def enter_and_forget():
        book.run("dropped").__enter__()

    asyncio.run(enter_and_forget())
    gc.collect()
    book._context.store.execute([("UPDATE leases SET expires_ms = 0", ())])
    book._context.heartbeat.renew()

    assert rows(db, "SELECT status FROM runs") == [("interrupted",)]


def test_large_results_stay_out_of_memory_and_come_back_whole(sqlite_db, monkeypatch):
    def fetch(number):
        with run.tool_call("fetch", number) as call:
            call.record(f"{number}" + "x" * 100_000)

    monkeypatch.setattr(partial_results, "MAX_BYTES_IN_MEMORY", 250_000)
    with Ledger(sqlite_db, content=False) as book, pytest.raises(Halted) as raised:
        with book.run("crawl", Limits(max_tool_calls=44)) as run:
            for number in range(4):
                fetch(number)
            assert run_children(lambda: [fetch(-n) for n in range(1, 4)]) == [0]
            tracemalloc.start()
            for number in range(4, 41):
                fetch(number)
            kept_bytes, _ = tracemalloc.get_traced_memory()
            tracemalloc.stop()
            fetch(41)

    assert kept_bytes < 37 * 100_000  # what they alone would take
    assert [(seen.arguments, seen.result) for seen in raised.value.partial] == [
        (number, f"{number}" + "x" * 100_000) for number in range(41)
    ]


def test_a_tool_that_is_never_answered_does_not_keep_its_request(sqlite_db, provider):
    def extract(number):
        document = {"role": "user", "content": f"{number}" + "x" * 100_000}
        client.chat.completions.create(model="house", messages=[document], max_tokens=5)
        provider.requests.clear()

    provider.script = lambda request: chat_reply(tools=[("c1", "fields", {})])
    with Ledger(sqlite_db, content=False) as book, book.run("extract"):
        client = book.wrap(OpenAI(base_url=provider.url, api_key="fake"))
        extract(0)
        tracemalloc.start()
        for number in range(1, 11):
            extract(number)
        gc.collect()
        parsed = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(True, "*/json/*")])
        tracemalloc.stop()

    assert sum(trace.size for trace in parsed.traces) < 3 * 100_000


def test_closing_the_ledger_ends_the_run_of_a_generator_that_is_still_open(book, db, caplog):
    def reply():
        with book.run("dropped") as run, run.model_call("house", "hi", max_output_tokens=5):
            yield

    pieces = reply()
    next(pieces)
    assert run_children(book.close) == [0]
    assert rows(db, "SELECT status FROM runs") == [("running",)]

    book.close()

    assert rows(db, ENDS) == [HUNG_UP] and findings(db) == []
    assert "not booked" not in caplog.text
