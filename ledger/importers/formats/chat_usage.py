"""Find the usage that a program kept in a message or beside a list of them."""

import re
from collections.abc import Iterator

from ledger.importers.formats.common import fit_to_total, include_cache, set_usage
from ledger.importers.formats.json_node import Node, cost_micros
from ledger.importers.source_run import SourceStep
from ledger.providers.base import dig, positive

_PROVIDERS_OWN = ("prompt_tokens", "input_tokens", "completion_tokens", "output_tokens")
# In the words of LangChain, the Vercel AI SDK, Bedrock, Gemini and Ollama.
_INPUT = (
    *("input_tokens", "inputTokens", "promptTokens", "promptTokenCount", "prompt_token_count"),
    *("prompt_eval_count", "total_prompt_tokens", "total_input_tokens"),
)
_OUTPUT = (
    *("output_tokens", "outputTokens", "completionTokens", "candidatesTokenCount"),
    *("candidates_token_count", "eval_count", "total_completion_tokens", "total_output_tokens"),
)
_READS = (
    *("cachedInputTokens", "cacheReadInputTokens", "cachedContentTokenCount"),
    "cached_content_token_count",
)
_TOTAL = ("total_tokens", "totalTokens", "totalTokenCount", "total_token_count")
_COST = ("cost_usd", "total_cost_usd", "cost", "total_cost")
_KNOWN = frozenset((*_PROVIDERS_OWN, *_INPUT, *_OUTPUT))
# What was said or asked for, and the usage of a simulated user or a judge.
_NOT_ITS_OWN = re.compile(r"content|parts|function_call|request|.*(user|judge|grade|reward).*")
_LOOKS_LIKE_USAGE = re.compile(r"(?!max).*(usage|tokens|token_?count)", re.IGNORECASE)
_MOST_LEVELS = 3


def read_usage(step: SourceStep, holder: Node) -> bool:
    """Set a step's usage from the nearest object that has it. False if none has."""
    usage = next((one for one in _objects(holder) if _has_counts(one)), None)
    if type(holder.first(*_COST).value) in (int, float):
        step.cost_micros = cost_micros(holder.first(*_COST))
    if usage is None:
        if isinstance(holder["usage"].value, dict):
            set_usage(step, holder["usage"])  # it may still state a cost
        return bool(step.cost_micros or step.stated_micros)
    if usage.first(*_PROVIDERS_OWN) and not usage["input_token_details"]:
        set_usage(step, usage)
        return True
    details = usage["input_token_details"]
    step.input_tokens = usage.first(*_INPUT).count()
    step.output_tokens = usage.first(*_OUTPUT).count()
    step.cached_input_tokens = (details["cache_read"] or usage.first(*_READS)).count()
    step.cache_write_tokens = (details["cache_creation"] or usage["cacheWriteInputTokens"]).count()
    thoughts = usage.first("thoughtsTokenCount", "thoughts_token_count").count()
    if thoughts:
        step.output_tokens = (step.output_tokens or 0) + thoughts
    reasoning = positive(dig(usage.value, "reasoningTokens"))
    fit_to_total(step, usage.first(*_TOTAL).count(), reasoning)
    include_cache(step)
    return True


def has_unread_usage(holder: Node) -> bool:
    """Whether a field looks like usage, for where `read_usage` found none."""
    fields = (field for one in _objects(holder) for field in one.value.items())
    return any(value and _LOOKS_LIKE_USAGE.fullmatch(name) for name, value in fields)


def _has_counts(one: Node) -> bool:
    return any(one.value.get(name) is not None for name in _KNOWN)


def _objects(holder: Node) -> Iterator[Node]:
    """Its `usage`, itself, and then the objects in it, level by level."""
    if isinstance(holder["usage"].value, dict):
        yield holder["usage"]
    level = [holder] if holder else []
    for _ in range(_MOST_LEVELS + 1):
        yield from level
        level = [
            outer[name]
            for outer in level
            for name, value in outer.value.items()
            if isinstance(value, dict) and not _NOT_ITS_OWN.fullmatch(name)
        ]
