"""What a run remembers of earlier requests saves work, and changes no result."""

import gc
import json
import tracemalloc

import httpx2
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ledger import Ledger
from ledger.gate.tool_tracker import ToolTracker
from ledger.http.guard import Guard
from ledger.http.wrap import guard_http_client
from ledger.log import parsed_item
from ledger.providers.request_parser import RequestParser, parse_afresh, write_body
from tests.support.clock import Clock
from tests.support.provider import chat_reply
from tests.support.random_traffic import FORMATS, recorded

CALLS = 25
# Spliced into a request, these make other JSON, or none.
FRAGMENTS = st.sampled_from(
    [b"", b" ", b",", b"]", b"}", b"{}", b",1", b',"m":[{}]', b'"', b"\\", b"\xc3", b"\xed\xa0\x80"]
)
REQUEST = '{"é":"ü","m":[{"a":1},{"a":1.0}, {"ttl": "1h"},{"a":"é"}],"input_audio":[{"a":1}]}'


@pytest.mark.parametrize("seed", [2, 3])
@pytest.mark.parametrize("name", FORMATS)
def test_a_run_sends_and_stores_the_same_as_with_no_shortcut(tmp_path, monkeypatch, name, seed):
    monkeypatch.setattr(parsed_item, "_ITEMS_BETWEEN_CHECKPOINTS", seed - 1)  # these are short
    quick = recorded(str(tmp_path / "quick.db"), FORMATS[name], seed, CALLS)
    monkeypatch.setattr(RequestParser, "parse", lambda _, content: parse_afresh(content))
    monkeypatch.setattr(
        ToolTracker, "results_in", lambda _, wire, body, position: list(wire.read_results(body))
    )
    afresh = recorded(str(tmp_path / "afresh.db"), FORMATS[name], seed, CALLS)

    assert len(quick["sent"]) == CALLS
    assert any(event.type == "tool.finished" for event in quick["events"])
    assert quick == afresh


@settings(max_examples=100, derandomize=True)
@given(st.lists(st.tuples(st.integers(0, len(REQUEST) + 3), st.integers(0, 9), FRAGMENTS)))
def test_a_damaged_request_reads_the_same_whatever_came_before(edits):
    parser, whole = RequestParser(), REQUEST.encode()
    for at, length, fragment in edits:
        for content in whole, whole[:at] + fragment + whole[at + length :]:
            (body, marks), expected = parser.parse(content), parse_afresh(content)
            compact = json.dumps(expected.body, ensure_ascii=False, separators=(",", ":"))

            assert (repr(body), marks) == (repr(expected.body), expected.marks)
            assert write_body(body) == compact.encode(errors="backslashreplace")


def test_a_message_is_read_once_though_those_around_it_change():
    parser = RequestParser()
    first = parser.parse(b'{"messages":[{"n":1},{"n":2},{"n":3}]}').body["messages"]
    parser.parse(b'{"messages":[{"other":"conversation"}]}')
    later = parser.parse(b'{"messages":[{"n":0},{"n":2},{"n":3},{"n":4}]}').body["messages"]

    assert later[1] is first[1] and later[2] is first[2]


def test_each_of_two_growing_conversations_goes_on_from_its_own_start():
    parser, read = RequestParser(), []

    def extend(earlier, items):
        read.append(len(items))
        return earlier + [item["said"] for item in items]

    for length in range(100, 140):
        for agent in "ab":
            said = ["Begin.", *(f"{agent}{number}" for number in range(length))]
            messages = [{"said": each} for each in said]
            messages[-1]["cache_control"] = {"ttl": "1h"} if length % 2 else {}
            body, marks = parser.parse(json.dumps({"messages": messages}).encode())

            assert parsed_item.fold_once(extend, [], body["messages"]) == said
            assert ("long_cache" in marks) == bool(length % 2)
        if length == 101:
            read.clear()

    assert max(read) < 12


def test_memory_does_not_grow_with_the_number_of_requests():
    parser = RequestParser()
    gc.collect()
    tracemalloc.start()
    try:
        for number in range(500):
            parser.parse(json.dumps({"messages": [{"content": f"{number:>20000}"}]}).encode())
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()

    assert peak_bytes < 1_000_000  # of the 10 MB that were read


def growing_chat(run, requests, new_messages, chars):
    """Hold one conversation, and return the size of its last request."""
    reply = httpx2.MockTransport(lambda request: httpx2.Response(200, json=chat_reply()))
    plain = httpx2.Client(base_url="http://127.0.0.1", transport=reply)
    client, messages = guard_http_client(plain, Guard(httpx2, run)), []
    for number in range(requests * new_messages):
        messages.append({"role": "user", "content": f"{number:>{chars}}"})
        if len(messages) % new_messages == 0:
            client.post("/chat/completions", json={"model": "house", "messages": messages})
    return len(json.dumps(messages))


def traced_bytes():
    gc.collect()
    return tracemalloc.get_traced_memory()[0]


@pytest.fixture
def traced_book(tmp_path):
    with Ledger(str(tmp_path / "ledger.db"), clock=Clock()) as book:
        with book.run("loads all that a call needs") as run:
            growing_chat(run, 2, 1, 1)
        tracemalloc.start()
        yield book
        tracemalloc.stop()


def test_a_run_holds_a_few_copies_of_its_conversation_and_one_after_its_end(traced_book):
    with traced_book.run("long") as run:
        size_bytes = growing_chat(run, 10, 2, 50_000)
        during = traced_bytes()

    assert during < 6 * size_bytes
    assert traced_bytes() < 1.5 * size_bytes  # though `run` is still at hand


def test_a_short_message_takes_little_memory(traced_book):
    with traced_book.run("many") as run:
        growing_chat(run, 2, 500, 20)

        assert traced_bytes() < 1_000 * 3_500


@pytest.mark.parametrize("colon", [":", ": ", " : ", "\n:\t"])
def test_a_long_cache_is_noticed_however_the_request_is_spaced(colon):
    body = {"messages": [{"content": [{"cache_control": {"ttl": "1h"}}]}]}
    content = json.dumps(body, separators=(",", colon)).encode()

    assert RequestParser().parse(content).marks == {"cache", "long_cache"}
