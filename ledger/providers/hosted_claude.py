"""Anthropic's Messages format as Bedrock and Vertex serve it, with the model named in the path."""

import re
from collections.abc import Iterator, Mapping

from ledger.providers import aws_frames
from ledger.providers.anthropic import GUARDRAIL_ACTION, Messages
from ledger.providers.base import Json, Reply, RequestInfo, settings
from ledger.providers.named_in_path import NamedInPath

INVOKE_PATH = re.compile(r"/model/(?P<model>.+)/invoke(?P<stream>-with-response-stream)?$")


class BedrockMessages(NamedInPath, Messages):
    """The format of Bedrock's `invoke` for Anthropic's models."""

    path_pattern = INVOKE_PATH.pattern
    path_end = "/invoke"
    catalogue = "aws"
    framing = "aws"

    def knows(self, body: Json) -> bool:
        return "anthropic_version" in body and "messages" in body

    def read_request(self, body: Json) -> RequestInfo:
        return super().read_request(body)._replace(streamed=bool(self._named["stream"]))

    def read_reply(self, body: Json) -> Reply:
        reply = super().read_reply(body)
        if GUARDRAIL_ACTION not in body:
            return reply
        return reply._replace(extras={**reply.extras, "guardrail": 1})

    def completed(self, reply: Reply, request: Json, headers: Mapping[str, str]) -> Reply:
        tier = headers.get("x-amzn-bedrock-service-tier")
        is_optimized = headers.get("x-amzn-bedrock-performanceconfig-latency") == "optimized"
        return reply._replace(
            variant=(("service_tier", tier),) if tier else reply.variant,
            extras={**reply.extras, "optimized_latency": int(is_optimized)},
        )

    def write_stream(self, request: Json, reply: Json, *, is_whole: bool) -> Iterator[bytes]:
        for event in self.stream_events(request, reply, is_whole):
            error = settings(event.get("error"))
            is_amazons = str(error.get("type")).endswith("Exception")
            yield aws_frames.exception_frame(error) if is_amazons else aws_frames.chunk_frame(event)


class VertexMessages(NamedInPath, Messages):
    """The format of Vertex's `rawPredict` for Anthropic's models."""

    path_pattern = (
        r"/publishers/anthropic/models/"
        r"(?!count-tokens:)(?P<model>[^/]+):(rawPredict|streamRawPredict)$"
    )
    path_end = ":rawPredict"
    catalogue = "google"

    def read_reply(self, body: Json) -> Reply:
        reply = super().read_reply(body)
        return reply._replace(extras={**reply.extras, **self._regional_fee()})
