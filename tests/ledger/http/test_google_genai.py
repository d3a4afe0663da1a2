"""Google's own SDK, wrapped, against a provider on loopback."""

import asyncio
import gc
import json
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import httpx
import httpx2
import pytest
from google.genai import Client, errors

from ledger import Halted, Ledger, LedgerError, Limits
from tests.support.gemini import KEY, as_asked, call, chunk, client_at, events, failure, reply
from tests.support.ledger_reader import events_of, findings, rows, types_of
from tests.support.provider import Response

# The SDK uses an argument that later releases of tenacity deprecate.
pytestmark = pytest.mark.filterwarnings("ignore:The 'initial' parameter")

ROOT = Path(__file__).parents[3]
CAPPED = Limits(max_cost="1", max_output_tokens_per_call=1_000)
QUICKLY = {"attempts": 3, "initial_delay": 0.0009, "jitter": 1e-9}
needs_recent_sdk = pytest.mark.skipif(not hasattr(Client, "interactions"), reason="an older SDK")


def generate(client, is_async=False, is_stream=False, seen=None, model="house", **config):
    """Return the replies, which `seen` also gets as they come."""
    seen = [] if seen is None else seen
    models = client.aio.models if is_async else client.models
    method = models.generate_content_stream if is_stream else models.generate_content
    given = method(model=model, contents="Where is A1?", config=config)

    async def read():
        if is_stream:
            async for each in await given:
                seen.append(each)
        else:
            seen.append(await given)

    if is_async:
        asyncio.run(read())
    else:
        seen.extend(given if is_stream else [given])
    return seen


@pytest.fixture(params=[False, True], ids=["whole", "stream"])
def is_stream(request):
    return request.param


@pytest.fixture
def client(book, provider):
    provider.script = lambda request: as_asked(request, reply())
    return book.wrap(client_at(provider.url))


@pytest.mark.parametrize("vertex", [False, True])
def test_a_call_is_capped_and_charged_with_its_thoughts(
    book, db, provider, vertex, is_async, is_stream
):
    provider.script = lambda request: as_asked(request, reply("Do", "ne."))
    client = book.wrap(book.wrap(client_at(provider.url, vertex=vertex)))
    gc.collect()  # the original would close its connections
    with book.run("task", CAPPED):
        for _ in range(2):  # on two event loops
            said = generate(client, is_async, is_stream, thinking_config={"thinking_budget": 8_000})

    assert "".join(each.text or "" for each in said) == "Done."
    config = provider.requests[0].body["generationConfig"]
    assert (config["maxOutputTokens"], *config["thinkingConfig"].values()) == (1_000, 750)
    assert rows(db, "SELECT model, cost_micros FROM model_calls") == [("house", 200)] * 2
    assert findings(db) == []


@pytest.mark.parametrize("http", [httpx, pytest.param(httpx2, marks=needs_recent_sdk)])
def test_the_users_own_http_clients_send_and_stay_unguarded(book, db, provider, http, is_async):
    transport = http.MockTransport(lambda request: http.Response(200, json=reply()))
    original = client_at(
        provider.url,
        httpx_client=http.Client(transport=transport),
        httpx_async_client=http.AsyncClient(transport=transport),
    )
    with book.run("task", CAPPED):
        generate(book.wrap(original), is_async)
        gc.collect()
        generate(original, is_async)
    assert rows(db, "SELECT model_calls, cost_micros FROM runs") == [(1, 200)]


def test_a_client_that_is_set_up_for_aiohttp_is_refused(book, provider):
    with pytest.raises(TypeError, match="httpx_async_client"):
        book.wrap(client_at(provider.url, async_client_args={"ssl": False}))


@pytest.mark.parametrize("is_decorated", [False, True])
def test_automatic_function_calling_is_stopped_in_a_loop_and_replays(
    book, db, provider, client, is_async, is_stream, is_decorated
):
    ran = []

    def find(order: str) -> str:
        ran.append(order)
        return "not found"

    tools = [book.tool(find) if is_decorated else find]
    provider.script = lambda request: as_asked(
        request, reply("I ", "look.", call("find", order="A1"))
    )

    def agent():
        with pytest.raises(Halted, match="loop_detected"), book.run("task", CAPPED):
            generate(client, is_async, is_stream, tools=tools)

    agent()
    assert (len(provider.requests), len(ran)) == (3, 3)
    assert rows(db, "SELECT name, outcome FROM tool_calls") == [("find", "tool_result")] * 3
    assert repr(book.replay(rows(db, "SELECT id FROM runs")[0][0], agent)).startswith("same")
    assert len(provider.requests) == 3 and findings(db) == []


def test_a_chat_pairs_parallel_results_that_have_no_ids(book, db, provider, client, is_stream):
    def find(order: str) -> str:
        return {"A1": "shipped"}[order]

    replies = iter([reply(call("find", order="B2"), call("find", order="A1")), reply(), reply()])
    provider.script = lambda request: as_asked(request, next(replies))
    with book.run("task", CAPPED):
        chat = client.chats.create(model="house", config={"tools": [find]})
        for words in "Where are they?", "Thanks.":
            list(chat.send_message_stream(words)) if is_stream else chat.send_message(words)

    assert rows(db, "SELECT outcome FROM tool_calls ORDER BY call") == [
        ("tool_error",),
        ("tool_result",),
    ]
    assert rows(db, "SELECT model_calls, cost_micros FROM runs") == [(3, 600)]


def test_a_refused_tool_never_reaches_the_caller(book, provider, client, is_async):
    provider.answers(events(chunk("I look."), chunk(call("a")), reply(call("b"))))
    seen = []
    with (
        pytest.raises(Halted, match="limit_tool_calls"),
        book.run("task", Limits(max_tool_calls=1)),
    ):
        generate(client, is_async, True, seen)
    assert [each.text for each in seen] == ["I look."]


@pytest.mark.parametrize(
    ("end", "error"),
    [
        (b"", (httpx.RemoteProtocolError, httpx2.RemoteProtocolError)),
        (b'{\n"error": {"code": 503}\n}\n', errors.ServerError),
    ],
)
def test_a_broken_stream_withholds_its_tool_also_in_a_replay(
    book, db, provider, client, end, error
):
    provider.answers(events(chunk("I look."), chunk(call("a")), *filter(None, [end])))
    seen = []

    def agent():
        with book.run("task", CAPPED), pytest.raises(error):
            generate(client, False, True, seen)

    agent()
    assert rows(db, "SELECT tool_calls, basis FROM runs, model_calls") == [(0, "estimated")]
    assert repr(book.replay(rows(db, "SELECT id FROM runs")[0][0], agent)) == "same: completed"
    assert [each.text for each in seen] == ["I look."] * 2


def test_the_sdks_retries_are_one_step_and_wait_as_asked(book, db, provider, is_async):
    provider.answers(failure(429, {"retryDelay": "0.02s"}), failure(503), reply())
    client = book.wrap(client_at(provider.url, retry_options=QUICKLY))

    def agent():
        with book.run("task", CAPPED):
            generate(client, is_async)

    agent()
    ((run_id, *figures),) = rows(db, "SELECT id, steps, model_calls FROM runs")
    waits = [e.wait_ms for e in events_of(db, run_id) if hasattr(e, "wait_ms")]
    assert (figures, waits, findings(db)) == ([1, 3], [20, 2], [])
    assert repr(book.replay(run_id, agent)) == "same: completed"


def test_no_retry_is_recorded_that_the_sdk_does_not_make(book, db, provider, client):
    provider.answers(failure(503))
    only_429 = {"retry_options": QUICKLY | {"http_status_codes": [429]}}
    with book.run("task", CAPPED) as run:
        for config in {}, {"http_options": only_429}:
            with pytest.raises(errors.ServerError):
                generate(client, **config)
    assert len(provider.requests) == 2
    assert not any("retry" in kind.lower() for kind in types_of(db, run.id))


def test_a_long_wait_halts_and_is_not_retried(book, provider, client):
    provider.answers(failure(429, {"retryDelay": "90s"}))
    with pytest.raises(Halted, match="model_unavailable"), book.run("task", CAPPED):
        generate(client, http_options={"retry_options": QUICKLY})
    assert len(provider.requests) == 1


def test_a_silent_provider_cannot_outlast_the_run(book, provider, client, clock, is_async):
    def silence(request):
        clock.advance(seconds=1)
        provider.closing.wait()

    provider.script = silence
    with pytest.raises(Halted, match="limit_"), book.run("task", Limits(max_active_time="300ms")):
        generate(client, is_async)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "spend",
    [
        lambda c: c.caches.create(model="house", config={"contents": "A long book."}),
        lambda c: c.caches.update(name="cachedContents/c1", config={"ttl": "86400s"}),
        lambda c: c.batches.create(model="house", src=[{"contents": "Hello."}]),
        pytest.param(
            lambda c: c.interactions.create(model="house", input="Hello."), marks=needs_recent_sdk
        ),
        pytest.param(
            lambda c: asyncio.run(c.aio.interactions.create(model="house", input="Hello.")),
            marks=needs_recent_sdk,
        ),
    ],
)
def test_other_paid_work_is_refused_under_a_cost_limit(book, provider, client, spend):
    with pytest.raises(Halted, match="cannot be capped"), book.run("task", CAPPED):
        spend(client)
    assert provider.requests == []


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("method", ["generate_images", "generate_videos"])
def test_images_and_videos_are_refused_under_a_cost_limit(book, provider, method):
    models = book.wrap(client_at(provider.url, vertex=True)).models
    with pytest.raises(Halted, match="cannot be capped"), book.run("task", CAPPED):
        getattr(models, method)(model="house", prompt="A cat.")
    assert provider.requests == []


def test_counting_tokens_is_free_and_embeddings_are_charged(book, db, provider, client):
    provider.answers(
        {"totalTokens": 3},
        {"embeddings": [{"values": [0.5]}], "usageMetadata": {"promptTokenCount": 7}},
        {"predictions": [{"embeddings": {"values": [0.5], "statistics": {"token_count": 20}}}]},
    )
    vertex = book.wrap(client_at(provider.url, vertex=True))
    with book.run("task", CAPPED):
        assert client.models.count_tokens(model="house", contents="Hello.").total_tokens == 3
        client.models.embed_content(model="house", contents="Hello.")
        vertex.models.embed_content(model="gemini-embedding-001", contents="Hello.")
    assert rows(db, "SELECT cost_micros FROM model_calls ORDER BY call") == [(7,), (3,)]
    assert len(provider.requests) == 3


def test_live_opens_no_websocket(book, provider, client):
    async def talk():
        async with client.aio.live.connect(model="house"):
            pass

    with book.run("task", CAPPED), pytest.raises(LedgerError, match="no WebSocket"):
        asyncio.run(talk())


@needs_recent_sdk
def test_keys_are_not_stored(book, db, provider, client):
    provider.answers(Response({"error": {"code": 400, "message": f"bad key {KEY}"}}, 400))
    server = {"streamable_http_transport": {"url": provider.url, "headers": {"x-key": KEY}}}
    with book.run("task", Limits()), pytest.raises(errors.ClientError, match="removed"):
        generate(client, tools=[{"mcp_servers": [server]}])
    assert KEY in json.dumps(provider.requests[0].body)
    assert not any(KEY.encode() in file.read_bytes() for file in Path(db).parent.glob("*.db*"))


def test_real_exchanges_give_their_known_figures(corpus, provider, db):
    folder = corpus / "more-responses"
    known = json.loads((folder / "expected.json").read_text())
    known = {name: figures for name, figures in known.items() if "gemini" in name}
    with Ledger(db) as book:
        send = book.wrap(client_at(provider.url))._api_client._httpx_client.post
        for name, expected in known.items():
            exchange = json.loads((folder / name).read_text())
            body = exchange["body"] if expected["stream"] else json.dumps(exchange["body"])
            pieces = (body.encode()[at : at + 257] for at in range(0, len(body.encode()), 257))
            provider.answers(Response(pieces, exchange["status"], exchange["content_type"]))
            with book.run("exchange", Limits()) as run:
                assert send(provider.url + exchange["path"], json=exchange["request"]).text == body
            _, _, dispatched, outcome, *_ = events_of(db, run.id)
            usage = getattr(outcome, "usage", None)
            wanted = [
                expected[f"{part}_tokens"] or 0 for part in ("input", "cached_input", "output")
            ]

            tokens = usage and [usage.input, usage.cached_input, usage.output]
            assert tokens == (None if expected["error"] else wanted), name
            assert dispatched.request.model == expected["model"], name
            tools = rows(db, "SELECT tool_calls FROM runs WHERE id = ?", run.id)
            assert tools == [(expected["tool_calls"],)], name
            if usage and not dispatched.request.unbounded:
                assert dispatched.request.input_tokens >= usage.input, name
    assert known and findings(db) == []


@pytest.mark.skipif(not find_spec("google.adk"), reason="Google's ADK is not installed")
@pytest.mark.parametrize(
    ("turns", "reason", "printed"), [(1, None, "Done."), (9, "loop_detected", "kept repeating")]
)
def test_the_adk_example_answers_or_is_stopped(provider, turns, reason, printed):
    provider.answers(*[reply(call("find_order", order="A1"))] * turns, reply())
    given = {"GOOGLE_GEMINI_BASE_URL": provider.url, "GEMINI_API_KEY": KEY, "PYTHONPATH": str(ROOT)}
    done = subprocess.run(
        [sys.executable, ROOT / "docs/examples/google_adk.py"],
        env=os.environ | given | {"OTEL_SDK_DISABLED": "true", "NO_GCE_CHECK": "true"},
        capture_output=True,
        text=True,
    )
    assert printed in done.stdout, done.stderr
    figures = rows("runs.db", "SELECT reason, model_calls, tool_calls FROM runs")
    assert figures == [(reason, len(provider.requests), min(turns, 3))]
