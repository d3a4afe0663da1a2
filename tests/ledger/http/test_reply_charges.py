"""A call is charged what its provider bills, however the reply says it."""

import asyncio
import json
import math
import subprocess
import sys
from contextlib import suppress

import anthropic
import genai_prices
import openai
import pytest
from click.testing import CliRunner

from cli.main import haltledger
from ledger import Budget, Halted, Ledger, Limits, Price
from projections import events as ev
from projections.audit.run import audit_run
from projections.chain import Head, encode
from projections.model_names import is_same_model
from tests.ledger.providers.dialects import column
from tests.support.ledger_reader import events_of, findings, rows
from tests.support.provider import Response, chat_reply, sse, streamed

HI = [{"role": "user", "content": "hi"}]
PRICES = {"mine": Price(input=1, output=10), "dear": Price(input=20, output=100)}
PRICES["free"] = Price(input=0, output=0)


@pytest.fixture
def book(db):
    with Ledger(db, prices=PRICES) as opened:
        yield opened


@pytest.fixture
def client(book, provider):
    return book.wrap(openai.OpenAI(base_url=provider.url, api_key="fake", max_retries=0))


@pytest.fixture
def ask(client):
    def ask(model="mine", **options):
        reply = client.chat.completions.create(model=model, messages=HI, max_tokens=500, **options)
        return list(reply) if options.get("stream") else reply

    return ask


def reply(model="gpt-4o", tokens=(100, 10), **usage):
    body = chat_reply(model=model, usage=tokens)
    return body | {"usage": body["usage"] | usage}


def charges(db):
    assert findings(db) == []
    return [tuple(row) for row in rows(db, "SELECT basis, cost_micros FROM model_calls")]


def upstream(dollars):
    return {"cost_details": {"upstream_inference_cost": dollars}}


@pytest.mark.parametrize(
    ("usage", "headers", "micros"),
    [
        ({"cost": 0.030000000000000002}, {}, 30_000),
        ({"cost": 0}, {}, 0),
        ({"cost": 0.03, **upstream(0.02)}, {}, 30_000),
        ({"cost": 0.001, "is_byok": True, **upstream(0.02)}, {}, 21_000),
        ({"cost": 0.001, "is_byok": True}, {}, 1_350),
        ({"cost": {"total_cost": 0.816}}, {}, 816_000),
        ({"cost_in_usd_ticks": 37_756_000}, {}, 3_776),
        ({}, {"x-litellm-response-cost": "9.5e-05"}, 95),
        ({"cost": 0}, {"x-litellm-response-cost": "0.0"}, 350),
        ({"cost": -1}, {}, 350),
        ({"cost": "NaN"}, {}, 350),
    ],
)
def test_a_stated_cost_is_the_charge(book, db, provider, ask, usage, headers, micros):
    provider.answers(Response(reply(**usage), headers=headers))
    with book.run("r"):
        ask("gpt-4o")
    assert charges(db) == [("reported", micros)]


@pytest.mark.parametrize(("model", "micros", "listed"), [("mine", 200, 200), ("gpt-4o", 9000, 350)])
def test_the_event_keeps_both_figures(book, db, provider, ask, model, micros, listed):
    provider.answers(reply(model, cost=0.009))
    with book.run("r") as run:
        ask(model)
    [done] = (e for e in events_of(db, run.id) if isinstance(e, ev.ModelCompleted))
    assert (done.charge.cost_micros, done.stated_micros, done.listed_micros) == (
        micros,
        9000,
        listed,
    )


@pytest.mark.parametrize(
    ("served", "micros"),
    [("dear", 3000), ("dear-2026-01-31", 3000), ("mine-0613", 200), ("gpt-4o", 350), ("x", None)],
)
def test_the_served_model_sets_the_price(book, db, provider, ask, served, micros):
    provider.answers(reply(served))
    with book.run("r"):
        ask()
    assert charges(db) == [("reported", micros)]


def test_names_of_one_model():
    assert is_same_model("anthropic/claude-sonnet-4.6", "anthropic/claude-4.6-sonnet-20260217")
    assert is_same_model("claude-sonnet-4-5[1m]", "us.anthropic.claude-sonnet-4-5-20250929-v1:0")
    assert is_same_model("llama3.2", "llama3.2:latest")
    assert not is_same_model("gpt-4o", "gpt-4o-mini")
    assert not is_same_model("gpt-4.5", "gpt-5.4")
    assert not is_same_model("qwen3:8b", "qwen3:32b")


def test_a_limit_admits_no_more_of_an_unpriced_substitute(book, db, provider, ask):
    provider.answers(reply("mystery"))
    with pytest.raises(Halted, match="'mystery'"), book.run("r", Limits(max_cost=1)):
        ask()
        ask()
    assert charges(db) == [("reported", None)]


def test_nor_does_a_budget_until_it_has_a_price(book, db, provider, ask):
    book.set_budget(Budget("daily", max_cost=1, window="1d"))
    provider.answers(reply("mystery"))
    with book.run("first"):
        ask()
    with pytest.raises(Halted, match="'mystery'"), book.run("second"):
        ask()
    with Ledger(db, prices=PRICES | {"mystery": PRICES["dear"]}) as priced, priced.run("third"):
        ask()
    assert sorted(charges(db), key=str) == [("reported", 3000), ("reported", None)]


def test_a_free_model_passes_an_overrun_limit_unless_it_was_charged(book, db, provider, ask):
    book.set_budget(Budget("daily", max_cost="0.01", window="1d"))
    provider.answers(reply("mine", (50_000, 1)), reply("free"), reply("dear"))
    with book.run("r", Limits(max_cost="0.01")):
        ask()
        ask("free")
        ask("free")
    with pytest.raises(Halted), book.run("next"):
        ask("free")
    assert len(provider.requests) == 3 and findings(db) == []


def test_zeros_are_no_counts(book, db, provider, ask):
    provider.answers(*(reply("mine", tokens) for tokens in [(0, 0), (70, 0), (0, 30)]))
    with book.run("r") as run:
        for _ in range(3):
            ask()
    first, _, third = (e.hold for e in events_of(db, run.id) if isinstance(e, ev.ModelDispatched))
    expected = [first.cost_micros, 70 + 5000, third.input_tokens + 300]
    assert sorted(charges(db)) == sorted(("estimated", micros) for micros in expected)


def chunk(text=None, finish=None, tokens=None):
    usage = tokens and {"prompt_tokens": tokens[0], "completion_tokens": tokens[1]}
    choice = {"index": 0, "delta": {"content": text}, "finish_reason": finish}
    return {"id": "c", "model": "mine", "choices": [choice], "usage": usage}


@pytest.mark.parametrize(
    ("chunks", "charge"),
    [
        ([chunk("a", tokens=(90, 7)), chunk(None, "stop", (0, 0))], ("reported", 160)),
        ([chunk("a", tokens=(90, 7)), chunk(None, "stop", (3, 9))], ("reported", 180)),
        (
            [chunk("a", tokens=(90, 1)), chunk("b"), chunk(None, "stop", (0, 0))],
            ("estimated", 5090),
        ),
        ([chunk("a", tokens=(90, 1))], ("estimated", 5090)),
        ([chunk(), {"error": {"code": 429, "message": "busy"}}], ("refused", 0)),
    ],
)
def test_counts_within_a_stream(book, db, provider, ask, chunks, charge):
    provider.answers(streamed(sse(*chunks)))
    with book.run("r"), suppress(openai.APIError):
        ask(stream=True)
    assert charges(db) == [charge]


START = {"type": "message_start", "message": {"usage": {"input_tokens": 90, "output_tokens": 1}}}
BLOCK = {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": "a"}}
BUSY = {"type": "error", "error": {"type": "overloaded_error"}}


def last(input_tokens, output_tokens):
    usage = {"input_tokens": input_tokens, "output_tokens": output_tokens}
    return {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": usage}


@pytest.mark.parametrize(
    ("events", "charge"),
    [
        ([BUSY], ("refused", 0)),
        ([START, BUSY], ("reported", 100)),
        ([START, BLOCK, BUSY], ("estimated", 5090)),
        ([START, BLOCK], ("estimated", 5090)),
        ([START, BLOCK, last(0, 0)], ("estimated", 5090)),
        ([START, BLOCK, last(0, 20)], ("reported", 290)),
    ],
)
def test_counts_within_anthropics_stream(book, db, provider, events, charge):
    client = book.wrap(anthropic.Anthropic(base_url=provider.url, api_key="fake"))
    provider.answers(streamed(sse(*events)))
    with book.run("r"), suppress(anthropic.APIError):
        list(client.messages.create(model="mine", max_tokens=500, messages=HI, stream=True))
    assert charges(db) == [charge]


@pytest.mark.parametrize(
    "answer",
    [Response({}, 408), Response({}, 524), {"error": {"code": 504}}, {"error": "timed out"}],
)
def test_a_gateways_timeout_may_have_been_billed(book, db, provider, ask, answer):
    provider.answers(answer)
    with suppress(Halted), book.run("r"), suppress(openai.APIError):
        ask()
    [(basis, micros)] = charges(db)
    assert basis == "estimated" and micros > 5000


def test_a_cache_larger_than_the_input_comes_on_top(book, db, provider, ask):
    details = {"cached_tokens": 90, "cache_write_tokens": 90}
    provider.answers(reply("mine", prompt_tokens_details=details))
    with book.run("r"):
        ask()
    assert charges(db) == [("reported", 280 + 100)]


@pytest.mark.parametrize(
    ("model", "extractor", "usage"),
    [
        ("gpt-4o", ("openai", "chat"), {"prompt_tokens_details": {"cached_tokens": 64}}),
        ("gpt-audio", ("openai", "chat"), {"completion_tokens_details": {"audio_tokens": 8}}),
        ("gpt-audio", ("openai", "chat"), {"prompt_tokens_details": {"audio_tokens": 80}}),
        (
            "grok-4",
            ("x-ai", "chat"),
            {"completion_tokens_details": {"reasoning_tokens": 500}, "total_tokens": 610},
        ),
        (
            "sonar-deep-research",
            ("perplexity", "default"),
            {"reasoning_tokens": 9000, "citation_tokens": 2000, "num_search_queries": 21},
        ),
    ],
)
def test_the_charge_agrees_with_genai_prices(
    book, db, provider, ask, model, extractor, usage, monkeypatch
):
    from genai_prices.data_snapshot import get_snapshot

    name, flavor = extractor
    [listed] = (each for each in get_snapshot().providers if each.id == name)
    monkeypatch.setattr(listed, "api_pattern", provider.url)
    provider.answers(body := reply(model, **usage))
    with book.run("r"):
        ask(model)
    theirs = genai_prices.extract_usage(body, provider_id=name, api_flavor=flavor).calc_price()
    assert charges(db) == [("reported", pytest.approx(float(theirs.total_price) * 1e6, abs=1))]


def job(status, tokens=None):
    usage = tokens and {"input_tokens": tokens[0], "output_tokens": tokens[1]}
    return {"id": "resp_1", "model": "mine", "status": status, "output": [], "usage": usage}


DONE = job("completed", (90_000, 100))


def start_job(client, **options):
    return client.responses.create(model="mine", input="go", background=True, **options)


def retrieve(client):
    assert client.responses.retrieve("resp_1").usage.input_tokens == 90_000


def retrieve_async(book, provider):
    async def work():
        async with book.wrap(openai.AsyncOpenAI(base_url=provider.url, api_key="fake")) as client:
            await client.responses.retrieve("resp_1")

    asyncio.run(work())


@pytest.mark.parametrize("how", ["same run", "other run", "no run", "async", "cancel", "stream"])
def test_a_poll_replaces_the_estimate_once(book, db, provider, client, how):
    book.set_budget(Budget("daily", max_cost="0.09", window="1d"))
    provider.answers(job("queued"), job("in_progress"), DONE)
    with book.run("job", Limits(max_output_tokens_per_call=500)) as run:
        start_job(client)
        client.responses.retrieve("resp_1")
        assert column(db, "basis") == ["estimated"]
        if how == "same run":
            retrieve(client)
    if how == "other run":
        with Ledger(db, prices=PRICES) as other, other.run("poller"):
            retrieve(client)
    elif how == "no run":
        retrieve(client)
    elif how == "async":
        retrieve_async(book, provider)
    elif how == "cancel":
        book.wrap(client, run=run).responses.cancel("resp_1")
    elif how == "stream":
        provider.answers(streamed(sse({"type": "response.completed", "response": DONE})))
        assert len(list(client.responses.retrieve("resp_1", stream=True))) == 1
    assert charges(db) == [("reported", 91_000)]
    provider.answers(DONE)
    retrieve(client)
    with pytest.raises(Halted, match=r"\$0.091 settled"), book.run("next"):
        start_job(client, max_output_tokens=16)
    assert charges(db) == [("reported", 91_000)]


def test_a_background_stream_that_was_cut_is_settled_by_a_poll(book, db, provider, client):
    provider.answers(streamed(sse({"type": "response.created", "response": job("queued")})), DONE)
    with book.run("job"):
        list(start_job(client, stream=True))
        retrieve(client)
    assert charges(db) == [("reported", 91_000)]


def command(db, *arguments):
    result = CliRunner().invoke(haltledger, ["--db", db, *map(str, arguments)])
    assert result.exit_code == 0, result.output
    return " ".join(result.output.split())


def test_a_poll_under_exec_is_booked(book, db, provider, monkeypatch):
    provider.answers(job("queued"), DONE)
    with book.run("job"):
        start_job(book.wrap(openai.OpenAI(base_url=provider.url, api_key="fake")))
    monkeypatch.setenv("OPENAI_BASE_URL", provider.url)
    poll = (
        "import os, urllib.request as r; "
        "r.urlopen(os.environ['OPENAI_BASE_URL'] + '/responses/resp_1').read()"
    )
    arguments = ["--db", db, "exec", "--price", "mine=1,10", "--", sys.executable, "-c", poll]
    subprocess.run([sys.executable, "-m", "cli", *arguments], check=True)
    assert charges(db) == [("reported", 91_000)]


def test_show_and_why_say_what_a_charge_rests_on(book, db, provider, ask):
    provider.answers(reply("gpt-4o", cost=0.09))
    with pytest.raises(Halted), book.run("r", Limits(max_cost="0.05")) as run:
        ask()
        ask()
    for name in ("show", "why"):
        said = command(db, name, run.id)
        assert "served by gpt-4o; as the provider stated; the rates give $0.00035" in said


def test_an_import_takes_the_stated_cost(db, tmp_path):
    answer = {"role": "assistant", "content": "ok", "model": "gpt-4o"}
    answer["usage"] = reply(cost=0.09)["usage"]
    (log := tmp_path / "chat.json").write_text(json.dumps([*HI, answer]))
    command(db, "import", log)
    assert charges(db) == [("reported", 90_000)]


@pytest.mark.parametrize(
    ("changes", "rules", "kind"),
    [
        ({"stated_micros": 1}, 2, "wrong_charge"),
        ({"listed_micros": 1}, 2, "wrong_charge"),
        ({"own_price": True}, 2, "wrong_charge"),
        ({}, 1, "inconsistent"),
    ],
)
def test_the_audit_checks_a_stated_cost(book, db, provider, ask, changes, rules, kind):
    provider.answers(reply(cost=0.09))
    with book.run("r") as run:
        ask("gpt-4o")
    records, head = [], Head()
    for event in events_of(db, run.id):
        edits = {ev.ModelCompleted: changes, ev.RunStarted: {"rules": rules}}.get(type(event), {})
        records.append(encode(run.id, head, event.model_copy(update=edits)))
        head = records[-1].head
    assert {finding.kind for finding in audit_run(run.id, records).findings} == {kind}


def test_openrouters_real_replies_cost_what_they_state(book, db, provider, ask, corpus):
    expected = []
    for path in sorted((corpus / "more-responses").glob("openrouter*.json")):
        answers = json.loads((path.parent / "expected.json").read_text())[path.name]
        body = json.loads(path.read_text())["body"]
        is_stream = answers["stream"]
        provider.answers(streamed([body.encode()]) if is_stream else body)
        with book.run(path.name):
            ask(answers["model"], stream=is_stream)
        expected.append(("reported", math.ceil(answers["stated_cost_usd"] * 1e6)))
    assert sorted(charges(db)) == sorted(expected) and len(expected) == 3


@pytest.mark.parametrize("asked", ["acme/big:free", "mine"])
def test_a_free_tiers_price_does_not_cover_the_paid_model(db, provider, asked):
    provider.answers(reply("acme/big", cost=0.02))
    with Ledger(db, prices={"acme/big:free": PRICES["free"], **PRICES}) as book, book.run("r"):
        client = book.wrap(openai.OpenAI(base_url=provider.url, api_key="fake"))
        client.chat.completions.create(model=asked, messages=HI)
    assert charges(db) == [("reported", 20_000)]


@pytest.mark.parametrize("stream", [False, True])
def test_a_replay_answers_a_poll_from_the_log(book, client, provider, stream):
    job = {"id": "resp_1", "object": "response", "model": "mine", "output": []}
    usage = {"input_tokens": 100, "output_tokens": 10}
    provider.answers(job | {"status": "queued"}, job | {"status": "completed", "usage": usage})
    seen = []

    def agent(stream=False):
        made = client.responses.create(model="mine", input="hi", background=True)
        polled = client.responses.retrieve(made.id, stream=stream)
        done = list(polled)[-1].response if stream else polled
        seen.append((made.status, done.status, done.usage.input_tokens))

    with book.run("job") as run:
        agent()
    assert book.replay(run.id, lambda: agent(stream)).same
    assert seen == [("queued", "completed", 100)] * 2
    assert len(provider.requests) == 2
