"""Read a streamed reply while its bytes pass through to the caller."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress

from ledger.providers.base import Assembler, Json, StreamState

_FRAME_END = {"sse": re.compile(rb"\n\r?\n|\r\r"), "lines": re.compile(rb"\n")}
_LONGEST_FRAME_END = 3


class StreamParser:
    """Passes on each event as soon as it is whole.

    The reply's last events are held back until `release`, so its outcome can be durable, and its
    tools admitted, before the agent has all of it.
    """

    def __init__(self, framing: str, assembler: Assembler) -> None:
        self._framing, self.assembler = framing, assembler
        self._unframed = bytearray()
        self._held = bytearray()
        self.closing = self.done = False

    def feed(self, chunk: bytes) -> bytes:
        """Return the bytes that the caller can have now."""
        passed = bytearray()
        for frame in self._frames(chunk):
            state = self._read(frame)
            self.done |= state is StreamState.DONE
            self.closing |= state in (StreamState.CLOSING, StreamState.DONE)
            if state is not StreamState.OURS:
                (self._held if self.closing else passed).extend(frame)
        return bytes(passed)

    def end(self) -> None:
        """The connection has ended, perhaps with no blank line after the last event."""
        rest, self._unframed = bytes(self._unframed), bytearray()
        state = self._read(rest)
        self.closing |= state is not StreamState.MORE
        if state is not StreamState.OURS:
            self._held += rest

    def release(self) -> bytes:
        kept = bytes(self._held + self._unframed)
        self._held, self._unframed = bytearray(), bytearray()
        return kept

    def body(self) -> Json:
        return self.assembler.body(closed=self.closing)

    def _frames(self, chunk: bytes) -> Iterator[bytes]:
        searched = max(0, len(self._unframed) - _LONGEST_FRAME_END)
        self._unframed += chunk
        while end := _FRAME_END[self._framing].search(self._unframed, searched):
            frame, searched = bytes(self._unframed[: end.end()]), 0
            del self._unframed[: len(frame)]
            yield frame

    def _read(self, frame: bytes) -> StreamState:
        if self.done:
            return StreamState.MORE
        if self._framing == "sse":
            lines = frame.removeprefix(b"\xef\xbb\xbf").splitlines()
            frame = b"\n".join(line[5:] for line in lines if line.startswith(b"data:"))
            if frame.strip() == b"[DONE]":
                return StreamState.DONE
            if b"event: error" in lines and b'"error"' not in frame:
                # An SDK can go by the event's name alone, whatever its data is.
                said = frame.strip().decode(errors="replace")
                frame = json.dumps({"type": "error", "error": {"message": said}}).encode()
        # An event that we cannot read is the SDK's to complain about.
        with suppress(Exception):
            return self.assembler.take(json.loads(frame))
        return StreamState.MORE
