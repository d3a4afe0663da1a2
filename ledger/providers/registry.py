"""The list of providers, and what it says about a request's path."""

import re

from ledger.providers import anthropic, clouds, gemini, ollama, openai
from ledger.providers.base import Json, WireFormat
from ledger.providers.provider import Provider

PROVIDERS: dict[str, Provider] = {
    provider.name: provider
    for provider in (
        openai.OpenAI(),
        anthropic.Anthropic(),
        ollama.Ollama(),
        gemini.Gemini(),
        gemini.Vertex(),
        gemini.GeminiCodeAssist(),
        clouds.Bedrock(),
        clouds.ClaudeOnVertex(),
    )
}


def format_for(path: str, body: Json | None = None) -> WireFormat | None:
    """The wire format that is spoken at `path`, if we know it and any `body` is in it."""
    formats = [wire for provider in PROVIDERS.values() for wire in provider.formats]
    found = filter(None, (wire.for_path(path.rstrip("/")) for wire in formats))
    return next((wire for wire in found if body is None or wire.knows(body)), None)


def polled_format(method: str, path: str) -> WireFormat | None:
    """The format of the earlier reply that a request asks about, if it is a poll or a cancel."""
    path = path.rstrip("/")
    if method != ("POST" if path.endswith("/cancel") else "GET"):
        return None
    for provider in PROVIDERS.values():
        for wire in provider.formats:
            if wire.poll_path and re.search(f"{wire.path_end}{wire.poll_path}$", path):
                return wire
    return None


def generates(method: str, path: str) -> bool:
    """Whether a request may cost money. An endpoint that we do not know is never taken for free."""
    if method == "PATCH":
        paid = "|".join(filter(None, (provider.paid_patches for provider in PROVIDERS.values())))
        return bool(re.search(f"/({paid})$", path.rstrip("/")))
    free = "|".join(filter(None, (provider.free_paths for provider in PROVIDERS.values())))
    return method == "POST" and not re.search(f"/({free})$", path.rstrip("/"))
