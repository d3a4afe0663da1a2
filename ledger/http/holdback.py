"""What a stream's caller gets while its tool calls are held back, and once they are judged."""

import time
from collections.abc import Callable

from ledger.http.stream_parser import StreamParser

_WITHHELD = (
    "the reply's stream was cut, failed or could not be read, so its tool calls were not admitted "
    "and are withheld; send the request again"
)


class Holdback:
    """Keeps a waiting caller's connection alive, and never gives it a tool call unadmitted."""

    def __init__(
        self,
        parser: StreamParser,
        stream_error: Callable[[str], Exception],
        keep_alive_seconds: float | None,
    ) -> None:
        self._parser, self._stream_error = parser, stream_error
        self._keep_alive_seconds = keep_alive_seconds
        self._last_passed = time.monotonic()

    def feed(self, chunk: bytes) -> bytes:
        """Return what the caller can have now. Filler stands only for bytes that really came."""
        passed, now = self._parser.feed(chunk), time.monotonic()
        is_waiting = self._parser.holds_tools and not (passed or self._parser.closing)
        longest = self._keep_alive_seconds
        if is_waiting and longest is not None and now - self._last_passed >= longest:
            passed = self._parser.filler
        if passed:
            self._last_passed = now
        return passed

    def release(self, is_admitted: bool, why_not: Exception | None = None) -> bytes:
        """The rest of the stream. Without its tool calls it must not pass for a whole reply."""
        if is_admitted or not self._parser.holds_tools:
            return self._parser.release()
        if error_event := self._parser.withhold():
            return error_event
        raise why_not or self._stream_error(_WITHHELD)
