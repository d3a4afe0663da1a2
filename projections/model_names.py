"""Which names mean the same model, and whose bill a model is on.

`is_same_model` asks whether a reply came from the model that was asked for, so it looks past a
vendor's prefix. `undated` names a row of a bill, so it keeps the prefix: a reseller bills apart.
Whether a public price is about a name is stricter still, and is in `ledger/catalogue/names.py`.
"""

import re

OPENAI_CHAT, OPENAI_EMBEDDINGS, ANTHROPIC = "gpt", "text-embedding", "claude"

# A vendor's path, or Bedrock's region and vendor: "openai/", "us.anthropic.".
_PREFIX = re.compile(r"^(.*/)?([a-z-]+\.(?=[a-z]))*")
# A date or a revision, and a word that chooses a route and not a model.
_SUFFIX = re.compile(
    r"([-@](20\d\d-\d\d-\d\d|\d\d-20\d\d|\d\d-\d\d|20\d{6}|\d{4}|0\d\d|latest|preview)"
    r"|-v\d:\d|(?<=\d)-v1|:(latest|free|nitro|floor|online|exacto)|\[\d+[km]\])+$"
)
_SNAPSHOT = re.compile(r"-(\d{4}-\d\d-\d\d|\d{8}|[01]\d[0-3]\d|latest)$")
_OPENAI_CHAT = re.compile(r"(ft:)?(gpt-(?!oss)|chatgpt|o\d|codex|computer-use|davinci|babbage)")


def is_same_model(one: str, other: str) -> bool:
    """Whether two names differ only by a date, a vendor's prefix or the order of their parts."""
    return one == other or _parts(one) == _parts(other)


def _parts(name: str) -> tuple[list[str], list[str]]:
    bare = _SUFFIX.sub("", _PREFIX.sub("", name.lower()))
    parts = re.split(r"[-._: ]", bare)
    # Numbers keep their order: 4.5 is not 5.4.
    return sorted(p for p in parts if not p.isdigit()), [p for p in parts if p.isdigit()]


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
