"""No way of cutting a stream changes it, and no JSON crashes the ledger."""

import json
from contextlib import suppress
from itertools import pairwise

import httpx2
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ledger import Halted, Limits
from ledger.http.guard import Guard
from ledger.http.stream_parser import StreamParser
from ledger.http.wrap import guard_http_client
from ledger.providers.registry import format_for
from tests.ledger.providers.dialects import HELLO, MESSAGES, column
from tests.support.json_places import places
from tests.support.ledger_reader import findings

PATHS = {
    "chat": "/chat/completions",
    "responses": "/responses",
    "messages": "/v1/messages",
    "ollama": "/api/chat",
}
TOOL = ("c1", "find", {"order": "Ä1"})
SCALARS = st.sampled_from(
    [None, True, -1, 0, 2.5, 2**70, 1e308, float("nan"), "", "\0\ud800", "image", "web_search"]
)
KEYS = st.sampled_from(["type", "content", "text", "usage", "error", "id", "name", "\0"])
JSON = st.recursive(
    SCALARS, lambda inner: st.lists(inner) | st.dictionaries(KEYS, inner), max_leaves=4
)


@settings(max_examples=60)
@given(cuts=st.lists(st.integers(0, 2000)), line_end=st.sampled_from([b"\n", b"\r\n", b"\r"]))
def test_any_chunking_gives_the_same_bytes_and_the_same_reply(dialect, cuts, line_end):
    wire = format_for(PATHS[dialect.name])
    frames = dialect.frames(dialect.events([TOOL]))
    if line_end != b"\r" or wire.framing == "sse":
        frames = [frame.replace(b"\n", line_end) for frame in frames]
    body = b"".join(frames)
    wanted = b"".join(frame for frame in frames if b'"choices": []' not in frame)

    for edges in sorted([0, *cuts, len(body)]), range(len(body) + 1) if not cuts else (0, None):
        tap = StreamParser(wire.framing, wire.assembler({"stream": True}))
        passed = b"".join(tap.feed(body[start:end]) for start, end in pairwise(edges))
        reply = wire.read_reply(tap.body())
        assert passed + tap.release() == wanted
        assert (reply.usage.input, reply.usage.output) == (100, 10)
        [(_, name, arguments)] = reply.tools
        assert name == "find" and arguments in (TOOL[2], json.dumps(TOOL[2]))


def damaged(data, value):
    """A copy of `value` with a few of its parts replaced by any JSON."""
    root = [json.loads(json.dumps(value))]
    for holder, key in data.draw(st.lists(st.sampled_from(list(places(root))), max_size=6)):
        holder[key] = data.draw(JSON)
    return root[0]


def answering(run, replies, sent):
    def handle(request):
        sent.append(request.read())
        return httpx2.Response(200, content=replies.pop(0))

    plain = httpx2.Client(base_url="http://127.0.0.1", transport=httpx2.MockTransport(handle))
    plain.headers["content-type"] = "application/json"
    return guard_http_client(plain, Guard(httpx2, run))


def test_any_json_in_a_request_or_a_reply_is_recorded(book, db, dialect):
    conversation = [*HELLO, *dialect.turn(TOOL, "found")]
    request = {"model": "gpt-5", "messages": conversation, "input": conversation, "n": 1}
    request |= {"max_tokens": 900, "thinking": {"budget_tokens": 1}, "service_tier": "flex"}
    request |= {"tools": [{"type": "web_search", "max_uses": 1}], "options": {"num_predict": 5}}
    request |= {"stream_options": {}, "max_output_tokens": 20, "previous_response_id": "resp-1"}
    request |= {"fallbacks": [{"max_tokens": 900}]}
    sent, whole = [], dialect.reply([TOOL])
    if dialect is MESSAGES:
        kinds = ("message", "advisor_message", "fallback_message")
        work = [{"type": kind, "model": "claude-opus-5", **whole["usage"]} for kind in kinds]
        whole["usage"]["iterations"] = work

    @settings(max_examples=50)
    @given(st.data(), st.booleans())
    def exchange_twice(data, stream):
        def reply():
            if not stream:
                return json.dumps(damaged(data, whole)).encode()
            events = [damaged(data, dialect.events([TOOL]))]
            prefix, end = ("", "\n") if dialect.name == "ollama" else ("data: ", "\n\n")
            events = events[0] if isinstance(events[0], list) else events
            return "".join(prefix + json.dumps(event) + end for event in events).encode()

        with suppress(Halted), book.run("any", Limits(max_output_tokens_per_call=500)) as run:
            client = answering(run, [reply(), reply()], sent)
            for _ in range(2):
                body = json.dumps(damaged(data, request | {"stream": stream}))
                try:
                    client.post(PATHS[dialect.name], content=body)
                except httpx2.RemoteProtocolError as error:
                    assert "tool calls were not admitted" in str(error)

    exchange_twice()
    assert column(db, "outcome") == ["answered"] * len(sent) and findings(db) == []


@pytest.mark.parametrize("depth", [300, 700])
def test_a_deeply_nested_request_is_sent_as_it_was_written(book, db, depth):
    nested, sent = "[" * depth + "]" * depth, []
    with book.run("deep", Limits(max_output_tokens_per_call=5)) as run:
        body = f'{{"model":"house","messages":{nested}}}'
        answering(run, [b"{}"], sent).post("/chat/completions", content=body)
    assert sent[0].startswith(body[:-1].encode())
    assert column(db, "outcome") == ["answered"]
