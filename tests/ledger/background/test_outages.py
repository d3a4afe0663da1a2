"""While the store is away nothing new starts, nobody waits for ever, and no outcome is lost."""

import asyncio
import pickle
import subprocess
import sys
from contextlib import ExitStack
from unittest.mock import Mock

import httpx2
import pytest
from openai import AsyncOpenAI, OpenAI

from ledger import (
    Budget,
    Call,
    Complete,
    Driver,
    Halted,
    Ledger,
    LedgerError,
    Limits,
    StoreUnavailable,
    Usage,
    tool,
)
from ledger.background import outcomes
from ledger.background.threads import in_background
from ledger.gate.shared_streams import lock_streams
from tests.conftest import PRICES
from tests.support import raw_sql
from tests.support.eventually import eventually
from tests.support.ledger_reader import findings, rows, types_of
from tests.support.processes import PATIENCE_SECONDS
from tests.support.provider import chat_reply
from tests.support.relay import relay_to
from tests.support.waits import skip_retry_pauses

HI = [{"role": "user", "content": "hi"}]
CALLS = "SELECT outcome, basis, cost_micros FROM model_calls ORDER BY run_id, call"
BUDGET = Budget("all", max_cost="0.05", window="1h")


@pytest.fixture(autouse=True)
def _short_grace(monkeypatch):
    monkeypatch.setattr(outcomes, "GRACE_SECONDS", 0.05)
    monkeypatch.setattr("ledger.driver.driver.GRACE_SECONDS", 0.05)


def impatient(book):
    """Set after opening, which on a busy machine can take longer than this."""
    book._context.store.timeout_seconds = 0.3


def patient(book):
    book._context.store.timeout_seconds = PATIENCE_SECONDS


def model_call(run):
    return run.model_call("house", "hi", input_tokens=5, max_output_tokens=2)


@pytest.mark.parametrize("has_budget", [False, True])
def test_a_paid_reply_and_the_runs_end_are_booked_when_the_store_is_back(
    book, db, provider, has_budget, caplog
):
    def reply_as_the_store_stalls(request):
        impatient(book)
        stall.enter_context(raw_sql.writers_held(db))
        return chat_reply(tools=[("c1", "refund", {})], usage=(50_000, 10))

    if has_budget:
        book.set_budget(BUDGET)
    provider.script = reply_as_the_store_stalls
    client = book.wrap(OpenAI(base_url=provider.url, api_key="fake"))
    with ExitStack() as stall, pytest.raises(StoreUnavailable) as raised, book.run("r") as run:
        with pytest.raises(StoreUnavailable):
            client.chat.completions.create(model="house", messages=HI, max_tokens=10)
        client.chat.completions.create(model="house", messages=HI, max_tokens=10)

    eventually(lambda: rows(db, "SELECT status FROM runs"), [("failed",)])
    assert len(provider.requests) == 1
    assert rows(db, CALLS) == [("answered", "reported", 50_100)]
    assert "tool.started" not in types_of(db, run.id)  # the agent never saw that reply
    assert "50,000 input and 10 output tokens, $0.0501" in caplog.text
    assert type(pickle.loads(pickle.dumps(raised.value))) is StoreUnavailable
    assert findings(db) == []


def test_a_kept_overrun_binds_the_next_run_on_its_budget(book, db, monkeypatch):
    monkeypatch.setattr(outcomes.Backlog, "_retry", lambda *_: None)  # it loses the race
    book.set_budget(BUDGET)
    with book.run("first") as first, model_call(first) as call:
        impatient(book)
        with raw_sql.writers_held(db), pytest.raises(StoreUnavailable):
            call.record("long", Usage(input=50_000, output=0))
        patient(book)
        with pytest.raises(Halted, match="limit_shared_cost"), book.run("second") as second:
            with model_call(second):
                pytest.fail("the call was sent")

    assert findings(db) == []


def test_an_outage_after_a_runs_work_does_not_count_as_its_time(book, db, clock, monkeypatch):
    monkeypatch.setattr(outcomes.Backlog, "_retry", lambda *_: None)  # closing books it
    with ExitStack() as stall, pytest.raises(StoreUnavailable), book.run("r"):
        impatient(book)
        stall.enter_context(raw_sql.writers_held(db))
    clock.advance(milliseconds=200)  # less than it has really waited
    patient(book)
    book.close()

    assert rows(db, "SELECT status, elapsed_ms FROM runs") == [("completed", 0)]


def test_a_stalled_store_holds_a_run_no_longer_than_its_time_limit(db, clock, monkeypatch):
    with Ledger(db, clock=clock, timeout="1h") as book:
        with pytest.raises(Halted, match="limit_elapsed_time"):
            with book.run("r", Limits(max_elapsed_time="1m")) as run:
                clock.advance(minutes=1)
                with raw_sql.writers_held(db), monkeypatch.context() as patch:
                    patch.setattr("ledger.context._LEAST_WAIT_SECONDS", 0.3)
                    with pytest.raises(StoreUnavailable), run.step():
                        pass
                run.step().__enter__()


@pytest.mark.parametrize("stalls_at", ["run", "model", "reply", "tool", "end"])
def test_a_cancelled_task_leaves_a_stalled_store_and_nothing_stays_open(db, provider, stalls_at):
    def reach(place):
        if place == stalls_at:
            stall.enter_context(raw_sql.writers_held(db))
            loop.call_soon_threadsafe(loop.call_later, 0.1, cancel)

    def cancel():
        if stalls_at == "reply" and not book._context.backlog._outcomes:
            loop.call_later(0.01, cancel)  # the reply is still on its way
        else:
            task.cancel()

    async def agent():
        client = book.wrap(AsyncOpenAI(base_url=provider.url, api_key="fake"))
        reach("run")
        async with book.run("r") as run, run.step():
            reach("model")
            await client.chat.completions.create(model="house", messages=HI, max_tokens=10)
            reach("tool")
            async with run.tool_call("look"):
                ran.append("look")
            reach("end")

    provider.script, ran = lambda request: reach("reply") or chat_reply(), []
    with Ledger(db, prices=PRICES, timeout="1h") as book, ExitStack() as stall:
        with asyncio.Runner() as runner, pytest.raises(asyncio.CancelledError):
            loop = runner.get_loop()
            loop.run_until_complete(task := loop.create_task(agent()))

    assert {status for (status,) in rows(db, "SELECT status FROM runs")} <= {"cancelled"}
    assert rows(db, "SELECT SUM(cost_micros) FROM runs")[0][0] in (
        (200,) if provider.requests else (0, None)
    )
    done = rows(db, "SELECT name FROM tool_calls WHERE outcome = 'tool_result'")
    assert [name for (name,) in done] == ran == ["look"] * (stalls_at == "end")
    for table in ("steps", "model_calls", "tool_calls"):
        assert rows(db, f"SELECT * FROM {table} WHERE finished_at IS NULL") == []
    assert findings(db) == []


@pytest.mark.parametrize("has_budget", [False, True])
def test_a_call_whose_admission_got_no_answer_is_booked_as_never_sent(
    postgres_db, has_budget, monkeypatch
):
    skip_retry_pauses(monkeypatch)
    with relay_to(postgres_db) as relay, Ledger(relay.url, prices=PRICES) as book:
        if has_budget:
            book.set_budget(BUDGET)
        with book.run("r") as run:
            relay.is_down, relay.answers_to_lose = True, 1
            with pytest.raises(StoreUnavailable), model_call(run):
                pytest.fail("the call was sent")
            relay.is_down = False

    assert relay.answers_to_lose == 0
    assert rows(postgres_db, CALLS) == [("refused", "refused", 0)]
    assert findings(postgres_db) == []


def test_each_write_under_a_budget_survives_a_lost_answer_and_counts_once(postgres_db):
    def losing_an_answer():
        assert relay.answers_to_lose == 0
        relay.answers_to_lose = 1

    with relay_to(postgres_db) as relay, Ledger(relay.url, prices=PRICES) as book:
        losing_an_answer()
        book.set_budget(Budget("all", max_cost="1", max_runs=5, window="1h"))
        losing_an_answer()
        with book.run("r") as run:
            losing_an_answer()
            with model_call(run) as call:
                losing_an_answer()
                call.record("yo", Usage(input=1, output=1))
            losing_an_answer()
            run.invalid_decision("nonsense")
            losing_an_answer()
        losing_an_answer()
        book.remove_budget("all")

    assert types_of(postgres_db, run.id)[2:] == [
        "model.dispatched",
        "model.completed",
        "decision.invalid",
        "run.finished",
    ]
    assert findings(postgres_db) == []


def test_a_driven_tools_result_is_kept_so_that_a_resume_need_not_ask(book, db):
    @tool(effect="local_mutation")
    def write() -> str:
        ran.append("write")
        impatient(book)
        stall.enter_context(raw_sql.writers_held(db))
        return "written"

    ran = []
    driver = Driver(book, lambda turn: Complete("ok") if ran else Call("write"), [write])
    with ExitStack() as stall, pytest.raises(StoreUnavailable):
        driver.run("r", "goal")

    eventually(lambda: rows(db, "SELECT outcome FROM tool_calls"), [("tool_result",)])
    patient(book)
    raw_sql.execute(db, "UPDATE leases SET expires_ms = 0")
    [(run_id,)] = rows(db, "SELECT id FROM runs")
    assert (driver.resume(run_id).status, ran) == ("completed", ["write"])


def test_a_crowd_behind_one_users_stuck_budget_holds_up_no_other_user(postgres_db):
    async def job(user):
        async with book.run("job", user=user) as run:
            return run

    async def main():
        [stream] = (await job("ann"))._writer.state.started.budgets
        with lock_streams(other_host._context.store, [stream]):
            crowd = [asyncio.create_task(job("ann")) for _ in range(60)]
            await asyncio.sleep(0)
            await asyncio.wait_for(job("bob"), PATIENCE_SECONDS / 2)
            assert not any(task.done() for task in crowd)
        await asyncio.gather(*crowd)

    with Ledger(postgres_db, timeout="1h") as book, Ledger(postgres_db) as other_host:
        book.set_budget(Budget("each", max_runs=100, window="1h", per="user"))
        asyncio.run(main())

    assert rows(postgres_db, "SELECT COUNT(*) FROM runs WHERE status = 'completed'") == [(62,)]


PROGRAM = """
import sqlite3, sys
from ledger import Ledger, Price, StoreUnavailable, Usage
book = Ledger("runs.db", prices={"house": Price(input=1, output=10)})
other = sqlite3.connect("runs.db", isolation_level=None)
try:
    with book.run("r") as run, run.model_call("house", "hi") as call:
        book._context.store.timeout_seconds = 0.2
        other.execute("BEGIN IMMEDIATE")
        call.record("yo", Usage(input=50_000, output=10))
except StoreUnavailable:
    if sys.argv[1] == "back":
        book._context.store.timeout_seconds = 30
        other.close()
"""


@pytest.mark.parametrize(("store", "basis"), [("back", "reported"), ("away", "held")])
def test_at_exit_an_outcome_is_booked_or_else_named(sqlite_db, store, basis):
    done = subprocess.run([sys.executable, "-c", PROGRAM, store], capture_output=True, text=True)

    lost = [line for line in done.stderr.splitlines() if line.startswith("not booked")]
    assert rows(sqlite_db, "SELECT basis FROM model_calls") == [(basis,)]
    assert done.returncode == 0 and "Traceback" not in done.stderr
    if store == "back":
        assert lost == []
    else:
        assert "$0.0501" in lost[0] and "its end" in lost[1] and len(lost) == 2


@pytest.mark.parametrize("setting", [{"timeout": 0}, {"timeout": "soon"}, {"pool_size": 0}])
def test_a_setting_that_would_stop_every_write_is_refused(sqlite_db, setting):
    with pytest.raises(ValueError, match=r"give|such as"):
        Ledger(sqlite_db, **setting)


def test_a_mistake_is_not_taken_for_an_outage(book):
    with book.run("r") as run:
        pass
    with pytest.raises(LedgerError) as raised, run.step():
        pass

    assert not isinstance(raised.value, StoreUnavailable)


def test_no_method_that_reads_first_waits_for_a_silent_server(postgres_db):
    with relay_to(postgres_db) as relay, Ledger(relay.url) as book:
        with book.run("r") as run:
            pass
        for method in (
            book.breaker_is_open,
            lambda: book.approve(run.id, by="ann"),
            lambda: book.replay(run.id, lambda: None),
            lambda: Driver(book, lambda turn: Complete(1)).resume(run.id),
        ):
            patient(book)
            book.breaker_is_open()  # so that a connection is open
            impatient(book)
            with relay.silence(), pytest.raises(StoreUnavailable):
                in_background(method).result(PATIENCE_SECONDS)


@pytest.mark.parametrize("interrupt", [KeyboardInterrupt, SystemExit])
@pytest.mark.parametrize("place", ["tool", "model", "policy"])
def test_an_interrupt_gets_out_of_a_stalled_store_as_itself(book, db, place, interrupt):
    def stall_and_interrupt(_=None):
        impatient(book)
        stall.enter_context(raw_sql.writers_held(db))
        raise interrupt

    http = httpx2.Client(transport=httpx2.MockTransport(stall_and_interrupt))
    client = book.wrap(OpenAI(base_url="http://127.0.0.1:1", api_key="fake", http_client=http))
    driver = Driver(
        book,
        lambda turn: Call("wait", {}),
        [tool(name="wait")(lambda: None)],
        policy=stall_and_interrupt,
    )
    with ExitStack() as stall, pytest.raises(interrupt):
        if place == "policy":
            driver.run("r", "goal")
        with book.run("r") as run, run.step():
            if place == "tool":
                tool(stall_and_interrupt)()
            client.chat.completions.create(model="house", messages=HI, max_tokens=10)

    patient(book)
    book.close()
    [(run_id,)] = rows(db, "SELECT id FROM runs")
    assert types_of(db, run_id)[-1] == ("decision.made" if place == "policy" else "run.finished")
    assert findings(db) == []


def test_ctrl_c_while_closing_still_names_every_outcome(sqlite_db, monkeypatch, caplog):
    book = Ledger(sqlite_db)
    with ExitStack() as stall, pytest.raises(StoreUnavailable):
        with book.run("a") as first, book.run("b") as second:
            impatient(book)
            monkeypatch.setattr(outcomes.Backlog, "_retry", lambda *_: None)
            stall.enter_context(raw_sql.writers_held(sqlite_db))
    monkeypatch.setattr(book._context.store, "_retrying", Mock(side_effect=KeyboardInterrupt))

    with pytest.raises(KeyboardInterrupt):
        book.close()

    for run in first, second:
        assert f"not booked: run {run.id}: its end" in caplog.text
