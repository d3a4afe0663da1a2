"""A recorded attempt at a model, as the HTTP response that its client got."""

from collections.abc import AsyncIterator, Iterable, Iterator
from typing import Any, NamedTuple

from ledger.http.guard import stream_type
from ledger.http.holdback import Holdback
from ledger.http.stream_parser import StreamParser
from ledger.providers import aws_frames
from ledger.providers.base import Json, WireFormat, dig
from ledger.replay.recorded_run import RecordedCall, Recording
from ledger.replay.tool_results import error_of
from projections import events as ev

RETRY_WAIT_MS = 1  # a replay need not wait as the recording did
_STREAM_TYPES = {
    "sse": "text/event-stream",
    "lines": "application/x-ndjson",
    "array": "application/json",
    "aws": aws_frames.CONTENT_TYPE,
}


class Sent(NamedTuple):
    """A request that the replayed code has made."""

    http: Any  # httpx2 or httpx
    wire: WireFormat
    body: Json
    is_async: bool


def response_to(sent: Sent, call: RecordedCall, recording: Recording) -> Any:
    """Build the response that `call` got, or raise the error that it met."""
    http, wire, outcome = sent.http, sent.wire, call.outcome
    assert isinstance(outcome, ev.ModelCompleted | ev.ModelFailed)
    said = recording.exact(outcome.error).value()
    headers = {"content-type": "application/json"}
    reply = recording.exact(getattr(outcome, "reply", None))
    value, request_id = reply.value(), outcome.request_id
    # Where no header named the request, the log has the reply's own id.
    if (
        request_id
        and request_id.isascii()
        and request_id not in (dig(value, "id"), dig(value, "responseId"))
    ):
        headers |= dict.fromkeys(("x-request-id", "request-id", "x-amzn-requestid"), request_id)

    if isinstance(outcome, ev.ModelFailed):
        if outcome.status is None and not call.was_retried:
            raise error_of(outcome.error_type, said, vars(http))
        # A client sleeps after a lost connection. Its caller sees neither that nor a 503 that is
        # retried, and a 503 can say how short the wait is.
        headers |= {
            "retry-after-ms": str(RETRY_WAIT_MS),
            "x-should-retry": str(call.was_retried).lower(),
        }
        content = str(said).encode(errors="backslashreplace")
        return http.Response(outcome.status or 503, headers=headers, content=content)

    if isinstance(value, str):  # it was no JSON
        return http.Response(200, headers=headers, content=value.encode())
    if not wire.read_request(sent.body).streamed:
        return http.Response(200, headers=headers, content=reply.data)
    error = error_of(outcome.error_type, said, vars(http)) if outcome.error_type else None
    chunks = wire.write_stream(sent.body, value or {}, is_whole=outcome.error is None)
    if outcome.error is not None and recording.state.started.rules >= 2:
        chunks = _as_passed_on(sent, chunks, error)
    body = stream_type(_Body, http.AsyncByteStream if sent.is_async else http.SyncByteStream)
    headers["content-type"] = _STREAM_TYPES[wire.framing]
    return http.Response(200, headers=headers, stream=body(chunks, error))


def _as_passed_on(sent: Sent, chunks: Iterable[bytes], error: Exception | None) -> Iterator[bytes]:
    """A broken stream's tool calls were withheld from the recorded code, and so they are again."""
    if (assembler := sent.wire.assembler(sent.body)) is None:
        return
    parser = StreamParser(sent.wire.framing, assembler)
    holdback = Holdback(parser, sent.http.RemoteProtocolError, None)
    yield from map(holdback.feed, chunks)
    yield holdback.release(parser.closing and not sent.wire.read_reply(parser.body()).error, error)


class _Body:
    """A recorded stream, which ends in the error that cut it, if one did."""

    def __init__(self, chunks: Iterable[bytes], error: Exception | None) -> None:
        self._chunks, self._error = chunks, error

    def __iter__(self) -> Iterator[bytes]:
        yield from self._chunks
        if self._error is not None:
            raise self._error

    async def __aiter__(self) -> AsyncIterator[bytes]:
        for chunk in self:
            yield chunk
