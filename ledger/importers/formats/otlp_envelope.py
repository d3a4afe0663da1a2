"""The OTLP JSON envelope: spans with plain attributes, grouped by trace."""

import base64
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from ledger.importers.formats.json_node import Node

ENVELOPES = ("resourceSpans", "resource_spans", "batches")
_SCOPES = ("scopeSpans", "scope_spans", "instrumentationLibrarySpans")
_FAILED: dict[str | None, bool] = {
    **dict.fromkeys([None, "0", "1", "STATUS_CODE_UNSET", "STATUS_CODE_OK"], False),
    **dict.fromkeys(["2", "STATUS_CODE_ERROR"], True),
}
# The specification asks for hex, but protobuf's own JSON printer writes base64.
_BASE64_ID = re.compile(r"[A-Za-z0-9+/]{22}==|[A-Za-z0-9+/]{11}=")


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


def traces(records: Iterable[Node]) -> dict[str, list[Span]]:
    """Each trace's spans by start time. An exporter that retries sends a span twice."""
    found: dict[str, dict[str, Span]] = {}
    for record in records:
        for export in record.spread():
            for trace_id, span in _spans(export):
                found.setdefault(trace_id, {})[span.id] = span
    return {
        trace_id: sorted(spans.values(), key=lambda span: (span.start_ns, span.end_ns))
        for trace_id, spans in found.items()
    }


def time_of(unix_ns: int) -> datetime | None:
    epoch = datetime(1970, 1, 1, tzinfo=UTC)
    return epoch + timedelta(microseconds=unix_ns // 1000) if unix_ns else None


def _spans(export: Node) -> Iterator[tuple[str, Span]]:
    # A collector can write logs and metrics to the same file, and an export can be empty.
    if export.first("resourceLogs", "resourceMetrics") or export.value == {}:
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
                yield (
                    _hex(span.first("traceId", "trace_id")),
                    Span(
                        id=_hex(span.first("spanId", "span_id")),
                        parent_id=_hex(parent) if parent.text() else None,
                        name=span["name"].text() or "",
                        service=service,
                        attributes=_with_events(span),
                        start_ns=start.count(2**64) or 0,
                        end_ns=end.count(2**64) or 0,
                        failed=_FAILED[code.id()],
                        error=span["status"]["message"].text(),
                    ),
                )


def _hex(id: Node) -> str:
    text = id.name()
    return base64.b64decode(text).hex() if _BASE64_ID.fullmatch(text) else text.lower()


def _with_events(span: Node) -> Node:
    """Older conventions put content in events. Their attributes are added as `event/key`."""
    attributes = _attributes(span["attributes"])
    for event in span["events"].items():
        for key, value in _attributes(event["attributes"]).value.items():
            attributes.value.setdefault(f"{event['name'].text()}/{key}", value)
    return attributes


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
