"""What one model call used, from all the spans that record it."""

from contextlib import suppress

from ledger.importers.formats.common import fit_to_total, include_cache, set_usage
from ledger.importers.formats.json_node import Node, cost_micros
from ledger.importers.formats.otlp_envelope import Span
from ledger.importers.source_run import BadFile, SourceStep
from ledger.providers.base import dig, positive, text

# The current convention first, then older ones and those of particular libraries.
INPUT = (
    "gen_ai.usage.input_tokens",
    "gen_ai.usage.prompt_tokens",
    "llm.token_count.prompt",
    "ai.usage.inputTokens",
    "ai.usage.promptTokens",
)
_OUTPUT = (
    "gen_ai.usage.output_tokens",
    "gen_ai.usage.completion_tokens",
    "llm.token_count.completion",
    "ai.usage.outputTokens",
    "ai.usage.completionTokens",
)
_CACHE_READS = (
    "gen_ai.usage.cache_read.input_tokens",
    "gen_ai.usage.cache_read_input_tokens",
    "gen_ai.usage.input_tokens.cached",
    "gen_ai.usage.details.cache_read_tokens",
    "ai.usage.inputTokenDetails.cacheReadTokens",
    "gen_ai.usage.details.cache_read_input_tokens",
    "gen_ai.usage.cached_tokens",
    "gen_ai.usage.cached_input_tokens",
    "ai.usage.cachedInputTokens",
    "llm.token_count.prompt_details.cache_read",
)
_CACHE_WRITES = (
    "gen_ai.usage.cache_creation.input_tokens",
    "gen_ai.usage.cache_write.input_tokens",
    "gen_ai.usage.cache_creation_input_tokens",
    "gen_ai.usage.cache_write_input_tokens",
    "gen_ai.usage.input_tokens.cache_write",
    "gen_ai.usage.details.cache_write_tokens",
    "gen_ai.usage.details.cache_creation_input_tokens",
    "ai.usage.inputTokenDetails.cacheWriteTokens",
    "llm.token_count.prompt_details.cache_write",
)
_COST = ("gen_ai.usage.cost", "operation.cost", "llm.cost.total")
_TIER = ("openai.response.service_tier", "gen_ai.openai.response.service_tier")
MODEL = (
    "gen_ai.response.model",
    "gen_ai.request.model",
    "llm.model_name",
    "ai.response.model",
    "ai.model.id",
)
_TOTAL = (
    "gen_ai.usage.total_tokens",
    "llm.usage.total_tokens",
    "llm.token_count.total",
    "ai.usage.totalTokens",
)
_REASONING = (
    "gen_ai.usage.reasoning.output_tokens",
    "gen_ai.usage.reasoning_tokens",
    "llm.usage.reasoning_tokens",
    "llm.token_count.completion_details.reasoning",
    "ai.usage.reasoningTokens",
)
_LONG_WRITES = "anthropic.usage.cache_creation.ephemeral_1h_input_tokens"
_SEARCHES = (
    "gen_ai.usage.details.web_search_requests",
    "anthropic.usage.server_tool_use.web_search_requests",
)
# Where a library keeps the provider's whole reply.
WHOLE_REPLY = ("output.value", "response_data", "gcp.vertex.agent.llm_response")


def first_of(spans: list[Span], *names: str) -> Node:
    """An attribute from the first span that has it."""
    return next(filter(None, (span.attributes.first(*names) for span in spans)), Node(None))


def counted_by(span: Span) -> SourceStep:
    """The usage in one span's own attributes."""
    attributes = span.attributes
    step = SourceStep(
        model=attributes.first(*MODEL).text(),
        input_tokens=attributes.first(*INPUT).count(),
        cached_input_tokens=attributes.first(*_CACHE_READS).count(),
        cache_write_tokens=attributes.first(*_CACHE_WRITES).count(),
        output_tokens=attributes.first(*_OUTPUT).count(),
        cost_micros=cost_micros(attributes.first(*_COST))
        or cost_micros(
            attributes["gen_ai.usage.input_cost"], attributes["gen_ai.usage.output_cost"]
        ),
    )
    total, reasoning = (positive(attributes.first(*names).value) for names in (_TOTAL, _REASONING))
    _add_vercels_cache(step, attributes["ai.response.providerMetadata"].parsed())
    fit_to_total(step, total, reasoning)
    include_cache(step)
    return step


def _add_vercels_cache(step: SourceStep, metadata: object) -> None:
    """Up to version 4, the cache is only in the metadata, and Anthropic's is not in the input."""
    if step.input_tokens is None or step.cached_input_tokens is not None:
        return
    if reads := positive(dig(metadata, "openai", "cachedPromptTokens")):
        step.cached_input_tokens = reads
    elif isinstance(dig(metadata, "anthropic", "cacheReadInputTokens"), int):
        cache = Node(metadata)["anthropic"]
        step.cached_input_tokens = cache["cacheReadInputTokens"].count()
        step.cache_write_tokens = cache["cacheCreationInputTokens"].count()
        step.input_tokens += step.cache_tokens


def has_same_input(one: SourceStep, other: SourceStep) -> bool:
    """Some libraries leave the cache out of the input."""
    gap = abs((one.input_tokens or 0) - (other.input_tokens or 0))
    return gap in (0, one.cache_tokens, other.cache_tokens)


def usage_of(spans: list[Span]) -> SourceStep:
    """The first span is believed, and the others give what it lacks."""
    step, *others = map(counted_by, spans)
    for other in others:
        step.model = step.model or other.model
        if step.input_tokens and other.input_tokens and has_same_input(step, other):
            step.input_tokens = max(step.input_tokens, other.input_tokens)
            for name in "cached_input_tokens", "cache_write_tokens", "output_tokens", "cost_micros":
                if not getattr(step, name) and getattr(other, name):
                    setattr(step, name, getattr(other, name))
    whole = first_of(spans, *WHOLE_REPLY).parsed()
    metadata = first_of(spans, "ai.response.providerMetadata").parsed()
    if own := _providers_own(step, dig(whole, "usage") or dig(metadata, "anthropic", "usage")):
        step = own
    else:
        step.long_cache_write_tokens = first_of(spans, _LONG_WRITES).count()
        step.web_searches = first_of(spans, *_SEARCHES).count() or 0
        for side in "input_tokens", "output_tokens":
            if more := first_of(spans, f"anthropic.usage.compaction.{side}").count():
                setattr(step, side, (getattr(step, side) or 0) + more)
    if tier := first_of(spans, *_TIER).text() or text(dig(whole, "service_tier")):
        step.variant = (("service_tier", tier),)
    return step


def _providers_own(counted: SourceStep, usage: object) -> SourceStep | None:
    """The provider's usage object has parts that no attribute has, unless it is incomplete."""
    own = SourceStep(model=counted.model, cost_micros=counted.cost_micros)
    with suppress(BadFile):  # it is content, which can be anything
        set_usage(own, Node(usage))
        if own.input_tokens and own.input_tokens >= (counted.input_tokens or 0):
            own.output_tokens = max(own.output_tokens or 0, counted.output_tokens or 0) or None
            own.cached_input_tokens = own.cached_input_tokens or counted.cached_input_tokens
            own.cache_write_tokens = own.cache_write_tokens or counted.cache_write_tokens
            return own
    return None
