"""Read a streamed reply while its bytes pass through to the caller."""

import json
import re
from collections.abc import Iterator
from typing import NamedTuple

from ledger.http.json_array import ObjectEnds
from ledger.providers import aws_frames
from ledger.providers.base import Assembler, Json, StreamState, dig

_FRAME_END = {"sse": re.compile(rb"\n\r?\n|\r\r"), "lines": re.compile(rb"\n")}
_LONGEST_FRAME_END = 3
# What gives a tool call away in an event that is not read as JSON, in any format.
_TOOL_CALL = re.compile(
    rb'"(tool_calls|function_call|functionCall|toolUse)"\s*:\s*(\[\s*)?\{'
    rb'|"type"\s*:\s*"(tool_use|(function|custom_tool|(local_)?shell|apply_patch|computer)_call)"'
)
# Google ends a stream that fails with an error that is no event.
_BARE_ERROR = re.compile(rb'\s*\{\s*"error"\s*:\s*\{')
_DAMAGED_FRAME = b'{"error": {"message": "a frame of the stream is damaged"}}'


class _Frame(NamedTuple):
    """What one event of a stream is to us."""

    state: StreamState = StreamState.MORE
    has_tool: bool = False
    is_error: bool = False


class StreamParser:
    """Passes on each event as soon as it is whole, up to the first tool call or the reply's end.

    From there on events wait for `release`, so that the outcome is durable and the tools admitted
    first. They keep their order, as SDKs index by it. Only keep-alives overtake them.
    """

    def __init__(self, framing: str, assembler: Assembler) -> None:
        self._framing, self.assembler = framing, assembler
        self._unframed = bytearray()
        self._object_ends = ObjectEnds()
        self._held = bytearray()
        self._held_error = b""  # the provider's own error event, if it holds no tool call
        self.closing = self.done = False
        self.holds_tools = False
        self.has_unreadable_tool = False  # which nobody can have admitted

    @property
    def filler(self) -> bytes:
        """Bytes that mean nothing between two events, and keep a client from timing out."""
        if self._framing == "aws":
            return aws_frames.event_frame("keepAlive", {})  # clients skip an unknown event
        return b": keep-alive\n\n" if self._framing == "sse" else b" "

    def feed(self, chunk: bytes) -> bytes:
        """Return the bytes that the caller can have now."""
        passed = bytearray()
        for raw in self._frames(chunk):
            frame = self._take(raw)
            overtakes = frame.state is StreamState.KEEP_ALIVE and not self.closing
            if overtakes or not (self.closing or self.holds_tools):
                passed += b"" if frame.state is StreamState.OURS else raw
            else:
                self._hold(raw, frame)
        return bytes(passed)

    def end(self) -> None:
        """The connection has ended, perhaps with no blank line after the last event."""
        rest, self._unframed = bytes(self._unframed), bytearray()
        if self._framing != "aws":  # where no client reads half a frame
            self._hold(rest, self._take(rest))

    def release(self) -> bytes:
        """All that was held back. Any tools in it must have been admitted."""
        held, self._held, self.holds_tools = bytes(self._held), bytearray(), False
        return held

    def withhold(self) -> bytes:
        """Drop what was held back, but for an error event, which is returned."""
        self.release()
        return self._held_error

    def body(self) -> Json:
        return self.assembler.body(closed=self.closing)

    def _frames(self, chunk: bytes) -> Iterator[bytes]:
        searched = max(0, len(self._unframed) - _LONGEST_FRAME_END)
        self._unframed += chunk
        while end := self._frame_end(searched):
            frame, searched = bytes(self._unframed[:end]), 0
            del self._unframed[: len(frame)]
            yield frame

    def _frame_end(self, searched: int) -> int | None:
        if self._framing == "aws":
            return aws_frames.first_frame_bytes(self._unframed)
        if self._framing == "array":
            return self._object_ends.next_in(self._unframed)
        found = _FRAME_END[self._framing].search(self._unframed, searched)
        return found.end() if found else None

    def _hold(self, raw: bytes, frame: _Frame) -> None:
        if frame.state is not StreamState.OURS:
            self._held += raw
        if frame.is_error and not frame.has_tool:
            self._held_error = raw

    def _take(self, raw: bytes) -> _Frame:
        if self._framing == "aws":
            raw = aws_frames.event_in(raw) or _DAMAGED_FRAME
        if self.done:  # a tool call after the reply's end is no part of it, and is never admitted
            return _Frame(StreamState.OURS if _TOOL_CALL.search(raw) else StreamState.MORE)
        frame = self._read(raw)
        self.done = frame.state is StreamState.DONE
        self.closing |= frame.state in (StreamState.CLOSING, StreamState.DONE)
        self.holds_tools |= frame.has_tool
        return frame

    def _read(self, raw: bytes) -> _Frame:
        data = raw.lstrip(b"[, \t\r\n") if self._framing == "array" else raw
        if self._framing == "sse" and not _BARE_ERROR.match(raw):
            lines = raw.removeprefix(b"\xef\xbb\xbf").splitlines()
            if all(line[:1] in (b"", b":") for line in lines):
                # A comment keeps the connection alive. Stray blank lines keep their place.
                return _Frame(StreamState.KEEP_ALIVE if any(lines) else StreamState.MORE)
            data = b"\n".join(line[5:] for line in lines if line.startswith(b"data:"))
            if data.strip() == b"[DONE]":
                return _Frame(StreamState.DONE)
            if b"event: error" in lines and b'"error"' not in data:
                # An SDK can go by the event's name alone, whatever its data is.
                said = data.strip().decode(errors="replace")
                data = json.dumps({"type": "error", "error": {"message": said}}).encode()
        has_tool = False
        try:
            # As leniently as any client reads it.
            event = json.loads(data.decode("utf-8-sig", errors="replace"), strict=False)
            error = event.get("error") or dig(event, "response", "error")
            has_tool = self.assembler.has_tool_call(event)
            is_error = bool(error) or event.get("type") == "error"
            return _Frame(self.assembler.take(event), has_tool, is_error)
        except Exception:
            # It is the SDK's to complain about, unless a client might find a tool call in it.
            has_tool |= _TOOL_CALL.search(raw) is not None
            self.has_unreadable_tool |= has_tool
            return _Frame(has_tool=has_tool)
