"""Haltledger's own spans. They say what was booked, so they are believed over any other."""

from collections import defaultdict

from ledger.gate.traces import attributes as own
from ledger.importers.formats.otlp_envelope import Span
from ledger.importers.source_run import SourceStep

_KINDS = {"invoke_agent": "agent", "execute_tool": "tool"}


def is_own(span: Span) -> bool:
    return span.library == own.LIBRARY


def own_kind(span: Span) -> str | None:
    """The ledger counts an embedding as a model call."""
    if span.attributes[own.UNCOUNTED].value is True:
        return None
    return _KINDS.get(span.attributes[own.OPERATION].text() or "", "model")


def was_refused(span: Span) -> bool:
    """Whether another library's span ended in a halt. If it was sent, we have our own span."""
    error = span.attributes.first("error.type", "exception/exception.type").text() or ""
    return error.rpartition(".")[2] in ("Halted", "_Escape")  # the second carries it past an SDK


def as_booked(spans: list[Span]) -> list[Span]:
    """Keep the last outcome of each call, and put estimates where usage is read."""
    latest: dict[tuple[object, ...], list[Span]] = defaultdict(list)
    for span in filter(is_own, spans):
        values = span.attributes.value
        for name in own.TOKENS.values():
            if own.UNREPORTED + name in values:
                values[own.REPORTED + name] = values[own.UNREPORTED + name]
        if (kind := own_kind(span)) in ("model", "tool"):
            call = span.attributes[own.RUN_ID].text(), span.attributes[own.CALL].count()
            latest[kind, *call].append(span)
    replaced = set()
    for records in latest.values():
        first, *later = sorted(records, key=lambda s: (s.end_ns, not s.failed))
        for span in later:  # the first keeps its place, as other spans may be inside or around it
            first.attributes, first.failed, first.end_ns = span.attributes, span.failed, span.end_ns
            replaced.add(span.id)
    return [span for span in spans if span.id not in replaced]


def booked_usage(spans: list[Span]) -> SourceStep | None:
    """A call's usage, if one of its spans is ours and has its outcome."""
    for said in (span.attributes for span in spans if is_own(span)):
        step = SourceStep(said.first("gen_ai.response.model", "gen_ai.request.model").text())
        for field, name in own.TOKENS.items():
            setattr(step, field, said[own.REPORTED + name].count())
        step.cost_micros, step.call_id = said[own.COST].count(), said[own.REQUEST_ID].id()
        if step.input_tokens is not None:
            return step
    return None


def tool_cost_micros(span: Span) -> int:
    return (span.attributes[own.COST].count() or 0) if is_own(span) else 0
