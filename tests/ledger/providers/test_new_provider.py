"""A provider is one class and one entry in the registry, even with its model in the path."""

import asyncio
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import httpx2
import pytest

from ledger import Driver, Halted, Ledger, Limits, Model, Price, ToolAgent
from ledger.providers.base import Assembler, Reply, RequestInfo, StreamState, WireFormat, usage_of
from ledger.providers.provider import Provider, Sdk
from ledger.providers.registry import PROVIDERS
from ledger.proxy.exec import gated_proxy
from ledger.proxy.upstreams import environment, read_upstreams
from ledger.queries.run.history import read_history

REPLY = {"said": "hello", "read": 10, "wrote": 2}


class ToyFormat(WireFormat):
    catalogue, framing = "", "lines"

    def __init__(self, model=None, streamed=False):
        self._model, self._streamed = model, streamed

    def for_path(self, path):
        found = re.search(r"/toys/([^/]+):(say|stream)$", path)
        return found and ToyFormat(found[1], found[2] == "stream")

    def model_name(self, body):
        return self._model

    def read_request(self, body):
        return RequestInfo(body.get("most"), self._streamed)

    def read_results(self, body):
        return iter(())

    def prepare(self, body, cap, host):
        return {"most": cap}

    def read_reply(self, body):
        return Reply(usage_of(body.get("read"), body.get("wrote")))

    def assembler(self, request):
        return ToyLines()

    def stream_events(self, request, reply, is_whole):
        return ({key: value} for key, value in reply.items())


class ToyLines(Assembler):
    def __init__(self):
        self._whole = {}

    def take(self, event):
        self._whole |= event
        return StreamState.DONE if "wrote" in event else StreamState.MORE

    def body(self, *, closed):
        return self._whole


class Toy(Provider):
    name, formats, free_paths = "toy", (ToyFormat(),), "toys/[^/]+:count"
    sdk = Sdk(__name__.partition(".")[0])
    url_variable, usual_url, key_variable = "TOY_URL", "http://127.0.0.1:1", "TOY_KEY"

    def chat_path(self, model):
        return f"/toys/{model}:say"

    def message(self, reply):
        return {"content": reply["said"]}

    def was_cut(self, reply):
        return False

    def results(self, results):
        return [{"content": result.content} for result in results]

    def error_body(self, status, code, message):
        return {"toy_error": code}


class ToyClient:
    def __init__(self, url):
        self._client = httpx2.Client(base_url=url, trust_env=False)

    def post(self, verb):
        return self._client.post(f"/toys/top:{verb}", json={"prompt": "hi"}).text


@pytest.fixture
def toy(monkeypatch):
    """A toy server, with its provider registered. It keeps the bodies that it gets."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            server.bodies.append(json.loads(self.rfile.read(int(self.headers["content-length"]))))
            lines = [dict([p]) for p in REPLY.items()] if "stream" in self.path else [REPLY]
            self.send_response(200)
            self.end_headers()
            self.wfile.write("".join(f"{json.dumps(line)}\n" for line in lines).encode())

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.bodies, server.url = [], f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setitem(PROVIDERS, "toy", Toy())
        monkeypatch.setenv("TOY_URL", server.url)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.fixture
def book(sqlite_db):
    with Ledger(sqlite_db, prices={"top": Price(input=1, output=10)}) as book:
        yield book


def charges(book, run_id):
    events = [event for _, event in read_history(book._context.store, run_id).entries]
    return [event.charge.cost_micros for event in events if event.type == "model.completed"]


def test_its_sdk_is_capped_charged_and_replayed(book, toy):
    client, heard = book.wrap(ToyClient(toy.url)), []

    def agent():
        with book.run("toy", Limits(max_output_tokens_per_call=50)) as run:
            heard.append(client.post("stream"))
        return run.id

    run_id = agent()
    assert charges(book, run_id) == [30]
    assert book.replay(run_id, agent).divergence is None
    assert heard == ['{"said": "hello"}\n{"read": 10}\n{"wrote": 2}\n'] * 2
    assert toy.bodies == [{"prompt": "hi", "most": 50}]


def test_its_free_endpoint_needs_no_run(book, toy):
    assert json.loads(book.wrap(ToyClient(toy.url)).post("count")) == REPLY


def test_the_driver_speaks_to_it(book, toy):
    outcome = Driver(book, ToolAgent(), model=Model("top", api="toy")).run("toy", "greet")
    assert (outcome.result, charges(book, outcome.run_id)) == ("hello", [30])


def test_the_proxy_serves_it_and_refuses_in_its_shape(book, toy):
    async def call_twice(run):
        upstreams = {"toy": read_upstreams({})["toy"]}
        async with gated_proxy(run, upstreams, print) as url:
            client = ToyClient(environment(url, upstreams, run.id)["TOY_URL"])
            return [json.loads(await asyncio.to_thread(client.post, "say")) for _ in range(2)]

    with pytest.raises(Halted), book.run("toy", Limits(max_steps=1)) as run:
        replies = asyncio.run(call_twice(run))
    assert replies == [REPLY, {"toy_error": "limit_steps"}]
