"""Whether a catalogue entry is really about the model that a name means.

The catalogue matches by prefix and substring, so it takes `claude-opus-4-6-fast` and
`deepseek-r1:8b` for their namesakes. Here a name may add only what leaves the model the same.
"""

import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from genai_prices.types import ModelInfo

# What gateways and frameworks put before a name, and the provider that it stands for.
_PREFIXES = {
    **{name: name for name in ("anthropic", "azure", "cerebras", "cohere", "deepseek", "google")},
    **{name: name for name in ("groq", "mistral", "openai", "openrouter", "perplexity", "x-ai")},
    **dict.fromkeys(("gemini", "models", "vertex_ai"), "google"),
    "azure_ai": "azure",
    "bedrock": "aws",
    "fireworks_ai": "fireworks",
    "moonshot": "moonshotai",
    "together_ai": "together",
    "xai": "x-ai",
}
# With these the prefix names who published the weights, and says nothing of who serves them.
_OPEN_WEIGHTS = re.compile(r"openai/gpt-oss|google/gemma")
_CONTEXT_SIZE = re.compile(r"\[\d+[km]\]$", re.IGNORECASE)
_REGION = re.compile(r"^(us|us-gov|eu|apac|au|jp|ca|in|global|regional)\.")
_SAME_MODEL = re.compile(
    r""":thinking$ | [-@](
        20\d\d-?[01]\d-?[0-3]\d | [01]\d-20\d\d | [01]\d-[0-3]\d  # dates
        | [01]\d[0-3]\d | 2[3-9][01]\d | 00\d                     # 0528, 2509, 002
        | v\d:\d | v\d(?=@) | v1$                                 # Bedrock's and Vertex's revisions
        | latest | default | stable | preview | exp | thinking | customtools
    )(?=[-@:.]|$)""",
    re.VERBOSE,
)
_FINE_TUNE = re.compile(r"^ft:[^:]*|^.*\.ft-")  # its owner and its id follow
# Entries that price a whole family alike.
_FAMILIES = {
    "claude-2": r"claude-2\.[01]",
    "gemma-3": r"gemma-3-\d+b-it",
    "gemma-3n": r"gemma-3n-e\db-it",
    "moderation": r"(omni|text)-moderation",
}


def without_context_size(name: str) -> str:
    """Drop a suffix such as `[1m]`, by which a coding agent asks for a longer context."""
    return _CONTEXT_SIZE.sub("", name)


def split_prefix(name: str) -> tuple[str, str] | None:
    """The provider and the rest of a name such as `openai/gpt-5` or `anthropic:claude-opus-5`."""
    found = re.fullmatch(r"([\w-]+)[/:](.+)", name)
    if found is None or found[1] not in _PREFIXES or _OPEN_WEIGHTS.match(name):
        return None
    return _PREFIXES[found[1]], found[2]


def is_about(entry: "ModelInfo", name: str, *, at_its_provider: bool) -> bool:
    """Whether `entry` prices the model of this lower-case name.

    A path before the name is harmless at the entry's provider. Elsewhere it marks somebody's copy.
    """
    if not entry.is_match(name):
        return False
    if tuned := _FINE_TUNE.match(name):
        return _words(tuned[0]) == _words(entry.id)
    rules = list(rules_of(entry.match))
    for kind, text in rules:
        if kind == "equals" and text.lower() == name:
            return True
        if kind == "regex" and re.fullmatch(text, name):
            return True
    if "/" in name and not at_its_provider:
        return False
    if entry.id in _FAMILIES and re.fullmatch(_FAMILIES[entry.id], _SAME_MODEL.sub("", name)):
        return True
    spellings = [entry.id, *(text for kind, text in rules if kind != "regex")]
    return _words(name) in map(_words, spellings)


def rules_of(match: Any) -> Iterator[tuple[str, str]]:
    """Each plain rule within an entry's match, such as ("starts_with", "claude-3-opus")."""
    ((kind, value),) = vars(match).items()
    if isinstance(value, str):
        yield kind, value
    else:
        for inner in value:
            yield from rules_of(inner)


def _words(name: str) -> list[str]:
    bare = _REGION.sub("", name.lower().rpartition("/")[2])
    return re.findall(r"[^-_.:@]+", _SAME_MODEL.sub("", bare))
