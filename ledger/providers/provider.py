"""The interface of a provider: all that the rest of the ledger needs to know about one."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

from ledger.providers.base import Json, ToolResult, WireFormat, dig, plain_text


class ToolSchema(NamedTuple):
    """A tool as a model is told of it. `parameters` is a JSON Schema."""

    name: str
    description: str
    parameters: dict[str, Any]


class Sdk(NamedTuple):
    """What `Ledger.wrap` must know about a Python SDK that keeps its httpx client in `_client`."""

    package: str
    base_error: str | None = None  # the name of its exceptions' base class
    has_copy: bool = False  # its clients have `copy(http_client=...)`, alias `with_options`
    websocket_url_attribute: str | None = None


class Provider(ABC):
    """A provider's formats, address and SDK, and how the driver and the proxy word things for it.

    The defaults follow OpenAI, which most others imitate.
    """

    name: ClassVar[str]  # as in `Model(api=...)`
    formats: ClassVar[tuple[WireFormat, ...]]
    # A pattern for the ends of paths where a POST generates nothing. Any other is counted.
    free_paths: ClassVar[str | None] = None
    paid_patches: ClassVar[str | None] = None  # the same, where a PATCH costs money
    sdk: ClassVar[Sdk | None] = None
    url_variable: ClassVar[str]  # its SDKs read this, and `exec` points it at the proxy
    usual_url: ClassVar[str]
    proxy_url_end: ClassVar[str] = ""  # `exec` adds it to that address, and takes it off requests
    key_variable: ClassVar[str]
    needed_cap: ClassVar[int | None] = None  # for an endpoint that insists on an output cap

    def url(self, base_url: str | None, path: str = "") -> str:
        """The address of `path` below `base_url`, or else below the usual one."""
        base, mark, query = (base_url or self.usual_url).partition("?")
        return base.rstrip("/") + path + mark + query

    def usual_host(self, path: str) -> str | None:
        """The host that serves `path`, where that is not the usual address's."""
        return None

    @abstractmethod
    def chat_path(self, model: str) -> str:
        """Where the driver sends its requests, below the base URL."""

    def headers(self, key: str | None) -> dict[str, str]:
        return {"authorization": f"Bearer {key}"} if key else {}

    def request(self, model: str, messages: list[Json], tools: Sequence[ToolSchema]) -> Json:
        """The body of the driver's request."""
        declared = [{"type": "function", "function": tool._asdict()} for tool in tools]
        return {"model": model, "messages": messages, **({"tools": declared} if tools else {})}

    def recognises(self, request: Json, reply: Any) -> bool:
        """Whether a driver's recorded request and reply can only be this provider's."""
        return False

    def read_tools(self, declared: list[Json]) -> list[ToolSchema]:
        """Read back the `tools` of a body that `request` made."""
        return list(map(self.read_tool, declared))

    def read_tool(self, declared: Any) -> ToolSchema:
        """Read back one of the tools that `request` declared."""
        tool = declared.get("function") or declared
        return ToolSchema(tool.get("name"), tool.get("description"), tool.get("parameters"))

    @abstractmethod
    def message(self, reply: Json) -> Any:
        """The assistant's message, fit to be sent back."""

    def text(self, message: Any) -> str:
        """What the assistant's message says."""
        content = plain_text(dig(message, "content") or dig(message, "refusal"))
        return content if isinstance(content, str) else ""

    @abstractmethod
    def was_cut(self, reply: Json) -> bool:
        """Whether the reply ran into its output cap."""

    @abstractmethod
    def results(self, results: Sequence[ToolResult]) -> list[Json]:
        """The messages that tell the model what its tools gave."""

    @abstractmethod
    def error_body(self, status: int, code: str, message: str) -> Json:
        """An error of the proxy's own, in the shape that this provider's SDKs read."""

    def error_event(self, body: bytes, content_type: str) -> bytes | None:
        """That error as the last event of a stream, or None if the stream has no such events."""
        return b"event: error\ndata: %s\n\n" % body if "event-stream" in content_type else None


def error_type(status: int) -> str:
    """OpenAI's and Anthropic's word for an error with this status."""
    return "invalid_request_error" if status < 500 else "api_error"
