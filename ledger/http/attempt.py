"""One attempt at a provider, from its dispatch to its outcome. The caller does the network I/O."""

import json
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache, partial
from typing import Any, NamedTuple, Self

from ledger.background.outcomes import PendingOutcome
from ledger.gate import operations
from ledger.gate.call_results import ModelFailure, ModelReply, RecordedError
from ledger.gate.draft import Draft
from ledger.gate.handle import RunHandle, writer_of
from ledger.gate.scope import callers_step
from ledger.http.bodies import parse_body, without_credentials
from ledger.http.retries import Retries, is_transient, retry_after_ms
from ledger.http.stream_parser import StreamParser
from ledger.log.json_value import JsonValue, error_text, to_json
from ledger.prices import BilledUsage, PriceQuery
from ledger.providers.base import Json, Reply, text
from ledger.providers.conversation import ConversationPosition
from ledger.providers.registry import format_for
from ledger.providers.token_estimate import ROUGH_METHOD, parts_of, rough_tokens
from projections import events as ev
from projections.charges import outcome_of_status, output_cap
from projections.durations import MILLISECOND
from projections.money import Rates
from projections.requests import ModelRequest, ProceedRequest, RetryRequest
from projections.values import MAX_TOTAL, label

_REQUEST_ID_HEADERS = ("x-request-id", "request-id", "apim-request-id")
_LONG_CACHE = re.compile(rb'"ttl":\s*"1h"')


class RawRequest(NamedTuple):
    """A request, without its headers."""

    origin: str  # scheme, host and port
    host: str
    path: str
    content: bytes
    secrets: tuple[str, ...]  # its keys and its query, which an error message might repeat


class Attempt:
    """One HTTP request to a model.

    `begin` checks the limits and records the request. Then record its outcome; only the first
    outcome is kept.
    """

    _admitted: operations.AdmittedCall

    def __init__(self, run: RunHandle, sent: RawRequest, retries: Retries) -> None:
        self._run, self._writer, self._sent, self._retries = run, writer_of(run), sent, retries
        self._outcome: PendingOutcome | None = None
        self._request_id: str | None = None
        self.parser: StreamParser | None = None
        self.retry_wait_ms: int | None = None  # set when a transient failure may be tried again
        self.retry_is_scheduled = False
        self._is_error = False

        body = parse_body(sent.content)
        self._body: Json = body if isinstance(body, dict) else {}
        self._position = ConversationPosition()
        self._wire = format_for(sent.path) if self._body else None

    @classmethod
    def begin(cls, run: RunHandle, sent: RawRequest, retries: Retries) -> Self:
        """Return once the request is admitted and durable. Raises `Halted` if it is refused."""
        attempt = cls(run, sent, retries)
        attempt._admitted = attempt._dispatch(attempt._model_request())
        return attempt

    def _model_request(self) -> ModelRequest:
        try:
            return self._opaque_request() if self._wire is None else self._read_request()
        except RecursionError:
            self._wire = None
            return self._opaque_request()

    @property
    def timeout(self) -> float | None:
        """The seconds that the run's time limits leave for this attempt."""
        return self._admitted.timeout

    @property
    def is_opaque(self) -> bool:
        return self._wire is None

    @property
    def is_settled(self) -> bool:
        return self._outcome is not None

    def content(self) -> bytes | None:
        """The body to send, or None where the caller's own will do."""
        if self._wire is None:
            return None
        changes = self._wire.prepare(self._body, self._admitted.max_output_tokens, self._sent.host)
        if all(self._body.get(key) == value for key, value in changes.items()):
            return None
        # Not `to_json`, which may give up exactness to be storable.
        sent = json.dumps(self._body | changes, ensure_ascii=False, separators=(",", ":"))
        return sent.encode(errors="backslashreplace")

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
        if self._wire is None or not 200 <= status < 300:
            return
        if self._request_info.streamed or "event-stream" in headers.get("content-type", ""):
            assembler = self._wire.assembler(self._body)
            self.parser = StreamParser(self._wire.framing, assembler) if assembler else None

    def record_reply(self, content: bytes = b"", error: object = None) -> PendingOutcome:
        """Report a reply: `content`, or the stream so far, which `error` may have cut short."""
        # The writer reads it, since the caller may be a finalizer or an event loop.
        read, number = cache(partial(self._read_answer, content, error)), self._admitted.call

        def operation(draft: Draft) -> None:
            if (call := draft.state.open_calls.get(number)) is None:
                return
            given, reply = read()
            operations.record_reply(draft, number, given)
            if draft.caller_has_left:
                return
            self._writer.tools.observe_calls(
                draft, reply.tools, call.dispatched.step, self._position
            )
            if isinstance(reply.error or error, Exception) and not draft.state.ended:
                draft.check_or_halt(ProceedRequest())

        return self._settle(
            operation, lambda: operations.describe_reply(self._writer.state, number, read()[0])
        )

    def _read_answer(self, content: bytes, error: object) -> tuple[ModelReply, Reply]:
        body: Any = None
        reply = Reply()
        with suppress(Exception):  # whatever a provider sends, the call is recorded and charged
            body = self.parser.body() if self.parser else parse_body(content)
            reply = self._wire.read_reply(body) if self._wire else reply
            body = without_credentials(body)  # a reply may repeat the request's tools
        if self.parser and not self.parser.closing:
            reply, error = reply._replace(tools=()), error or "the stream ended early"
        elif self.parser and reply.error:
            reply = reply._replace(tools=())  # the SDK raises, so the agent runs none
        self._position.reply_id = reply.id
        if self._wire is not None:
            self._writer.context.estimator.learn(self._source, self._estimate, reply)
        rates, extras = self._price(reply)
        error = reply.error or error
        kept = to_json(body)
        self._is_error = bool(reply.error) or (isinstance(body, str) and not self.is_opaque)
        if self._is_error:
            kept = JsonValue(to_json(parse_body(self._without_secrets(kept.data))).data, kept.exact)
        given = ModelReply(
            kept,
            reply.usage,
            rates,
            extras,
            reply.served_model,
            self._request_id or reply.id,
            self._recorded_error(error) if error else None,
        )
        return given, reply

    def record_error_status(
        self, status: int, headers: Mapping[str, str], content: bytes
    ) -> PendingOutcome:
        """Report an error status."""
        self._is_error = True
        error = self._recorded_error(content.decode(errors="replace"))
        failure = ModelFailure(outcome_of_status(status), error, status, self._request_id)

        def operation(draft: Draft) -> None:
            operations.record_failure(draft, self._admitted.call, failure)
            wanted = None if self._retries.are_ours else headers.get("x-should-retry")
            if wanted == "true" or (is_transient(status) and wanted != "false"):
                self._consider_retry(draft, retry_after_ms(headers, draft.at))

        return self._settle(operation, f"status {status} for model call {self._admitted.call}")

    def record_no_reply(self, error: BaseException, *, was_sent: bool = True) -> PendingOutcome:
        """Report that no whole reply came."""
        failure = ModelFailure("ambiguous" if was_sent else "refused", self._recorded_error(error))

        def operation(draft: Draft) -> None:
            operations.record_failure(
                draft, self._admitted.call, failure._replace(request_id=self._request_id)
            )
            if isinstance(error, Exception):
                self._consider_retry(draft, None)

        return self._settle(operation, f"the failure of model call {self._admitted.call}")

    def _price(self, reply: Reply) -> tuple[Rates | None, Mapping[str, int]]:
        """The rates for a reply, and its extras with or without a price."""
        if self._wire is None:
            return None, {}
        prices, at, used = self._writer.context.prices, self._admitted.at, _used(reply.extras)
        if reply.shares:
            return prices.billed_in_shares(self._price_query, reply.shares, reply.extras, at)
        billed_usage = BilledUsage(reply.usage, reply.served_model, reply.variant, used)
        rates = prices.billed(self._price_query, billed_usage, at)
        return rates, {**reply.extras, **_priced(used, rates)}

    def _read_request(self) -> ModelRequest:
        assert self._wire is not None
        wire, sent, context = self._wire, self._sent, self._writer.context
        model = label(wire.model_name(self._body) or "(unnamed)")
        self._request_info = request_info = wire.read_request(self._body)
        self._position.follows = request_info.follows
        self._source = (sent.origin + sent.path, model)
        self._estimate = context.estimator.estimate(
            self._source, self._body, request_info, is_turn=wire.is_turn
        )
        tokens, method, unbounded, parts = self._estimate
        if wire.is_turn:
            self._position.parts = parts or frozenset(part for part, _ in parts_of(self._body))
        request = ModelRequest(
            model=model,
            input_tokens=tokens,
            input_method=method,
            output_cap=request_info.output_cap,
            least_output_cap=wire.least_output_cap,
            choices=request_info.choices,
            unbounded=unbounded,
        )
        output_tokens = (output_cap(request, self._writer.state.limits) or 0) * request_info.choices
        extras = _used(
            {
                **request_info.fees,
                "cache_write_1h": tokens if _LONG_CACHE.search(sent.content) else 0,
                "input_audio": tokens if b'"input_audio"' in sent.content else 0,
                "output_audio": output_tokens if self._body.get("audio") else 0,
            }
        )
        may_write_cache = wire.caches_unasked or b'"cache_control"' in sent.content
        self._price_query = PriceQuery(
            model, self._source[0], wire.catalogue, request_info.variant, may_write_cache, extras
        )
        rates = context.prices.held(
            self._price_query, MAX_TOTAL if unbounded else tokens, context.now()
        )
        return request.model_copy(update={"rates": rates, "extras": _priced(extras, rates)})

    def _opaque_request(self) -> ModelRequest:
        return ModelRequest(
            model=label(text(self._body.get("model")) or self._sent.path),
            input_tokens=rough_tokens(len(self._sent.content)),
            input_method=ROUGH_METHOD,
            unbounded=True,
            opaque=True,
        )

    def _dispatch(self, request: ModelRequest) -> operations.AdmittedCall:
        wire, tools, step = self._wire, self._writer.tools, callers_step(self._run)
        parts = self._writer.splitter.take_apart(without_credentials(self._body))
        attempt = self._retries.made + 1
        is_turn = wire is None or wire.is_turn

        def operation(draft: Draft) -> operations.AdmittedCall:
            if wire is not None and tools.awaits_results:
                tools.observe_results(draft, list(wire.read_results(self._body)), self._position)
            # The first call joins the step that `exec` opened as its command started.
            ends_step = is_turn and draft.state.model_calls > 0
            return operations.dispatch(draft, request, parts, step, attempt, is_turn=ends_step)

        return self._writer.commit(operation, undo=operations.never_sent)

    def _consider_retry(self, draft: Draft, asked_ms: int | None) -> None:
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
        will_retry = retries.are_ours or retries.made < retries.allowed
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


def _used(extras: Mapping[str, int]) -> dict[str, int]:
    # Some providers charge a fee for each request.
    return {unit: count for unit, count in extras.items() if count} | {"requests": 1}


def _priced(extras: Mapping[str, int], rates: Rates | None) -> dict[str, int]:
    return {unit: count for unit, count in extras.items() if rates and unit in rates.extras}
