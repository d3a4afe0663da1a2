"""No part of a streamed tool call reaches the client before the call is admitted and durable."""

from contextlib import suppress
from pathlib import Path

import httpx2
import pytest

from cli.main import main
from ledger import Halted, Limits
from ledger.http.holdback import Holdback
from ledger.http.stream_parser import StreamParser
from ledger.providers.registry import format_for
from tests.ledger.providers.dialects import CHAT, MESSAGES, RESPONSES, Caller, column, logged
from tests.ledger.providers.test_any_input import PATHS
from tests.support.ledger_reader import findings
from tests.support.provider import sse

TOOLS = [(f"c{n}", "touch", {"n": n}) for n in range(3)]
RAN = Path("ran")


def act_eagerly(parts, db):
    """A client that starts a tool at the first sight of it, and notes how many were logged."""
    for part in parts:
        if "touch" in repr(part) and not RAN.exists():
            RAN.write_text(str(len(column(db, "name", table="tool_calls"))))


def parser_for(dialect, **request):
    wire = format_for(PATHS[dialect.name])
    request |= {"stream": True, "stream_options": {"include_usage": True}}
    return wire, StreamParser(wire.framing, wire.assembler(request))


@pytest.mark.parametrize("limit", [2, 3])
def test_a_tool_is_seen_only_once_all_are_in_the_log(ask, book, db, provider, limit):
    provider.answers(ask.dialect.answer(True, TOOLS))
    with suppress(Halted), book.run("eager", Limits(max_tool_calls=limit)):
        act_eagerly(ask(stream=True), db)
    assert RAN.read_text() == "3" if limit == 3 else not RAN.exists()
    assert findings(db) == []


@pytest.mark.parametrize("ending", ["hangs up", "ends", "error", "garbled", "cancelled", "left"])
def test_a_broken_stream_fails_and_gives_no_tool(ask, book, db, provider, ending):
    dialect = ask.dialect
    frames = dialect.frames(dialect.events(TOOLS))
    end = {"chat": -3, "messages": -2}.get(dialect.name, -1)
    if ending == "garbled":
        first = next(n for n, frame in enumerate(frames) if b"touch" in frame)
        frames[first] = frames[first].replace(b'"touch"', b"touch")

    def chunks():
        yield from frames[:end] if ending in ("hangs up", "ends", "error") else frames
        if ending == "hangs up":
            raise ConnectionError
        if ending == "error":
            yield from dialect.frames([dialect.error_event()])

    provider.answers(dialect.stream(chunks()))
    with suppress(Halted), book.run("broken") as run:
        parts = ask(stream=True)
        next(parts)
        if ending == "cancelled":
            main(["--db", db, "cancel", run.id])
        if ending != "left":
            with suppress(Exception):
                act_eagerly(parts, db)
                pytest.fail("the reply looked whole")
    with suppress(Exception):
        act_eagerly(parts, db)
    assert not RAN.exists() and logged(db, run, "tool.started") == [] and findings(db) == []


def test_text_passes_at_once_and_the_rest_keeps_its_bytes(dialect):
    frames = dialect.frames(dialect.events(TOOLS))
    first = next(n for n, frame in enumerate(frames) if b"touch" in frame)
    _, parser = parser_for(dialect)
    assert [parser.feed(frame) for frame in frames] == frames[:first] + [b""] * len(frames[first:])
    assert parser.release() == b"".join(frames[first:])


def test_keep_alives_overtake_a_held_call_and_are_made_up_only_if_asked():
    frames = MESSAGES.frames(MESSAGES.events(TOOLS))
    for seconds, filler in (None, b""), (0, b": keep-alive\n\n"):
        holdback = Holdback(parser_for(MESSAGES)[1], httpx2.RemoteProtocolError, seconds)
        holdback.feed(b"".join(frames[:5]))
        for ping in b": busy\n\n", *sse({"type": "ping"}):
            assert holdback.feed(ping) == ping
        assert holdback.feed(frames[5]) == filler


def test_a_call_after_the_end_is_never_passed_on():
    frames = MESSAGES.frames(MESSAGES.events())
    _, parser = parser_for(MESSAGES)
    late = MESSAGES.frames(MESSAGES.events(TOOLS))[4]
    assert parser.feed(b"".join([*frames, late])) + parser.release() == b"".join(frames)


@pytest.mark.parametrize(
    ("item", "is_held"),
    [
        *(
            ({"type": f"{kind}_call"}, True)
            for kind in (
                "function",
                "custom_tool",
                "local_shell",
                "shell",
                "apply_patch",
                "computer",
            )
        ),
        ({"type": "tool_search_call", "execution": "client"}, True),
        ({"type": "tool_search_call", "execution": "server"}, False),
        ({"type": "shell_call", "environment": {"type": "container_reference"}}, False),
        ({"type": "web_search_call"}, False),
        ({"type": "mcp_call"}, False),
    ],
)
def test_only_items_that_the_client_runs_wait_and_each_is_counted(item, is_held):
    wire, parser = parser_for(RESPONSES)
    added = {"type": "response.output_item.added", "output_index": 0, "item": item}
    last = {"type": "response.completed", "response": {"output": [{"type": "message"}]}}
    assert (parser.feed(b"".join(sse(added, last))) == b"") is is_held
    assert len(wire.read_reply(parser.body()).tools) == is_held


@pytest.mark.parametrize("has_room", [False, True])
def test_an_old_function_call_in_a_second_choice_is_judged(book, db, provider, has_room):
    call = {"function_call": {"name": "touch", "arguments": "{}"}, "content": "Now."}
    choices = [
        {"index": 0, "delta": {"content": "No."}, "finish_reason": "stop"},
        {"index": 1, "delta": call},
        {"index": 1, "delta": {}, "finish_reason": "function_call"},
    ]
    provider.answers(CHAT.stream(sse(*({"choices": [c]} for c in choices), "[DONE]")))
    with Caller(book, provider, CHAT) as ask, suppress(Halted):
        with book.run("two", Limits(max_tool_calls=1 + has_room)) as run:
            with run.tool_call("look", {}) as earlier:
                earlier.record("ok")
            act_eagerly(ask(stream=True, n=2), db)
    assert RAN.read_text() == "2" if has_room else not RAN.exists()


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("limit", [2, 3])
def test_a_background_reply_is_judged_once(book, db, provider, is_async, stream, limit):
    queued = RESPONSES.reply(usage=None) | {"status": "queued"}
    resumed = RESPONSES.stream(RESPONSES.frames(RESPONSES.events(TOOLS)[2:]))
    provider.answers(queued, resumed if stream else RESPONSES.reply(TOOLS))
    with Caller(book, provider, RESPONSES, is_async) as ask, suppress(Halted):
        with book.run("later", Limits(max_tool_calls=limit)):
            ask(background=True)
            for _ in range(2):
                with suppress(Halted):
                    got = ask.wait(ask.client.responses.retrieve("resp-1", stream=stream))
                    parts = ask._parts(got) if stream and is_async else got
                    act_eagerly(parts if stream else [got], db)
    assert RAN.read_text() == "3" if limit == 3 else not RAN.exists()
    assert len(column(db, "name", table="tool_calls")) == (3 if limit == 3 else 0)
    assert column(db, "basis") == ["reported"] and findings(db) == []
