"""The one model call that may follow a halt."""

import asyncio

import anthropic
import openai
import pytest

from ledger import Budget, Halted, Limits, Usage
from projections.audit.run import audit_run
from tests.ledger.providers.dialects import Caller, client_of
from tests.support.history import chained
from tests.support.ledger_reader import events_of, findings, rows
from tests.support.provider import Response, chat_reply

TOOLS = [{"type": "function", "name": "look", "function": {"name": "look"}}]
HELLO = [{"role": "user", "content": "Sum up."}]


def spend(run, micros):
    with run.model_call("house", "hi", input_tokens=micros - 10, max_output_tokens=1) as call:
        call.record("ok", Usage(input=micros - 10, output=1))


def halted(book, wrap_up_cost="0.002"):
    with pytest.raises(Halted) as caught:
        with book.run("task", Limits(max_cost="0.01", wrap_up_cost=wrap_up_cost)) as run:
            spend(run, 8_000)
            spend(run, 2_001)
    return run, caught.value


def halted_by_steps(book, wrap_up_cost):
    with pytest.raises(Halted) as caught:
        with book.run("task", Limits(max_steps=1, wrap_up_cost=wrap_up_cost)) as run:
            with run.step(), run.step():
                pass
    return caught.value


def test_one_call_is_sent_with_tools_off_and_within_the_amount(book, db, provider, dialect):
    run, halt = halted(book)
    provider.script = lambda request: dialect.reply()
    with Caller(book, provider, dialect) as ask, book.wrap_up(halt):
        ask(cap=4_000, tools=TOOLS)
        with pytest.raises(Halted, match="its one call has been made"):
            ask()
    [sent] = provider.requests
    assert sent.body.get("tool_choice") in ("none", {"type": "none"}) or sent.body["tools"] == []
    last = [e for e in events_of(db, run.id) if e.type == "model.dispatched"][-1]
    assert 1_990 < last.hold.cost_micros <= 2_000
    assert f": {last.max_output_tokens}" in str(sent.body)
    assert rows(db, "SELECT status, model_calls FROM runs") == [("halted", 2)]
    assert findings(db) == []


def test_the_amount_is_set_aside_from_max_cost(book):
    with pytest.raises(Halted, match="max_cost"):
        with book.run("task", Limits(max_cost="0.01", wrap_up_cost="0.002")) as run:
            spend(run, 8_001)


def test_it_works_after_time_ran_out_with_a_client_bound_to_the_run(book, db, provider, clock):
    async def main():
        async with book.run("task", Limits(max_elapsed_time="1s", wrap_up_cost="0.01")) as run:
            client = book.wrap(client_of(openai, provider.url, True), run=run)
            clock.advance(seconds=2)
            try:
                await client.chat.completions.create(model="house", messages=HELLO)
            except Halted as halt:
                async with book.wrap_up(halt):
                    await client.chat.completions.create(model="house", messages=HELLO)
            await client.close()

    with pytest.raises(Halted, match="max_elapsed_time"):
        asyncio.run(main())
    assert len(provider.requests) == 1
    assert findings(db) == []


def test_a_call_that_the_provider_refused_can_be_made_again_and_replayed(book, db, provider):
    client = book.wrap(client_of(openai, provider.url, False))
    provider.answers(chat_reply(), Response({}, 429), chat_reply("So far: nothing."))

    def ask():
        return client.chat.completions.create(model="house", messages=HELLO)

    def agent():
        try:
            with book.run("task", Limits(max_steps=1, wrap_up_cost="0.01")) as run:
                ask()
                said.append(run.spent.cost_micros)
                ask()
        except Halted as halt:
            with book.wrap_up(halt):
                with pytest.raises(Halted):
                    ask()
                said.append(ask().choices[0].message.content)
        return run.id

    said = []
    assert book.replay(agent(), agent).divergence is None
    assert said == [200, "So far: nothing."] * 2
    assert len(provider.requests) == 3


def test_no_call_is_admitted_beyond_the_amount_or_a_budget_or_without_one(book, db):
    def refused(halt, micros, why):
        with pytest.raises(Halted, match=why), book.wrap_up(halt) as last:
            spend(last, micros)

    refused(halted(book)[1], 2_001, "wrap_up_cost is")
    refused(halted(book, None)[1], 100, "nothing was set aside")
    book.set_budget(Budget("all", window="1h", max_cost="0.009"))
    refused(halted(book)[1], 1_001, "budget all")
    refused(halted(book)[1], 100, "a limit of the run's own")
    assert findings(db) == []


def test_a_forged_wrap_up_is_a_finding(book, db):
    run, halt = halted(book)
    with book.wrap_up(halt):
        spend(run, 2_000)
    started, *rest = events_of(db, run.id)

    def found(*forged):
        return {f.kind for f in audit_run("run", chained(forged)).findings}

    assert found(started, *rest) == set()
    assert found(started, *rest, rest[-2].model_copy(update={"call": 3})) == {"halt_missed"}
    less = started.model_copy(update={"limits": Limits(max_cost="0.01", wrap_up_cost="0.001")})
    assert "halt_missed" in found(less, *rest)


def test_each_halted_turn_can_wrap_up_but_together_they_keep_to_max_cost(book, db):
    def turn(micros):
        limits = Limits(max_steps=1, max_cost="0.003", wrap_up_cost="0.002")
        try:
            with book.run("chat", limits, key="17") as run, run.step(), run.step():
                pass
        except Halted as halt:
            with book.wrap_up(halt):
                spend(run, micros)
        return run

    turn(2_000)
    with pytest.raises(Halted, match="no wrap-up call"):
        turn(1_001)
    assert turn(1_000).spent.cost_micros == 3_000
    assert findings(db) == []


def test_a_budget_that_was_set_after_the_halt_binds_it(book, db):
    run, halt = halted(book)
    book.set_budget(Budget("all", period="day", max_cost="0.001"))
    with book.wrap_up(halt):
        with pytest.raises(Halted, match="budget all"):
            spend(run, 1_001)
        spend(run, 1_000)
    assert findings(db) == []


def test_no_fee_is_held_for_a_search_that_is_off(book, db, provider):
    halt = halted_by_steps(book, "0.03")
    provider.answers(Response({"content": [], "usage": {"input_tokens": 9, "output_tokens": 9}}))
    search = {"type": "web_search_20250305", "name": "web_search", "max_uses": 5}
    with book.wrap(client_of(anthropic, provider.url, False)) as client, book.wrap_up(halt):
        client.messages.create(
            model="claude-haiku-4-5", max_tokens=500, messages=HELLO, tools=[search]
        )
    [sent] = provider.requests
    assert (sent.body["tool_choice"], sent.body["max_tokens"]) == ({"type": "none"}, 500)
    assert findings(db) == []


def test_tools_that_an_item_of_the_input_adds_are_off_too(book, provider):
    halt = halted_by_steps(book, "0.03")
    provider.answers(Response({"output": [], "usage": {"input_tokens": 9, "output_tokens": 9}}))
    with book.wrap(client_of(openai, provider.url, False)) as client, book.wrap_up(halt):
        client.responses.create(model="house", input=[{"type": "additional_tools", "tools": TOOLS}])
    assert provider.requests[0].body["tool_choice"] == "none"
