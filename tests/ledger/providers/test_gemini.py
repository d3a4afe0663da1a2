"""Gemini's formats: what is held and charged, streams in both forms, the driver and the proxy."""

import json
import sys
from contextlib import suppress

import httpx2
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from cli.main import main
from ledger import Driver, Halted, Limits, Model, ToolAgent, tool
from ledger.http.guard import Guard
from ledger.http.stream_parser import StreamParser
from ledger.http.wrap import guard_http_client
from ledger.providers.gemini_parts import with_numbered_ids
from ledger.providers.registry import format_for, generates
from ledger.proxy.upstreams import environment, read_upstreams
from tests.ledger.providers.test_any_input import damaged
from tests.support.gemini import call, chunk, events, reply
from tests.support.ledger_reader import events_of, findings, rows
from tests.support.provider import Response

CAPPED = Limits(max_cost="5", max_output_tokens_per_call=1_000)
HELLO = {"contents": [{"role": "user", "parts": [{"text": "Where is A1?"}]}]}
AS_JSON = {"content-type": "application/json"}
HOUSE = "/v1beta/models/house:generateContent"
STREAM = "/v1beta/models/house:streamGenerateContent"
TOOLS = {"tools": [{"functionDeclarations": [{"name": "find"}]}, {"google_search": {}}]}


@pytest.fixture
def post(provider):
    with httpx2.Client(base_url=provider.url) as plain:
        client = guard_http_client(plain, Guard(httpx2))
        yield lambda path, body=HELLO: client.post(path, json=body)


def details(**tokens):
    return [{"modality": kind.upper(), "tokenCount": count} for kind, count in tokens.items()]


def searched(body):
    body["candidates"][0]["groundingMetadata"] = {"webSearchQueries": ["a", "b", ""]}
    return body


AUDIO = {
    "promptTokensDetails": details(audio=600, text=400),
    "cacheTokensDetails": details(audio=200),
}
IMAGE = {"candidatesTokenCount": 1_290, "candidatesTokensDetails": details(image=1_290)}


@pytest.mark.parametrize(
    ("model", "answer", "micros"),
    [
        # $0.30 in, $0.03 cached, $2.50 out; audio $1.00, and $0.10 cached
        ("gemini-2.5-flash", reply(), 30 + 25),
        ("gemini-2.5-flash", reply(toolUsePromptTokenCount=900), 300 + 25),
        ("gemini-2.5-flash", reply(promptTokenCount=1_100, cachedContentTokenCount=1_000), 85),
        (
            "gemini-2.5-flash",
            reply(promptTokenCount=1_000, cachedContentTokenCount=200, **AUDIO),
            120 + 400 + 20 + 25,
        ),
        # $35 for 1,000 grounded prompts; and later, with $0.50 in and $3 out, $14 for 1,000 queries
        ("gemini-2.5-flash", searched(reply()), 55 + 35_000),
        ("gemini-3-flash-preview", searched(reply()), 80 + 28_000),
        # $30 for an image's tokens
        ("gemini-2.5-flash-image", reply(**IMAGE), 30 + 15 + 38_700),
    ],
)
def test_a_reply_costs_what_google_lists(book, db, provider, post, model, answer, micros):
    provider.answers(answer)
    with book.run("task", Limits(max_cost="5", max_output_tokens_per_call=2_000)):
        post(f"/v1beta/models/{model}:generateContent", HELLO | TOOLS)
    assert rows(db, "SELECT cost_micros, provider FROM model_calls") == [(micros, "google")]


def test_only_fees_with_no_rate_are_listed_as_unpriced(book, db, provider, post, capsys):
    answer = reply(promptTokensDetails=details(image=60, video=40))
    answer["candidates"][0]["groundingMetadata"] = {"groundingChunks": [{"maps": {"uri": "u"}}]}
    provider.answers(answer)
    with book.run("task", CAPPED) as run:
        post("/v1beta/models/gemini-2.5-flash:generateContent")
    main(["--db", db, "why", run.id])
    printed = capsys.readouterr().out
    assert "maps_groundings" in printed and "input_" not in printed


def test_an_image_that_may_come_back_is_held_at_its_own_price(book, provider, post):
    limits = Limits(max_cost="0.02", max_output_tokens_per_call=1_000)
    with pytest.raises(Halted, match="limit_cost"), book.run("task", limits):
        post("/v1beta/models/gemini-2.5-flash-image:generateContent")
    assert provider.requests == []


@pytest.mark.parametrize(
    ("config", "sent"),
    [
        (
            {"generation_config": {"max_output_tokens": "9000"}},
            {"generation_config": {"max_output_tokens": 1_000}},
        ),
        (
            {"generationConfig": {"maxOutputTokens": 50}},
            {"generationConfig": {"maxOutputTokens": 50}},
        ),
        ({}, {"generationConfig": {"maxOutputTokens": 1_000}}),
    ],
)
def test_the_cap_goes_in_the_requests_own_spelling(book, provider, post, config, sent):
    provider.answers(reply())
    with book.run("task", CAPPED):
        post(HOUSE, HELLO | config)
    assert provider.requests[0].body == HELLO | sent


def test_the_estimate_reuses_counts_and_weighs_attachments_by_kind(book, db, provider, post):
    def turn(part):
        return {"role": "user", "parts": [part]}

    provider.answers(reply(promptTokenCount=2_500))
    long = [turn({"text": "word " * 2_000})]
    blob = {"data": "A" * 100_000}
    with book.run("task", CAPPED) as run:
        for more in (
            [],
            [turn({"text": "Go on."})],
            [turn({"inline_data": blob | {"mime_type": "image/png"}})],
            [turn({"inlineData": blob | {"mimeType": "audio/wav"}})],
        ):
            post(HOUSE, {"contents": long + more})
    first, grown, image, audio = (e.request for e in events_of(db, run.id) if hasattr(e, "request"))
    assert first.input_tokens > 10_000 and 2_500 < grown.input_tokens < 2_600
    assert 7_500 < image.input_tokens < 7_700
    assert (image.unbounded, audio.unbounded) == (False, True)


def test_each_conversation_has_its_own_count_of_repeats(book, db, provider, post):
    asked = reply(call("find", order="A1"))
    result = {"functionResponse": {"name": "find", "response": {"output": "not found"}}}
    step = [asked["candidates"][0]["content"], {"role": "user", "parts": [result]}]
    provider.answers(asked)
    with pytest.raises(Halted, match="loop_detected"), book.run("task", CAPPED):
        for steps in range(9):
            for agent in "abc":
                opening = {"role": "user", "parts": [{"text": f"You are {agent}."}]}
                post(HOUSE, {"contents": [opening, *step * steps]})
    assert len(provider.requests) == 3 * 3


def test_empty_replies_halt_the_run(book, provider, post):
    provider.answers(reply({"text": "Hm.", "thought": True}, " "))
    with pytest.raises(Halted, match="empty replies"), book.run("task", CAPPED):
        for _ in range(9):
            post(HOUSE)
    assert len(provider.requests) < 9


@pytest.mark.parametrize("in_envelope", [False, True])
def test_a_wrap_up_is_capped_with_all_tools_off(book, provider, post, in_envelope):
    provider.answers({"response": reply()} if in_envelope else reply())
    with (
        pytest.raises(Halted) as caught,
        book.run("t", Limits(max_steps=1, wrap_up_cost="0.01")) as run,
    ):
        with run.step(), run.step():
            pass
    with book.wrap_up(caught.value):
        if in_envelope:
            post("/v1internal:generateContent", {"model": "house", "request": HELLO | TOOLS})
        else:
            post(HOUSE, HELLO | TOOLS)
    body = provider.requests[0].body
    sent = body.get("request", body)
    assert sent["tools"] == TOOLS["tools"][:1]
    assert sent["toolConfig"] == {"functionCallingConfig": {"mode": "NONE"}}
    assert 16 < sent["generationConfig"]["maxOutputTokens"] < 1_000


def test_a_stream_as_an_array_holds_its_tools_back_and_replays(book, db, provider, post):
    chunks = [chunk('A "}" and a \\'), chunk(call("find", order="{")), reply("")]
    body = json.dumps(chunks, indent=2).encode()
    parser = StreamParser("array", format_for(STREAM).assembler(HELLO))
    passed = b"".join(parser.feed(body[at : at + 1]) for at in range(len(body)))
    assert json.loads(passed + b"]") == chunks[:1]

    provider.answers(Response(iter([body])))
    seen = []

    def agent():
        with book.run("task", CAPPED):
            seen.append([each["candidates"][0]["content"] for each in post(STREAM).json()])

    agent()
    ((run_id, *figures),) = rows(db, "SELECT id, tool_calls, cost_micros FROM runs")
    assert (figures, repr(book.replay(run_id, agent))) == ([1, 200], "same: completed")
    assert seen == [[each["candidates"][0]["content"] for each in chunks]] * 2


def test_streamed_arguments_are_put_together():
    def piece(path, **value):
        return {
            "functionCall": {"partialArgs": [{"jsonPath": path, **value}], "willContinue": True}
        }

    wire = format_for(STREAM)
    assembler = wire.assembler(HELLO)
    for part in (
        {"functionCall": {"name": "find", "willContinue": True}},
        piece("$.orders[0].id", stringValue="A", willContinue=True),
        piece("$.orders[0].id", stringValue="1"),
        piece("$.most", numberValue=0),
        {"functionCall": {}},
    ):
        assembler.take(chunk(part))
    tools = wire.read_reply(assembler.body(closed=True)).tools
    assert tools == ((None, "find", {"orders": [{"id": "A1"}], "most": 0}),)


def test_counts_from_before_a_streams_end_are_not_taken_for_the_whole(book, db, provider, post):
    provider.answers(events(reply("Do", finish=None), chunk("ne.", finishReason="STOP")))
    with book.run("task", CAPPED):
        post(f"{STREAM}?alt=sse")
    assert rows(db, "SELECT cost_micros, basis FROM model_calls") == [(10_100, "estimated")]


@pytest.mark.parametrize("api", ["gemini", "vertex"])
def test_the_driver_runs_tools_and_replays(book, db, provider, api):
    @tool(effect="read_only")
    def find(order: str) -> str:
        """Look up an order."""
        return "shipped"

    signed = call("find", order="A1") | {"thoughtSignature": "c2lnbmVk"}
    provider.answers(reply(signed), reply({"text": "Hm.", "thought": True}, "Shipped."))
    model, agent = (
        Model("house", api=api, base_url=provider.url, api_key="k"),
        ToolAgent("Be brief."),
    )
    outcome = Driver(book, agent, [find], model=model).run("support", "Where is A1?")

    last = provider.requests[-1]
    assert (outcome.result, last.headers["x-goog-api-key"]) == ("Shipped.", "k")
    assert [turn["parts"] for turn in last.body["contents"][1:]] == [
        [signed],
        [{"functionResponse": {"name": "find", "response": {"output": "shipped"}}}],
    ]
    assert repr(book.replay(outcome.run_id, agent)) == "same: completed"


def test_a_run_is_shown_searched_and_compared_by_what_was_said(book, db, provider, post, capsys):
    def run_with(reply_id):
        signed = call("find", id="A1") | {"thoughtSignature": reply_id}
        provider.answers(reply("I look.", signed) | {"responseId": reply_id})
        with book.run("task", CAPPED) as run:
            post(HOUSE)
        return run.id

    def printed(*words):
        main(["--db", db, *words])
        return capsys.readouterr().out

    one, other = run_with("first"), run_with("second")
    assert "I look.; use find" in printed("show", one)
    assert one in printed("search", "I look") and one not in printed("search", "STOP")
    assert "second" not in printed("diff", one, other)


PROGRAM = """
import json, os, urllib.error, urllib.request
def post(method, body):
    url = os.environ["CODE_ASSIST_ENDPOINT"] + "/v1internal:" + method
    sent = urllib.request.Request(url, json.dumps(body).encode())
    try:
        return urllib.request.urlopen(sent).read().decode()
    except urllib.error.HTTPError as error:
        return error.read().decode()
post("loadCodeAssist", {"metadata": {}})
for n in range(3):
    body = {"model": "house", "request": {"contents": [{"parts": [{"text": str(n)}]}]}}
    print(post("streamGenerateContent?alt=sse", body).splitlines()[-1] or "passed")
"""


def test_exec_guards_code_assist_and_halts_in_googles_schema(db, provider, monkeypatch, capfd):
    monkeypatch.setenv("CODE_ASSIST_ENDPOINT", provider.url)
    provider.script = lambda _: events(
        {"response": chunk("I look.")}, {"response": reply(call("a"))}
    )
    flags = ["--max-tool-calls", "1", "--max-output-tokens-per-call", "50", "--price", "house=1,10"]
    code = main(["--db", db, "exec", *flags, "--", sys.executable, "-S", "-c", PROGRAM])

    first, *refused = capfd.readouterr().out.splitlines()
    errors = [json.loads(line)["error"] for line in refused]
    assert (code, first, len(provider.requests)) == (3, "passed", 3)
    assert [(e["code"], e["status"]) for e in errors] == [(400, "FAILED_PRECONDITION")] * 2
    assert provider.requests[1].body["request"]["generationConfig"] == {"maxOutputTokens": 50}
    assert rows(db, "SELECT model_calls, cost_micros FROM runs") == [(2, 400)]
    assert findings(db) == []


@pytest.mark.parametrize(
    ("location", "host"),
    [
        ("global", "aiplatform.googleapis.com"),
        ("europe-west4", "europe-west4-aiplatform.googleapis.com"),
        ("eu", "aiplatform.eu.rep.googleapis.com"),
    ],
)
def test_vertex_under_exec_keeps_its_project_and_region(provider, monkeypatch, location, host):
    from google import genai
    from google.oauth2.credentials import Credentials

    upstreams = read_upstreams({}, {})
    named = {"GOOGLE_CLOUD_PROJECT": "shop", "GOOGLE_CLOUD_LOCATION": location}
    for name, value in environment(provider.url, upstreams, None, named).items():
        monkeypatch.setenv(name, value)
    provider.answers(reply())
    with genai.Client(vertexai=True, credentials=Credentials("token")) as client:
        client.models.generate_content(model="house", contents="Hello.")

    url = upstreams["vertex"].url_for(provider.requests[0].path.removeprefix("/vertex"), "vertex")
    path = f"/v1beta1/projects/shop/locations/{location}/publishers/google/models/house"
    assert str(url) == f"https://{host}{path}:generateContent"


@settings(max_examples=30, deadline=None, suppress_health_check=list(HealthCheck))
@given(data=st.data())
def test_no_json_crashes_the_ledger(book, db, data):
    result = {
        "functionResponse": {"id": "c", "name": "find", "response": {"output": [{"text": "x"}]}}
    }
    turns = [
        {"role": "model", "parts": [call("find", order="A1")]},
        {
            "role": "user",
            "parts": [result, {"inlineData": {"mimeType": "audio/wav", "data": "AA"}}],
        },
    ]
    request = {
        "contents": turns,
        "generationConfig": {"candidateCount": 1, "thinkingConfig": {"thinkingBudget": 9_000}},
        "toolConfig": {"functionCallingConfig": {"mode": "ANY", "allowedFunctionNames": ["find"]}},
    }
    answer = searched(reply("I look.", call("find", order="A1"), **AUDIO))
    transport = httpx2.MockTransport(
        lambda _: httpx2.Response(200, content=json.dumps(damaged(data, answer)), headers=AS_JSON)
    )
    client = guard_http_client(httpx2.Client(transport=transport), Guard(httpx2))
    with suppress(Halted), book.run("task", CAPPED) as run:
        for path in HOUSE, STREAM:
            content = json.dumps(damaged(data, request | TOOLS))
            with suppress(httpx2.RemoteProtocolError):  # its tool calls were withheld
                client.post(f"http://127.0.0.1{path}", content=content, headers=AS_JSON)
    assert rows(db, "SELECT 1 FROM model_calls WHERE run_id = ? AND outcome IS NULL", run.id) == []


def test_only_embedding_models_are_read_at_predict():
    path = "/v1/projects/shop/locations/eu/publishers/google/models/%s:predict"
    assert format_for(path % "text-embedding-005") is not None
    assert format_for(path % "imagen-4.0") is None and generates("POST", path % "imagen-4.0")


def test_numbered_ids_differ_only_where_results_pair_up_in_another_way():
    def request(calls, results):
        asked = [{"functionCall": {"name": "look", "id": each}} for each in calls]
        given = [{"functionResponse": {"name": "look", "id": each}} for each in results]
        return with_numbered_ids({"contents": [{"parts": asked}, {"parts": given}]})

    assert request("ab", "ab") == request("yx", "yx") != request("ab", "ba")
