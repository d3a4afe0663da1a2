"""A trace's tool calls: from their own spans, and else from the messages of its model calls."""

import re
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator
from typing import Any

from ledger.importers.formats.json_node import MAX_DEPTH, Node, keep
from ledger.importers.formats.message_tools import Answer, Asked, answers_in, asked_in, calls_in
from ledger.importers.formats.otlp_calls import Call, ancestors, parents_of
from ledger.importers.formats.otlp_envelope import Span, SpanEvent, time_of
from ledger.importers.formats.otlp_own import is_own, tool_cost_micros
from ledger.importers.formats.otlp_usage import WHOLE_REPLY
from ledger.importers.source_run import SourceStep, SourceTool

PROMPT = (
    "gen_ai.input.messages",
    "gen_ai.prompt",
    "gen_ai.content.prompt/gen_ai.prompt",
    "ai.prompt.messages",
)
REPLY = (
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
_CALL_ID = ("gen_ai.tool.call.id", "ai.toolCall.id", "tool.id", "tool_call.id")
_WHOLE_PROMPT = ("input.value", "request_data", "gcp.vertex.agent.llm_request")
# Lists with an attribute for each value, such as `llm.input_messages.0.message.role`.
_SPELLED_REPLY = ("llm.output_messages.", "gen_ai.completion.")
_SPELLED_PROMPT = ("llm.input_messages.", "gen_ai.prompt.")
_MOST_OPEN_TOOLS = 200  # of one name at once, that are searched for a second record
_ROLE_OF_EVENT = re.compile(r"gen_ai\.(tool|user)\.message")


def add_tools(
    steps: list[SourceStep], calls: list[Call], spans: list[Span], kinds: dict[str, str | None]
) -> None:
    """Give each step the tools that it asked for."""
    starts_ns = [call.span.start_ns for call in calls]

    def step_at(time_ns: int) -> int:
        return max(bisect_right(starts_ns, time_ns) - 1, 0)

    tool_spans = [span for span in spans if kinds[span.id] == "tool"]
    tools = {span.id: (step_at(span.start_ns), _tool(span)) for span in tool_spans}
    parents = parents_of(spans)
    seen: set[tuple[object, ...]] = set()
    recorded: list[tuple[str | None, str]] = []
    for span in tool_spans:
        (asked_by, tool), call_id = tools[span.id], span.attributes.first(*_CALL_ID).id()
        # An MCP client and its server each repeat the call, on spans inside the agent's own.
        around = (tools[outer] for outer in ancestors(span.id, parents) if outer in tools)
        is_inside = any((step, outer.name) == (asked_by, tool.name) for step, outer in around)
        if is_inside and not is_own(span):
            continue
        # Within one library, a repeated id is a second try.
        mark = asked_by, call_id, tool.name
        if call_id and mark in seen and (*mark, span.library) not in seen:
            continue
        seen |= {mark, (*mark, span.library)}
        steps[asked_by].tools.append(tool)
        if (cost := steps[asked_by].cost_micros) is not None:
            steps[asked_by].cost_micros = cost + tool_cost_micros(span)
        recorded.append((call_id, tool.name))

    events = [[e for span in call.spans for e in span.events] for call in calls]
    own = {span.id for call in calls for span in call.spans}
    opened_ns = sorted(min(span.start_ns for span in call.spans) for call in calls)
    # A library that leaves its span inactive logs under the span around it.
    for span in spans:
        for event in span.events if kinds[span.id] is None and span.id not in own else ():
            events[max(bisect_right(opened_ns, event.at_ns) - 1, 0)].append(event)
    for number, tool in _without_spans(_from_messages(calls, events), recorded):
        steps[number].tools.append(tool)


def without_repeats_of_ours(spans: list[Span], kinds: dict[str, str | None]) -> list[Span]:
    """Another library's span of a tool that we recorded too only lends ours its content."""
    ours: dict[str | None, list[Span]] = {}
    for span in (span for span in spans if is_own(span) and kinds[span.id] == "tool"):
        ours.setdefault(span.attributes.first(*_TOOL).text(), []).append(span)
    kept, lent = [], set()
    for span in spans:
        may_repeat = ours and kinds[span.id] == "tool" and not is_own(span)
        named = ours.get(_tool(span).name, []) if may_repeat else []
        began = bisect_right(named, span.end_ns, key=lambda one: one.start_ns)
        latest = named[max(began - _MOST_OPEN_TOOLS, 0) : began]
        if not (same := [one for one in latest if one.end_ns >= span.start_ns]):
            kept.append(span)
        elif free := [one for one in same if one.id not in lent]:
            lent.add(free[0].id)
            free[0].attributes.value.update(span.attributes.value | free[0].attributes.value)
    return kept


_Found = tuple[int, str | None, SourceTool]  # with the number of its step, and its id


def _from_messages(calls: list[Call], events: list[list[SpanEvent]]) -> list[_Found]:
    """Each tool call in a reply, with the result that a later prompt gives it."""
    found: list[_Found] = []
    waiting: dict[str | None, SourceTool] = {}
    latest: list[SourceTool] = []
    answered_before = 0
    for number, call in enumerate(calls):
        answers = next(filter(None, map(list, _answers(call, events[number]))), [])
        for answer in reversed(answers):  # ids get reused, and a prompt has its history too
            if answer.id and (tool := waiting.pop(answer.id, None)):
                _give(tool, answer)
        # Some libraries drop or mistake the ids, but the new results still end the prompt.
        if len(new := answers[answered_before:]) == len(latest):
            for tool, answer in zip(latest, new, strict=True):
                _give(tool, answer)
        answered_before, latest = len(answers), []
        for asked in next(filter(None, map(list, _asked(call, events[number]))), []):
            waiting[asked.id] = tool = SourceTool(asked.name, keep(asked.arguments))
            latest.append(tool)
            found.append((number, asked.id, tool))
    return found


def _give(tool: SourceTool, answer: Answer) -> None:
    if tool.result is None and answer.result is not None:
        tool.result, tool.failed = keep(answer.result), answer.failed


def _without_spans(
    found: list[_Found], recorded: list[tuple[str | None, str]]
) -> list[tuple[int, SourceTool]]:
    """A span stands for the call with its id, or else one with its name, or else any other."""
    ids = {call_id for call_id, _ in recorded} & {call_id for _, call_id, _ in found} - {None}
    names = Counter(name for call_id, name in recorded if call_id not in ids)
    rest = []
    for number, call_id, tool in found:
        if call_id in ids:
            continue
        if names[tool.name]:
            names[tool.name] -= 1
        # Where tools have spans, a call with no span and no result was never run.
        elif tool.result or not recorded:
            rest.append((number, tool))
    return rest[names.total() :]


def _asked(call: Call, events: list[SpanEvent]) -> Iterator[Iterator[Asked]]:
    """The places where a reply may be, the most exact first."""
    for span in call.spans:
        yield from map(asked_in, _places(span, (*WHOLE_REPLY, *REPLY), _SPELLED_REPLY))
        yield calls_in(span.attributes["ai.response.toolCalls"].parsed())
    for event in events:
        if event.name == "gen_ai.choice":
            message = Node(event.fields.get("message")).parsed()
            yield asked_in(event.fields | {"message": message})


def _answers(call: Call, events: list[SpanEvent]) -> Iterator[Iterator[Answer]]:
    for span in call.spans:
        yield from map(answers_in, _places(span, (*_WHOLE_PROMPT, *PROMPT), _SPELLED_PROMPT))
    roles = ((_ROLE_OF_EVENT.fullmatch(event.name), event.fields) for event in events)
    yield answers_in([{"role": role[1], **fields} for role, fields in roles if role])


def _places(span: Span, names: tuple[str, ...], prefixes: tuple[str, ...]) -> Iterator[object]:
    yield from (span.attributes[name].parsed() for name in names if name in span.attributes.value)
    for prefix in prefixes:
        tree: dict[str, Any] = {}
        for name, value in span.attributes.value.items():
            if name.startswith(prefix) and name.count(".") < MAX_DEPTH:
                *path, last = name.removeprefix(prefix).split(".")
                branch = tree
                for key in path:
                    if not isinstance(branch.get(key), dict):
                        branch[key] = {}
                    branch = branch[key]
                branch[last] = value
        yield _with_lists(tree)


def _with_lists(tree: object) -> object:
    if not isinstance(tree, dict):
        return tree
    if all(key.isdecimal() for key in tree):
        return [_with_lists(tree[key]) for key in sorted(tree, key=lambda key: (len(key), key))]
    return {key: _with_lists(value) for key, value in tree.items()}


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
