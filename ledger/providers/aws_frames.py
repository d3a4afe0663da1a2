"""The binary frames of Amazon's event streams, each of which holds one JSON event."""

import json
import struct
from base64 import b64decode, b64encode
from zlib import crc32

from ledger.providers.base import Json, dig, text

CONTENT_TYPE = "application/vnd.amazon.eventstream"

_PRELUDE = struct.Struct("!III")  # the frame's length, its headers' length, and their checksum
_CHECKSUM_BYTES = 4
_STRING_HEADER = 7


def first_frame_bytes(data: bytearray) -> int:
    """The length of the frame that `data` starts with, or 0 until it is whole."""
    if len(data) < _PRELUDE.size:
        return 0
    length: int
    length, _, checksum = _PRELUDE.unpack_from(data)
    if checksum != crc32(data[:8]) or length < _PRELUDE.size:
        return len(data)  # damaged, so no later frame can be found
    return length if length <= len(data) else 0


def event_in(frame: bytes) -> bytes | None:
    """A frame's event as JSON, or None if the frame is damaged.

    A model's own event is unwrapped, a failure is `{"error": ...}`, and any other `{name: ...}`.
    """
    from botocore.eventstream import EventStreamBuffer, ParserError

    buffer = EventStreamBuffer()
    buffer.add_data(frame)
    try:
        message = next(buffer)
        headers, payload = message.headers, message.payload or b"{}"
        if headers.get(":message-type") in ("error", "exception"):
            kind = headers.get(":exception-type") or headers.get(":error-code")
            error = {"type": kind, "message": headers.get(":error-message")} | json.loads(payload)
            return json.dumps({"error": error}).encode()
        if (name := headers.get(":event-type")) == "chunk":
            return b64decode(json.loads(payload)["bytes"])
        return b"{%s:%s}" % (json.dumps(str(name)).encode(), payload)
    except (ParserError, StopIteration, ValueError, LookupError, TypeError, struct.error):
        return None


def event_frame(name: str, event: object) -> bytes:
    return _frame({":message-type": "event", ":event-type": name}, event)


def chunk_frame(event: Json) -> bytes:
    """An event in a model's own format."""
    return event_frame("chunk", {"bytes": b64encode(json.dumps(event).encode()).decode()})


def exception_frame(error: Json) -> bytes:
    kind = text(dig(error, "type")) or "modelStreamErrorException"
    fields = {key: value for key, value in error.items() if key != "type"}
    return _frame({":message-type": "exception", ":exception-type": kind}, fields)


def _frame(headers: dict[str, str], event: object) -> bytes:
    packed, payload = b"", json.dumps(event).encode()
    for name, value in (headers | {":content-type": "application/json"}).items():
        said = value.encode()
        packed += bytes([len(name)]) + name.encode()
        packed += struct.pack("!BH", _STRING_HEADER, len(said)) + said
    length = _PRELUDE.size + len(packed) + len(payload) + _CHECKSUM_BYTES
    lengths = struct.pack("!II", length, len(packed))
    message = lengths + struct.pack("!I", crc32(lengths)) + packed + payload
    return message + struct.pack("!I", crc32(message))
