"""boto3's client for Bedrock, and the SDKs that sign their requests or name a model in the path."""

import asyncio
import json
import threading
from base64 import b64decode
from inspect import signature
from ssl import PROTOCOL_TLS_SERVER, SSLContext
from urllib.parse import unquote

import anthropic
import openai
import pytest
import urllib3
from botocore.exceptions import ClientError, EndpointConnectionError, EventStreamError, SSLError

from ledger import Halted, Ledger, LedgerError, Limits
from ledger.queries.content.envelope import NOT_COMPARED, without
from tests.ledger.http.test_wrap import write_own_certificate
from tests.support import bedrock
from tests.support.bedrock import (
    HELLO,
    KEY,
    SECRET,
    TOKEN,
    answers,
    boto_client,
    chunks,
    claude_events,
    claude_reply,
    converse_frames,
    converse_reply,
    failure,
    frame,
    stream_of,
)
from tests.support.ledger_reader import events_of, findings, rows
from tests.support.processes import PATIENCE_SECONDS
from tests.support.provider import Response, chat_reply, serving, sse, streamed

CAPPED = Limits(max_cost="1", max_output_tokens_per_call=50)
HI = [{"role": "user", "content": "Hello"}]
CLAUDE = json.dumps({"anthropic_version": "bedrock-2023-05-31", "max_tokens": 99, "messages": HI})
TOOLS = {"tools": [{"toolSpec": {"name": "look", "inputSchema": {"json": {"type": "object"}}}}]}
SONNET = "anthropic.claude-sonnet-4-5-20250929-v1:0"
CHARGES = "SELECT basis, input_tokens, output_tokens, cost_micros FROM model_calls ORDER BY call"
BILLED = ("reported", 100, 10, 200)

CALLS = {
    "converse": (
        lambda client, model="house": client.converse(modelId=model, messages=HELLO)["output"],
        converse_reply,
    ),
    "converse_stream": (
        lambda client: list(client.converse_stream(modelId="house", messages=HELLO)["stream"]),
        lambda *ids: stream_of(converse_frames(*ids)),
    ),
    "invoke": (
        lambda client: json.load(client.invoke_model(modelId="house", body=CLAUDE)["body"]),
        claude_reply,
    ),
    "invoke_stream": (
        lambda client: [
            json.loads(event["chunk"]["bytes"])["type"]
            for event in client.invoke_model_with_response_stream(modelId="house", body=CLAUDE)[
                "body"
            ]
        ],
        lambda *ids: stream_of(chunks(*claude_events(*ids))),
    ),
}
converse = CALLS["converse"][0]
each_call = pytest.mark.parametrize(("call", "reply"), CALLS.values(), ids=CALLS)


@pytest.fixture
def client(book, provider):
    return book.wrap(boto_client(provider.url))


def result(tool_id, **more):
    block = {"toolResult": {"toolUseId": tool_id, "content": [{"json": {"n": 1}}], **more}}
    return {"role": "user", "content": [block]}


@each_call
def test_a_call_is_capped_then_signed_charged_and_replayed(book, db, provider, call, reply):
    original, seen = boto_client(provider.url), []
    client = book.wrap(book.wrap(original))
    answers(provider, reply("t1"))
    with book.run("task", CAPPED) as run:
        seen.append(call(client))
    assert book.replay(run.id, lambda: seen.append(call(client)))
    assert seen == [call(original)] * 2
    guarded, unguarded = (request.body for request in provider.requests)
    assert 50 in (guarded.get("max_tokens"), guarded.get("inferenceConfig", {}).get("maxTokens"))
    assert "50" not in str(unguarded)
    assert rows(db, CHARGES) == [BILLED]
    assert rows(db, "SELECT name FROM tool_calls") == [("look",)]
    assert findings(db) == []


@each_call
def test_tools_without_room_never_reach_the_caller(book, db, client, provider, call, reply):
    answers(provider, reply("t1", "t2"))
    with pytest.raises(Halted, match="max_tool_calls"):
        with book.run("task", Limits(max_tool_calls=1)):
            call(client)
            pytest.fail("the reply came")
    assert (len(provider.requests), rows(db, CHARGES)) == (1, [BILLED])


def test_a_bearer_token_and_the_users_certificates_are_used(book, db, monkeypatch, tmp_path):
    monkeypatch.setenv("AWS_BEARER_TOKEN_BEDROCK", TOKEN)
    certificate, tls = write_own_certificate(tmp_path / "own.pem"), SSLContext(PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate)
    with serving(tls) as server, book.run("task", CAPPED):
        answers(server, converse_reply())
        converse(book.wrap(boto_client(server.url, verify=str(certificate))))
        other = str(write_own_certificate(tmp_path / "other.pem"))
        wary = boto_client(server.url, verify=other, retries={"total_max_attempts": 1})
        with pytest.raises(SSLError):
            converse(book.wrap(wary))
    assert server.requests[0].headers["authorization"] == f"Bearer {TOKEN}"
    assert rows(db, CHARGES) == [BILLED, ("refused", 0, 0, 0)]


def test_text_comes_at_once_and_a_tool_call_waits_for_the_log(book, db, client, provider):
    frames, has_text = converse_frames("t1"), threading.Event()

    def slowly():
        yield b"".join(frames[:4])
        assert has_text.wait(PATIENCE_SECONDS)
        yield from (bytes([byte]) for byte in b"".join(frames[4:]))

    answers(provider, stream_of(slowly()))
    with book.run("task"):
        admitted = {}
        for event in client.converse_stream(modelId="house", messages=HELLO)["stream"]:
            admitted.setdefault(*event, len(rows(db, "SELECT name FROM tool_calls")))
            if "contentBlockDelta" in event:
                has_text.set()
    assert (admitted["contentBlockDelta"], admitted["contentBlockStart"]) == (0, 1)


@pytest.mark.parametrize(
    ("end", "error"),
    [
        (b"", urllib3.exceptions.ProtocolError),
        (converse_frames()[-2][:20], urllib3.exceptions.ProtocolError),
        (frame("throttlingException", {"message": "No."}, "exception"), EventStreamError),
        (converse_frames()[-2][:-1] + b"x", Exception),
        (b"not a frame at all", Exception),
    ],
    ids=["cut", "half a frame", "exception", "bad checksum", "junk"],
)
def test_a_broken_stream_gives_no_tool_call(book, db, client, provider, end, error):
    seen = []

    def agent():
        with pytest.raises(error):
            for event in client.converse_stream(modelId="house", messages=HELLO)["stream"]:
                seen.extend(event)

    answers(provider, stream_of([*converse_frames("t1")[:-2], end]))
    with book.run("task", CAPPED) as run:
        agent()
    assert book.replay(run.id, agent)
    assert seen == ["messageStart", "contentBlockDelta", "contentBlockStop"] * 2
    assert rows(db, "SELECT basis, output_tokens FROM model_calls") == [("estimated", 50)]
    assert rows(db, "SELECT * FROM tool_calls") == []


@pytest.mark.parametrize("mode", ["legacy", "standard"])
def test_each_of_botocores_retries_is_counted_and_replayed(book, db, provider, mode):
    client = book.wrap(boto_client(provider.url, retries={"mode": mode, "total_max_attempts": 3}))
    throttled = failure(429, "ThrottlingException")
    answers(provider, throttled, Response(None), converse_reply(), throttled)

    def agent():
        converse(client)
        with pytest.raises(client.exceptions.ThrottlingException):
            converse(client)

    with book.run("task", CAPPED) as run:
        agent()
    assert book.replay(run.id, agent)
    assert len(provider.requests) == 6
    assert rows(db, "SELECT step, attempt, basis FROM model_calls ORDER BY call") == [
        *[(1, 1, "refused"), (1, 2, "estimated"), (1, 3, "reported")],
        *[(2, 1, "refused"), (2, 2, "refused"), (2, 3, "refused")],
    ]
    assert findings(db) == []


def test_an_error_that_botocore_does_not_retry_schedules_no_retry(book, db, client, provider):
    answers(provider, failure(408, "ModelTimeoutException"))
    with book.run("task") as run, pytest.raises(client.exceptions.ModelTimeoutException):
        converse(client)
    assert len(provider.requests) == 1
    assert not [event for event in events_of(db, run.id) if "retry" in event.type]


def test_a_request_that_found_no_server_is_free(book, db, provider):
    client = book.wrap(boto_client(provider.url, retries={"total_max_attempts": 1}))
    provider.shutdown()
    provider.server_close()
    with book.run("task", CAPPED), pytest.raises(EndpointConnectionError):
        converse(client)
    assert rows(db, CHARGES) == [("refused", 0, 0, 0)]


def test_a_halt_is_not_retried_or_disguised(book, client, provider):
    client.meta.events.register("needs-retry", lambda **_: 0)
    with book.run("outer"), pytest.raises(Halted, match="max_cost") as caught:
        with book.run("task", Limits(max_cost="0.0001", max_output_tokens_per_call=50)):
            converse(client)
    with pytest.raises(LedgerError, match="outside any run"):
        converse(client)
    assert not isinstance(caught.value, ClientError)
    assert provider.requests == []


def test_a_silent_server_does_not_outlast_the_time_limit(db, provider):
    provider.script = lambda request: provider.closing.wait() and Response(None)
    with Ledger(db) as book, pytest.raises(Halted, match="max_active_time"):
        client = book.wrap(boto_client(provider.url))
        with book.run("task", Limits(max_active_time="300ms")):
            converse(client, SONNET)


@pytest.mark.parametrize(
    ("status", "halt"), [("success", "loop"), ("error", "max_consecutive_tool_failures")]
)
def test_results_are_read_for_loops_and_failures(book, client, provider, status, halt):
    provider.script = lambda request: converse_reply(f"t{len(provider.requests)}")
    messages = list(HELLO)
    with pytest.raises(Halted, match=halt):
        with book.run("task", Limits(max_consecutive_tool_failures=2, max_steps=9)):
            while True:
                reply = client.converse(modelId="house", messages=messages, toolConfig=TOOLS)
                asked = f"t{len(provider.requests)}"
                messages += [reply["output"]["message"], result(asked, status=status)]


def test_the_estimate_builds_on_the_last_count_though_a_cache_point_moves(
    book, db, client, provider
):
    point, long = {"cachePoint": {"type": "default"}}, {"text": "word " * 2_000}
    image = {"image": {"format": "png", "source": {"bytes": bytes(90_000)}}}
    answers(provider, converse_reply())
    with book.run("task", CAPPED) as run:
        client.converse(modelId="house", messages=[{"role": "user", "content": [long, point]}])
        later = [{"role": "user", "content": [long]}, {"role": "user", "content": [image, point]}]
        client.converse(modelId="house", messages=later)
    sent = [e.request for e in events_of(db, run.id) if e.type == "model.dispatched"]
    assert [round(request.input_tokens, -2) for request in sent] == [11_000, 5_100]


def test_a_thinking_budget_stays_below_the_cap(book, client, provider):
    answers(provider, converse_reply())
    fields = {"thinking": {"type": "enabled", "budget_tokens": 8_000}, "top_k": 3}
    with book.run("task", Limits(max_output_tokens_per_call=4_000)):
        client.converse(
            modelId="house",
            messages=HELLO,
            inferenceConfig={"maxTokens": 9_000, "temperature": 1},
            additionalModelRequestFields=fields,
        )
    [sent] = [request.body for request in provider.requests]
    assert sent["inferenceConfig"] == {"maxTokens": 4_000, "temperature": 1}
    assert sent["additionalModelRequestFields"] == {
        "thinking": {"type": "enabled", "budget_tokens": 3_000},
        "top_k": 3,
    }


def test_a_wrap_up_has_no_tools_and_keeps_their_results_as_text(book, client, provider):
    answers(provider, converse_reply())
    with pytest.raises(Halted) as caught:
        with book.run("task", Limits(max_steps=1, wrap_up_cost="0.01")) as run:
            with run.step(), run.step():
                pass
    messages = [*HELLO, converse_reply("t1")["output"]["message"], result("t1")]
    with book.wrap_up(caught.value):
        client.converse(modelId="house", messages=messages, toolConfig=TOOLS)
    [sent] = [request.body for request in provider.requests]
    assert sent.keys() == {"messages", "inferenceConfig"}
    assert {key for m in sent["messages"] for block in m["content"] for key in block} == {"text"}
    assert sent["messages"][-1]["content"][-1] == {"text": '{"n": 1}'}


@pytest.mark.parametrize(
    ("model", "micros"),
    [
        (f"global.{SONNET}", 450),
        (f"us.{SONNET}", 495),
        (f"arn:aws:bedrock:eu-west-1:1:inference-profile/global.{SONNET}", 450),
        (f"arn:aws:bedrock:eu-west-1::foundation-model/{SONNET}", 495),
    ],
)
def test_the_profile_chooses_the_price(book, db, client, provider, model, micros):
    answers(provider, converse_reply(), claude_reply(model="claude-sonnet-4-5-20250929"))
    with book.run("task", CAPPED):
        converse(client, model)
        client.invoke_model(modelId=model, body=CLAUDE)
    assert rows(db, "SELECT model, cost_micros FROM model_calls") == [(model, micros)] * 2


def test_each_part_of_the_cache_has_its_rate(book, db, client, provider):
    usage = {"inputTokens": 1, "outputTokens": 1, "cacheReadInputTokens": 1_000}
    usage |= {"cacheWriteInputTokens": 300, "cacheDetails": [{"ttl": "1h", "inputTokens": 100}]}
    answers(provider, converse_reply(usage=usage))
    with book.run("task"):
        converse(client, f"global.{SONNET}")
    assert rows(db, CHARGES) == [("reported", 1_301, 1, 3 + 15 + 300 + 750 + 600)]


def test_an_unknown_body_is_refused_under_a_limit_and_else_has_its_tokens(
    book, db, client, provider
):
    counts = {"x-amzn-bedrock-input-token-count": "7", "x-amzn-bedrock-output-token-count": "3"}
    last = {"amazon-bedrock-invocationMetrics": {"inputTokenCount": 8, "outputTokenCount": 4}}
    answers(provider, Response({"generation": "Hi"}, headers=counts), stream_of(chunks({}, last)))
    asked = {"modelId": "llama", "body": '{"prompt": "Hello"}'}
    with pytest.raises(Halted), book.run("limited", CAPPED):
        client.invoke_model(**asked)
    with book.run("task"):
        assert json.load(client.invoke_model(**asked)["body"]) == {"generation": "Hi"}
        assert len(list(client.invoke_model_with_response_stream(**asked)["body"])) == 2
    assert rows(db, CHARGES) == [("reported", 7, 3, None), ("reported", 8, 4, None)]
    assert rows(db, "SELECT DISTINCT model FROM model_calls") == [("llama",)]
    assert findings(db) == []


def test_a_replay_notices_another_model(book, client, provider):
    answers(provider, converse_reply())
    with book.run("task") as run:
        converse(client)
    assert "another model" in book.replay(run.id, lambda: converse(client, "free")).divergence.what


def test_ids_and_times_are_not_compared():
    other = converse_reply("t2", metrics={"latencyMs": 9})
    assert without(NOT_COMPARED, converse_reply("t1")) == without(NOT_COMPARED, other)


def test_another_service_is_refused(book, provider):
    with pytest.raises(TypeError, match="bedrock-runtime"):
        book.wrap(boto_client(provider.url, "sts"))


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("Bedrock", {"aws_access_key": KEY, "aws_secret_key": SECRET, "aws_region": "eu-west-1"}),
        ("Bedrock", {"api_key": TOKEN, "aws_region": "eu-west-1"}),
        ("Vertex", {"access_token": TOKEN, "region": "global", "project_id": "p"}),
    ],
    ids=["signed", "bearer", "vertex"],
)
def test_anthropics_cloud_clients(book, db, provider, is_async, kind, settings, stream):
    events, seen = list(claude_events("t1")), []
    flow = stream_of(chunks(*events)) if kind == "Bedrock" else streamed(list(sse(*events)))
    answers(provider, flow if stream else claude_reply("t1"))
    asked = {"model": "house", "max_tokens": 99, "messages": HI, "stream": stream}
    sdk = getattr(anthropic, f"{'Async' * is_async}Anthropic{kind}")
    if not settings.keys() <= signature(sdk).parameters.keys():
        pytest.skip("this release of the SDK takes no API key for Bedrock")

    async def agent():
        client = book.wrap(sdk(base_url=provider.url, **settings)).with_options(max_retries=0)
        if is_async:
            async with client:
                reply = await client.messages.create(**asked)
                seen.append([e.type async for e in reply] if stream else reply)
        else:
            reply = client.messages.create(**asked)
            seen.append([e.type for e in reply] if stream else reply)

    with book.run("task", CAPPED) as run:
        asyncio.run(agent())
    assert book.replay(run.id, agent)
    assert seen[0] == seen[1]
    assert [request.body["max_tokens"] for request in provider.requests] == [50]
    assert rows(db, CHARGES) == [BILLED]
    assert rows(db, "SELECT name FROM tool_calls") == [("look",)]


@pytest.mark.skipif(not hasattr(openai, "BedrockOpenAI"), reason="this release has no such client")
def test_openais_bedrock_client_signs_after_the_cap(book, db, provider):
    keys = {"aws_access_key_id": KEY, "aws_secret_access_key": SECRET, "aws_region": "eu-west-1"}
    client = book.wrap(openai.BedrockOpenAI(base_url=f"{provider.url}/openai/v1", **keys))
    answers(provider, chat_reply())
    with book.run("task", CAPPED):
        client.chat.completions.create(model="house", messages=HI)
    assert provider.requests[0].body["max_tokens"] == 50
    assert rows(db, CHARGES) == [BILLED]


def test_the_mock_refuses_a_body_that_changed_after_it_was_signed(provider):
    answers(provider, converse_reply())
    converse(boto_client(provider.url))
    provider.requests[0].content += b" "
    assert not bedrock.is_authentic(provider.requests[0])


def test_recorded_exchanges_are_counted_and_replayed(book, db, client, provider, corpus):
    if "strict" not in client.meta.service_model.shape_for("ToolSpecification").members:
        pytest.skip("an older SDK")
    folder = corpus / "more-responses"
    expected = json.loads((folder / "expected.json").read_text())
    names = [name for name in expected if name.startswith("bedrock-")]
    assert names
    if "strict" not in client.meta.service_model.shape_for("ToolSpecification").members:
        pytest.skip("the recorded requests are newer than this boto3")
    for name in names:
        exchange, right, seen = json.loads((folder / name).read_text()), expected[name], []
        body = exchange.get("body") or b64decode(exchange["body_base64"])
        answers(provider, Response(body, exchange["status"], exchange["content_type"]))

        def agent(exchange=exchange, seen=seen):
            model, action = unquote(exchange["path"]).removeprefix("/model/").rsplit("/", 1)
            method = action.replace("invoke", "invoke_model").replace("-", "_")
            asked = exchange["request"]
            asked = {"body": json.dumps(asked)} if "invoke" in action else asked
            try:
                reply = getattr(client, method)(modelId=model, **asked)
            except ClientError as error:
                return seen.append(str(error))
            if "stream" in action:
                return seen.append(list(reply.get("stream") or reply["body"])[-1].keys())
            return seen.append(reply.get("output") or json.load(reply["body"]))

        with book.run(name) as run:
            agent()
        assert book.replay(run.id, agent), name
        assert seen[0] == seen[1], name
        kinds = ["input_tokens", "cached_input_tokens", "cache_write_tokens", "output_tokens"]
        columns = ", ".join([*kinds, "coalesce(served_model, model)", "cost_micros IS NULL"])
        assert rows(db, f"SELECT {columns} FROM model_calls WHERE run_id = ?", run.id) == [
            (*(right[kind] or 0 for kind in kinds), right["model"], False)
        ], name
        [(tools,)] = rows(db, "SELECT count(*) FROM tool_calls WHERE run_id = ?", run.id)
        choice = exchange["request"].get("toolConfig", {}).get("toolChoice", {})
        is_answer = "tool" in choice or "any" in choice  # pydantic-ai's final result
        assert tools == (0 if is_answer else right["tool_calls"]), name
