"""OpenTelemetry GenAI spans: one run for each trace that has a model call."""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from ledger.importers.formats.common import include_cache, unique_call_id
from ledger.importers.formats.json_node import Node, cost_micros, keep
from ledger.importers.formats.otlp_envelope import ENVELOPES, Span, time_of, traces
from ledger.importers.source_run import SourceRun, SourceStep, SourceTool
from ledger.log.json_value import JsonValue

# The current convention first, then older ones and those of particular libraries.
_INPUT = ("gen_ai.usage.input_tokens", "gen_ai.usage.prompt_tokens", "llm.token_count.prompt")
_OUTPUT = (
    "gen_ai.usage.output_tokens",
    "gen_ai.usage.completion_tokens",
    "llm.token_count.completion",
)
_CACHE_READS = (
    "gen_ai.usage.cache_read.input_tokens",
    "gen_ai.usage.cache_read_input_tokens",
    "gen_ai.usage.input_tokens.cached",
    "gen_ai.usage.details.cache_read_tokens",
    "ai.usage.inputTokenDetails.cacheReadTokens",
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
    "ai.usage.inputTokenDetails.cacheWriteTokens",
    "llm.token_count.prompt_details.cache_write",
)
_COST = ("gen_ai.usage.cost", "operation.cost", "llm.cost.total")
_TIER = ("openai.response.service_tier", "gen_ai.openai.response.service_tier")
_MODEL = ("gen_ai.response.model", "gen_ai.request.model", "llm.model_name")
_PROMPT = (
    "gen_ai.input.messages",
    "gen_ai.prompt",
    "gen_ai.content.prompt/gen_ai.prompt",
    "ai.prompt.messages",
)
_REPLY = (
    "gen_ai.output.messages",
    "gen_ai.completion",
    "gen_ai.content.completion/gen_ai.completion",
    "gen_ai.choice/message",
    "gen_ai.completion.0.content",
    "gen_ai.output",
    "ai.response.text",
    "ai.response.object",
    "output.value",
)
_TOOL = ("gen_ai.tool.name", "ai.toolCall.name", "tool.name", "traceloop.entity.name")
_ARGUMENTS = (
    "gen_ai.tool.call.arguments",
    "gen_ai.tool.args",
    "ai.toolCall.args",
    "ai.toolCall.input",
    "gcp.vertex.agent.tool_call_args",
    "gen_ai.tool.message/content",
    "tool_arguments",
    "traceloop.entity.input",
    "input.value",
)
_RESULT = (
    "gen_ai.tool.call.result",
    "gen_ai.output",
    "ai.toolCall.result",
    "ai.toolCall.output",
    "gcp.vertex.agent.tool_response",
    "gen_ai.choice/message",
    "tool_response",
    "traceloop.entity.output",
    "output.value",
)
_OPERATION = (
    "gen_ai.operation.name",
    "llm.request.type",
    "openinference.span.kind",
    "traceloop.span.kind",
    "ai.operationId",
)
_KINDS = {
    **dict.fromkeys(["chat", "completion", "text_completion", "generate_content", "llm"], "model"),
    **dict.fromkeys(["execute_tool", "tool", "ai.toolcall"], "tool"),
    **dict.fromkeys(["invoke_agent", "create_agent", "invoke_workflow", "agent"], "agent"),
    **dict.fromkeys(["embeddings", "embedding"], "embedding"),
}
_MOST_LAYERS = 16  # of spans, between an agent's record of a tool call and its server's


def recognises(record: dict[str, Any]) -> bool:
    """Whether a record is in this format."""
    export = record["trace"] if isinstance(record.get("trace"), dict) else record
    batches = export.get("batches")
    if isinstance(batches, list):  # too common a word to go by alone
        return any(isinstance(batch, dict) and "resource" in batch for batch in batches)
    return any(key in export for key in ENVELOPES[:2])


def read(records: Iterable[Node]) -> list[SourceRun]:
    runs = (_run(trace_id, spans) for trace_id, spans in traces(records).items())
    return [run for run in runs if run]


def _run(trace_id: str, spans: list[Span]) -> SourceRun | None:
    kinds = {span.id: _kind(span) for span in spans}
    calls = _one_for_each_reply(_model_calls(spans, kinds))
    if not calls:
        return None
    steps, starts_ns = [_step(trace_id, call) for call in calls], [call.start_ns for call in calls]
    tools = {
        span.id: (max(bisect_right(starts_ns, span.start_ns) - 1, 0), _tool(span))
        for span in spans
        if kinds[span.id] == "tool"
    }
    parents = {span.id: span.parent_id for span in spans}
    for span_id, (asked_by, tool) in tools.items():
        # An MCP client and its server each repeat the call, on spans inside the agent's own.
        shared_state = (tools[outer] for outer in _ancestors(span_id, parents) if outer in tools)
        if all((step, outer.name) != (asked_by, tool.name) for step, outer in shared_state):
            steps[asked_by].tools.append(tool)
    agents = (span.attributes["gen_ai.agent.name"].text() for span in spans)
    name = next(filter(None, agents), None) or calls[0].service or "otlp"
    return SourceRun("otlp", trace_id, trace_id, name, True, _goal(calls[0].attributes), steps)


def _ancestors(span_id: str, parents: dict[str, str | None]) -> Iterator[str]:
    for _ in range(_MOST_LAYERS):
        if (parent := parents.get(span_id)) is None:
            return
        yield (span_id := parent)


def _one_for_each_reply(calls: list[Span]) -> list[Span]:
    """Two libraries can each record a call, and neither span is inside the other."""
    kept: dict[str, Span] = {}
    for call in calls:
        key = _reply_id(call) or call.id
        if key not in kept or not kept[key].attributes.first(*_INPUT):
            kept[key] = call
    return sorted(kept.values(), key=lambda call: call.start_ns)


def _reply_id(span: Span) -> str | None:
    return unique_call_id(span.attributes["gen_ai.response.id"].id())


def _kind(span: Span) -> str | None:
    attributes = span.attributes
    operation = attributes.first(*_OPERATION).text()
    if "embed" in (attributes.first(*_MODEL).text() or "").lower():
        return "embedding"
    if span.name.startswith("execute_tool (merged"):  # ADK's summary of parallel calls
        return None
    if span.name == "ai.toolCall" or (not operation and attributes["gen_ai.tool.name"]):
        return "tool"
    return _KINDS.get((operation or "").lower())


def _model_calls(spans: list[Span], kinds: dict[str, str | None]) -> list[Span]:
    """Layers of instrumentation repeat one call on nested spans. Count the innermost with usage."""
    parents = {span.id: span.parent_id for span in spans}

    def above(inner: list[Span], passes: Callable[[str], bool]) -> set[str]:
        found: set[str] = set()
        for span in inner:
            at = span.parent_id
            while at is not None and at in parents and at not in found and passes(at):
                found.add(at)
                at = parents[at]
        return found

    # A call made beneath a tool or a sub-agent is another call, not a repeat of the one above.
    def same_call(span_id: str) -> bool:
        return kinds[span_id] not in ("tool", "agent")

    metered = [
        span
        for span in spans
        if kinds[span.id] in ("model", None) and span.attributes.first(*_INPUT)
    ]
    repeats, outer = above(metered, same_call), above(metered, lambda _: True)
    counted = {
        span.id
        for span in metered
        if span.id not in repeats and (span.id not in outer or span.attributes.first(*_MODEL))
    }
    # A call that failed, or streamed without usage, is still a call unless a span around it counts.
    children: dict[str | None, list[str]] = {}
    for span in spans:
        children.setdefault(span.parent_id, []).append(span.id)
    covered, pending = repeats | counted, list(counted)
    while pending:
        inside = [one for one in children.pop(pending.pop(), []) if same_call(one)]
        covered.update(inside)
        pending += inside
    unmetered = [span for span in spans if kinds[span.id] == "model" and span.id not in covered]
    counted |= {span.id for span in unmetered} - above(unmetered, same_call)
    return [span for span in spans if span.id in counted]


def _step(trace_id: str, span: Span) -> SourceStep:
    attributes = span.attributes
    reply = attributes.first(*_REPLY)
    step = SourceStep(
        model=attributes.first(*_MODEL).text(),
        reply=reply.holding(reply.parsed()).kept(),
        input_tokens=attributes.first(*_INPUT).count(),
        cached_input_tokens=attributes.first(*_CACHE_READS).count(),
        cache_write_tokens=attributes.first(*_CACHE_WRITES).count(),
        output_tokens=attributes.first(*_OUTPUT).count(),
        cost_micros=cost_micros(attributes.first(*_COST))
        or cost_micros(
            attributes["gen_ai.usage.input_cost"], attributes["gen_ai.usage.output_cost"]
        ),
        # A span that arrives late reorders the steps, and the others must not be billed again.
        call_id=_reply_id(span) or f"{trace_id}-{span.id}",
        started_at=time_of(span.start_ns),
        finished_at=time_of(span.end_ns),
    )
    if tier := attributes.first(*_TIER).text():
        step.variant = (("service_tier", tier),)
    include_cache(step)
    return step


def _tool(span: Span) -> SourceTool:
    attributes = span.attributes
    arguments, answer = attributes.first(*_ARGUMENTS), attributes.first(*_RESULT)
    # ADK writes this in place of content that it does not capture. It would look like a loop.
    result = None if arguments.value == answer.value == "{}" else answer.kept()
    return SourceTool(
        attributes.first(*_TOOL).text() or span.name.removeprefix("execute_tool ") or "tool",
        keep(arguments.parsed()),
        result or (keep(span.error) if span.failed and span.error else None),
        span.failed,
        time_of(span.start_ns),
        time_of(span.end_ns),
    )


def _goal(attributes: Node) -> JsonValue | None:
    listed = attributes.first(*_PROMPT).parsed()
    for message in listed if isinstance(listed, list) else ():
        if isinstance(message, dict) and message.get("role") == "user":
            return Node(message).first("content", "parts").kept()
    at = 0
    while role := attributes[f"gen_ai.prompt.{at}.role"]:
        if role.value == "user":
            return attributes[f"gen_ai.prompt.{at}.content"].kept()
        at += 1
    return attributes["gen_ai.user.message/content"].kept()
