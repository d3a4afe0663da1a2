"""Each retry is an attempt of its own, and the time that remains bounds the whole call."""

import asyncio
import socket
import threading
from datetime import timedelta
from email.utils import format_datetime

import pytest

from ledger import Halted, Ledger, LedgerError, Limits
from tests.ledger.providers.dialects import CHAT, HELLO, MESSAGES, Caller, client_of, column, logged
from tests.support.ledger_reader import findings
from tests.support.processes import PATIENCE_SECONDS
from tests.support.provider import Response

retrying = pytest.mark.parametrize("dialect", [CHAT, MESSAGES], ids=["openai", "anthropic"])


def busy(status=429, **headers):
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    return Response({"error": {"message": "busy"}}, status, headers=headers)


@retrying
def test_timeouts_inside_the_sdk_are_attempts_of_one_step(book, db, provider, dialect, is_async):
    def script(request):
        if request.headers["x-stainless-retry-count"] != "2":
            provider.closing.wait()
        return dialect.reply()

    def time_out_only_the_silent_reads(request):
        is_answered = request.headers["x-stainless-retry-count"] == "2"
        request.extensions["timeout"]["read"] = PATIENCE_SECONDS if is_answered else 0.05
        return asyncio.sleep(0) if is_async else None

    provider.script = script
    with Caller(book, provider, dialect, is_async) as ask, book.run("retries"):
        ask.client._client.event_hooks["request"].append(time_out_only_the_silent_reads)
        ask()
    assert column(db, "step", "attempt", "outcome") == [
        (1, 1, "ambiguous"),
        (1, 2, "ambiguous"),
        (1, 3, "answered"),
    ]
    assert findings(db) == []


@retrying
def test_each_status_is_charged_and_retried_by_the_table(book, db, provider, dialect, is_async):
    statuses = (408, 409, 425, 429, 500, 502, 503, 504)
    provider.answers(*map(busy, statuses), Response(None), busy(400))
    with Caller(book, provider, dialect, is_async, max_retries=20) as ask:
        ask.client = ask.client.with_options(max_retries=10)
        with book.run("statuses"), pytest.raises(dialect.sdk.BadRequestError):
            ask()
    charged = [status for status, cost in column(db, "status", "cost_micros") if cost]
    assert charged == [408, 502, 504, None] and len(provider.requests) == 10


@retrying
@pytest.mark.parametrize("retries", [0, 4])
def test_a_copy_with_other_retries_logs_the_ones_that_it_makes(ask, book, db, provider, retries):
    provider.answers(busy(503))
    ask.client = ask.client.with_options(max_retries=retries)
    with book.run("copy") as run, pytest.raises(ask.dialect.sdk.APIStatusError):
        ask()
    assert len(logged(db, run, "retry.scheduled")) == retries == len(provider.requests) - 1


@retrying
def test_an_error_status_with_a_cut_body_reaches_the_sdk(ask, book, db, provider):
    def cut():
        yield b"{"
        raise ConnectionError

    provider.script = lambda request: Response(cut(), 429, headers={"retry-after": "0.002"})
    with book.run("cut"), pytest.raises(ask.dialect.sdk.RateLimitError):
        ask()
    assert column(db, "status", "cost_micros") == [(429, 0)] * 3


def test_no_connection_costs_nothing(book, db, provider, dialect, is_async):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        provider.url = f"http://127.0.0.1:{deaf.getsockname()[1]}"
        with Caller(book, provider, dialect, is_async) as ask, book.run("deaf"):
            with pytest.raises(Exception, match=r"(?i)connect"):
                ask()
    assert set(column(db, "outcome", "cost_micros")) == {("refused", 0)}


@retrying
def test_retry_after_is_honoured_only_within_its_range(ask, book, db, provider, clock):
    clock.advance(milliseconds=980)
    soon, late = (format_datetime(clock.now + timedelta(seconds=s), True) for s in (1, 4000))
    asked = ["0.03", soon, late, "3601", "-1", "nan", "soon"]
    provider.answers(*(r for a in asked for r in (busy(retry_after=a), ask.dialect.reply())))
    with book.run("waits") as run:
        for _ in asked:
            ask()
    assert [event.wait_ms for event in logged(db, run, "retry.scheduled")] == [30, 20, *[1] * 5]


@retrying
@pytest.mark.parametrize(
    ("limits", "seconds"), [(Limits(max_elapsed_time=50), "55"), (Limits(), "61")]
)
def test_a_wait_that_cannot_be_afforded_halts_at_once(ask, book, db, provider, limits, seconds):
    provider.answers(busy(retry_after=seconds))
    with pytest.raises(Halted), book.run("wait", limits) as run:
        with pytest.raises(Halted, match="model_unavailable"):
            ask()
    assert len(provider.requests) == 1 and logged(db, run, "retry.scheduled") == []
    assert findings(db) == []


@retrying
@pytest.mark.parametrize("server", ["silent", "drips", "drips a stream"])
def test_a_time_limit_bounds_the_whole_call(db, provider, dialect, is_async, server):
    def drip():
        while not provider.closing.wait(0.01):
            yield b" "

    def script(request):
        if server == "silent":
            provider.closing.wait()
        return Response(drip())

    provider.script = script
    with Ledger(db, prices={"house": {"input": 1, "output": 1}}) as book:
        with Caller(book, provider, dialect, is_async) as ask, pytest.raises(Halted):
            with book.run("slow", Limits(max_active_time=0.25)):
                with pytest.raises(Halted, match="limit_active_time"):
                    ask.whole(stream="stream" in server)
    assert column(db, "basis") == ["estimated"] and findings(db) == []


@pytest.mark.parametrize("stream", [False, True])
def test_a_cancelled_task_is_charged_its_projection(book, db, provider, dialect, stream):
    reached = threading.Event()

    def chunks():
        yield dialect.frames(dialect.events())[0]
        reached.set()
        provider.closing.wait()

    provider.answers(dialect.stream(chunks()) if stream else Response(chunks()))

    async def read(client):
        async for _ in await dialect.create(client, HELLO, 50, model="house", stream=stream):
            pass

    async def main():
        client = book.wrap(client_of(dialect.sdk, provider.url, True))
        async with client if hasattr(client, "__aenter__") else client._client:
            async with book.run("cancel"):
                task = asyncio.create_task(read(client))
                await asyncio.to_thread(reached.wait, PATIENCE_SECONDS)
                task.cancel()
                with pytest.raises(asyncio.CancelledError):
                    await task
                assert column(db, "basis") == ["estimated"]

    asyncio.run(main())
    assert len(provider.requests) == 1 and findings(db) == []


@pytest.mark.parametrize("writes", [0, 1], ids=["intent", "outcome"])
def test_a_failed_write_is_not_retried_by_the_sdk(ask, book, provider, monkeypatch, writes):
    provider.answers(ask.dialect.reply())
    store, tried = book._context.store, []
    append = store.append

    def failing(*arguments):
        tried.append(arguments[0][0].type)
        if len(tried) > writes:
            raise LedgerError("the disk is full")
        append(*arguments)

    with book.run("full"), monkeypatch.context() as patch:
        patch.setattr(store, "append", failing)
        with pytest.raises(LedgerError, match="the disk is full"):
            ask()
    # The ledger itself goes on trying to write an outcome, but no request is made again.
    assert (tried.count("step.started"), len(provider.requests)) == (1, writes)
    assert set(tried[1:]) == ({"model.completed"} if writes else set())
