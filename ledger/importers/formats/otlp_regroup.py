"""Bring the records of one call into one trace, where Haltledger's own spans show the way.

A run in a generator is never the current span, so another library traces its calls elsewhere. And
a tool can run a turn later than the call that asked for it.
"""

from bisect import bisect_right
from collections import defaultdict

from ledger.gate.traces import attributes as own
from ledger.importers.formats.otlp_calls import ancestors, kinds_of, parents_of
from ledger.importers.formats.otlp_envelope import Span
from ledger.importers.formats.otlp_own import as_booked, is_own
from ledger.importers.formats.otlp_tools import without_repeats_of_ours


def regrouped(traces: dict[str, list[Span]]) -> dict[str, list[Span]]:
    if not any(is_own(span) for spans in traces.values() for span in spans):
        return traces
    homes: dict[Span, str] = {}
    for trace_id, spans in traces.items():
        booked = as_booked(spans)
        homes |= dict.fromkeys(without_repeats_of_ours(booked, kinds_of(booked)), trace_id)
    spans = sorted(homes, key=lambda span: (span.start_ns, span.end_ns))
    kinds = kinds_of(spans)
    ours = [span for span in spans if is_own(span)]
    calls = [span for span in ours if kinds[span.id] == "model"]
    _put_inside_callers(calls, spans, kinds, homes)
    calls_by_run = defaultdict(list)
    for call in calls:
        calls_by_run[call.attributes[own.RUN_ID].text()].append(call)
    for tool in (span for span in ours if kinds[span.id] == "tool"):
        if of_run := calls_by_run[tool.attributes[own.RUN_ID].text()]:
            begun = bisect_right(of_run, tool.start_ns, key=lambda call: call.start_ns)
            homes[tool] = homes[of_run[max(begun - 1, 0)]]
    found = defaultdict(list)
    for span in spans:
        found[homes[span]].append(span)
    return found


def _put_inside_callers(
    calls: list[Span], spans: list[Span], kinds: dict[str, str | None], homes: dict[Span, str]
) -> None:
    by_id = {span.id: span for span in spans}
    parents = parents_of(spans)
    for call in calls:
        caller, layers = call.attributes[own.CALLER].text() or "", []
        for span_id in (caller, *ancestors(caller, parents)):
            if kinds.get(span_id) not in ("model", "embedding") or is_own(by_id[span_id]):
                break
            layers.append(by_id[span_id])
        if layers:
            homes.update(dict.fromkeys(layers, homes[call]))
            layers[-1].parent_id, call.parent_id = call.parent_id, caller
