import asyncio
import itertools
import signal
import sys
import threading
import time
import traceback

import pytest

from ledger import Call, Driver, Limits, Model, ToolAgent, tool
from ledger.driver.executor import Executor
from ledger.gate import operations
from ledger.gate.writer import RunWriter
from tests.ledger.driver.scene import logged, only_run, scripted
from tests.support.ledger_reader import rows
from tests.support.processes import PATIENCE_SECONDS
from tests.support.provider import Response
from tests.support.waits import start_tool_timeouts_when


def until(condition):
    give_up = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        assert time.monotonic() < give_up
        time.sleep(0.002)


def is_interrupted(db):
    return rows(db, "SELECT status FROM runs") == [("interrupted",)]


@pytest.mark.parametrize("is_awaited", [False, True])
@pytest.mark.parametrize("tool_is_async", [False, True])
@pytest.mark.parametrize("agent_is_async", [False, True])
def test_plain_and_async_code_mix(book, provider, agent_is_async, tool_is_async, is_awaited):
    loops = set()

    def plain_agent(turn):
        return scripted(Call("shout", {"text": turn.model.ask("Hi").text}))(turn)

    async def async_agent(turn):
        loops.add(asyncio.get_running_loop())
        return scripted(Call("shout", {"text": (await turn.model.aask("Hi")).text}))(turn)

    async def shout(text: str) -> str:
        loops.add(asyncio.get_running_loop())
        return text.upper()

    tools = [shout if tool_is_async else tool(name="shout")(lambda text: text.upper())]
    model = Model("house", base_url=provider.url)
    driver = Driver(book, async_agent if agent_is_async else plain_agent, tools, model=model)

    async def main():
        outcome = await driver.arun("mix", "goal")
        assert loops <= {asyncio.get_running_loop()}
        return await driver.aresume(outcome.run_id)

    outcome = asyncio.run(main()) if is_awaited else driver.run("mix", "goal")

    assert outcome.result == [["tool_result", "DONE."]]


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_parallel_tools_count_as_they_started_however_they_finish(book, db, order, monkeypatch):
    def work(place: int) -> int:
        finished = "SELECT * FROM tool_calls WHERE outcome IS NOT NULL"
        until(lambda: len(rows(db, finished)) == order.index(place))
        return 1 // (place == 0)

    # Version 2 counts the three as one batch, in which order does not matter.
    monkeypatch.setattr("ledger.gate.run_start.RULES_VERSION", 1)
    driver = Driver(book, scripted([Call("work", {"place": n}) for n in range(3)]), [work])
    outcome = driver.run("race", "goal", Limits(max_consecutive_tool_failures=2))

    assert tuple(e.call - 1 for e in logged(db, outcome.run_id, "tool.finished")) == order
    assert outcome.reason == "repeated_tool_failures"


def test_tools_in_flight_are_recorded_after_a_cancel(book, db):
    def work(place: int) -> None:
        if place == 0:
            RunWriter.load(book._context, only_run(db)).commit(
                lambda d: operations.cancel(d, "ops", None)
            )
        else:
            until(lambda: logged(db, only_run(db), "tool.finished"))

    driver = Driver(book, scripted([Call("work", {"place": n}) for n in range(2)]), [work])

    assert driver.run("race", "goal").reason == "operator_cancelled"
    assert rows(db, "SELECT outcome FROM tool_calls") == [("tool_result",)] * 2


@pytest.mark.parametrize(("timeout", "limit"), [(0.02, None), ("1h", 0.02)])
def test_a_tool_gets_its_timeout_or_the_time_left_and_may_return_late(book, db, timeout, limit):
    release = threading.Event()

    @tool(timeout=timeout)
    def hang() -> bool:
        return release.wait(PATIENCE_SECONDS)

    driver = Driver(book, scripted(Call("hang")), [hang])
    outcome = driver.run("slow", "goal", Limits(max_active_time=limit))
    release.set()
    until(lambda: logged(db, outcome.run_id, "tool.returned"))

    [(kind, said)] = outcome.result
    assert kind == "tool_error" and "no result within 0.02s" in said
    assert rows(db, "SELECT outcome, late_outcome FROM tool_calls") == [(kind, "tool_result")]


def test_an_async_tool_is_cancelled_at_its_timeout(book, monkeypatch):
    began, cancelled = threading.Event(), threading.Event()
    start_tool_timeouts_when(monkeypatch, began.is_set)

    @tool(timeout=0.02)
    async def hang() -> None:
        try:
            began.set()
            await asyncio.Event().wait()
        finally:
            cancelled.set()

    outcome = Driver(book, scripted(Call("hang")), [hang]).run("slow", "goal")

    assert outcome.result[0][0] == "tool_error" and cancelled.wait(PATIENCE_SECONDS)


def test_a_coroutine_is_cancelled_though_its_thread_has_yet_to_note_its_task(monkeypatch):
    began, asked, cancelled = (threading.Event() for _ in range(3))
    schedule = asyncio.run_coroutine_threadsafe

    def schedule_and_stall(*arguments):
        task = schedule(*arguments)
        asked.wait(PATIENCE_SECONDS)
        return task

    async def hang():
        try:
            began.set()
            await asyncio.Event().wait()
        finally:
            cancelled.set()

    monkeypatch.setattr(asyncio, "run_coroutine_threadsafe", schedule_and_stall)
    job = Executor().start(hang)
    assert began.wait(PATIENCE_SECONDS)
    job.ask_to_stop()
    asked.set()

    assert cancelled.wait(PATIENCE_SECONDS)


def test_a_tool_that_is_late_by_the_ledgers_clock_is_marked(book, db, clock):
    slow = tool(name="slow", timeout="10s")(lambda: clock.advance(seconds=11))

    outcome = Driver(book, scripted(Call("slow")), [slow]).run(
        "slow", "goal", Limits(max_active_time="11s")
    )

    assert outcome.reason == "limit_active_time"
    assert [event.late for event in logged(db, outcome.run_id, "tool.finished")] == [True]


@pytest.mark.parametrize("how", ["cancel", "ctrl-c"])
def test_an_interrupt_cancels_async_tools_and_leaves_the_run_resumable(book, db, how):
    began, cancelled = threading.Event(), threading.Event()

    @tool(effect="read_only")
    async def hang() -> None:
        try:
            began.set()
            if how == "ctrl-c":
                main = threading.main_thread().ident
                await asyncio.to_thread(until, lambda: is_waiting(main))
                signal.pthread_kill(main, signal.SIGINT)
            await asyncio.Event().wait()
        finally:
            cancelled.set()

    driver = Driver(book, scripted(Call("hang")), [hang])
    if how == "cancel":
        asyncio.run(cancel_once_set(driver, began, then=lambda: until(lambda: is_interrupted(db))))
    else:
        # A shell starts a background job with SIGINT ignored.
        before = signal.signal(signal.SIGINT, signal.default_int_handler)
        with pytest.raises(KeyboardInterrupt):
            driver.run("slow", "goal")
        signal.signal(signal.SIGINT, before)

    assert cancelled.wait(PATIENCE_SECONDS) and is_interrupted(db)
    assert driver.resume(only_run(db)).result[0][0] == "interrupted"


def is_waiting(thread_id):
    stack = traceback.extract_stack(sys._current_frames()[thread_id])
    return [frame.name for frame in stack[-4:]] == ["wait"] * 4


async def cancel_once_set(driver, began, then):
    task = asyncio.create_task(driver.arun("slow", "goal"))
    await asyncio.to_thread(began.wait, PATIENCE_SECONDS)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    await asyncio.to_thread(then)


def test_a_cancelled_run_sends_no_retry(book, db, provider, monkeypatch):
    asleep, wake = threading.Event(), threading.Event()
    monkeypatch.setattr("ledger.driver.model.sleep", lambda _: (asleep.set(), wake.wait(60)))
    provider.answers(Response({}, 503))
    driver = Driver(book, ToolAgent(), model=Model("house", base_url=provider.url, max_retries=3))

    asyncio.run(cancel_once_set(driver, asleep, then=wake.set))
    until(lambda: rows(db, "SELECT status FROM runs") != [("running",)])

    assert is_interrupted(db) and len(provider.requests) == 1
