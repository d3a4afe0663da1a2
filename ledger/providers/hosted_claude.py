"""Anthropic's Messages format as Bedrock and Vertex serve it, with the model named in the path."""

import re
from collections.abc import Iterator
from copy import copy
from typing import ClassVar, Self

from ledger.providers import aws_frames
from ledger.providers.anthropic import Messages
from ledger.providers.base import Json, Reply, RequestInfo, settings

INVOKE_PATH = re.compile(r"/model/(?P<model>.+)/invoke(?P<stream>-with-response-stream)?$")

# Vertex charges more in a region than at its global endpoint, but not for these older models.
_ONE_PRICE = re.compile(r"claude-(3|(opus|sonnet)-4(-1)?(@|$))")


class _NamedInPath(Messages):
    _path_pattern: ClassVar[re.Pattern[str]]
    _named: re.Match[str]

    def for_path(self, path: str) -> Self | None:
        if (named := self._path_pattern.search(path)) is None:
            return None
        found = copy(self)
        found._named = named  # noqa: SLF001
        return found

    def model_name(self, body: Json) -> str:
        return self._named["model"]


class BedrockMessages(_NamedInPath):
    """The format of Bedrock's `invoke` for Anthropic's models."""

    _path_pattern = INVOKE_PATH
    path_end = "/invoke"
    catalogue = "aws"
    framing = "aws"

    def knows(self, body: Json) -> bool:
        return "anthropic_version" in body and "messages" in body

    def read_request(self, body: Json) -> RequestInfo:
        return super().read_request(body)._replace(streamed=bool(self._named["stream"]))

    def write_stream(self, request: Json, reply: Json, *, is_whole: bool) -> Iterator[bytes]:
        for event in self.stream_events(request, reply, is_whole):
            error = settings(event.get("error"))
            is_amazons = str(error.get("type")).endswith("Exception")
            yield aws_frames.exception_frame(error) if is_amazons else aws_frames.chunk_frame(event)


class VertexMessages(_NamedInPath):
    """The format of Vertex's `rawPredict` for Anthropic's models."""

    _path_pattern = re.compile(
        r"(/locations/(?P<location>[^/]+))?/publishers/anthropic/models/"
        r"(?!count-tokens:)(?P<model>[^/]+):(rawPredict|streamRawPredict)$"
    )
    path_end = ":rawPredict"
    catalogue = "google"

    def read_reply(self, body: Json) -> Reply:
        reply, named = super().read_reply(body), self._named
        if named["location"] in (None, "global") or _ONE_PRICE.match(named["model"]):
            return reply
        return reply._replace(extras={**reply.extras, "regional_endpoint": 1})
