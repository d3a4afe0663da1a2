"""Deliver the outbox, at least once.

A message is claimed for a little longer than an attempt can take, and deleted only after a 2xx
answer. So two processes share the work, and what a killed one had claimed comes due again. Each
endpoint has its own task and connections, and each message its own back-off.
"""

import asyncio
import logging
import random
import time
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import asynccontextmanager, closing
from typing import Any, TypeVar

import aiohttp

from ledger.admin.approvals import record_expiry
from ledger.context import LedgerContext
from ledger.errors import LedgerError
from ledger.log import outbox
from ledger.log.store import Store
from ledger.queries.expired import expired_runs
from ledger.webhooks.alert import read_alert
from ledger.webhooks.attempt import TIMEOUT_SECONDS, Failure, new_session, send
from ledger.webhooks.endpoint import Endpoint

T = TypeVar("T")

POLL_SECONDS = 0.5
EXPIRY_POLL_SECONDS = 60.0
CLAIM_MS = (TIMEOUT_SECONDS + 5) * 1_000
MOST_IN_FLIGHT = 8  # for each endpoint
FIRST_WAIT_MS, LONGEST_WAIT_MS = 2_000, 15 * 60_000
MOST_ATTEMPTS = 300  # about three days of them, so time without a `serve` uses none up
# Each attempt costs two commits, which a dead endpoint's backlog must not take from the agents.
BUSY_REST_SECONDS = 4.0
_OUTAGE_REST_SECONDS, _RENEW_SECONDS, _STOP_SECONDS = 5, 3_600, 2

_log = logging.getLogger("haltledger")


def subscribe(store: Store, endpoints: Sequence[Endpoint]) -> None:
    """From now on, every writer queues messages for these endpoints."""
    for endpoint in endpoints:
        if outbox.subscribe(store, endpoint.name, endpoint.settings.events):
            _log.warning(
                "webhook %s was not served for %d days, so it missed what happened after them",
                endpoint.name,
                outbox.KEEP_DAYS,
            )


@asynccontextmanager
async def delivering(
    open_context: Callable[[], LedgerContext], endpoints: Sequence[Endpoint], console_url: str
) -> AsyncIterator[None]:
    """Deliver to subscribed endpoints while the block is open, and keep them subscribed."""
    if not endpoints:
        yield
        return
    with (
        closing(open_context()) as context,
        ThreadPoolExecutor(2, "haltledger-webhooks") as threads,
    ):
        senders = [_Sender(context.store, threads, each, console_url) for each in endpoints]
        tasks = [asyncio.create_task(sender.run()) for sender in senders]
        if any("approval.expired" in each.settings.events for each in endpoints):
            tasks.append(asyncio.create_task(_record_expiries(context, threads)))
        try:
            yield
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)


async def _record_expiries(context: LedgerContext, threads: Executor) -> None:
    """An expiry has no event, and so no message, until some process touches its run."""

    def record() -> None:
        for run_id in expired_runs(context.store):
            try:
                record_expiry(context, run_id)
            except LedgerError as error:
                _log.error("the expiry of run %s is not recorded: %s", run_id, error)

    while True:
        try:
            await asyncio.get_running_loop().run_in_executor(threads, record)
        except Exception as error:
            _log.error("cannot look for expired approvals: %s", error)
        await asyncio.sleep(EXPIRY_POLL_SECONDS)


def wait_after_ms(attempts: int, failure: Failure) -> int | None:
    """How long until the next attempt, or None to give up."""
    if attempts >= MOST_ATTEMPTS:
        return None
    doubled = FIRST_WAIT_MS * 2 ** (attempts - 1)
    wait = min(max(doubled, failure.retry_after_seconds * 1_000), LONGEST_WAIT_MS)
    return int(wait * random.uniform(1, 1.2))  # so that what failed together does not return so


class _Sender:
    """Delivers to one endpoint."""

    def __init__(
        self, store: Store, threads: Executor, endpoint: Endpoint, console_url: str
    ) -> None:
        self._store, self._threads = store, threads
        self._endpoint, self._name, self._console_url = endpoint, endpoint.name, console_url
        self._in_flight: set[asyncio.Task[None]] = set()
        self._renew_at = time.monotonic() + _RENEW_SECONDS

    async def run(self) -> None:
        async with new_session() as session:
            try:
                while True:
                    await self._start_what_is_due(session)
                    await self._wait_for_room_or_news()
            finally:
                await self._stop()

    async def _start_what_is_due(self, session: aiohttp.ClientSession) -> None:
        try:
            if time.monotonic() >= self._renew_at:
                await self._in_store(subscribe, [self._endpoint])
                self._renew_at = time.monotonic() + _RENEW_SECONDS
            if room := MOST_IN_FLIGHT - len(self._in_flight):
                times_ms = CLAIM_MS, self._endpoint.settings.group_seconds * 1_000
                for message in await self._in_store(outbox.claim, self._name, room, *times_ms):
                    self._in_flight.add(task := asyncio.create_task(self._try(session, message)))
                    task.add_done_callback(self._in_flight.discard)
        except Exception as error:
            self._log_error(error)
            await asyncio.sleep(_OUTAGE_REST_SECONDS)

    async def _wait_for_room_or_news(self) -> None:
        if self._in_flight:
            first = asyncio.FIRST_COMPLETED
            await asyncio.wait(self._in_flight, timeout=POLL_SECONDS, return_when=first)
        else:
            await asyncio.sleep(POLL_SECONDS)

    async def _try(self, session: aiohttp.ClientSession, message: outbox.Message) -> None:
        try:
            if (failure := await self._send(session, message)) is None:
                await self._in_store(outbox.mark_delivered, message)
            else:
                await self._note_failure(message, failure)
        except Exception as error:  # the claim runs out, and the message is sent again
            self._log_error(error)

    async def _send(
        self, session: aiohttp.ClientSession, message: outbox.Message
    ) -> Failure | None:
        try:
            place = message.stream, message.version
            alert = await self._in_store(read_alert, *place, self._console_url)
        except Exception as error:
            self._log_error(error)
            return Failure("its event could not be read; the log of serve has the cause")
        return await send(session, self._endpoint, alert._replace(alerts=message.alerts))

    async def _note_failure(self, message: outbox.Message, failure: Failure) -> None:
        wait_ms = wait_after_ms(message.attempts, failure)
        await self._in_store(outbox.mark_failed, message, failure.cause, wait_ms)
        then = f"it is given up; to send it again: haltledger webhooks retry {self._name}"
        if wait_ms is not None:
            then = f"the next is in {wait_ms / 1_000:.0f} s"
        _log.warning(
            "webhook %s: attempt %d at event %d of %s failed: %s; %s",
            *(self._name, message.attempts, message.version, message.stream, failure.cause, then),
        )
        if failure.is_busy:
            await asyncio.sleep(BUSY_REST_SECONDS)

    async def _stop(self) -> None:
        """Give attempts a moment to end, since one that is cut short is sent again."""
        if self._in_flight:
            _, late = await asyncio.wait(self._in_flight, timeout=_STOP_SECONDS)
            for task in late:
                task.cancel()
            await asyncio.gather(*late, return_exceptions=True)

    async def _in_store(self, work: Callable[..., T], *arguments: Any) -> T:
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(self._threads, work, self._store, *arguments)

    def _log_error(self, error: Exception) -> None:
        unexpected = None if isinstance(error, LedgerError) else error
        _log.error("webhook %s: %s", self._name, error, exc_info=unexpected)
