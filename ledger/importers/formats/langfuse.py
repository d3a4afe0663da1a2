"""Langfuse exports: one run a trace. Observations are spans, so the reader of OTLP counts them."""

import json
import re
from collections.abc import Iterable, Iterator
from datetime import timedelta
from typing import Any

from ledger.importers.formats import otlp
from ledger.importers.formats.json_node import Node, keep
from ledger.importers.formats.langfuse_usage import usage_attributes
from ledger.importers.formats.message_tools import asked_in
from ledger.importers.source_run import UNIX_EPOCH, NotALog, SourceRun
from ledger.providers.base import dig, text

_OPERATIONS = {
    "GENERATION": "chat",
    "TOOL": "execute_tool",
    "AGENT": "invoke_agent",
    "EMBEDDING": "embeddings",
}
_HOLDERS = ("trace", "traces", "data", "observations")


def recognises(record: dict[str, Any]) -> bool:
    """Whether a record is, or holds, an observation or a trace."""
    return any(_is_observation(one.value) or _is_trace(one.value) for one in _within(Node(record)))


def _is_observation(record: dict[str, Any]) -> bool:
    keys = record.keys()
    is_timed = {"traceId", "startTime"} <= keys or {"trace_id", "start_time"} <= keys
    return is_timed and "id" in keys and str(record.get("type")).isupper()


def _is_trace(record: dict[str, Any]) -> bool:
    return {"id", "timestamp"} <= record.keys() and ("bookmarked" in record or "htmlPath" in record)


def _within(node: Node) -> Iterator[Node]:
    """The API, the UI's downloads and the scheduled exports each wrap them in their own way."""
    for one in node.spread():
        if isinstance(one.value, dict):
            yield one
            for key in _HOLDERS:
                yield from _within(one[key])


def read(records: Iterable[Node]) -> list[SourceRun]:
    """The runs in a file's records."""
    traces: dict[str, dict[str, Node]] = {}
    headers: dict[str, Node] = {}
    for one in (one for record in records for one in _within(record)):
        if one["type"] and one.first("startTime", "start_time"):
            observations = traces.setdefault(one.first("traceId", "trace_id").name(), {})
            key = one["id"].name()
            observations[key] = _merged(observations[key], one) if key in observations else one
        elif one["id"] and one["timestamp"]:
            headers[one["id"].name()] = one
        elif one.first("usageDetails", "usage_details"):
            one["type"].required()
            one["startTime"].required()
    if not traces:
        raise NotALog("these are Langfuse traces without their observations; export those")
    return [
        run
        for trace_id, observations in traces.items()
        for run in _runs(trace_id, headers.get(trace_id, Node(None)), list(observations.values()))
    ]


def _merged(earlier: Node, later: Node) -> Node:
    """One copy can lack the content, and one that was exported while open lacks the usage."""
    times = [one.first("updatedAt", "updated_at").time() or UNIX_EPOCH for one in (earlier, later)]
    old, new = (later, earlier) if times[0] > times[1] else (earlier, later)
    told = {key: value for key, value in new.value.items() if value and value != "{}"}
    return new.holding(old.value | told)


def _runs(trace_id: str, header: Node, observations: list[Node]) -> list[SourceRun]:
    observations.sort(key=lambda one: _unix_ns(one.first("startTime", "start_time")))
    asked: set[str] = set()
    problems: list[str] = []
    scopes = [
        {"scope": {"name": _library(one)}, "spans": [_span(trace_id, one, asked, problems)]}
        for one in observations
    ]
    runs = otlp.read([Node({"resourceSpans": [{"scopeSpans": scopes}]})])
    named = observations[0].first("traceName", "trace_name")
    for run in runs:
        run.format, run.name = "langfuse", header["name"].text() or named.text() or "langfuse"
        if run.goal is None and (given := _decoded(header["input"])) is not None:
            run.goal = keep(given)
        for problem in problems:
            run.warn(problem)
    return runs


def _span(trace_id: str, one: Node, asked: set[str], problems: list[str]) -> dict[str, object]:
    """`asked` gathers the names of the tools that the replies so far have called."""
    name, given, output = one["name"].text() or "", _decoded(one["input"]), _decoded(one["output"])
    original = Node(dig(_decoded(one["metadata"]), "attributes"))
    original = original if isinstance(original.value, dict) else Node(None)
    tool = original.first("gen_ai.tool.name", "ai.toolCall.name", "tool.name").value
    if not re.fullmatch("[A-Z_]+", one["type"].name()):
        raise one["type"].wrong("a type such as GENERATION")
    operation = _OPERATIONS.get(one["type"].value)
    # Before Langfuse had a type for tools, and in some integrations still, they are plain spans.
    if one["type"].value == "SPAN" and (tool or name in asked):
        operation = "execute_tool"
    elif original["gen_ai.operation.name"].value in ("execute_tool", "invoke_agent", "embeddings"):
        operation = original["gen_ai.operation.name"].value
    attributes: dict[str, object] = {"gen_ai.operation.name": operation}
    if operation == "execute_tool":
        attributes["gen_ai.tool.name"] = str(tool or name.removeprefix("execute_tool "))
        attributes["gen_ai.tool.call.id"] = original["gen_ai.tool.call.id"].value
        attributes["gen_ai.tool.call.arguments"] = _as_text(given)
        attributes["gen_ai.tool.call.result"] = _as_text(output)
    elif operation == "embeddings":
        attributes |= usage_attributes(one, problems) | {"gen_ai.response.model": _model(one)}
    elif operation == "chat":
        asked.update(call.name for call in asked_in(output))
        listed = one.first("toolCallNames", "tool_call_names").parsed()
        asked.update(map(str, listed if isinstance(listed, list) else ()))
        reply_id = original["gen_ai.response.id"].value or dig(output, "id")
        attributes |= usage_attributes(one, problems) | {
            "gen_ai.response.model": _model(one),
            "gen_ai.response.id": reply_id if isinstance(reply_id, str) else None,
            "gen_ai.input.messages": _as_text(dig(given, "messages") or given),
            "gen_ai.completion": _as_text(output),
        }
    return {
        "traceId": trace_id,
        "spanId": one["id"].name(),
        "parentSpanId": one.first("parentObservationId", "parent_observation_id").text(),
        "name": name,
        "startTimeUnixNano": _unix_ns(one.first("startTime", "start_time")),
        "endTimeUnixNano": _unix_ns(one.first("endTime", "end_time")),
        "status": {
            "code": 2 if one["level"].text() == "ERROR" else 0,
            "message": one.first("statusMessage", "status_message").text(),
        },
        "attributes": [
            {"key": key, "value": {"stringValue": str(value)}}
            for key, value in attributes.items()
            if value is not None
        ],
    }


def _model(one: Node) -> str | None:
    return one.first("model", "providedModelName", "provided_model_name").text()


def _library(one: Node) -> str | None:
    """Which one recorded it, since two can each record the same call."""
    return text(dig(_decoded(one["metadata"]), "scope", "name"))


def _decoded(content: Node) -> Any:
    """Exports write content as JSON in a string, and a trace's own content twice over."""
    return None if content.value == "" else content.holding(content.parsed()).parsed()


def _as_text(value: object) -> str | None:
    return value if value is None or isinstance(value, str) else json.dumps(value, sort_keys=True)


def _unix_ns(time: Node) -> int:
    return ((time.time() or UNIX_EPOCH) - UNIX_EPOCH) // timedelta(microseconds=1) * 1000
