"""A provider that bills $0.30 a request never bills more than $0.90 of a $1.00 limit."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from ledger import Halted, Ledger, Limits, Price
from tests.ledger.providers.dialects import CHAT, HELLO, MESSAGES, client_of
from tests.support.ledger_reader import findings, rows
from tests.support.provider import Response

pytestmark = pytest.mark.parametrize("dialect", [CHAT, MESSAGES], ids=["openai", "anthropic"])


def spend(client, dialect):
    return dialect.create(client, HELLO, None, model="house")


def in_sequence(book, run, url, dialect):
    client = book.wrap(client_of(dialect.sdk, url))
    for _ in range(32):
        with suppress(Halted):
            spend(client, dialect)


def in_threads(book, run, url, dialect):
    client, start = book.wrap(client_of(dialect.sdk, url), run=run), threading.Barrier(32)

    def caller(_):
        start.wait()
        with suppress(Halted):
            spend(client, dialect)

    with ThreadPoolExecutor(32) as pool:
        list(pool.map(caller, range(32)))


def in_tasks(book, run, url, dialect):
    async def caller(client):
        with suppress(Halted):
            await spend(client, dialect)

    async def main():
        async with book.wrap(client_of(dialect.sdk, url, is_async=True)) as client:
            await asyncio.gather(*(caller(client) for _ in range(32)))

    asyncio.run(main())


@pytest.mark.parametrize(
    ("callers", "timeouts"), [(in_sequence, 0), (in_threads, 0), (in_tasks, 0), (in_sequence, 2)]
)
def test_no_more_than_three_requests_are_billed(
    db, provider, dialect, monkeypatch, callers, timeouts
):
    monkeypatch.setattr("ledger.http.retries.SDK_FIRST_BACKOFF_MS", 1)
    provider.answers(*[Response({}, 504)] * timeouts, dialect.reply(usage=(100, 300)))
    limits = Limits(max_cost="1.00", max_output_tokens_per_call=300)
    with Ledger(db, prices={"house": Price(input=0, output=1000)}) as book:
        with pytest.raises(Halted, match="limit_cost"), book.run("budget", limits) as run:
            callers(book, run, provider.url, dialect)

    assert [request.body["max_tokens"] for request in provider.requests] == [300] * 3
    assert rows(db, "SELECT cost_micros, estimated_micros FROM runs") == [
        (900_000, 300_000 * timeouts)
    ]
    assert findings(db) == []
