"""Book usage that comes after its call: in a poll, a resumed stream or the answer to a cancel.

The call is found in the ledger by its reply's id, so any run or process can be the one that asks.
Tools that come this way are admitted in the run that asks, as that is where they would run.
"""

from collections.abc import AsyncIterator, Iterator
from contextlib import AbstractContextManager, suppress
from functools import partial
from typing import Any, Protocol

from ledger.context import LedgerContext
from ledger.gate import operations
from ledger.gate.blocks import off_loop
from ledger.gate.call_results import RecordedError
from ledger.gate.draft import Draft
from ledger.gate.writer import RunWriter
from ledger.http.bodies import parse_body, without_credentials
from ledger.http.holdback import Holdback
from ledger.http.reply_price import PricedCall, price_reply
from ledger.http.stream_parser import StreamParser
from ledger.http.tool_admission import admit_tools, awaited_replies, has_admitted
from ledger.log.json_value import to_json
from ledger.prices import PriceQuery
from ledger.providers.base import Json, Reply, WireFormat
from ledger.providers.conversation import ConversationPosition
from ledger.providers.stated_cost import read_stated_cost
from projections.values import label

_PENDING_CALL = (
    "SELECT run_id, call FROM model_calls WHERE pending_id = ? ORDER BY started_at DESC, call DESC"
)


class ClientGuard(Protocol):
    """What a poll needs of the wrapped client that sent it."""

    def holdback(self, parser: StreamParser) -> Holdback: ...

    def as_sdk_errors(self) -> AbstractContextManager[None]: ...


class Poll:
    """One successful answer about an earlier reply, on its way to the caller."""

    def __init__(
        self,
        guard: ClientGuard,
        context: LedgerContext,
        asker: RunWriter | None,
        wire: WireFormat,
        query: PriceQuery,  # but for its model
        upstream: Any,
    ) -> None:
        self._context, self._asker, self._wire, self._query = context, asker, wire, query
        self.upstream = upstream
        is_stream = "event-stream" in upstream.headers.get("content-type", "")
        assembler = wire.assembler({}) if is_stream else None
        self._parser = StreamParser(wire.framing, assembler) if assembler else None
        self._guard, self._holdback = guard, guard.holdback(self._parser) if self._parser else None
        self._content = bytearray()

    def feed(self, chunk: bytes) -> bytes:
        """Return what the caller can have before the usage is booked."""
        if self._holdback is not None:
            return self._holdback.feed(chunk)
        self._content += chunk
        return b""

    @property
    def is_complete(self) -> bool:
        return self._parser is not None and self._parser.done

    def finish(self) -> bytes:
        """Book the usage if it has come, admit the tools, and return the rest of the answer."""
        with self._guard.as_sdk_errors():
            if self._parser is not None:
                self._parser.end()
            is_admitted = self._settle()
            return self._holdback.release(is_admitted) if self._holdback else bytes(self._content)

    def _settle(self) -> bool:
        """Return whether the caller may have the answer's tool calls."""
        parser, asker, reply = self._parser, self._asker, Reply()
        with suppress(Exception):  # an answer that we cannot read leaves the estimate standing
            body = parser.body() if parser else parse_body(bytes(self._content))
            reply, body = self._wire.read_reply(body), without_credentials(body)
        if not reply.id or reply.is_pending:
            return False
        self._book(label(reply.id), reply, body)
        if parser and (reply.error or parser.has_unreadable_tool or not parser.closing):
            return False
        if asker is not None and reply.tools:
            # To fetch a reply that was settled long ago is only to read it, unless it was refused.
            was_awaited = reply.id in awaited_replies(asker)
            is_refused = asker.state.stop_reason is not None
            is_cancelled = body.get("status") == "cancelled"
            if parser or ((was_awaited or is_refused) and not is_cancelled):
                asker.commit(partial(self._admit, asker, reply))
        return True

    def _admit(self, asker: RunWriter, reply: Reply, draft: Draft) -> None:
        if not has_admitted(asker, reply):
            position = ConversationPosition()
            position.reply_id, position.call = reply.id, asker.tools.lines.call_of(reply.id)
            admit_tools(asker, draft, reply, operations.current_step(draft, None), position)

    def _book(self, reply_id: str, reply: Reply, body: Json) -> None:
        calls = self._context.store.select(_PENDING_CALL, [reply_id])
        if not calls:
            return
        if self._asker is not None:
            awaited_replies(self._asker).add(reply.id)
        if not (reply.usage or reply.error):
            return
        # A local server may use an id twice, and then the asker's own call is the likeliest.
        writer = self._asker
        run_id, number = next((c for c in calls if writer and c[0] == writer.run_id), calls[0])
        if writer is None or writer.run_id != run_id:
            writer = RunWriter.load(self._context, run_id)
        operation = partial(self._replace_estimate, number, reply, body)
        writer.report(operation, f"the usage of model call {number}, from a poll").wait()

    def _replace_estimate(self, number: int, reply: Reply, body: Json, draft: Draft) -> None:
        if (call := draft.state.open_calls.get(number)) is None:
            return  # another poll was first
        sent = call.dispatched
        query = self._query._replace(model=sent.request.model)
        priced = PricedCall(self._context.prices, self._wire, query, sent.request, sent.at)
        # A gateway's headers give the cost of the poll, not of the call.
        given = price_reply(
            priced, reply, read_stated_cost(body.get("usage"), {}, is_stream=True), to_json(body)
        )
        has_counts = given.usage is not None and given.usage.input > 0
        if has_counts or given.stated_micros or given.failed_before_output:
            error = RecordedError.of(reply.error) if reply.error else None
            given = given._replace(request_id=call.request_id, error=error)
            operations.record_reply(draft, number, given)


class PollBody:
    """The body of a poll's answer for a blocking client."""

    def __init__(self, poll: Poll) -> None:
        self._poll = poll

    def __iter__(self) -> Iterator[bytes]:
        for chunk in self._poll.upstream.iter_bytes():
            yield self._poll.feed(chunk)
            if self._poll.is_complete:
                break
        yield self._poll.finish()

    def close(self) -> None:
        self._poll.upstream.close()


class AsyncPollBody:
    """The body of a poll's answer for an async client."""

    def __init__(self, poll: Poll) -> None:
        self._poll = poll

    async def __aiter__(self) -> AsyncIterator[bytes]:
        async for chunk in self._poll.upstream.aiter_bytes():
            if ready := self._poll.feed(chunk):
                yield ready
            if self._poll.is_complete:
                break
        yield await off_loop(self._poll.finish)

    async def aclose(self) -> None:
        await self._poll.upstream.aclose()
