import asyncio
from contextlib import contextmanager, suppress

import pytest
from openai import OpenAI

from ledger import (
    Budget,
    Call,
    Complete,
    Driver,
    Halted,
    Ledger,
    LedgerError,
    Limits,
    Price,
    StoreUnavailable,
    Usage,
    tool,
)
from ledger.log.past_streams import PastStreams
from projections import events as ev
from projections.shared.audit import check_binding, check_new_binding
from tests.support.eventually import eventually
from tests.support.processes import PATIENCE_SECONDS
from tests.support.provider import chat_reply
from tests.support.relay import relay_to
from tests.support.waits import skip_retry_pauses

DAILY = Budget("daily", window="1d", max_cost="1", per="user")


@pytest.fixture
def relay(postgres_db, monkeypatch):
    skip_retry_pauses(monkeypatch)
    Ledger(postgres_db).close()
    with relay_to(postgres_db) as relay:
        yield relay


def opened(relay):
    prices = {"m": Price(input="1", output="1")}
    return Ledger(relay.url, fallback="local.db", timeout=PATIENCE_SECONDS, prices=prices)


@contextmanager
def away(book, outage):
    with outage:
        yield
    await_server(book)


@contextmanager
def silence(book, relay):
    """Only this gets a short timeout, or a busy machine would pass for an outage."""
    store = book._context.store
    with relay.silence():
        store.timeout_seconds = 0.2
        yield
        store.timeout_seconds = PATIENCE_SECONDS


def ask(run):
    with run.model_call("m", "hi", max_output_tokens=100, input_tokens=100) as call:
        call.record("hello", usage=Usage(input=100, output=50))


def spend(book, limits=None, **options):
    with book.run("chat", limits, user="ann", **options) as run:
        ask(run)
    return run.id


def await_server(book):
    def answers():
        with suppress(StoreUnavailable):
            return book.runs() is not None

    eventually(answers, True)


def local_ids():
    with Ledger("local.db") as local:
        return {run["id"] for run in local.runs()}


def test_runs_go_local_from_boot_and_come_home(relay, postgres_db, haltledger, tmp_path):
    def cli(*words):
        return haltledger("--db", postgres_db, *words)

    async def in_a_task():
        async with book.run("task") as run:
            assert await asyncio.to_thread(book.tool(lambda: 7, run=run)) == 7
        return run.id

    with relay.outage():
        with pytest.raises(StoreUnavailable):
            Ledger(relay.url)
        book = opened(relay)
        book.set_budget(DAILY, if_missing=True)
        book.set_breaker(None)
        assert not book.breaker_is_open()
        outside = {spend(book), asyncio.run(in_a_task())}
        with pytest.raises(Halted, match="limit_cost") as halt:
            spend(book, Limits(max_cost="0.0001"))
        parent = book.run("parent", user="ann").__enter__()
    with book:
        await_server(book)
        outside |= {halt.value.run_id, parent.id, spend(book, parent=parent)}
        parent.__exit__(None, None, None)
        spend(book)
        assert local_ids() == outside
        assert haltledger("--db", "local.db", "audit").code == 0
        before = book.budgets()
        assert before[0]["usage"][0]["settled_micros"] == 150

        assert cli("copy", "local.db").code == 0
        assert book.budgets() == before
        assert {run["id"] for run in book.runs() if run["outside_budgets"]} == outside
        assert book.cost(user="ann")["total"]["cost_micros"] == 450
        book.set_budget(
            Budget("plan", period="month", max_cost="1", per="user"), count_earlier=True
        )
        assert [each["settled_micros"] for each in book.budgets()[1]["usage"]] == [150]
    assert cli("audit").code == 0
    assert "! outside shared budgets" in cli("runs").out
    assert "fallback ledger" in cli("why", halt.value.run_id).words
    assert cli("report", "--json").json["outside_budgets"]["count"] == 5
    assert cli("report", "--out", "report.html").code == 0
    assert "5 runs ran" in (tmp_path / "report.html").read_text()


def test_what_belongs_to_the_server_is_never_forked(relay, provider):
    provider.answers(chat_reply(model="m"))
    with opened(relay) as book:
        client = book.wrap(OpenAI(base_url=provider.url, api_key="none"))
        parent = spend(book)
        with pytest.raises(Halted):
            spend(book, Limits(max_cost="0.0001"), key="chat-17")
        with away(book, relay.outage()):
            with pytest.raises(StoreUnavailable, match="keyed run has no fallback"):
                spend(book, key="chat-17")
            with pytest.raises(StoreUnavailable):
                spend(book, parent=parent)
            with book.run("without a key") as local:
                client.chat.completions.create(model="m", messages=[], max_tokens=10)
            assert book.why(local.id)["cost_micros"] == 110
        with pytest.raises(Halted, match="limit_cost"):
            spend(book, key="chat-17")
    assert local_ids() == {local.id}


def test_a_start_in_doubt_is_ended_and_the_work_is_done_once(relay, postgres_db, haltledger):
    class DownAfterALostAnswer:
        def __bool__(self):
            return relay.answers_to_lose == 0

    with opened(relay) as book:
        spend(book)
        relay.answers_to_lose, relay.is_down = 1, DownAfterALostAnswer()
        local = spend(book)
        relay.is_down = False
        await_server(book)
        eventually(lambda: len(book.runs(reason="store_unavailable")), 1)
        assert local_ids() == {local}
        assert haltledger("--db", postgres_db, "copy", "local.db").code == 0
        assert [run["model_calls"] for run in book.runs()] == [1, 0, 1]
    assert haltledger("--db", postgres_db, "audit").code == 0


def test_a_waiting_run_goes_on_in_one_ledger_only(relay, postgres_db, haltledger):
    refunds = []

    @tool(effect="remote_mutation")
    def refund():
        refunds.append(1)

    def agent(turn):
        with turn.model_call("m", "hi", max_output_tokens=10) as call:
            call.record("hello", usage=Usage(input=1, output=1))
        return Complete("done") if turn.steps else Call("refund", {})

    with opened(relay) as book:
        book.set_budget(Budget("all", window="1d", max_cost="1"))
        driver = Driver(book, agent, [refund])
        with away(book, silence(book, relay)):
            first, second = (driver.run("refund", "A1").run_id for _ in range(2))
            book.approve(first, by="ann")
            assert driver.resume(first).status == "completed"
        book.approve(second, by="ann")
        assert haltledger("--db", postgres_db, "copy", "local.db").code == 0
        assert driver.resume(second).status == "completed"
        assert book.budgets()[0]["usage"][0]["settled_micros"] == 0
        with away(book, relay.outage()), pytest.raises(StoreUnavailable):
            driver.resume(second)
    assert len(refunds) == 2
    assert haltledger("--db", postgres_db, "audit").code == 0


def test_a_mistake_is_no_outage(relay):
    with pytest.raises(LedgerError, match="does not exist") as raised:
        Ledger(relay.url + "&dbname=nowhere", fallback="local.db")
    assert not isinstance(raised.value, StoreUnavailable)
    with pytest.raises(LedgerError, match="name another file"):
        Ledger("local.db", fallback="./local.db")
    for wrong in "", ":memory:", relay.url:
        with pytest.raises(ValueError, match="path of a file"):
            Ledger(relay.url, fallback=wrong)


def test_the_mark_on_a_run_that_budgets_bind_is_a_finding():
    with Ledger(":memory:") as book:
        book.set_budget(DAILY)
        with book.run("chat", user="ann") as run:
            streams = PastStreams(book._context.store)
            started = streams.event(run.id, 1)
        forged = started.model_copy(update={"outside_budgets": True})
        bound = ev.BudgetsBound(at=started.at, definitions=1, budgets=started.budgets)
        assert not [*check_binding(started, streams), *check_new_binding(started, bound, streams)]
        assert list(check_binding(forged, streams))
        assert list(check_new_binding(forged, bound, streams))
