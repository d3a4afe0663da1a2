"""The gate as an async HTTP transport. Every write to the log happens off the event loop."""

import asyncio
import sys
from collections.abc import AsyncIterator, Awaitable
from contextlib import suppress
from functools import partial
from typing import Any, Self, TypeVar

from ledger.errors import Halted
from ledger.gate.blocks import off_loop
from ledger.gate.sender import Sender
from ledger.http.added_keys import Refusal
from ledger.http.guard import Guard, StreamedResponse, stream_type
from ledger.http.polls import AsyncPollBody
from ledger.http.signatures import sign_again_async

T = TypeVar("T")


class AsyncGuardedTransport:
    """Puts each request of an async client through the gate."""

    def __init__(self, inner: Any, guard: Guard) -> None:
        self.inner, self._guard = inner, guard

    async def handle_async_request(self, request: Any) -> Any:
        """Answer from a replay, pass on a free request, or else admit and send it."""
        with self._guard.as_sdk_errors():
            if (playback := self._guard.playback()) is not None:
                return await playback.arespond(request, self._guard.http)
            if self._guard.is_unmetered(request):
                body = stream_type(AsyncPollBody, self._guard.http.AsyncByteStream)
                upstream = await self.inner.handle_async_request(request)
                return self._guard.watch_poll(request, upstream, body)
            return await self._send_guarded(request)

    async def aclose(self) -> None:
        await self.inner.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()

    async def _send_guarded(self, request: Any, refusal: Refusal | None = None) -> Any:
        guard, upstream = self._guard, None
        if guard.has_json_body(request):
            await request.aread()
        run, attempt = await off_loop(partial(guard.begin, request, refusal, Sender.here()))
        bounded = _Deadline(guard, attempt.timeout)
        try:
            sent = guard.outgoing(request, attempt)
            await sign_again_async(request, sent, guard.signer)
            upstream = await bounded(self.inner.handle_async_request(sent))
            attempt.on_headers(upstream.status_code, upstream.headers)
            if attempt.parser or (attempt.is_opaque and upstream.is_success):
                body = stream_type(_Body, guard.http.AsyncByteStream)
                streamed = StreamedResponse(guard, run, attempt)
                return guard.response(upstream, body(guard, streamed, upstream, bounded))
            content = await bounded(upstream.aread())
        except BaseException as error:
            try:
                outcome = guard.no_reply(attempt, upstream, error)
                if isinstance(error, Exception):
                    await outcome.wait_async()
                elif isinstance(error, GeneratorExit):  # its coroutine is closed, and may not await
                    outcome.leave()
                else:
                    await outcome.leave_async()
            finally:
                if upstream is not None:
                    await upstream.aclose()
            if not guard.has_error_status(upstream, error):
                raise
            content = b""
        await guard.report_reply(attempt, upstream, content).wait_async()
        if attempt.refusal is not None:
            return await self._send_guarded(request, attempt.refusal)
        return guard.finish_response(attempt, upstream, content)


class _Deadline:
    """Ends each wait of one attempt when the run's time is up."""

    def __init__(self, guard: Guard, seconds: float | None) -> None:
        self._guard = guard
        self._when = None if seconds is None else asyncio.get_running_loop().time() + seconds

    async def __call__(self, work: Awaitable[T]) -> T:
        try:
            async with asyncio.timeout_at(self._when) as limit:
                return await work
        except TimeoutError:
            if limit.expired():
                raise self._guard.timed_out() from None
            raise


class _Body:
    """A streamed body, whose outcome is durable before the caller gets its end."""

    def __init__(
        self, guard: Guard, streamed: StreamedResponse, upstream: Any, bounded: _Deadline
    ) -> None:
        self._guard, self._streamed, self._upstream, self._bounded = (
            guard,
            streamed,
            upstream,
            bounded,
        )

    async def __aiter__(self) -> AsyncIterator[bytes]:
        streamed, chunks = self._streamed, self._upstream.aiter_bytes()
        with self._guard.as_sdk_errors():
            while True:
                try:
                    chunk = await self._bounded(anext(chunks))
                except StopAsyncIteration:
                    break
                except Exception as error:
                    yield await self._finish(error)
                    raise
                except asyncio.CancelledError:
                    await self.aclose()  # an older SDK would leave it open, and its hold in place
                    raise
                if ready := streamed.feed(chunk):
                    yield ready
                if streamed.is_complete:
                    yield await self._finish()
            yield await self._finish(has_ended=True)

    async def aclose(self) -> None:
        with self._guard.as_sdk_errors():
            try:
                if not self._streamed.is_settled:
                    with suppress(Halted):  # it is in the log, and the next request raises it
                        outcome = self._streamed.abandon()
                        await outcome.wait_on_exit_async(sys.exception(), may_await=True)
            finally:
                await self._upstream.aclose()

    async def _finish(self, error: Exception | None = None, *, has_ended: bool = False) -> bytes:
        await self._streamed.finish(error, has_ended=has_ended).wait_async()
        return self._streamed.release(error)
