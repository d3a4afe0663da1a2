"""What the blocking and the async transport share.

SDKs use httpx2 or httpx. The two have the same shapes, so `http` is whichever the client uses.
"""

import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

from ledger.background.outcomes import PendingOutcome
from ledger.context import LedgerContext
from ledger.errors import Halted, LedgerError
from ledger.gate.handle import RunHandle, open_streams, playback_of, writer_of
from ledger.gate.playback import SupportsPlayback
from ledger.gate.scope import find_scope, named_run
from ledger.gate.sender import Sender
from ledger.http.added_keys import Refusal
from ledger.http.attempt import ABANDONED, Attempt
from ledger.http.escape import escape_with
from ledger.http.holdback import Holdback
from ledger.http.polls import Poll
from ledger.http.request_reader import RawRequest
from ledger.http.retries import own_retries, sdk_retries
from ledger.http.signatures import Signer
from ledger.http.stream_parser import StreamParser
from ledger.prices import PriceQuery
from ledger.providers.registry import format_for, generates, polled_format

NO_WEBSOCKETS = (
    "a wrapped client opens no WebSocket, because nothing on it could be counted; "
    "use HTTP, or use the original client inside run.model_call"
)

_CREDENTIAL_HEADER = re.compile("auth|key|token|secret|cookie")
_SHORTEST_SECRET = 8  # removing a shorter string would garble ordinary words
_DECODED_AWAY = ("content-encoding", "content-length", "transfer-encoding")


@dataclass(frozen=True)
class Guard:
    """One wrapped client's settings, and each stage of a request that does no network I/O."""

    http: Any
    run: RunHandle | None = None
    sdk_error: Any = Exception  # the base of the SDK's exceptions
    sdk_max_retries: int = 0
    provider_at: Callable[[str], str | None] = lambda _origin: None  # as the user named it
    open_context: Callable[[], LedgerContext | None] = lambda: None  # for a poll outside any run
    # For a caller across a socket: the longest silence while a tool call comes in and is held back.
    keep_alive_seconds: float | None = None
    signer: Signer | None = None

    def playback(self) -> SupportsPlayback | None:
        return playback_of(self._run())

    def is_unmetered(self, request: Any) -> bool:
        """Whether a request generates nothing.

        A run that has ended sends only a poll or a cancel, which settles what it already spent.
        """
        if polled_format(request.method, request.url.path):
            return True
        if generates(request.method, request.url.path):
            return False
        run = self._run()
        if run is not None and writer_of(run).state.is_stopped:
            raise writer_of(run).refusal()
        return True

    def watch_poll(self, request: Any, upstream: Any, body: Callable[[Poll], Any]) -> Any:
        """The answer to an unmetered request. If that is a poll, reading it books its usage."""
        url, run = request.url, self._run()
        wire, asker = polled_format(request.method, url.path), writer_of(run) if run else None
        if wire is None or not upstream.is_success:
            return upstream
        if (context := asker.context if asker else self.open_context()) is None:
            return upstream
        origin = f"{url.scheme}://{url.netloc.decode()}"
        query = PriceQuery("", origin + url.path, wire.catalogue, provider=self.provider_at(origin))
        return self.response(upstream, body(Poll(self, context, asker, wire, query, upstream)))

    def begin(
        self, request: Any, refusal: Refusal | None, sender: Sender
    ) -> tuple[RunHandle, Attempt]:
        """Find the request's run, and have it admitted there."""
        run, url = self._run(), request.url
        if run is None:
            raise LedgerError(
                "a wrapped client was used outside any run; call it inside `with book.run(...)`, "
                "or from a thread pool use book.wrap(client, run=run)"
            )
        said = [
            value.rpartition(" ")[2]
            for name, value in request.headers.items()
            if _CREDENTIAL_HEADER.search(name)
        ]
        said += [url.query.decode(), url.password]
        said += [value for name, value in url.params.items() if name != "api-version"]
        origin = f"{url.scheme}://{url.netloc.decode()}"
        sent = RawRequest(
            origin,
            url.host,
            url.path,
            request.content if self.has_json_body(request) else b"",
            tuple(secret for secret in said if len(secret) >= _SHORTEST_SECRET),
            provider=self.provider_at(origin),
            sender=sender,
        )
        retries = own_retries(request) or sdk_retries(request.headers, self.sdk_max_retries)
        return run, Attempt.begin(run, sent, retries, refusal)

    @staticmethod
    def has_json_body(request: Any) -> bool:
        """LiteLLM sends Ollama JSON without saying so."""
        kind = request.headers.get("content-type")
        return "json" in kind if kind else format_for(request.url.path) is not None

    def outgoing(self, request: Any, attempt: Attempt) -> Any:
        """The request with its cap set, and no wait longer than the time that remains."""
        extensions, headers, stream = (
            dict(request.extensions),
            request.headers.copy(),
            request.stream,
        )
        if (left := attempt.timeout) is not None:
            own = extensions.get("timeout") or {}
            waits = ("connect", "read", "write", "pool")
            extensions["timeout"] = {wait: min(own.get(wait) or left, left) for wait in waits}
        if (content := attempt.content()) is not None:
            stream = self.http.ByteStream(content)
            headers["content-length"] = str(len(content))
            headers.pop("transfer-encoding", None)
        elif left is None:
            return request
        sent = self.http.Request(
            request.method, request.url, headers=headers, stream=stream, extensions=extensions
        )
        if isinstance(stream, self.http.ByteStream):
            sent.read()
        return sent

    @staticmethod
    def report_reply(attempt: Attempt, upstream: Any, content: bytes) -> PendingOutcome:
        """Report a reply that has been read to its end."""
        if upstream.is_success:
            return attempt.record_reply(content)
        return attempt.record_error_status(upstream.status_code, upstream.headers, content)

    def finish_response(self, attempt: Attempt, upstream: Any, content: bytes) -> Any:
        """The response for the caller, once its outcome is durable."""
        content = attempt.for_caller(content)
        response = self.response(upstream, self.http.ByteStream(content))
        response.headers["content-length"] = str(len(content))
        # The SDK does the waiting, so it is told the wait that the rules allowed.
        if attempt.retry_wait_ms is not None:
            response.headers["retry-after-ms"] = str(attempt.retry_wait_ms)
        if attempt.retry_is_scheduled:
            response.headers["x-should-retry"] = "true"
        return response

    def response(self, upstream: Any, stream: Any) -> Any:
        """The provider's response with `stream` as its body, which is already decoded."""
        headers = [
            (k, v) for k, v in upstream.headers.raw if k.decode().lower() not in _DECODED_AWAY
        ]
        return self.http.Response(
            upstream.status_code, headers=headers, stream=stream, extensions=upstream.extensions
        )

    def no_reply(self, attempt: Attempt, upstream: Any, error: BaseException) -> PendingOutcome:
        if upstream is not None and not upstream.is_success:
            return attempt.record_error_status(upstream.status_code, upstream.headers, b"")
        return attempt.record_no_reply(error, was_sent=was_sent(self.http, error))

    @staticmethod
    def has_error_status(upstream: Any, error: BaseException) -> bool:
        """An error status whose body is cut still reaches the SDK, for the wait that it names."""
        return isinstance(error, Exception) and upstream is not None and not upstream.is_success

    def holdback(self, parser: StreamParser) -> Holdback:
        return Holdback(parser, self.http.RemoteProtocolError, self.keep_alive_seconds)

    def timed_out(self) -> Exception:
        error: Exception = self.http.ReadTimeout("the run's time limit passed during the call")
        return error

    @contextmanager
    def as_sdk_errors(self) -> Iterator[None]:
        """An SDK retries a foreign exception as a lost connection, so ours become its own.

        Older SDKs retry their own too, and are called through `with_escape`.
        """
        try:
            yield
        except (Halted, LedgerError) as error:
            kind: Any = type(error)
            if not issubclass(kind, self.sdk_error):
                error.__class__ = _also(kind, self.sdk_error)
            escape_with(error)
            raise

    def _run(self) -> RunHandle | None:
        if self.run is not None:
            return named_run(self.run)
        return scope.run if (scope := find_scope()) else None


class StreamedResponse:
    """A streamed body on its way to the caller. It is settled once, however it ends."""

    def __init__(self, guard: Guard, run: RunHandle, attempt: Attempt) -> None:
        self._run, self._attempt, self._parser = run, attempt, attempt.parser
        self._holdback = guard.holdback(attempt.parser) if attempt.parser else None
        # After a `break`, an SDK does not close its stream until that is collected.
        open_streams(run)[self] = self.abandon

    def feed(self, chunk: bytes) -> bytes:
        writer_of(self._run).last_active = time.monotonic()
        self._attempt.opaque_counts.feed(chunk)
        return self._attempt.for_caller(self._holdback.feed(chunk) if self._holdback else chunk)

    @property
    def is_complete(self) -> bool:
        """Whether the last event has come, so that `finish` need not wait for the connection."""
        return self._parser is not None and self._parser.done

    def finish(self, error: object = None, *, has_ended: bool = False) -> PendingOutcome:
        """Report the outcome. Once that is durable, `release` gives what was held back for it."""
        if self._parser is not None and has_ended:
            self._parser.end()
        return self._report(error)

    def release(self, error: Exception | None = None) -> bytes:
        """What the caller can still have, before any `error` that cut the stream is raised."""
        if self._holdback is None:
            return b""
        writer, is_admitted = writer_of(self._run), self._attempt.tools_are_admitted
        why = error or (writer.refusal() if writer.state.is_stopped and not is_admitted else None)
        return self._attempt.for_caller(self._holdback.release(is_admitted, why))

    @property
    def is_settled(self) -> bool:
        return self._attempt.is_settled

    def abandon(self) -> PendingOutcome:
        return self._report(ABANDONED)

    def _report(self, error: object) -> PendingOutcome:
        # The caller can read on after the run's end has settled the stream.
        outcome = self._attempt.record_reply(error=error)
        open_streams(self._run).pop(self, None)
        return outcome


def was_sent(http: Any, error: BaseException) -> bool:
    """Whether the provider may have got the request that ended in `error`."""
    unsent = (http.ConnectError, http.ConnectTimeout, http.PoolTimeout, http.ProxyError)
    return not isinstance(error, (*unsent, http.UnsupportedProtocol))


@cache
def _also(ours: type, theirs: type) -> Any:
    namespace: dict[str, Any] = {"__module__": "ledger"}
    if issubclass(ours, LedgerError):
        namespace["__reduce__"] = lambda error: (ours, error.args)
    return type(ours.__name__, (ours, theirs), namespace)


@cache
def stream_type(ours: type, theirs: type) -> Callable[..., Any]:
    """The HTTP client insists that a body derives from its own stream class."""
    return type(ours.__name__, (ours, theirs), {})
