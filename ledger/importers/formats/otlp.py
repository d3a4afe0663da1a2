"""OpenTelemetry GenAI spans: one run for each trace that has a model call."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable
from typing import Any

from ledger.importers.formats.common import unique_call_id
from ledger.importers.formats.json_node import Node
from ledger.importers.formats.otlp_calls import (
    Call,
    ancestors,
    calls_of,
    kinds_of,
    parents_of,
    repeats,
)
from ledger.importers.formats.otlp_envelope import ENVELOPES, LOG_ENVELOPES, Span, time_of, traces
from ledger.importers.formats.otlp_own import booked_usage
from ledger.importers.formats.otlp_regroup import regrouped
from ledger.importers.formats.otlp_tools import PROMPT, REPLY, add_tools
from ledger.importers.formats.otlp_usage import INPUT, counted_by, first_of, usage_of
from ledger.importers.source_run import SourceRun, SourceStep
from ledger.log.json_value import JsonValue

_AGGREGATE = "gen_ai.aggregated_usage.input_tokens"


def recognises(record: dict[str, Any]) -> bool:
    """Whether a record is in this format."""
    export = record["trace"] if isinstance(record.get("trace"), dict) else record
    batches = export.get("batches")
    if isinstance(batches, list):  # too common a word to go by alone
        return any(isinstance(batch, dict) and "resource" in batch for batch in batches)
    return any(key in export for key in (*ENVELOPES[:2], *LOG_ENVELOPES))


def read(records: Iterable[Node]) -> list[SourceRun]:
    """The runs in a file's records."""
    found = [_Trace(trace_id, spans) for trace_id, spans in regrouped(traces(records)).items()]
    owners = {call: trace for trace in found for call in trace.calls}
    # With no span around them, two libraries' records of one call each begin a trace.
    joined: dict[Call, Call] = {}
    for first, second in list(repeats(owners)):
        kept, lone = joined.get(first, first), second
        if not owners[lone].is_one_call():
            kept, lone = lone, kept
        if owners[lone].is_one_call():
            kept.take(lone)
            owners[lone].calls, joined[first] = [], kept
    return [trace.run() for trace in found if trace.calls]


class _Trace:
    """Builds one run from its spans."""

    def __init__(self, trace_id: str, spans: list[Span]) -> None:
        self._id, self._spans = trace_id, spans
        self._kinds = kinds_of(spans)
        self.calls = calls_of(spans, self._kinds)

    def is_one_call(self) -> bool:
        return len(self.calls) == 1 and "tool" not in self._kinds.values()

    def run(self) -> SourceRun:
        steps, first = [self._step(call) for call in self.calls], self.calls[0].span
        add_tools(steps, self.calls, self._spans, self._kinds)
        agents = (span.attributes["gen_ai.agent.name"].text() for span in self._spans)
        name = next(filter(None, agents), None) or first.service or "otlp"
        run = SourceRun("otlp", self._id, self._id, name, True, _goal(first.attributes), steps)
        others = {span.id for span in self._spans} | {call.span.parent_id for call in self.calls}
        run.not_calls = frozenset(f"{self._id}-{span_id}" for span_id in others)
        run.may_be_a_part = True
        self._check(run)
        self._add_embeddings(run)
        return run

    def _step(self, call: Call) -> SourceStep:
        step = booked_usage(call.spans) or usage_of(call.spans)
        reply = first_of(call.spans, *REPLY)
        step.reply = reply.holding(reply.parsed()).kept()
        step.other_ids = tuple(f"{self._id}-{span.id}" for span in call.spans)
        reply_id = unique_call_id(step.call_id) or unique_call_id(call.reply_id)
        step.call_id = reply_id or step.other_ids[0]
        step.started_at, step.finished_at = time_of(call.span.start_ns), time_of(call.span.end_ns)
        step.is_total = call.is_total
        return step

    def _add_embeddings(self, run: SourceRun) -> None:
        """They are billed, but are no steps. The model call that follows each bears its cost."""
        parents = parents_of(self._spans)
        spans = (span for span in self._spans if self._kinds[span.id] == "embedding")
        metered = [span for span in spans if span.attributes.first(*INPUT)]
        outer = {at for span in metered for at in ancestors(span.id, parents)}
        starts = [call.span.start_ns for call in self.calls]
        for span in (span for span in metered if span.id not in outer):
            step = run.steps[min(bisect_left(starts, span.start_ns), len(starts) - 1)]
            step.embeddings.append(counted_by(span))
            run.warn("its embeddings add to its cost where their price is known, not to its tokens")

    def _check(self, run: SourceRun) -> None:
        """Warn of usage that the trace states and the steps lack."""
        parents = parents_of(self._spans)
        beneath: Counter[str] = Counter()
        for call, step in zip(self.calls, run.steps, strict=True):
            around = {at for span in call.spans for at in (span.id, *ancestors(span.id, parents))}
            beneath.update(dict.fromkeys(around, step.input_tokens or 0))
        if any(step.is_total for step in run.steps):
            run.warn("an agent's span has usage but no model calls, so its total is one step")
        for span in self._spans:
            if not span.attributes.first(_AGGREGATE, *INPUT):
                continue
            stated = span.attributes[_AGGREGATE].count() or counted_by(span).input_tokens or 0
            if span.id in beneath and stated > beneath[span.id]:
                run.warn(
                    f"a span states {stated:,} input tokens, but the calls in it add up to "
                    f"{beneath[span.id]:,}; import all the files of the trace together"
                )
                return


def _goal(attributes: Node) -> JsonValue | None:
    listed = attributes.first(*PROMPT).parsed()
    for message in listed if isinstance(listed, list) else ():
        if isinstance(message, dict) and message.get("role") == "user":
            return Node(message).first("content", "parts").kept()
    at = 0
    while role := attributes[f"gen_ai.prompt.{at}.role"]:
        if role.value == "user":
            return attributes[f"gen_ai.prompt.{at}.content"].kept()
        at += 1
    return attributes["gen_ai.user.message/content"].kept()
