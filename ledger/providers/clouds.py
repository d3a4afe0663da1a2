"""Amazon Bedrock, and Claude on Vertex AI. The driver speaks to neither."""

import json

from ledger.providers import aws_frames
from ledger.providers.anthropic import Anthropic
from ledger.providers.base import Json
from ledger.providers.converse import Converse
from ledger.providers.gemini import Vertex
from ledger.providers.hosted_claude import BedrockMessages, VertexMessages


class _Cloud(Anthropic):
    def chat_path(self, model: str) -> str:
        raise ValueError(f"the driver cannot sign in to {self.name}; wrap its SDK's client instead")


class Bedrock(_Cloud):
    """The region of the usual address is chosen for each request."""

    name = "bedrock"
    formats = (Converse(), BedrockMessages())
    url_variable = "ANTHROPIC_BEDROCK_BASE_URL"
    usual_url = "https://bedrock-runtime.REGION.amazonaws.com"

    def error_body(self, status: int, code: str, message: str) -> Json:
        """Amazon's SDKs and Anthropic's each find their own fields."""
        name = "ValidationException" if status < 500 else "InternalServerException"
        return super().error_body(status, code, message) | {"__type": name, "message": message}

    def error_event(self, body: bytes, content_type: str) -> bytes | None:
        if content_type != aws_frames.CONTENT_TYPE:
            return super().error_event(body, content_type)
        message = json.loads(body)["message"]
        return aws_frames.exception_frame({"type": "validationException", "message": message})


class ClaudeOnVertex(_Cloud):
    """Anthropic's models on Vertex AI."""

    name = "vertex_claude"
    formats = (VertexMessages(),)
    url_variable, usual_url = "ANTHROPIC_VERTEX_BASE_URL", "https://aiplatform.googleapis.com/v1"

    def usual_host(self, path: str) -> str | None:
        return Vertex().usual_host(path)
