"""The gate as a blocking HTTP transport. It sits below the SDK, so it sees every retry."""

import sys
from collections.abc import Generator, Iterator
from contextlib import closing, suppress
from typing import Any, Self

from ledger.errors import Halted
from ledger.gate.background import in_background, is_collecting
from ledger.providers.deadline import within
from ledger.providers.guard import Guard, Passage, stream_type


class GuardedTransport:
    def __init__(self, inner: Any, guard: Guard) -> None:
        self.inner, self._guard = inner, guard

    def handle_request(self, request: Any) -> Any:
        with self._guard.as_sdk_errors():
            if (playback := self._guard.playback()) is not None:
                return playback.respond(request, self._guard)
            if self._guard.lets_pass(request):
                return self.inner.handle_request(request)
            return self._exchange(request)

    def close(self) -> None:
        self.inner.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _exchange(self, request: Any) -> Any:
        guard, upstream = self._guard, None
        if guard.has_json_body(request):
            request.read()
        run, exchange = guard.begin(request)
        try:
            parts = self._send(guard.outgoing(request, exchange))
            if exchange.timeout is not None:
                parts = within(exchange.timeout, parts, guard.timed_out)
            upstream = next(parts)
            exchange.headers_came(upstream.status_code, upstream.headers)
            if exchange.tap or (exchange.is_opaque and upstream.is_success):
                body = stream_type(_Body, guard.http.SyncByteStream)
                return guard.response(upstream, body(guard, Passage(run, exchange), parts))
            content = b"".join(parts)
        except BaseException as error:
            with suppress(*() if isinstance(error, Exception) else (Halted,)):
                guard.no_reply(exchange, upstream, error).wait()
            if not guard.status_stands(upstream, error):
                raise
            content = b""
        guard.report_reply(exchange, upstream, content).wait()
        return guard.whole(exchange, upstream, content)

    def _send(self, request: Any) -> Generator[Any]:
        """Yield the response, and then its body, decompressed."""
        with closing(self.inner.handle_request(request)) as upstream:
            yield upstream
            yield from upstream.iter_bytes()


class _Body:
    def __init__(self, guard: Guard, passage: Passage, chunks: Generator[bytes]) -> None:
        self._guard, self._passage, self._chunks = guard, passage, chunks

    def __iter__(self) -> Iterator[bytes]:
        passage = self._passage
        with self._guard.as_sdk_errors():
            while True:
                try:
                    chunk = next(self._chunks)
                except StopIteration:
                    break
                except Exception as error:
                    yield self._finish(error)
                    raise
                if ready := passage.feed(chunk):
                    yield ready
                if passage.is_complete:
                    yield self._finish()
            yield self._finish()

    def close(self) -> None:
        with self._guard.as_sdk_errors():
            try:
                if not self._passage.is_settled:
                    with suppress(Halted):  # it is in the log, and the next request raises it
                        self._passage.abandon().wait_on_exit(sys.exception())
            finally:
                if is_collecting():
                    in_background(self._chunks.close)  # it takes the lock of the client's pool
                else:
                    self._chunks.close()

    def _finish(self, error: Exception | None = None) -> bytes:
        self._passage.finish(error).wait()
        return self._passage.release()
