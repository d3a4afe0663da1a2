from contextlib import closing, suppress

from openai import OpenAI

from ledger import Halted, Ledger, Limits, Usage
from ledger.log.connect import open_store
from ledger.log.rebuild import rebuild
from ledger.log.schema import READ_MODELS
from projections.chain import Record
from tests.conftest import PRICES
from tests.support import raw_sql
from tests.support.ledger_reader import findings, rows
from tests.support.processes import children, forking
from tests.support.provider import chat_reply


def read_models(db):
    return {table: sorted(rows(db, f"SELECT * FROM {table}"), key=repr) for table in READ_MODELS}


def rebuilt(db):
    with closing(open_store(db, "write")) as store:
        return rebuild(store)


def eventful_run(book, tick=lambda: None):
    limits = Limits(max_steps=2, max_output_tokens_per_call=9)
    with suppress(Halted), book.run("r\0\ud800", limits, user=17, tags={"v": 1}) as run:
        for model in ("house", "my-unpriced-model", "house"):
            with run.step():
                with run.model_call("house", "hi") as call:
                    call.failed("busy")
                with suppress(TimeoutError), run.model_call("house", "hi"):
                    raise TimeoutError
                with run.model_call(model, "hi") as call:
                    tick()
                    call.record("yo", Usage(input=10**30, output=2, cached_input=1))
                with run.tool_call("look") as call:
                    call.failed("no")


def test_rebuild_gives_exactly_the_live_rows(book, db, clock, provider):
    eventful_run(book, lambda: clock.advance(seconds=1.5))
    eventful_run(book, lambda: clock.advance(seconds=-1))
    with Ledger(db, prices=PRICES, content=False) as discreet:
        eventful_run(discreet)
    with suppress(Halted), book.run("refused", Limits(max_tool_calls=1)) as run:
        for _ in range(2):
            with run.tool_call("look") as call:
                call.record("seen")
    with book.run("observed", Limits(max_tool_calls=1, enforce=False)) as run:
        for _ in range(2):
            with run.tool_call("look") as call:
                call.record("seen")
    with book.run("late") as run:
        late = run.model_call("house", "hi").__enter__()
    late.record("yo", Usage(input=1, output=1))
    provider.answers(chat_reply(usage=(50_000, 10)))  # an overrun, which later holds learn from
    with book.run("wrapped"):
        client = book.wrap(OpenAI(base_url=provider.url, api_key="fake"))
        client.chat.completions.create(model="house", messages=[], max_tokens=10)

    with book.run("live") as run, run.model_call("house", "hi"), run.tool_call("look"):
        live = read_models(db)
        raw_sql.execute(
            db,
            "DELETE FROM steps",
            "UPDATE run_rows SET cost_micros = 0, user_id = 'x'",
            "UPDATE model_calls SET call = call + 100",
            "INSERT INTO run_rows (id, status, name) VALUES ('ghost', 'running', 'x')",
        )
        assert rebuilt(db) == (8, {})
        assert read_models(db) == live
    assert all(live.values())


def test_rebuild_loses_nothing_that_is_written_meanwhile(book, db):
    def work():
        together.wait()
        for _ in range(4):
            eventful_run(book)

    eventful_run(book)
    together = forking.Barrier(3)
    with children(work, 2) as writers:
        together.wait()
        while any(writer.is_alive() for writer in writers):
            assert rebuilt(db)[1] == {}

    assert [writer.exitcode for writer in writers] == [0, 0]
    live = read_models(db)
    assert rebuilt(db) == (9, {})
    assert read_models(db) == live
    assert findings(db) == []


def test_a_damaged_run_is_named_and_keeps_its_rows(book, db):
    for _ in range(2):
        with book.run("r") as run:
            pass
    book._context.store.append([Record(run.id, 3, "step.started", b"{}", "wrong")], [])
    before = read_models(db)

    count, damaged = rebuilt(db)

    assert (count, list(damaged)) == (1, [run.id])
    assert "the log was altered" in damaged[run.id]
    assert read_models(db) == before
