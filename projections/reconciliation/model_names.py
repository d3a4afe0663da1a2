"""Which names mean the same model, and whose bill a model is on."""

import re

OPENAI_CHAT, OPENAI_EMBEDDINGS, ANTHROPIC = "gpt", "text-embedding", "claude"

_SNAPSHOT = re.compile(r"-(\d{4}-\d\d-\d\d|\d{8}|[01]\d[0-3]\d|latest)$")
_OPENAI_CHAT = re.compile(r"(ft:)?(gpt-(?!oss)|chatgpt|o\d|codex|computer-use|davinci|babbage)")


def undated(name: str) -> str:
    """The name that a model's alias and its dated snapshots share."""
    name = _SNAPSHOT.sub("", "-".join(name.lower().split()))
    if not name.startswith("claude-"):
        return name
    # Anthropic writes one model as claude-3-5-haiku and as Claude Haiku 3.5, and 4 as 4-0.
    name = name.replace(".", "-").removesuffix("-0")
    return re.sub(r"^claude-([\d-]+)-([a-z]+)$", r"claude-\2-\1", name)


def family(name: str) -> str:
    """The group of models that one export covers."""
    name = name.lower()
    if "/" in name or "@" in name:
        return "resold"  # as gateways and clouds write it, and they send their own bill
    if _OPENAI_CHAT.match(name):
        return OPENAI_CHAT
    if name.startswith(OPENAI_EMBEDDINGS):
        return OPENAI_EMBEDDINGS
    return "gpt-oss" if name.startswith("gpt-oss") else re.split("[^a-z]", name)[0]


def maker(name: str) -> str | None:
    """The provider whose own model this is, for the two whose exports are known."""
    makers = {OPENAI_CHAT: "openai", OPENAI_EMBEDDINGS: "openai", ANTHROPIC: "anthropic"}
    return makers.get(family(name))
