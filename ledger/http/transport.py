"""The gate as a blocking HTTP transport. It sits below the SDK, so it sees every retry."""

import sys
from collections.abc import Generator, Iterator
from contextlib import closing, suppress
from typing import Any, Self

from ledger.background.threads import in_background, is_collecting
from ledger.errors import Halted
from ledger.gate.sender import Sender
from ledger.http.added_keys import Refusal
from ledger.http.guard import Guard, StreamedResponse, stream_type
from ledger.http.polls import PollBody
from ledger.http.signatures import sign_again
from ledger.http.time_limit import within

# A sender that runs none of the application's code before its next commit gives a function here,
# which takes over the duty to write a sound reply.
CARRY_EXTENSION = "haltledger_carry"


class GuardedTransport:
    """Puts each request of a blocking client through the gate."""

    def __init__(self, inner: Any, guard: Guard) -> None:
        self.inner, self._guard = inner, guard

    def handle_request(self, request: Any) -> Any:
        """Answer from a replay, pass on a free request, or else admit and send it."""
        with self._guard.as_sdk_errors():
            if (playback := self._guard.playback()) is not None:
                return playback.respond(request, self._guard.http)
            if self._guard.is_unmetered(request):
                body = stream_type(PollBody, self._guard.http.SyncByteStream)
                return self._guard.watch_poll(request, self.inner.handle_request(request), body)
            return self._send_guarded(request)

    def close(self) -> None:
        self.inner.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _send_guarded(self, request: Any, refusal: Refusal | None = None) -> Any:
        guard, upstream = self._guard, None
        if guard.has_json_body(request):
            request.read()
        run, attempt = guard.begin(request, refusal, Sender.here())
        try:
            sent = guard.outgoing(request, attempt)
            sign_again(request, sent, guard.signer)
            parts = self._send(sent)
            if attempt.timeout is not None:
                parts = within(attempt.timeout, parts, guard.timed_out)
            upstream = next(parts)
            attempt.on_headers(upstream.status_code, upstream.headers)
            if attempt.parser or (attempt.is_opaque and upstream.is_success):
                body = stream_type(_Body, guard.http.SyncByteStream)
                return guard.response(
                    upstream, body(guard, StreamedResponse(guard, run, attempt), parts)
                )
            content = b"".join(parts)
        except BaseException as error:
            outcome = guard.no_reply(attempt, upstream, error)
            if isinstance(error, Exception):
                outcome.wait()
            else:
                outcome.wait_on_exit(error)
            if not guard.has_error_status(upstream, error):
                raise
            content = b""
        outcome = guard.report_reply(attempt, upstream, content)
        if (carry := request.extensions.get(CARRY_EXTENSION)) and attempt.has_sound_reply:
            carry(outcome)
        else:
            outcome.wait()
        if attempt.refusal is not None:
            return self._send_guarded(request, attempt.refusal)
        return guard.finish_response(attempt, upstream, content)

    def _send(self, request: Any) -> Generator[Any]:
        """Yield the response, and then its body, decompressed."""
        with closing(self.inner.handle_request(request)) as upstream:
            yield upstream
            yield from upstream.iter_bytes()


class _Body:
    """A streamed body, whose outcome is durable before the caller gets its end."""

    def __init__(self, guard: Guard, streamed: StreamedResponse, chunks: Generator[bytes]) -> None:
        self._guard, self._streamed, self._chunks = guard, streamed, chunks

    def __iter__(self) -> Iterator[bytes]:
        streamed = self._streamed
        with self._guard.as_sdk_errors():
            while True:
                try:
                    chunk = next(self._chunks)
                except StopIteration:
                    break
                except Exception as error:
                    yield self._finish(error)
                    raise
                if ready := streamed.feed(chunk):
                    yield ready
                if streamed.is_complete:
                    yield self._finish()
            yield self._finish(has_ended=True)

    def close(self) -> None:
        with self._guard.as_sdk_errors():
            try:
                if not self._streamed.is_settled:
                    with suppress(Halted):  # it is in the log, and the next request raises it
                        self._streamed.abandon().wait_on_exit(sys.exception())
            finally:
                if is_collecting():
                    in_background(self._chunks.close)  # it takes the lock of the client's pool
                else:
                    self._chunks.close()

    def _finish(self, error: Exception | None = None, *, has_ended: bool = False) -> bytes:
        self._streamed.finish(error, has_ended=has_ended).wait()
        return self._streamed.release(error)
