"""A wrapped client is still the user's client, and lets no generating request past."""

import asyncio
import gc
import ssl
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from ipaddress import ip_address
from pathlib import Path

import httpx
import httpx2
import openai
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from ledger import Halted, Ledger, LedgerError, Limits
from tests.ledger.providers.dialects import (
    CHAT,
    DIALECTS,
    HELLO,
    MESSAGES,
    OLLAMA,
    RESPONSES,
    Caller,
    client_of,
    column,
    logged,
)
from tests.support.ledger_reader import findings
from tests.support.provider import Response, serving, sse

# The HTTP libraries that the installed openai takes.
HTTP = [httpx, httpx2] if issubclass(openai.DefaultHttpxClient, httpx2.Client) else [httpx]


def hello(client, dialect=CHAT):
    return dialect.create(client, HELLO, 50, model="house")


def all_bytes(db):
    return b"".join(file.read_bytes() for file in Path(db).parent.glob("runs.db*"))


def test_a_call_outside_any_run_is_an_error(ask, book, provider):
    with pytest.raises(LedgerError, match="outside any run"):
        ask()
    assert provider.requests == []


def test_a_thread_pool_needs_a_bound_client(book, db, provider, dialect):
    provider.answers(dialect.reply())
    original = client_of(dialect.sdk, provider.url)
    with book.run("pool") as run, ThreadPoolExecutor() as pool:
        with pytest.raises(LedgerError, match="run=run"):
            pool.submit(hello, book.wrap(original), dialect).result()
        bound = book.wrap(original, run=run)
        list(pool.map(hello, [bound] * 4, [dialect] * 4))
    with pytest.raises(LedgerError, match="has ended"):
        hello(bound, dialect)
    assert column(db, "cost_micros") == [200] * 4 and len(provider.requests) == 4


def test_something_else_is_refused(book):
    with pytest.raises(TypeError, match="cannot wrap a dict"):
        book.wrap({})


def test_wrapping_twice_counts_once_and_leaves_the_original_alone(book, db, provider, dialect):
    provider.answers(dialect.reply())
    original = client_of(dialect.sdk, provider.url)
    with book.run("first") as first:
        once = book.wrap(original, run=first)
    twice = book.wrap(once)
    with book.run("second") as second, twice if hasattr(twice, "__enter__") else twice._client:
        hello(twice, dialect)
        hello(original, dialect)
    assert column(db, "run_id") == [second.id] and len(provider.requests) == 2


@pytest.mark.parametrize("dropped", ["original", "copy"])
def test_collecting_one_client_does_not_close_the_other(book, provider, dropped):
    first, *rest = CHAT.frames(CHAT.events())
    collected = threading.Event()
    provider.answers(CHAT.stream(c for c in [first, *rest] if c is first or collected.wait()))
    clients = {"original": openai.OpenAI(base_url=provider.url, api_key="test")}
    clients["copy"], kept = book.wrap(clients["original"]), book.wrap(clients["original"])
    with book.run("collected"):
        stream = CHAT.create(kept, HELLO, 50, model="house", stream=True)
        del clients[dropped]
        gc.collect()
        collected.set()
        assert len(list(stream)) == 3


def test_a_copy_with_another_http_client_is_guarded_too(book, db, provider):
    client = book.wrap(client_of(openai, provider.url))
    with book.run("copies"):
        hello(client.with_options(http_client=HTTP[-1].Client()).copy(timeout=9))
    assert column(db, "cost_micros") == [200]


@pytest.mark.parametrize("http", HTTP, ids=lambda http: http.__name__)
@pytest.mark.parametrize("source", ["argument", "environment"])
def test_the_users_proxy_and_hooks_are_kept(book, db, provider, monkeypatch, http, source):
    seen = []
    hooks = {"request": [seen.append], "response": [seen.append]}
    with serving() as proxy:
        for name in ("NO_PROXY", "no_proxy"):
            monkeypatch.delenv(name)
        monkeypatch.setenv("http_proxy", proxy.url if source == "environment" else "")
        own = http.Client(proxy=proxy.url if source == "argument" else None, event_hooks=hooks)
        with book.run("proxy", Limits(max_output_tokens_per_call=9, max_elapsed_time="1h")):
            hello(book.wrap(client_of(openai, provider.url, http_client=own)))
    assert [request.path for request in proxy.requests] == [f"{provider.url}/chat/completions"]
    assert (provider.requests, len(seen), column(db, "cost_micros")) == ([], 2, [200])


def test_the_users_own_timeout_holds_under_a_longer_time_limit(book, provider, is_async):
    provider.script = lambda request: provider.closing.wait() and Response(None)
    with Caller(book, provider, CHAT, is_async, timeout=0.05, max_retries=0) as ask:
        with book.run("timeout", Limits(max_elapsed_time="1h")):
            with pytest.raises(openai.APITimeoutError):
                ask()


def write_own_certificate(path):
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    name = x509.Name.from_rfc4514_string("CN=throwaway")
    address = x509.SubjectAlternativeName([x509.IPAddress(ip_address("127.0.0.1"))])
    day, pem = timedelta(days=1), serialization.Encoding.PEM
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    certificate = builder.add_extension(address, critical=False).sign(key, hashes.SHA256())
    private = key.private_bytes(
        pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    path.write_bytes(private + certificate.public_bytes(pem))
    return path


def test_the_users_certificates_decide_whom_to_trust(book, db, tmp_path):
    certificate = write_own_certificate(tmp_path / "own.pem")
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate)
    trusting = HTTP[-1].Client(verify=ssl.create_default_context(cafile=certificate))
    with serving(tls) as server, book.run("tls"):
        hello(book.wrap(client_of(openai, server.url, http_client=trusting)))
        with pytest.raises(openai.APIConnectionError):
            hello(book.wrap(client_of(openai, server.url, max_retries=0)))
    assert column(db, "outcome") == ["answered", "refused"]


def test_an_azure_client_keeps_its_deployment_and_version(book, db, provider):
    settings = {"api_key": "test", "api_version": "2024-10-21", "azure_deployment": "blue"}
    client = book.wrap(openai.AzureOpenAI(azure_endpoint=provider.url, **settings))
    with book.run("azure"):
        hello(client.with_options(timeout=9))
        with pytest.raises(LedgerError, match="no WebSocket"), client.realtime.connect(model="m"):
            pass
    [request] = provider.requests
    assert request.path == "/openai/deployments/blue/chat/completions?api-version=2024-10-21"
    assert request.headers["api-key"] == "test" and column(db, "cost_micros") == [200]


@pytest.mark.parametrize("resource", ["realtime", "responses"])
def test_a_websocket_is_always_refused(book, provider, is_async, resource):
    client = book.wrap(client_of(openai, provider.url, is_async))
    if not hasattr(getattr(client, resource), "connect"):
        pytest.skip("this release opens no such WebSocket")
    elsewhere = client.with_options(websocket_base_url=provider.url.replace("http", "ws"))
    with book.run("socket"):
        for each in client, elsewhere:
            with pytest.raises(LedgerError, match="no WebSocket"):
                opening = getattr(each, resource).connect().enter()
                asyncio.run(opening)
    assert provider.requests == []


OPAQUE = {
    "images": (CHAT, lambda client: client.images.generate(model="house", prompt="a cat")),
    "upload": (CHAT, lambda c: c.audio.transcriptions.create(model="house", file=b"sound")),
    "batch": (MESSAGES, lambda client: client.messages.batches.create(requests=[])),
    "unknown": (OLLAMA, lambda client: client._request(dict, "POST", "/api/other", json={"a": 1})),
}


@pytest.mark.parametrize("endpoint", OPAQUE)
def test_an_opaque_endpoint_is_recorded_or_refused(book, db, provider, is_async, endpoint):
    dialect, send = OPAQUE[endpoint]
    provider.answers({"text": ""})
    with Caller(book, provider, dialect, is_async) as ask:
        with book.run("no limit"):
            ask.wait(send(ask.client))
        for limits in Limits(max_cost=9), Limits(max_total_tokens=10**9):
            with pytest.raises(Halted, match="cannot be capped"), book.run("limit", limits):
                ask.wait(send(ask.client))
    assert column(db, "basis", "cost_micros") == [("estimated", None)]
    assert len(provider.requests) == 1 and findings(db) == []


@pytest.mark.parametrize("stream", [False, True])
def test_ollamas_generate_is_capped_counted_and_replayed(book, db, provider, stream):
    last = {"model": "house", "done": True, "prompt_eval_count": 100, "eval_count": 10}
    lines = [{"model": "house", "response": part, "done": False} for part in ("Do", "ne.")]
    lines = OLLAMA.frames([*lines, last | {"response": ""}])
    provider.answers(OLLAMA.stream(lines) if stream else last | {"response": "Done."})
    client, said = book.wrap(client_of(OLLAMA.sdk, provider.url)), []

    def agent():
        reply = client.generate("house", "a cat", stream=stream)
        said.append("".join(part.response for part in (reply if stream else [reply])))

    with book.run("generate", Limits(max_cost=1, max_output_tokens_per_call=77)) as run:
        agent()
    book.replay(run.id, agent)
    [request] = provider.requests
    assert request.body["options"] == {"num_predict": 77} and said == ["Done."] * 2
    assert column(db, "cost_micros") == [200] and findings(db) == []


def test_json_that_is_sent_without_a_type_is_counted(book, db, provider):
    provider.answers(OLLAMA.reply())
    client, body = (
        book.wrap(client_of(OLLAMA.sdk, provider.url)),
        b'{"model":"house","stream":false}',
    )
    del client._client.headers["content-type"]
    with book.run("untyped", Limits(max_cost=1, max_output_tokens_per_call=9)):
        client._client.post("/api/chat", content=body)
    assert column(db, "cost_micros") == [200]


def test_embeddings_are_counted_within_the_step(book, db, provider):
    vectors = {"data": [{"embedding": [0.5]}], "usage": {"prompt_tokens": 1000}}
    provider.answers(CHAT.reply(), vectors, {"embeddings": [[0.5]], "prompt_eval_count": 7})
    client, local = (book.wrap(client_of(d.sdk, provider.url)) for d in (CHAT, OLLAMA))
    with book.run("embed", Limits(max_cost=1)):
        hello(client)
        client.embeddings.create(model="text-embedding-3-small", input="a cat")
        local.embed("house", "a cat")
    assert column(db, "step", "cost_micros") == [(1, 200), (1, 20), (1, 7)]


def test_free_endpoints_pass_until_the_run_halts(book, db, provider):
    provider.answers({"data": [], "input_tokens": 3})
    client, claude = (book.wrap(client_of(d.sdk, provider.url)) for d in (CHAT, MESSAGES))
    client.models.list()
    with pytest.raises(Halted), book.run("free", Limits(max_total_tokens=1)):
        client.files.create(file=b"rows", purpose="batch")
        claude.messages.count_tokens(model="house", messages=HELLO)
        with suppress(Halted):
            hello(client)
        client.models.list()
    assert len(provider.requests) == 3 and column(db, "call") == []


@pytest.mark.parametrize("dialect", [CHAT, RESPONSES, MESSAGES], ids=lambda each: each.name)
def test_no_header_key_or_query_string_is_stored(db, provider, dialect):
    secrets = [f"{kind}-8f3a61c2" for kind in ("key", "gateway", "query", "remote", "header")]
    key, gateway, query, remote, header = secrets
    echo = {"error": {"message": f"unknown: {key} {gateway} ?code={query}"}}
    settings = {
        "api_key": key,
        "default_headers": {"x-gateway-auth": f"Bearer {gateway}", "x-note": header},
        "default_query": {"code": query},
    }
    policy = {"network_policy": {"domain_secrets": [{"name": "KEY", "value": remote}]}}
    tools = [
        {"type": "mcp", "authorization": remote, "headers": {"x-key": remote}},
        {"type": "shell", "environment": policy},
    ]
    added = {"input": [{"type": "additional_tools", "tools": tools}]}
    first = Response(dialect.reply() | {"tools": tools}, headers={"x-note": header})
    provider.answers(first, echo, Response(echo, 401))
    with Ledger(db) as book, Caller(book, provider, dialect, **settings) as ask:
        with pytest.raises(dialect.sdk.AuthenticationError), book.run("secrets") as run:
            for _ in range(3):
                ask(tools=tools, extra_body=added)

    stored = all_bytes(db)
    assert b"unknown: [removed]" in stored and logged(db, run, "run.finished")[0].error
    assert [secret for secret in secrets if secret.encode() in stored] == []
    assert provider.requests[0].body["tools"] == tools


KEY = "key-8f3a61c2"
KEYED = {"headers": {"authorization": f"Bearer {KEY}"}}


@pytest.mark.parametrize(
    ("dialect", "frames"),
    [
        *((d, sse({"type": "error", "error": {"message": KEY}})) for d in DIALECTS[:3]),
        (MESSAGES, [f"event: error\ndata: {KEY}\n\n".encode()]),
        (MESSAGES, [f'event: error\ndata: {{"error": "{KEY}"}}\n\n'.encode()]),
        (OLLAMA, OLLAMA.frames([{"error": KEY}])),
    ],
    ids=["chat", "responses", "messages", "bare event", "untyped event", "ollama"],
)
def test_a_key_in_a_streams_error_is_not_stored(db, provider, dialect, frames):
    provider.answers(dialect.stream([*dialect.frames(dialect.events()[:1]), *frames]))
    settings = KEYED if dialect is OLLAMA else {"api_key": KEY}
    with Ledger(db) as book:
        for is_async in (False, True):
            with Caller(book, provider, dialect, is_async, **settings) as ask:
                with pytest.raises(Exception, match=r"\[removed\]"), book.run("secrets"):
                    ask.whole(stream=True)
    assert KEY.encode() not in all_bytes(db)


def test_an_opaque_reply_loses_a_key_only_in_an_error(book, provider):
    provider.answers(OLLAMA.stream(OLLAMA.frames([{"response": KEY}, {"error": KEY}])))
    with Caller(book, provider, OLLAMA, **KEYED) as ask, book.run("opaque"):
        parts = ask.client._request(dict, "POST", "/api/other", json={"a": 1}, stream=True)
        assert next(parts) == {"response": KEY}
        with pytest.raises(OLLAMA.sdk.ResponseError, match=r"\[removed\]"):
            next(parts)


@pytest.mark.parametrize("name", ["assistants", "skills"])
def test_a_deployment_named_like_a_free_endpoint_is_counted(book, db, provider, name):
    provider.answers({"data": [{"embedding": [0.5]}]})
    client = book.wrap(client_of(openai, f"{provider.url}/openai/deployments/{name}"))
    with book.run("named"):
        client.responses.create(model="house", input="Hello")
        client.embeddings.create(model="house", input="Hello")
    assert len(column(db, "call")) == 2
