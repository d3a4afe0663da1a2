"""Streams reach the caller as they arrive, and are charged once however they end."""

import gc
import gzip
import json
import threading
from contextlib import suppress
from dataclasses import replace

import pytest

from ledger import Halted, Limits
from tests.ledger.providers.dialects import CHAT, Caller, column, logged
from tests.support.ledger_reader import findings
from tests.support.processes import PATIENCE_SECONDS
from tests.support.provider import Response

TOOL = ("c1", "find", {"order": "A1"})


def test_an_event_arrives_before_the_server_has_finished(ask, book, db, provider):
    first, *rest = ask.dialect.frames(ask.dialect.events())
    arrived = threading.Event()

    def chunks():
        yield first
        if arrived.wait(PATIENCE_SECONDS):
            yield from rest

    provider.answers(ask.dialect.stream(chunks()))
    with book.run("live", Limits(max_elapsed_time="1h")):
        parts = ask(stream=True)
        next(parts)
        assert column(db, "basis") == ["held"]
        arrived.set()
        list(parts)
        assert column(db, "basis") == ["reported"]


def test_a_stream_left_open_is_charged_at_the_end_and_stays_readable(ask, book, db, provider):
    body = b"".join(ask.dialect.frames(ask.dialect.events()))
    provider.answers(ask.dialect.stream([body[i : i + 50] for i in range(0, len(body), 50)]))
    with book.run("open"):
        whole = ask.whole(stream=True)
        parts = ask(stream=True)
        first = next(parts)
    assert [first, *parts] == whole
    assert column(db, "basis") == ["reported", "estimated"] and findings(db) == []


@pytest.mark.parametrize("ending", ["closed", "dropped", "collected"])
def test_an_abandoned_stream_is_charged_its_projection(book, db, provider, dialect, ending):
    provider.answers(dialect.answer(stream=True))
    with Caller(book, provider, dialect) as ask, book.run("abandoned") as run:
        holder = [ask(stream=True)]
        next(holder[0])
        if ending == "closed":
            holder[0].close()
            assert column(db, "basis") == ["estimated"]
        elif ending == "collected":
            holder.append(holder)
        del holder
        gc.collect(1)
    [completed] = logged(db, run, "model.completed")
    assert completed.charge.basis == "estimated" and findings(db) == []


@pytest.mark.parametrize("ending", ["hangs up", "ends", "reports an error"])
def test_a_cut_stream_is_charged_and_starts_no_tool(ask, book, db, provider, ending):
    dialect = ask.dialect
    events = dialect.events([TOOL])[: {"chat": -3, "messages": -2}.get(dialect.name, -1)]

    def chunks():
        yield from dialect.frames(events)
        if ending == "hangs up":
            raise ConnectionError
        if ending == "reports an error":
            yield from dialect.frames([dialect.error_event()])

    provider.answers(dialect.stream(chunks()))
    with book.run("cut") as run, suppress(Exception):
        ask.whole(stream=True)
    [completed] = logged(db, run, "model.completed")
    assert completed.charge.basis == "estimated" and completed.error
    assert logged(db, run, "tool.started") == [] and len(provider.requests) == 1


def test_compressed_and_crlf_replies_are_read(ask, book, db, provider):
    body = b"".join(ask.dialect.frames(ask.dialect.events()))
    zipped = {"content-encoding": "gzip"}
    provider.answers(
        ask.dialect.stream([body]),
        ask.dialect.stream([body.replace(b"\n", b"\r\n")]),
        replace(ask.dialect.stream(gzip.compress(body)), headers=zipped),
        Response(gzip.compress(json.dumps(ask.dialect.reply()).encode()), headers=zipped),
    )
    with book.run("encodings"):
        plain, crlf, compressed = (ask.whole(stream=True) for _ in range(3))
        assert ask().model == "house"
    assert plain == crlf == compressed
    assert column(db, "cost_micros") == [200] * 4


@pytest.mark.parametrize("stream", [False, True])
def test_a_malformed_reply_is_recorded_and_charged(book, db, provider, dialect, stream):
    bodies = [b"", b"<html>\xff", b'{"usage": {', b"[1]", b"data: {\n\n", b"[" * 100_000]
    provider.answers(*map(Response, bodies))
    with Caller(book, provider, dialect) as ask, book.run("malformed"):
        for _ in bodies:
            with suppress(Exception):
                ask.whole(stream=stream)
    assert column(db, "outcome", "basis") == [("answered", "estimated")] * len(bodies)
    assert findings(db) == []


def test_a_reply_that_cannot_be_decompressed_is_charged(book, db, provider, is_async):
    provider.answers(Response(b"not gzip", headers={"content-encoding": "gzip"}))
    with Caller(book, provider, CHAT, is_async, max_retries=0) as ask, book.run("garbled"):
        with pytest.raises(CHAT.sdk.APIConnectionError):
            ask()
    assert column(db, "basis") == ["estimated"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_reply_with_too_many_tools_never_arrives_whole(ask, book, db, provider, stream):
    tools = [(f"c{n}", "find", {"n": n}) for n in range(5)]
    provider.answers(ask.dialect.answer(stream, tools))
    with pytest.raises(Halted), book.run("tools", Limits(max_tool_calls=2)):
        with pytest.raises(Halted, match=r"0 started \+ 5 requested"):
            ask.whole(stream=stream)
    assert column(db, "basis") == ["reported"] and column(db, "name", table="tool_calls") == []
    assert findings(db) == []
