"""Formats that are known and not read, so that a refusal can say what a file is."""

import re
from collections.abc import Callable
from typing import Any

from ledger.importers.source_run import BadFile, NotALog
from ledger.providers.base import dig, objects

_Test = Callable[[dict[str, Any]], object]


def _has(*keys: str) -> _Test:
    return lambda record: all(key in record for key in keys)


def _is(key: str, *values: str) -> _Test:
    return lambda record: record.get(key) in values


def _first_of(key: str, test: _Test) -> _Test:
    def passes(record: dict[str, Any]) -> object:
        first = record[key][0] if isinstance(record.get(key), list) and record[key] else None
        return isinstance(first, dict) and test(first)

    return passes


def _is_phoenix(record: dict[str, Any]) -> bool:
    return "span_kind" in record and ("context.span_id" in record or "context" in record)


def _is_openhands(record: dict[str, Any]) -> bool:
    is_event = "action" in record or "observation" in record or "kind" in record
    has_source = record.get("source") in ("agent", "user", "environment")
    return is_event and has_source and "timestamp" in record


def _is_langsmith(record: dict[str, Any]) -> bool:
    return "run_type" in record and not {"inputs", "trace_id", "dotted_order"}.isdisjoint(record)


def _is_gemini_content(record: dict[str, Any]) -> bool:
    return record.get("role") == "model" and "parts" in record


_OTLP = "export its traces as OTLP JSON"
_ATIF = "convert it to ATIF"
_QWEN = "a Qwen Code session"
_SESSIONS = "import the session files in ~/.gemini/tmp"
_LOGS: list[tuple[_Test, str, str]] = [
    (_is_langsmith, "a LangSmith export", _OTLP),
    (_first_of("runs", _is_langsmith), "a LangSmith export", _OTLP),
    (_is_phoenix, "a Phoenix export", _OTLP),
    (_first_of("data", _is_phoenix), "a Phoenix export", _OTLP),
    (_first_of("data", _has("traceID", "spans")), "a Jaeger export", _OTLP),
    (_has("traceID", "spans"), "a Jaeger export", _OTLP),
    (_has("traceId", "localEndpoint"), "a Zipkin export", _OTLP),
    (_has("op_name", "trace_id"), "a Weave export", _OTLP),
    (_has("span_id", "root_span_id"), "a Braintrust export", _OTLP),
    (lambda r: dig(r, "data", "spans") and "info" in r, "an MLflow trace", _OTLP),
    (_is("object", "trace", "trace.span"), "an OpenAI Agents SDK trace", _OTLP),
    (_has("trajectory", "history"), "a SWE-agent trajectory", _ATIF),
    (_has("trajectory", "environment"), "a SWE-agent trajectory", _ATIF),
    (_is_openhands, "an OpenHands trajectory", _ATIF),
    (_first_of("history", _is_openhands), "an OpenHands trajectory", _ATIF),
    (_first_of("messages", _has("info", "parts")), "an opencode export", _ATIF),
    (_has("sessionID", "role", "time"), "an opencode message", _ATIF),
    (_has("sessionID", "part"), "the output of opencode run", _ATIF),
    (_has("ts", "type", "say"), "a Cline or Roo Code task", _ATIF),
    (_is("type", "session.start"), "a Copilot CLI session", _ATIF),
    (lambda r: dig(r, "message", "parts") and "sessionId" in r, _QWEN, _ATIF),
    (lambda r: "qwen" in [m.get("type") for m in objects(r.get("messages"))], _QWEN, _ATIF),
    (_has("mapping", "current_node"), "a ChatGPT export", _ATIF),
    (_has("mapping", "title", "create_time"), "a ChatGPT export", _ATIF),
    (_has("chat_messages", "uuid"), "a Claude.ai export", _ATIF),
    (_first_of("conversations", _has("from", "value")), "a ShareGPT data set", _ATIF),
    (_first_of("parts", _has("part_kind")), "a Pydantic AI message history", _OTLP),
    (_is("schemaType", "ModelInvocationLog"), "a Bedrock invocation log", _ATIF),
    (_is("type", "thread.started"), "the output of codex exec", "import ~/.codex/sessions"),
    (lambda r: r.get("type") == "init" and "session_id" in r, "the output of gemini -p", _SESSIONS),
    (lambda r: dig(r, "stats", "models") and "response" in r, "the output of gemini -p", _SESSIONS),
]
# These lie beside logs that are read, so in a folder they are passed over.
_COMPANIONS: list[tuple[_Test, str, str]] = [
    (_has("sessionId", "messageId", "message"), "Gemini CLI's list of prompts", _SESSIONS),
    (_is_gemini_content, "a Gemini chat history or checkpoint", _SESSIONS),
    (_has("session_id", "ts", "text"), "Codex's list of prompts", "import ~/.codex/sessions"),
]
_TEXTS = [
    (rb"\s*# aider chat started at ", "an aider chat history", _ATIF),
    (rb"TO LLM \d{4}-", "an aider LLM history", _ATIF),
    (
        rb'"?id"?,(?=[^\n]*(traceId|trace_id))(?=[^\n]*(startTime|start_time))(?![^\n]*run_type)',
        "a Langfuse export in CSV under another ending",
        "end its name in .csv",
    ),
]


def refuse_record(record: dict[str, Any]) -> None:
    """Raise BadFile if the record is in a format that is known and not read."""
    if any(_first_of(key, _has("role"))(record) for key in ("messages", "traj")):
        return  # a message list, whatever else is beside it
    for known, error in ((_LOGS, BadFile), (_COMPANIONS, NotALog)):
        for test, name, advice in known:
            if test(record):
                raise error(_refusal(name, advice))


def refuse_text(start: bytes) -> None:
    """The same for the first bytes of a file that is not JSON."""
    for pattern, name, advice in _TEXTS:
        if re.match(rb"(?:\xef\xbb\xbf)?" + pattern, start):
            raise BadFile(_refusal(name, advice))


def _refusal(name: str, advice: str) -> str:
    return f"this is {name}, which cannot be imported; {advice}"
