"""The tokens that Bedrock counts for a model whose own format we do not read."""

import json
from collections.abc import Mapping
from contextlib import suppress

from ledger.providers import aws_frames
from ledger.providers.base import Json, count, dig, settings, usage_of
from projections.money import Usage

_HEADERS = {
    "inputTokenCount": "x-amzn-bedrock-input-token-count",
    "outputTokenCount": "x-amzn-bedrock-output-token-count",
    "cacheReadInputTokenCount": "x-amzn-bedrock-cache-read-input-token-count",
    "cacheWriteInputTokenCount": "x-amzn-bedrock-cache-write-input-token-count",
}


class InvokeCounts:
    """They come in a reply's headers, or in the last event of its stream."""

    def __init__(self, headers: Mapping[str, str]) -> None:
        self._is_stream = aws_frames.CONTENT_TYPE in headers.get("content-type", "")
        self._unframed = bytearray()
        said = {key: headers.get(name, "") for key, name in _HEADERS.items()}
        self._counts: Json = {key: int(value) for key, value in said.items() if value.isdecimal()}

    def feed(self, chunk: bytes) -> None:
        if not self._is_stream:
            return
        self._unframed += chunk
        while length := aws_frames.first_frame_bytes(self._unframed):
            frame = bytes(self._unframed[:length])
            del self._unframed[:length]
            with suppress(ValueError, RecursionError):
                event = json.loads(aws_frames.event_in(frame) or b"")
                self._counts |= settings(dig(event, "amazon-bedrock-invocationMetrics"))

    def usage(self) -> Usage | None:
        fresh, output, read, written = (count(self._counts.get(key)) for key in _HEADERS)
        if not fresh or (output is None and self._is_stream):
            return None
        # An embedding has no output count.
        return usage_of(fresh + (read or 0) + (written or 0), output or 0, read, written)
