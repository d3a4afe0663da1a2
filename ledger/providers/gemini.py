"""Google's three ways to Gemini: its own API, Vertex AI and Code Assist."""

from collections.abc import Sequence
from typing import Any, ClassVar

from ledger.providers.base import Json, ToolResult, WireFormat, dig, objects, plain_text, settings
from ledger.providers.gemini_formats import CodeAssist, EmbedContent, GenerateContent
from ledger.providers.named_in_path import vertex_region
from ledger.providers.provider import Provider, ToolSchema

_STATUS_WORDS = {502: "UNAVAILABLE", 503: "UNAVAILABLE", 500: "INTERNAL"}
_MULTI_REGIONS = ("us", "eu")


class Gemini(Provider):
    """The Gemini API."""

    name = "gemini"
    formats: ClassVar[tuple[WireFormat, ...]] = (CodeAssist(), GenerateContent(), EmbedContent())
    free_paths = r"[^/]+:(countTokens|computeTokens|cancel|fetchPredictOperation)|files:register"
    paid_patches = r"cachedContents/[^/]+"  # it keeps a cache for longer, which is paid by the hour
    url_variable, usual_url = "GOOGLE_GEMINI_BASE_URL", "https://generativelanguage.googleapis.com"
    key_variable = "GEMINI_API_KEY"

    def chat_path(self, model: str) -> str:
        return f"/v1beta/models/{model.removeprefix('models/')}:generateContent"

    def headers(self, key: str | None) -> dict[str, str]:
        return {"x-goog-api-key": key} if key else {}

    def request(self, model: str, messages: list[Json], tools: Sequence[ToolSchema]) -> Json:
        body: Json = {"contents": [_turn(m) for m in messages if m.get("role") != "system"]}
        if system := [_turn(m)["parts"] for m in messages if m.get("role") == "system"]:
            body["systemInstruction"] = {"parts": [part for parts in system for part in parts]}
        if tools:
            declared = [
                {"name": name, "description": description, "parametersJsonSchema": parameters}
                for name, description, parameters in tools
            ]
            body["tools"] = [{"functionDeclarations": declared}]
        return body

    def recognises(self, request: Json, reply: Any) -> bool:
        return "contents" in request

    def read_tools(self, declared: list[Json]) -> list[ToolSchema]:
        return [
            ToolSchema(each["name"], each["description"], each["parametersJsonSchema"])
            for tool in declared
            for each in objects(tool.get("functionDeclarations"))
        ]

    def message(self, reply: Json) -> Any:
        """Whole, as Gemini wants its signatures back."""
        return {"role": "model"} | settings(_first_candidate(reply).get("content"))

    def text(self, message: Any) -> str:
        said = (part for part in objects(dig(message, "parts")) if not part.get("thought"))
        return "".join(str(part.get("text", "")) for part in said)

    def was_cut(self, reply: Json) -> bool:
        return _first_candidate(reply).get("finishReason") == "MAX_TOKENS"

    def results(self, results: Sequence[ToolResult]) -> list[Json]:
        answers = (
            {"name": r.name, "response": {"error" if r.failed else "output": r.content}}
            | ({"id": r.id} if r.id else {})
            for r in results
        )
        return [{"role": "user", "parts": [{"functionResponse": each} for each in answers]}]

    def error_body(self, status: int, code: str, message: str) -> Json:
        word = _STATUS_WORDS.get(status, "FAILED_PRECONDITION")
        detail = {
            "@type": "type.googleapis.com/google.rpc.ErrorInfo",
            "reason": code.upper(),
            "domain": "haltledger",
        }
        return {"error": {"code": status, "message": message, "status": word, "details": [detail]}}

    def error_event(self, body: bytes, content_type: str) -> bytes | None:
        """Bare, as Google sends it. Its JavaScript SDK takes an error in an event for a reply."""
        return body if "event-stream" in content_type else None


class Vertex(Gemini):
    """Gemini on Vertex AI. The driver uses its express mode, which takes an API key."""

    name = "vertex"
    formats = ()
    url_variable, usual_url = "GOOGLE_VERTEX_BASE_URL", "https://aiplatform.googleapis.com"
    # At any other address, the Python SDK ignores a project that the environment names.
    proxy_url_end = "/aiplatform.googleapis.com"
    key_variable = "GOOGLE_API_KEY"

    def chat_path(self, model: str) -> str:
        return f"/v1/publishers/google/models/{model}:generateContent"

    def usual_host(self, path: str) -> str | None:
        if (region := vertex_region(path)) is None:
            return None
        if region in _MULTI_REGIONS:
            return f"aiplatform.{region}.rep.googleapis.com"
        return f"{region}-aiplatform.googleapis.com"


class GeminiCodeAssist(Gemini):
    """Where Gemini CLI goes after a login with Google. The driver does not speak it."""

    name = "code-assist"
    formats = ()
    free_paths = (
        r"v1internal:(loadCodeAssist|onboardUser|retrieveUserQuota|listExperiments"
        r"|fetchAdminControls|[gs]etCodeAssistGlobalUserSetting|recordCodeAssistMetrics)"
    )
    url_variable, usual_url = "CODE_ASSIST_ENDPOINT", "https://cloudcode-pa.googleapis.com"

    def chat_path(self, model: str) -> str:
        raise ValueError('Code Assist serves only Google\'s own programs; give api="gemini"')


def _turn(message: Json) -> Json:
    """A message in Gemini's own shape stays as it is."""
    if "parts" in message:
        return message
    role = "model" if message.get("role") in ("assistant", "model") else "user"
    content = plain_text(message.get("content"))
    return {"role": role, "parts": content if isinstance(content, list) else [{"text": content}]}


def _first_candidate(reply: Json) -> Json:
    return next(iter(objects(reply.get("candidates"))), {})
