"""Embeddings, which have input and no output. OpenAI and Ollama share this reader."""

from collections.abc import Iterator

from ledger.providers.base import (
    Json,
    Reply,
    RequestInfo,
    ToolResult,
    WireFormat,
    dig,
    text,
    usage_of,
)


class Embeddings(WireFormat):
    """The format of `/embeddings`."""

    path_end = "/embeddings"
    catalogue = "openai"
    is_turn = is_conversation = False

    def read_request(self, body: Json) -> RequestInfo:
        return RequestInfo(output_cap=0)

    def read_results(self, body: Json) -> Iterator[ToolResult]:
        return iter(())

    def prepare(self, body: Json, cap: int | None, host: str) -> Json:
        return {}

    def read_reply(self, body: Json) -> Reply:
        counts = (
            dig(body, "usage", "prompt_tokens"),
            dig(body, "usage", "total_tokens"),
            body.get("prompt_eval_count"),
        )
        tokens = next((count for count in counts if count is not None), None)
        return Reply(usage_of(tokens, 0), served_model=text(body.get("model")))
