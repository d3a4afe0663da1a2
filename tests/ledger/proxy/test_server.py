"""The proxy, as an HTTP client meets it."""

import asyncio
import gzip
import json
import socket
import threading
from contextlib import contextmanager, suppress
from http.client import HTTPConnection, IncompleteRead
from urllib.parse import urlsplit

import pytest

from ledger import Halted, LedgerError, Limits
from ledger.proxy.exec import gated_proxy
from ledger.proxy.server import MAX_BODY_BYTES
from ledger.proxy.upstreams import read_upstreams
from tests.ledger.providers.dialects import CHAT, DIALECTS, HELLO, client_of, column
from tests.support.gemini import call, chunk, reply
from tests.support.ledger_reader import findings
from tests.support.provider import Response, streamed

PATH = "/openai/chat/completions"
BODY = json.dumps({"model": "house", "messages": HELLO, "max_tokens": 50}).encode()


class Front:
    def __init__(self):
        self.url, self.warnings = None, []

    def send(self, path=PATH, body=BODY, headers=(), method="POST"):
        """With a client that sends its path just as it is given."""
        url = urlsplit(self.url)
        connection = HTTPConnection(url.netloc, timeout=30)
        connection.request(method, url.path + path, body, {"connection": "close", **dict(headers)})
        return connection.getresponse()


@pytest.fixture
def proxy(book):
    @contextmanager
    def serving(**limits):
        front, loop = Front(), asyncio.new_event_loop()
        with suppress(Halted), book.run("proxied", Limits(**limits)) as run:
            listening = gated_proxy(run, read_upstreams({}), front.warnings.append)
            front.url = loop.run_until_complete(listening.__aenter__())
            (thread := threading.Thread(target=loop.run_forever)).start()
            try:
                yield front
            finally:
                loop.call_soon_threadsafe(loop.stop)
                thread.join()
                loop.run_until_complete(listening.__aexit__(None, None, None))
                loop.run_until_complete(loop.shutdown_asyncgens())
                loop.close()

    return serving


@pytest.mark.parametrize(
    ("variable", "given", "provider_name", "base"),
    [
        ("OPENAI_BASE_URL", "", "openai", "https://api.openai.com/v1"),
        ("ANTHROPIC_BASE_URL", "", "anthropic", "https://api.anthropic.com"),
        ("OLLAMA_HOST", "", "ollama", "http://127.0.0.1:11434"),
        ("OLLAMA_HOST", "gpu", "ollama", "http://gpu:11434"),
        ("OLLAMA_HOST", ":99", "ollama", "http://127.0.0.1:99"),
    ],
)
def test_the_routing_table(monkeypatch, variable, given, provider_name, base):
    monkeypatch.setenv(variable, given)
    assert str(read_upstreams({})[provider_name].base) == base


def test_an_address_that_is_no_url_is_named_and_not_quoted(monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", "sk-pasted-here")
    with pytest.raises(LedgerError, match="OPENAI_BASE_URL is no HTTP address") as error:
        read_upstreams({})
    assert "sk-pasted" not in str(error.value)


def test_a_request_passes_with_its_key_and_without_its_hop(proxy, provider, db, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", f"{provider.url}/v1/?api-version=1")
    headers = {
        "authorization": "Bearer key",
        "connection": "close, x-hop",
        "x-hop": "1",
        "content-type": "application/x-www-form-urlencoded",
        "content-encoding": "gzip",
    }
    with proxy(max_output_tokens_per_call=9, max_cost=1) as front:
        assert json.load(front.send(f"{PATH}?a=%20", gzip.compress(BODY), headers)) == CHAT.reply()
        assert front.send("/openai/models/org%2Fname", None, method="GET").read()
        assert front.send("/anthropic/v1/messages/count_tokens").read()

    sent, listed, _ = provider.requests
    assert (sent.path, sent.body["max_tokens"]) == ("/v1/chat/completions?api-version=1&a=%20", 9)
    assert sent.headers["authorization"] == "Bearer key" and sent.headers["host"] in provider.url
    assert not sent.headers.keys() & {"x-hop", "connection", "content-encoding"}
    assert listed.path == "/v1/models/org%2Fname?api-version=1"
    assert column(db, "cost_micros") == [200]


def test_a_bad_request_is_refused_and_sends_nothing(proxy, provider, db):
    swelling, zipped = gzip.compress(bytes(MAX_BODY_BYTES + 1), 1), {"content-encoding": "gzip"}
    steps_up = ("..", "%2e%2E", "a%2f..", "..;", "..%5c", "%252e%252e")
    with proxy() as front:
        assert {front.send(f"/openai/{up}/admin").status for up in steps_up} == {400}
        assert front.send(headers={"upgrade": "websocket"}).status == 426
        assert front.send(headers={"content-encoding": "compress"}).status == 415
        assert front.send(headers={"content-length": MAX_BODY_BYTES + 1}).status == 413
        assert "over 64 MiB" in json.load(front.send(PATH, swelling, zipped))["error"]["message"]
        assert front.send("/elsewhere/chat/completions").status == 404
        front.url += "0"
        assert front.send().status == 404
    assert provider.requests == [] and column(db, "call") == []


def test_a_redirect_is_neither_followed_nor_passed_on(proxy, provider):
    provider.answers(Response(b"", 307, headers={"location": f"{provider.url}/moved"}))
    with proxy() as front:
        response = front.send()
    assert (response.status, response.getheader("location")) == (502, None)
    assert len(provider.requests) == 1 and "set OPENAI_BASE_URL" in front.warnings[0]


def test_a_dead_provider_is_named_and_costs_nothing(proxy, db, monkeypatch):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{deaf.getsockname()[1]}"
        monkeypatch.setenv("ANTHROPIC_BASE_URL", f"http://me:password@{address}/hidden")
        with proxy() as front:
            response = front.send("/anthropic/v1/messages")
            error = json.load(response)
    assert (response.status, error["type"], column(db, "cost_micros")) == (503, "error", [0])
    assert error["error"]["message"] == f"haltledger: {front.warnings[0]}"
    assert f"cannot reach the provider at http://{address} (" in front.warnings[0]


@pytest.mark.parametrize("who", ["program", "provider"])
def test_a_stream_passes_as_it_arrives_and_is_charged_when_cut(proxy, provider, db, who):
    first, was_read = CHAT.frames(CHAT.events())[0], threading.Event()

    def frames():
        yield first
        (was_read if who == "provider" else provider.closing).wait(30)
        raise ConnectionError

    provider.answers(streamed(frames()))
    with proxy() as front, front.send() as response:
        assert response.read(len(first)) == first
        was_read.set()
        if who == "provider":
            with pytest.raises(IncompleteRead):
                response.read()
    [(basis, output_tokens)] = column(db, "basis", "output_tokens")
    assert (basis, output_tokens, findings(db)) == ("estimated", 50, [])


@pytest.mark.parametrize("dialect", DIALECTS, ids=lambda dialect: dialect.name)
def test_a_halt_within_a_stream_is_the_sdks_error_and_is_final(proxy, provider, dialect):
    provider.answers(dialect.answer(True, [("a", "find", {}), ("b", "find", {})]))
    with proxy(max_tool_calls=1) as front:
        client = client_of(dialect.sdk, f"{front.url}/{dialect.sdk.__name__}")
        for _ in range(2):
            with pytest.raises(Exception, match="haltledger: limit_tool_calls") as error:
                list(dialect.create(client, HELLO, 50, model="house", stream=True))
            assert error.type.__module__.startswith(dialect.sdk.__name__)
        refused = front.send("/openai/models", None, method="GET")
    assert (refused.status, refused.getheader("x-should-retry")) == (400, "false")
    assert len(provider.requests) == 1


@pytest.mark.parametrize("texts", [[], ["Looking"]])
def test_a_halt_within_geminis_array_is_its_last_element(proxy, provider, monkeypatch, texts):
    monkeypatch.setenv("GOOGLE_GEMINI_BASE_URL", provider.url)
    chunks = [*map(chunk, texts), chunk(call("find"), call("look")), reply("")]
    provider.answers(Response(iter([json.dumps(chunks).encode()])))
    asked = {"contents": [{"parts": [{"text": "hi"}]}], "generationConfig": {"maxOutputTokens": 50}}
    with proxy(max_tool_calls=1) as front:
        answer = front.send("/gemini/v1beta/models/house:streamGenerateContent", json.dumps(asked))
        *passed, last = json.loads(answer.read())
    assert passed == chunks[: len(texts)]
    assert "haltledger: limit_tool_calls" in last["error"]["message"]
