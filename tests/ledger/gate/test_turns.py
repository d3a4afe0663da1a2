"""Keyed runs: one stream, entered once for each turn."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import openai
import pytest

from ledger import Breaker, Budget, Halted, Ledger, LedgerError, Limits, RunBusy, Usage
from ledger.admin.recover import recover_run
from ledger.context import LedgerContext
from ledger.log import snapshots
from ledger.log.connect import open_store
from ledger.log.content import ContentReader
from ledger.log.digests import read_secret
from ledger.log.run_state import read_state
from tests.conftest import PRICES
from tests.support.ledger_reader import events_of, findings, rows, statuses, types_of
from tests.support.processes import PATIENCE_SECONDS
from tests.support.provider import chat_reply
from tests.support.raw_sql import execute, writes_failing
from tests.support.waits import skip_retry_pauses


def turn(book, limits=None, key="chat-17", **more):
    return book.run("support", limits, key=key, **more)


def ask(run, request="hi"):
    """One step that costs 200 micro-dollars."""
    with run.model_call("house", request, max_output_tokens=10, input_tokens=100) as call:
        call.record("ok", Usage(input=100, output=10))


def talk(book, limits=None, calls=1, **more):
    with turn(book, limits, **more) as run:
        for _ in range(calls):
            ask(run)
    return run.id


def halt_of(book, *arguments, **more):
    with pytest.raises(Halted) as caught:
        talk(book, *arguments, **more)
    return caught.value


def test_a_key_finds_its_run_until_that_is_finished(book, db):
    first = talk(book)
    assert talk(book) == first
    assert rows(db, "SELECT status, cost_micros, steps FROM runs") == [("idle", 400, 2)]
    assert rows(db, "SELECT * FROM leases") == []
    book.finish(first)
    book.finish(first)
    assert talk(book) != first
    assert statuses(db) == ["completed", "idle"]
    assert findings(db) == []


def test_a_key_is_its_names_and_its_users_alone(book, db):
    with book.run("sales", key="chat-17", user="ann") as other:
        pass
    anns, bobs = talk(book, user="ann"), talk(book, user="bob")
    assert len({other.id, anns, bobs, talk(book)}) == 4
    assert "chat-17" not in str([rows(db, "SELECT * FROM run_keys"), events_of(db, anns)])
    execute(
        db,
        f"DELETE FROM run_keys WHERE run_id = '{anns}'",
        f"UPDATE run_keys SET run_id = '{anns}' WHERE run_id = '{bobs}'",
    )
    with pytest.raises(LedgerError, match="not started with it"):
        talk(book, user="bob")


@pytest.mark.parametrize("key", ["", True, object(), ["chat"]])
def test_a_key_that_names_no_conversation_is_refused(sqlite_db, key):
    with Ledger(sqlite_db) as book, pytest.raises(TypeError, match="conversation's id"):
        turn(book, key=key)


@pytest.mark.parametrize("error", [ValueError(), GeneratorExit(), asyncio.CancelledError()])
def test_an_exception_or_a_hang_up_leaves_the_run_idle(book, db, error):
    with pytest.raises(type(error)), turn(book) as run:
        raise error
    assert talk(book) == run.id
    assert (statuses(db), findings(db)) == (["idle"], [])


def test_a_turn_that_ends_in_an_outage_does_not_keep_the_run_busy(sqlite_db, monkeypatch):
    skip_retry_pauses(monkeypatch)
    with Ledger(sqlite_db, prices=PRICES) as book:
        run = turn(book).__enter__()
        with writes_failing(sqlite_db), pytest.raises(LedgerError):
            run.__exit__(None, None, None)
        assert talk(book) == run.id


def test_steps_count_for_a_turn_and_cost_for_the_run(book, db):
    run_id = talk(book, Limits(max_steps=2, max_cost="0.001"), calls=2)
    assert halt_of(book, Limits(max_steps=9), calls=3).reason == "limit_steps"
    assert statuses(db) == ["idle"]
    halt = halt_of(book, Limits(max_cost="5"), calls=2)
    written = types_of(db, run_id)
    again = halt_of(book, calls=0)
    assert (again.reason, again.detail, again.run_id) == ("limit_cost", halt.detail, run_id)
    assert types_of(db, run_id) == written
    book.finish(run_id)
    assert talk(book) != run_id
    assert (statuses(db), findings(db)) == (["halted", "idle"], [])


def test_streaks_and_active_time_start_again(book, db, clock):
    def look_up(times, seconds):
        with turn(book, Limits(loop_threshold=3, max_active_time="10s")) as run:
            for _ in range(times):
                with run.step(), run.tool_call("look", {}) as call:
                    clock.advance(seconds=seconds)
                    call.record("same")
        clock.advance(hours=1)

    for times, seconds, reason in [(4, 0, "loop_detected"), (2, 11, "limit_active_time")]:
        look_up(2, 4)
        look_up(2, 4)
        with pytest.raises(Halted, match=reason):
            look_up(times, seconds)
    look_up(2, 4)
    assert findings(db) == []


def test_a_budget_counts_the_run_once_and_refuses_only_turns(book, db, clock):
    book.set_budget(Budget("daily", max_runs=1, max_cost="0.0004", window="1d"))
    assert talk(book) == talk(book)
    assert halt_of(book).reason == "limit_shared_cost"
    assert {halt_of(book, key="b").reason for _ in range(2)} == {"limit_shared_runs"}
    clock.advance(days=2)
    assert talk(book, key="b") == talk(book, key="b")
    assert halt_of(book, key="c").reason == "limit_shared_runs"
    assert findings(db) == []


def test_the_breaker_takes_each_turn_for_a_run(book, db, clock):
    book.set_breaker(Breaker(max_average_steps=3, min_runs=1, window="1h", cool_down="5m"))
    for _ in range(4):
        run_id = talk(book, calls=2)
    talk(book, calls=9)
    assert halt_of(book).reason == "breaker_open"
    clock.advance(minutes=6)
    assert talk(book) == run_id
    assert findings(db) == []


def test_of_racing_entries_one_gets_the_run(db):
    Ledger(db).close()
    barrier = threading.Barrier(4, timeout=PATIENCE_SECONDS)

    def enter(book):
        barrier.wait()
        with suppress(RunBusy), turn(book) as run:
            barrier.wait()
            return run.id
        barrier.wait()
        return None

    with ThreadPoolExecutor(4) as pool:
        books = [Ledger(db) for _ in range(4)]
        for _ in range(2):  # to start it, and then to enter it again
            assert len(list(filter(None, pool.map(enter, books)))) == 1
    for book in books:
        book.close()
    assert (statuses(db), findings(db)) == (["idle"], [])


@pytest.mark.parametrize("is_recovered", [False, True])
def test_a_dead_process_loses_its_turn(book, db, clock, is_recovered):
    dead = turn(book).__enter__()
    dead.model_call("house", "hi", max_output_tokens=10, input_tokens=100).__enter__()
    for act in (talk, lambda book: book.finish(dead.id)):
        with pytest.raises(RunBusy):
            act(book)
    execute(db, "UPDATE leases SET expires_ms = 1")
    if is_recovered:
        with closing(open_store(db, "write")) as store:
            result = recover_run(LedgerContext(store, clock), dead.id, dry_run=False)
        assert result["status"] == "idle"
    assert talk(book) == dead.id
    with pytest.raises(LedgerError):
        ask(dead)
    assert rows(db, "SELECT status, cost_micros, held_micros FROM runs") == [("idle", 400, 0)]
    assert findings(db) == []


@pytest.mark.parametrize("content", [True, False])
@pytest.mark.parametrize("is_gated", [True, False])
def test_a_tool_asked_for_in_one_turn_counts_once(db, provider, is_gated, content):
    provider.answers(chat_reply(None, [("c1", "refund", {"order": 7})]), chat_reply())
    messages = [{"role": "user", "content": "refund 7"}]
    for number in (1, 2):
        book = Ledger(db, prices=PRICES, tool_prices={"refund": "0.01"}, content=content)
        with book, turn(book, Limits(max_tool_calls=1)) as run:
            if number == 2 and is_gated:
                with run.tool_call("refund", {"order": 7}) as call:
                    call.record("done")
            client = book.wrap(openai.OpenAI(base_url=provider.url, api_key="k"))
            reply = client.chat.completions.create(model="house", messages=messages)
            messages.append(reply.choices[0].message.model_dump(exclude_none=True))
            messages.append({"role": "tool", "tool_call_id": "c1", "content": "done"})
    assert rows(db, "SELECT outcome, basis FROM tool_calls") == [("tool_result", "reported")]
    assert (rows(db, "SELECT cost_micros FROM runs"), findings(db)) == ([(10_400,)], [])


def test_a_turn_stores_only_what_is_new(book, db):
    history = []
    for number in range(12):
        history.append({"role": "user", "content": f"message {number}"})
        with turn(book) as run:
            ask(run, {"messages": history})
            ask(run, {"messages": [f"give message {number} a title"]})
    sizes = rows(db, "SELECT MAX(LENGTH(data)) FROM content")
    assert sizes < [(150,)]
    body = [e.body for e in events_of(db, run.id) if e.type == "model.dispatched"][-2]
    with closing(open_store(db, "read")) as store:
        assert ContentReader(store, run.id).read(body) == ({"messages": history}, "exact")


def test_a_snapshot_equals_the_fold_and_is_only_a_cache(book, db):
    book.set_budget(Budget("plan", max_cost="1", period="month", timezone="Europe/Berlin"))
    book.set_breaker(Breaker(max_average_steps=2.5, window="1h"))
    with turn(book, Limits(max_cost="0.0006", tools={"look": {"max_calls": 2}})) as run:
        book.amend(run.id, Limits(max_steps=1, warn_at=0.1), by="ops")
        book.amend(run.id, Limits(max_steps=5), by="ops")
        ask(run)
        with run.tool_call("look") as call:
            call.record(1)
    with closing(open_store(db, "read")) as store:
        [(kept,)] = store.select("SELECT snapshot FROM run_keys")
        secret = read_secret(store, run.id)
        assert snapshots.load(store, run.id, kept, secret).state == read_state(store, run.id)
        assert snapshots.load(store, "another", kept, secret) is None
    execute(db, "UPDATE run_keys SET snapshot = 'altered'")
    talk(book, calls=2)
    assert halt_of(book).reason == "limit_cost"


@pytest.mark.parametrize(("in_last_turn", "results"), [("bcd", ["B", "C"]), ("bc", [])])
def test_entering_a_halted_run_again_gives_the_same_partial(book, in_last_turn, results):
    @book.tool
    def upper(text):
        return text.upper()

    def turn(texts):
        with book.run("chat", Limits(max_tool_calls=3), key="k"):
            for text in texts:
                upper(text)

    turn("a")
    with pytest.raises(Halted) as first:
        turn(in_last_turn)
        turn("e")
    with pytest.raises(Halted) as again:
        turn("f")
    assert [each.result for each in first.value.partial] == results
    assert again.value.partial == first.value.partial
