"""One attempt at a provider, from its dispatch to its outcome. The caller does the network I/O."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

from ledger.background.outcomes import PendingOutcome
from ledger.frameworks.tools import is_an_agent_calling, tools_of_calling_agent
from ledger.gate import operations
from ledger.gate.call_results import ModelFailure, ModelReply, RecordedError
from ledger.gate.draft import Draft
from ledger.gate.handle import RunHandle, writer_of
from ledger.gate.line_tracker import Exchange, UnderWay
from ledger.gate.scope import callers_step
from ledger.gate.substitutes import with_substitutes
from ledger.gate.tool_evidence import Offer
from ledger.http.added_keys import Refusal
from ledger.http.bodies import parse_body, without_credentials
from ledger.http.reply_price import PricedCall, price_by_rules_1, price_reply
from ledger.http.request_reader import RawRequest, RequestReader
from ledger.http.retries import Retries, is_transient, retry_after_ms
from ledger.http.stream_parser import StreamParser
from ledger.http.tool_admission import admit_tools
from ledger.log.json_value import JsonValue, error_text, to_json
from ledger.providers.base import Assembler, Reply, WireFormat, dig, largest_counts
from ledger.providers.invoke_counts import InvokeCounts
from ledger.providers.messages import is_blank, read_outline
from ledger.providers.stated_cost import read_stated_cost
from projections import events as ev
from projections.charges import outcome_of_status
from projections.durations import MILLISECOND
from projections.requests import ModelRequest, ProceedRequest, RetryRequest

ABANDONED = "the caller closed the stream early"

_REQUEST_ID_HEADERS = ("x-request-id", "request-id", "apim-request-id", "x-amzn-requestid")
# A request with so low a cap only probes the provider or warms its cache, and wants no words.
_PROBE_OUTPUT_TOKENS = 16


@dataclass
class _Received:
    """A reply as it came, and what it says once that is read."""

    content: bytes
    error: object
    answer: tuple[ModelReply, Reply] | None = None


class Attempt:
    """One HTTP request to a model.

    `begin` checks the limits and records the request. Then record its outcome; only the first
    outcome is kept.
    """

    _asked: ModelRequest
    _admitted: operations.AdmittedCall

    def __init__(
        self, run: RunHandle, sent: RawRequest, retries: Retries, refusal: Refusal | None
    ) -> None:
        self._run, self._writer, self._sent, self._retries = run, writer_of(run), sent, retries
        self._outcome: PendingOutcome | None = None
        self._request_id: str | None = None
        self.parser: StreamParser | None = None
        self.retry_wait_ms: int | None = None  # set when a transient failure may be tried again
        self.retry_is_scheduled = False
        self.tools_are_admitted = False  # and durable
        self._is_error = False
        self._exchange: Exchange | None = None  # None where its line is not followed
        self._is_read = False
        self._received: _Received | None = None
        self._headers: Mapping[str, str] = {}
        self.opaque_counts = InvokeCounts({})
        self._request = RequestReader(self._writer, sent, refusal)
        self._offer = Offer({}, tools_of_calling_agent(), is_an_agent_calling())
        self.refusal: Refusal | None = None  # set when it is to be sent again, without keys of ours

    @classmethod
    def begin(
        cls, run: RunHandle, sent: RawRequest, retries: Retries, refusal: Refusal | None = None
    ) -> Self:
        """Return once the request is admitted and durable. Raises `Halted` if it is refused."""
        attempt = cls(run, sent, retries, refusal)
        attempt._request.read()
        attempt._offer = attempt._offer._replace(body=attempt._request.messages)
        attempt._admitted = attempt._dispatch()
        return attempt

    @property
    def timeout(self) -> float | None:
        """The seconds that the run's time limits leave for this attempt."""
        return self._admitted.timeout

    @property
    def is_opaque(self) -> bool:
        return self._request.wire is None

    @property
    def is_settled(self) -> bool:
        return self._outcome is not None

    @property
    def has_sound_reply(self) -> bool:
        """Whether a reply was reported, and is no error."""
        given = self._received and self._read_once(self._received)[0]
        return given is not None and given.error is None and not self._is_error

    def content(self) -> bytes | None:
        """The body to send, or None where the caller's own will do."""
        return self._request.content(self._admitted.max_output_tokens)

    def for_caller(self, part: bytes) -> bytes:
        """An SDK puts an error in its exception, which a tool's or the run's end may record."""
        is_error = self._is_error or (self.is_opaque and b'"error"' in part)
        return self._without_secrets(part) if is_error else part

    def _without_secrets(self, said: bytes) -> bytes:
        for secret in self._sent.secrets:
            said = said.replace(secret.encode(), b"[removed]")
        return said

    def on_headers(self, status: int, headers: Mapping[str, str]) -> None:
        """Note the reply's headers, and set `parser` if its body is a stream."""
        self._request_id = next(filter(None, map(headers.get, _REQUEST_ID_HEADERS)), None)
        self._headers = headers
        self.opaque_counts = InvokeCounts(headers if self.is_opaque else {})
        if self._request.wire is None or not 200 <= status < 300:
            return
        if self._request.info.streamed or "event-stream" in headers.get("content-type", ""):
            assembler = self._request.wire.assembler(self._request.body)
            framing = self._request.wire.framing_of(headers.get("content-type", ""))
            self.parser = StreamParser(framing, assembler) if assembler else None

    def record_reply(self, content: bytes = b"", error: object = None) -> PendingOutcome:
        """Report a reply: `content`, or the stream so far, which `error` may have cut short."""
        # The writer reads it, since the caller may be a finalizer or an event loop.
        received = self._received = _Received(content, error)
        read, number = partial(self._read_once, received), self._admitted.call

        def operation(draft: Draft) -> None:
            if (call := draft.state.open_calls.get(number)) is None:
                return
            given, reply = read()
            if (charge := operations.record_reply(draft, number, given)) is not None:
                self._request.learn(draft, reply.id, given.reply, charge)
            if self._exchange is not None and given.error is None:
                note = self._writer.tools.lines.answered
                draft.after_commit.append(
                    partial(note, self._exchange, reply.id, reply.tools, given.empty)
                )
            if draft.caller_has_left:
                return
            if self._can_run_tools(reply, error):
                admit_tools(
                    self._writer,
                    draft,
                    reply,
                    call.dispatched.step,
                    self._request.position,
                    self._offer,
                )
                draft.after_commit.append(partial(setattr, self, "tools_are_admitted", True))
            if isinstance(reply.error or error, Exception) and not draft.state.is_stopped:
                draft.check_or_halt(ProceedRequest())

        return self._settle(
            operation, lambda: operations.describe_reply(self._writer.state, number, read()[0])
        )

    def _can_run_tools(self, reply: Reply, error: object) -> bool:
        """Whether the caller is to get the reply's tools, which a broken stream's never does."""
        if self.parser is None:
            return True
        is_whole = self._is_read and self.parser.closing and not self.parser.has_unreadable_tool
        return is_whole and not reply.error and error is not ABANDONED

    def _read_once(self, received: _Received) -> tuple[ModelReply, Reply]:
        received.answer = received.answer or self._read_answer(received.content, received.error)
        return received.answer

    def _read_answer(self, content: bytes, error: object) -> tuple[ModelReply, Reply]:
        body: Any = None
        reply = Reply()
        with suppress(Exception):  # whatever a provider sends, the call is recorded and charged
            body = self.parser.body() if self.parser else parse_body(content)
            reply = self._request.wire.read_reply(body) if self._request.wire else reply
            if self.parser and self._request.wire:
                reply = _with_progress(reply, self._request.wire, self.parser.assembler)
            body = without_credentials(body)  # a reply may repeat the request's tools
            self._is_read = True
        if self.parser and not self.parser.closing:
            error = error or "the stream ended early"
        elif self.parser and self.parser.has_unreadable_tool:
            error = error or "a tool call in the stream could not be read"
        self._request.position.reply_id = reply.id
        error = reply.error or error
        kept = to_json(body)
        self._is_error = bool(reply.error) or (isinstance(body, str) and not self.is_opaque)
        if self._is_error:
            kept = JsonValue(to_json(parse_body(self._without_secrets(kept.data))).data, kept.exact)
        given = self._price(reply, dig(body, "usage"), kept)._replace(
            request_id=self._request_id or reply.id,
            error=self._recorded_error(error) if error else None,
            empty=not error and self._is_empty(reply, body),
        )
        return given, reply

    def _is_empty(self, reply: Reply, body: object) -> bool:
        if self._exchange is None or reply.tools or reply.is_pending or not isinstance(body, dict):
            return False
        cap = self._request.info.output_cap
        with suppress(RecursionError):
            told = self._request.wire.is_blank(body) if self._request.wire else None
            has_no_words = is_blank(body) if told is None else told
            return (cap is None or cap > _PROBE_OUTPUT_TOKENS) and has_no_words
        return False

    def _price(self, reply: Reply, usage: object, kept: JsonValue) -> ModelReply:
        state, wire = self._writer.state, self._request.wire
        stated = read_stated_cost(usage, self._headers, is_stream=self.parser is not None)
        if wire is None:
            is_known = stated is not None and state.started.rules >= 2
            counted = self.opaque_counts.usage() if state.started.rules >= 2 else None
            return ModelReply(
                kept, counted, stated_micros=stated.micros if stated and is_known else None
            )
        prices, query = self._writer.context.prices, self._request.price_query
        call = PricedCall(prices, wire, query, self._asked, self._admitted.at)
        if state.started.rules < 2:
            return price_by_rules_1(call, reply, kept)
        reply = wire.completed(reply, self._request.body, self._headers)
        # A stream that was cut is also "in progress", but only one in the background goes on.
        if reply.is_pending and (self.parser is None or self._request.body.get("background")):
            unfinished = reply._replace(usage=None, early_usage=reply.usage or reply.early_usage)
            return price_reply(call, unfinished, None, kept)._replace(pending_id=reply.id)
        return price_reply(call, reply, stated, kept)

    def record_error_status(
        self, status: int, headers: Mapping[str, str], content: bytes
    ) -> PendingOutcome:
        """Report an error status."""
        self._is_error = True
        self.refusal = self._request.refusal_in(self._admitted.call, status, content)
        error = self._recorded_error(content.decode(errors="replace"))
        failure = ModelFailure(
            outcome_of_status(status, self._writer.state.started.rules),
            error,
            status,
            self._request_id,
        )

        def operation(draft: Draft) -> None:
            operations.record_failure(draft, self._admitted.call, failure)
            wanted = None if self._retries.are_ours else headers.get("x-should-retry")
            if self.refusal is None and (
                wanted == "true" or (is_transient(status) and wanted != "false")
            ):
                self._consider_retry(draft, status, retry_after_ms(headers, draft.at, content))

        return self._settle(operation, f"status {status} for model call {self._admitted.call}")

    def record_no_reply(self, error: BaseException, *, was_sent: bool = True) -> PendingOutcome:
        """Report that no whole reply came."""
        failure = ModelFailure("ambiguous" if was_sent else "refused", self._recorded_error(error))

        def operation(draft: Draft) -> None:
            operations.record_failure(
                draft, self._admitted.call, failure._replace(request_id=self._request_id)
            )
            if isinstance(error, Exception):
                self._consider_retry(draft, error, None)

        return self._settle(operation, f"the failure of model call {self._admitted.call}")

    def _dispatch(self) -> operations.AdmittedCall:
        wire, tools, step = self._request.wire, self._writer.tools, callers_step(self._run)
        parts = self._writer.splitter.take_apart(without_credentials(self._request.body))
        attempt = self._retries.made + 1 + (self._request.refusal is not None)
        is_turn = wire is None or wire.is_turn
        streaks, outline = self._writer.state.streaks, None
        if wire is not None and is_turn and streaks.counts_batches and not streaks.is_driven:
            with suppress(RecursionError):
                outline = read_outline(self._request.messages)

        def operation(draft: Draft) -> operations.AdmittedCall:
            if wire is not None and tools.awaits_results:
                results = tools.results_in(wire, self._request.body, self._request.position)
                tools.observe_results(draft, results, self._request.position)
            marked = self._asked = self._request.model_request(draft)
            if wire is not None:
                prices, query = self._writer.context.prices, self._request.price_query
                marked = with_substitutes(draft, self._asked, prices, query)
            # The first call joins the step that `exec` opened as its command started.
            ends_step = is_turn and draft.state.model_calls > 0
            place = None
            if outline is not None:
                call = self._request.position.call = draft.state.model_calls + 1
                self._exchange = tools.lines.place(
                    outline, self._request.info.follows, self._sent.sender, UnderWay.of(draft.state)
                )
                draft.after_commit.append(partial(tools.lines.sent, self._exchange, call))
                place = self._exchange.place
            return operations.dispatch(
                draft,
                marked,
                parts,
                step,
                attempt,
                is_turn=ends_step,
                place=place,
                provider=self._request.provider,
            )

        return self._writer.commit(operation, undo=operations.never_sent)

    def _consider_retry(
        self, draft: Draft, cause: int | BaseException, asked_ms: int | None
    ) -> None:
        if draft.caller_has_left:
            return
        retries, deadline = self._retries, self._retries.deadline
        request = RetryRequest(
            call=self._admitted.call,
            retries=retries.made,
            max_retries=retries.allowed if retries.are_ours else None,
            retry_after_ms=asked_ms,
            max_retry_after_ms=retries.max_retry_after_ms,
            backoff_ms=retries.backoff_ms,
            deadline_ms=max(0, (deadline - draft.at) // MILLISECOND) if deadline else None,
        )
        will_retry = retries.are_ours or (
            retries.made < retries.allowed and retries.is_wanted(cause)
        )
        # A framework above the SDK may retry too, so a wait that was asked for is always judged.
        draft.check_or_halt(request if will_retry or asked_ms else ProceedRequest())
        if will_retry:
            draft.add(ev.RetryScheduled(at=draft.at, request=request, wait_ms=request.wait_ms))
            if retries.on_retry is not None:
                draft.after_commit.append(partial(retries.on_retry, request.wait_ms))
        self.retry_wait_ms, self.retry_is_scheduled = request.wait_ms, will_retry

    def _settle(
        self, operation: Callable[[Draft], None], about: str | Callable[[], str]
    ) -> PendingOutcome:
        # Should two threads race to here, the log takes the first outcome and ignores the other.
        self._outcome = self._outcome or self._writer.report(operation, about)
        return self._outcome

    def _recorded_error(self, error: object) -> RecordedError:
        said = to_json(error).data.decode() if isinstance(error, dict) else error_text(error)
        said = self._without_secrets(said.encode(errors="backslashreplace")).decode()
        return RecordedError.of(error)._replace(text=to_json(said))


def _with_progress(reply: Reply, wire: WireFormat, assembler: Assembler) -> Reply:
    """Add what a stream showed on the way, and its assembled body leaves out."""
    reply = reply._replace(has_output=reply.has_output or assembler.began_output)
    if reply.usage is not None or (counts := assembler.early_usage()) is None:
        return reply
    early = wire.read_reply({"usage": counts})
    extras = largest_counts(dict(reply.extras), dict(early.extras))
    return reply._replace(
        early_usage=early.usage, variant=reply.variant or early.variant, extras=extras
    )
