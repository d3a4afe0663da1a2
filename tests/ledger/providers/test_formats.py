"""Usage and output caps, in each wire format."""

from functools import reduce

import pytest

from ledger import Halted, Limits, Usage
from tests.ledger.providers.dialects import (
    CHAT,
    MESSAGES,
    OLLAMA,
    RESPONSES,
    Caller,
    column,
    logged,
)
from tests.support.ledger_reader import findings
from tests.support.provider import Response


@pytest.mark.parametrize("stream", [False, True])
def test_a_reply_is_charged_its_usage_or_else_its_projection(ask, book, db, provider, stream):
    provider.answers(*(ask.dialect.answer(stream, usage=u) for u in [(100, 10), (0, 0), None]))
    with book.run("usage") as run:
        for _ in range(3):
            ask.whole(stream=stream)

    _, zeros, held = (sent.hold.cost_micros for sent in logged(db, run, "model.dispatched"))
    assert column(db, "step", "basis", "cost_micros", "served_model") == [
        (1, "reported", 200, "house"),
        (2, "estimated", zeros, "house"),
        (3, "estimated", held, "house"),
    ]
    assert held > 500 and findings(db) == []


def test_impossible_usage_halts_the_run(ask, book, db, provider):
    provider.answers(ask.dialect.reply(usage=(100, -1)))
    with pytest.raises(Halted, match="model_unavailable"), book.run("impossible"):
        ask()
    assert column(db, "basis") == ["estimated"]


def test_the_providers_request_id_is_recorded(ask, book, db, provider):
    provider.answers(Response(ask.dialect.reply(), headers={"x-request-id": "req-7"}))
    with book.run("id"):
        ask()
    assert column(db, "request_id") == ["req-7"]


def test_a_cap_is_set_or_lowered_and_never_raised(ask, book, db, provider):
    provider.answers(ask.dialect.reply())
    with book.run("caps", Limits(max_output_tokens_per_call=100)):
        for cap in (None, 101, 99):
            ask(cap=cap)
    sent = [reduce(dict.get, ask.dialect.cap_path, request.body) for request in provider.requests]
    assert sent == [100, 100, 99]


def test_an_uncapped_request_is_refused_with_the_fix(book, provider):
    with Caller(book, provider, CHAT) as ask:
        with pytest.raises(Halted, match="max_output_tokens_per_call="):
            with book.run("uncapped", Limits(max_cost=1)):
                ask(cap=None)
    assert provider.requests == []


def thinking(budget):
    return {"thinking": {"type": "enabled", "budget_tokens": budget}}


def fallbacks(*settings):
    return {"fallbacks": [{"model": "other", **each} for each in settings]}


OWN_CAPS = fallbacks({"max_tokens": 9000, **thinking(8000)}, {"max_tokens": 70}, {})
LOWERED_CAPS = fallbacks({"max_tokens": 2000, **thinking(1500)}, {"max_tokens": 70}, {})
BOTH_CAPS = {"max_completion_tokens": 9, "max_tokens": 9}


@pytest.mark.parametrize(
    ("dialect", "limit", "asked", "sent", "held"),
    [
        (MESSAGES, 2000, thinking(3000), {"max_tokens": 2000, **thinking(1500)}, 2000),
        (MESSAGES, 2000, thinking(1999), thinking(1999), 2000),
        (MESSAGES, 1025, thinking(3000), thinking(1024), 1025),
        (MESSAGES, 1024, thinking(3000), {"thinking": {"type": "disabled"}}, 1024),
        (
            MESSAGES,
            2000,
            {"cap": 50, "extra_body": OWN_CAPS},
            LOWERED_CAPS | {"max_tokens": 50},
            2000,
        ),
        (MESSAGES, None, {"cap": 50, "extra_body": OWN_CAPS}, OWN_CAPS | {"max_tokens": 50}, 9000),
        (CHAT, 9, {"extra_body": {"n_predict": -1}}, {"n_predict": 9, "max_tokens": 9}, 9),
        (RESPONSES, 5, {}, {"max_output_tokens": 16}, 16),
        (CHAT, 9, {"n": 3}, {"max_tokens": 9}, 27),
        (CHAT, 9, {"model": "gpt-5"}, {"max_completion_tokens": 9, "max_tokens": None}, 9),
        (CHAT, 9, {"cap": 50, "max_completion_tokens": 70}, BOTH_CAPS, 9),
        (CHAT, 9, {"cap": -1}, {"max_tokens": 9}, 9),
    ],
)
def test_a_capped_request_stays_valid(book, db, provider, dialect, limit, asked, sent, held):
    provider.answers(dialect.reply())
    with Caller(book, provider, dialect) as ask:
        with book.run("caps", Limits(max_output_tokens_per_call=limit)) as run:
            ask(**{"cap": None, **asked})
    assert {key: provider.requests[0].body.get(key) for key in sent} == sent
    assert logged(db, run, "model.dispatched")[0].hold.output_tokens == held


@pytest.mark.parametrize(
    ("options", "usage_chunks"), [({}, 0), ({"stream_options": {"include_usage": True}}, 1)]
)
def test_only_a_caller_that_asked_sees_the_usage_chunk(book, db, provider, options, usage_chunks):
    provider.answers(CHAT.answer(stream=True))
    with Caller(book, provider, CHAT) as ask, book.run("stream"):
        parts = ask.whole(stream=True, **options)
    assert provider.requests[0].body["stream_options"] == {"include_usage": True}
    assert sum(not part.choices for part in parts) == usage_chunks
    assert column(db, "basis") == ["reported"]


DETAILS = {"cached_tokens": 9000, "cache_write_tokens": 990}
CACHE = {"cache_read_input_tokens": 9000, "cache_creation_input_tokens": 990}


@pytest.mark.parametrize(
    ("dialect", "usage"),
    [
        (CHAT, {"prompt_tokens": 10_000, "completion_tokens": 2, "prompt_tokens_details": DETAILS}),
        (RESPONSES, {"input_tokens": 10_000, "output_tokens": 2, "input_tokens_details": DETAILS}),
        (MESSAGES, {"input_tokens": 10, "output_tokens": 2, **CACHE}),
    ],
)
def test_each_part_of_cached_input_is_priced_once(book, db, provider, dialect, usage):
    provider.answers(dialect.reply() | {"usage": usage, "model": "claude-haiku-4-5"})
    with Caller(book, provider, dialect) as ask, book.run("cache"):
        ask(model="claude-haiku-4-5")
    # 10 at $1, 9,000 at $0.10 990 at $1.25 and 2 at $5 a million, rounded up.
    assert column(db, "input_tokens", "cost_micros") == [(10_000, 2_158)]


def test_ollamas_cached_input_is_read(book, db, provider):
    provider.answers(OLLAMA.reply() | {"prompt_eval_cached_count": 80})
    with Caller(book, provider, OLLAMA) as ask, book.run("cache") as run:
        ask()
    assert logged(db, run, "model.completed")[0].usage == Usage(
        input=100, cached_input=80, output=10
    )


def test_a_streams_cumulative_usage_is_not_summed(book, db, provider):
    events = MESSAGES.events(usage=(7, 40))
    for usage in events[0]["message"]["usage"], events[-2]["usage"]:
        usage["cache_read_input_tokens"] = 500
    provider.answers(MESSAGES.stream(MESSAGES.frames(events)))
    with Caller(book, provider, MESSAGES) as ask, book.run("cumulative") as run:
        ask.whole(stream=True)
    assert logged(db, run, "model.completed")[0].usage == Usage(
        input=507, cached_input=500, output=40
    )


def test_money_for_the_low_tier_does_not_admit_a_long_request(book, provider):
    provider.answers(MESSAGES.reply())
    with Caller(book, provider, MESSAGES) as ask, pytest.raises(Halted, match="limit_cost"):
        with book.run("tiers", Limits(max_cost="0.90")):  # 210,000 tokens are $0.63 or $1.26
            for size in (190_000, 210_000):
                ask([{"role": "user", "content": "x" * size}], model="claude-sonnet-4-5")
    assert len(provider.requests) == 1


@pytest.mark.parametrize(("served", "micros"), [("claude-haiku-4-5", 30_150), ("house", 200)])
def test_searches_are_counted_with_or_without_a_fee(book, db, provider, served, micros):
    reply = MESSAGES.reply() | {"model": served}
    reply["usage"]["server_tool_use"] = {"web_search_requests": 3}
    provider.answers(reply)
    with Caller(book, provider, MESSAGES) as ask, book.run("search") as run:
        ask(tools=[{"type": "web_search_20250305", "name": "web_search"}])

    [completed] = logged(db, run, "model.completed")
    assert (completed.extras, completed.charge.cost_micros) == ({"web_searches": 3}, micros)
    assert logged(db, run, "model.dispatched")[0].request.unbounded
    assert findings(db) == []


@pytest.mark.parametrize(("model", "searches"), [("gpt-5-search-api", 1), ("NousResearch/x", 0)])
def test_only_a_search_model_always_searches(book, db, provider, model, searches):
    provider.answers(CHAT.reply() | {"model": model})
    with Caller(book, provider, CHAT) as ask, book.run("search") as run:
        ask(model=model)
    assert logged(db, run, "model.completed")[0].extras.get("web_searches", 0) == searches


ADDED_SEARCH = {"type": "additional_tools", "tools": [{"type": "web_search"}]}
ADDITION = {"type": "tool_addition", "tool": {"definition": {"type": "web_search_20250305"}}}


@pytest.mark.parametrize(
    ("dialect", "asked", "unbounded"),
    [
        (RESPONSES, {"messages": [ADDED_SEARCH]}, True),
        (MESSAGES, {"messages": [{"role": "system", "content": [ADDITION]}]}, True),
        (MESSAGES, {"extra_body": {"fallbacks": "default"}}, True),
        (MESSAGES, {"tools": [{"type": "browser_toolset_20260801"}]}, False),
    ],
)
def test_only_work_at_the_provider_is_unbounded(book, db, provider, dialect, asked, unbounded):
    provider.answers(dialect.reply())
    with Caller(book, provider, dialect) as ask, book.run("tools") as run:
        ask(**asked)
    request = logged(db, run, "model.dispatched")[0].request
    assert request.unbounded == unbounded and (unbounded or request.input_tokens > 7_550)


def test_what_responses_bills_beside_tokens_is_recorded(book, db, provider):
    reply = RESPONSES.reply() | {
        "model": "gpt-5",
        "tool_usage": {"web_search": {"num_requests": 4}},
    }
    reply["usage"]["input_tokens_details"] = {
        "cache_write_tokens": 90,
        "cache_write_tokens_details": {"ttl_12h_tokens": 60},
    }
    reply["output"] = [
        {"type": "web_search_call", "action": {"type": "search"}},
        {"type": "image_generation_call", "action": "generate"},
        *[{"type": "code_interpreter_call", "container_id": "cntr_1"}] * 2,
    ]
    provider.answers(reply)
    with Caller(book, provider, RESPONSES) as ask, book.run("fees") as run:
        ask()
    [completed] = logged(db, run, "model.completed")
    unpriced = {"image_generations": 1, "code_containers": 1, "cache_write_12h": 60}
    assert completed.extras == {"web_searches": 4, **unpriced}
    assert completed.charge.cost_micros == 40_225 and findings(db) == []


# Dollars a million tokens of input and output: 1 and 5, and 5 and 25.
HAIKU, OPUS = "claude-haiku-4-5", "claude-opus-5"
LONG_WRITE = {"cache_creation_input_tokens": 8, "cache_creation": {"ephemeral_1h_input_tokens": 8}}


def work(kind, model=None, **more):
    return {"type": kind, "model": model, "input_tokens": 100, "output_tokens": 10, **more}


@pytest.mark.parametrize(
    ("model", "iterations", "input_tokens", "micros"),
    [
        (HAIKU, [work("message", f"{HAIKU}-20251001")] * 2, 200, 300),
        (HAIKU, [work("compaction"), work("message")], 200, 300),
        (HAIKU, [work("compaction")], 200, 300),
        (HAIKU, [work("message"), work("advisor_message", OPUS), work("message")], 300, 1_050),
        (HAIKU, [work("message"), work("advisor_message", OPUS, **LONG_WRITE)], 208, 980),
        (OPUS, [work("message", OPUS), work("fallback_message", HAIKU)], 200, 900),
        (OPUS, [work("fallback_message", HAIKU)], 100, 150),
        (HAIKU, [work("message", output_tokens=1)], 100, 150),  # from the start of a stream
        ("unpriced", [work("message"), work("advisor_message", OPUS)], 200, None),
        ("house", [work("message", "house-1"), work("fallback_message", OPUS)], 200, 950),
    ],
)
def test_each_iteration_costs_its_own_models_price(
    book, db, provider, model, iterations, input_tokens, micros
):
    reply = MESSAGES.reply() | {"model": model}
    reply["usage"]["iterations"] = iterations
    provider.answers(reply)
    with Caller(book, provider, MESSAGES) as ask, book.run("iterations"):
        ask(model=model)
    assert column(db, "input_tokens", "cost_micros") == [(input_tokens, micros)]
    assert findings(db) == []


def test_a_streamed_fallback_names_its_model_and_what_has_no_price(book, db, provider):
    events = MESSAGES.events()
    handover = {"type": "fallback", "from": {"model": "house"}, "to": {"model": "new"}}
    events.insert(-2, {"type": "content_block_start", "index": 1, "content_block": handover})
    iterations = [work("message", "house"), work("fallback_message", "new")]
    events[-2]["usage"] |= {"iterations": iterations, "inference_geo": "us"}
    provider.answers(MESSAGES.stream(MESSAGES.frames(events)))
    with Caller(book, provider, MESSAGES) as ask, book.run("fallback") as run:
        ask.whole(stream=True)
    [completed] = logged(db, run, "model.completed")
    premiums = {"new input premium": 100, "new output premium": 10}
    assert completed.extras == {**premiums, "us_only_inference": 1}
    assert (completed.served_model, completed.charge.cost_micros) == ("new", 400)


def test_a_tools_status_says_whether_and_how_it_ended(book, db, provider):
    tool = ("c1", "find", {})
    asked, answer = MESSAGES.turn(tool, "so far")
    provider.answers(MESSAGES.reply([tool]), MESSAGES.reply())
    with Caller(book, provider, MESSAGES) as ask, book.run("status") as run:
        ask()
        for status in ("running", "failed"):
            answer["content"][0]["status"] = status
            ask([asked, answer])
    assert [event.outcome for event in logged(db, run, "tool.finished")] == ["tool_error"]
