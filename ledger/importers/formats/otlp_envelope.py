"""The OTLP JSON envelope: spans with plain attributes, grouped by trace."""

import base64
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import NamedTuple

from ledger.importers.formats.json_node import Node, digest
from ledger.importers.source_run import UNIX_EPOCH

ENVELOPES = ("resourceSpans", "resource_spans", "batches")
LOG_ENVELOPES = ("resourceLogs", "resource_logs")
_SCOPES = ("scopeSpans", "scope_spans", "instrumentationLibrarySpans")
_FAILED: dict[str | None, bool] = {
    **dict.fromkeys([None, "0", "1", "STATUS_CODE_UNSET", "STATUS_CODE_OK"], False),
    **dict.fromkeys(["2", "STATUS_CODE_ERROR"], True),
}
# The specification asks for hex, but protobuf's own JSON printer writes base64.
_BASE64_ID = re.compile(r"[A-Za-z0-9+/]{22}==|[A-Za-z0-9+/]{11}=")


_DETAILS = "gen_ai.client.inference.operation.details"


class SpanEvent(NamedTuple):
    """An event of a span, or a log record that names it."""

    name: str
    at_ns: int
    fields: dict[str, object]


@dataclass(slots=True, eq=False)
class Span:
    """One timed operation of a trace."""

    id: str
    parent_id: str | None
    name: str
    service: str | None
    attributes: Node
    start_ns: int
    end_ns: int
    failed: bool
    error: str | None
    library: str | None = None  # that recorded it
    events: list[SpanEvent] = field(default_factory=list)

    def add_event(self, event: SpanEvent) -> None:
        """Older conventions put content in events. Their fields are also named `event/key`."""
        self.events.append(event)
        prefix = "" if event.name == _DETAILS else f"{event.name}/"
        for key, value in event.fields.items():
            is_usage = key.startswith("gen_ai.usage.")
            self.attributes.value.setdefault(key if is_usage else prefix + key, value)


def traces(records: Iterable[Node]) -> dict[str, list[Span]]:
    """Each trace's spans by start time. An exporter that retries sends a record twice."""
    found: dict[str, dict[str, Span]] = {}
    logs: dict[str, tuple[str, str, SpanEvent]] = {}
    for record in records:
        for export in record.spread():
            logs.update((digest(repr(log)), log) for log in _logs(export))
            for trace_id, span in _spans(export):
                found.setdefault(trace_id, {})[span.id] = span
    for trace_id, span_id, event in logs.values():
        if span_id not in found.get(trace_id, ()) and event.name == _DETAILS:
            at_ns = event.at_ns
            lone = Span(span_id, None, event.name, None, Node({}), at_ns, at_ns, False, None)
            found.setdefault(trace_id, {})[span_id] = lone
        if owner := found.get(trace_id, {}).get(span_id):
            owner.add_event(event)
    return {
        trace_id: sorted(spans.values(), key=lambda span: (span.start_ns, span.end_ns))
        for trace_id, spans in found.items()
    }


def time_of(unix_ns: int) -> datetime | None:
    return UNIX_EPOCH + timedelta(microseconds=unix_ns // 1000) if unix_ns else None


def _spans(export: Node) -> Iterator[tuple[str, Span]]:
    # A collector can write logs and metrics to the same file, and an export can be empty.
    if export.first(*LOG_ENVELOPES, "resourceMetrics", "resource_metrics") or export.value == {}:
        return
    for resource in (export["trace"] or export).first(*ENVELOPES).required().items():
        service = _attributes(resource["resource"]["attributes"])["service.name"].text()
        for scope in resource.first(*_SCOPES).items():
            for span in scope["spans"].items():
                code, parent = span["status"]["code"], span.first("parentSpanId", "parent_span_id")
                if code.id() not in _FAILED:
                    raise code.wrong("0, 1 or 2")
                start = span.first("startTimeUnixNano", "start_time_unix_nano")
                end = span.first("endTimeUnixNano", "end_time_unix_nano")
                one = Span(
                    id=hex_id(span.first("spanId", "span_id").name()),
                    parent_id=hex_id(parent.name()) if parent.text() else None,
                    name=span["name"].text() or "",
                    service=service,
                    attributes=_attributes(span["attributes"]),
                    start_ns=start.count(2**64) or 0,
                    end_ns=end.count(2**64) or 0,
                    failed=_FAILED[code.id()],
                    error=span["status"]["message"].text(),
                    library=scope.first("scope", "instrumentationLibrary")["name"].text(),
                )
                for event in span["events"].items():
                    fields = _attributes(event["attributes"]).value
                    one.add_event(SpanEvent(event["name"].text() or "", _at_ns(event), fields))
                yield hex_id(span.first("traceId", "trace_id").name()), one


def _logs(export: Node) -> Iterator[tuple[str, str, SpanEvent]]:
    """The GenAI log records, each with its trace and span."""
    for resource in export.first(*LOG_ENVELOPES).items():
        for scope in resource.first("scopeLogs", "scope_logs").items():
            for log in scope.first("logRecords", "log_records").items():
                fields, body = _attributes(log["attributes"]), _plain(log["body"])
                name = (log.first("eventName", "event_name") or fields["event.name"]).text() or ""
                trace_id = log.first("traceId", "trace_id").text()
                span_id = log.first("spanId", "span_id").text()
                if trace_id and span_id and name.startswith("gen_ai."):
                    said = fields.value | (body if isinstance(body, dict) else {})
                    yield hex_id(trace_id), hex_id(span_id), SpanEvent(name, _at_ns(log), said)


def _at_ns(event: Node) -> int:
    observed = event.first("observedTimeUnixNano", "observed_time_unix_nano")
    return event.first("timeUnixNano", "time_unix_nano").count(2**64) or observed.count(2**64) or 0


def hex_id(text: str) -> str:
    return base64.b64decode(text).hex() if _BASE64_ID.fullmatch(text) else text.lower()


def _attributes(pairs: Node) -> Node:
    return pairs.holding({pair["key"].name(): _plain(pair["value"]) for pair in pairs.items()})


def _plain(value: Node) -> object:
    if listed := value.first("arrayValue", "array_value"):
        return [_plain(item) for item in listed["values"].items()]
    if pairs := value.first("kvlistValue", "kvlist_value"):
        return _attributes(pairs["values"]).value
    whole = value.first("intValue", "int_value").value
    if isinstance(whole, str) and re.fullmatch(r"-?[0-9]{1,20}", whole):
        return int(whole)
    return next((one for one in (value.value or {}).values() if one is not None), None)
