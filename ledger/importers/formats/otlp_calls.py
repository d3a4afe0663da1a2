"""Which spans are model calls, and which of them record the same call."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

from ledger.importers.formats.common import unique_call_id
from ledger.importers.formats.otlp_envelope import Span
from ledger.importers.formats.otlp_own import is_own, own_kind, was_refused
from ledger.importers.formats.otlp_usage import (
    INPUT,
    MODEL,
    WHOLE_REPLY,
    counted_by,
    first_of,
    has_same_input,
)
from ledger.providers.base import dig, text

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
_VERCEL_TOTAL = re.compile(r"ai\.(generate|stream)(Text|Object)")
_MOST_LAYERS = 16  # of spans, between two records of one call
_MOST_OPEN = 200  # calls under way at once that are searched for a second record


@dataclass(eq=False)
class Call:
    """One model call, with each span that records it. The first is the one to believe."""

    spans: list[Span]
    is_total: bool = False
    reply_id: str | None = field(init=False)

    def __post_init__(self) -> None:
        named = first_of(self.spans, "gen_ai.response.id", "ai.response.id").id()
        self.reply_id = named or text(dig(first_of(self.spans, *WHOLE_REPLY).parsed(), "id"))

    @property
    def span(self) -> Span:
        return self.spans[0]

    def take(self, other: "Call") -> None:
        """The span that began last is the nearest to the provider."""
        first, second = sorted((self, other), key=Call._nearness, reverse=True)
        self.spans = first.spans + second.spans
        self.reply_id = first.reply_id or second.reply_id

    def _nearness(self) -> tuple[bool, bool, int]:
        attributes = self.span.attributes
        return bool(attributes.first(*INPUT)), bool(attributes.first(*MODEL)), self.span.start_ns


def parents_of(spans: list[Span]) -> dict[str, str | None]:
    return {span.id: span.parent_id for span in spans}


def ancestors(span_id: str, parents: dict[str, str | None]) -> Iterator[str]:
    for _ in range(_MOST_LAYERS):
        if (parent := parents.get(span_id)) is None:
            return
        yield (span_id := parent)


def calls_of(spans: list[Span], kinds: dict[str, str | None]) -> list[Call]:
    """A trace's model calls, in the order in which they began."""
    counted = {span.id: [span] for span in _model_calls(spans, kinds)}
    parents = parents_of(spans)

    def layers_above(span_id: str) -> Iterator[str]:
        for outer in ancestors(span_id, parents):
            if kinds.get(outer) in ("tool", "agent"):
                return
            yield outer

    inside: dict[str, list[str]] = {}
    for span_id in counted:
        for outer in layers_above(span_id):
            inside.setdefault(outer, []).append(span_id)
    for span in spans:
        is_metered = kinds[span.id] is None and span.attributes.first(*INPUT)
        if span.id not in counted and (kinds[span.id] == "model" or is_metered):
            around = [outer for outer in layers_above(span.id) if outer in counted]
            if len(repeated := inside.get(span.id) or around[:1]) == 1:
                counted[repeated[0]].append(span)
    calls = [Call(records) for records in counted.values()]
    for first, second in list(repeats(calls)):
        first.take(second)
        second.spans = []
    totals = [Call([span], is_total=True) for span in _lone_totals(spans, kinds, counted, parents)]
    return sorted((call for call in calls + totals if call.spans), key=lambda c: c.span.start_ns)


def _lone_totals(
    spans: list[Span],
    kinds: dict[str, str | None],
    counted: Iterable[str],
    parents: dict[str, str | None],
) -> list[Span]:
    """Agents' spans with usage that no call accounts for, beneath them or during them."""
    totals = [s for s in spans if kinds[s.id] == "agent" and s.attributes.first(*INPUT)]
    call_ids = set(counted)
    outer = {at for one in (*call_ids, *(s.id for s in totals)) for at in ancestors(one, parents)}
    starts = [span.start_ns for span in spans if span.id in call_ids]
    return [
        span
        for span in totals
        if span.id not in outer
        and call_ids.isdisjoint(ancestors(span.id, parents))
        and not any(span.start_ns <= start <= span.end_ns for start in starts)
    ]


def repeats(calls: Iterable[Call]) -> Iterator[tuple[Call, Call]]:
    """Pairs that are one call, which two libraries recorded with neither span inside the other."""
    by_reply: dict[str, Call] = {}
    under_way: dict[Call, set[tuple[object, ...]]] = {}
    for call in sorted(calls, key=lambda call: call.span.start_ns):
        latest = list(under_way.items())[-_MOST_OPEN:]
        under_way = {c: by for c, by in latest if c.span.end_ns > call.span.start_ns}
        reply_id, recorders = unique_call_id(call.reply_id), set(map(_recorder, call.spans))
        # One library records a call once, so its like spans are calls made side by side.
        others = (c for c, by in under_way.items() if by.isdisjoint(recorders))
        first = by_reply.get(reply_id or "") or next((c for c in others if _alike(c, call)), None)
        if reply_id:
            by_reply.setdefault(reply_id, first or call)
        if first is None:
            under_way[call] = recorders
        else:
            under_way.get(first, set()).update(recorders)
            yield first, call


def _recorder(span: Span) -> tuple[object, ...]:
    return span.service, span.library, "openinference.span.kind" in span.attributes.value


def _alike(first: Call, second: Call) -> bool:
    if first.reply_id and second.reply_id and first.reply_id != second.reply_id:
        return False
    one, other = counted_by(first.span), counted_by(second.span)
    shorter, longer = sorted((one.model or "", other.model or ""), key=len)
    if shorter not in longer or first.span.failed != second.span.failed:
        return False
    if one.input_tokens is None or other.input_tokens is None:
        return first.span.parent_id is not None and first.span.parent_id == second.span.parent_id
    # OpenLLMetry adds the token that opens an Anthropic stream to its final count.
    gap = abs((one.output_tokens or 0) - (other.output_tokens or 0))
    return has_same_input(one, other) and gap <= 1


def kinds_of(spans: list[Span]) -> dict[str, str | None]:
    """What each span is, by its id."""
    kinds = {span.id: own_kind(span) if is_own(span) else kind_of(span) for span in spans}
    parents = parents_of(spans)
    booked = {span.id for span in spans if is_own(span) and kinds[span.id] == "model"}
    around = {parents[span_id] for span_id in booked}
    for span in (span for span in spans if not is_own(span)):
        if kinds[span.id] == "embedding" and (span.id in around or span.parent_id in booked):
            kinds[span.id] = "model"  # a second record of ours
        was_sent = span.id in around or span.attributes.first(*INPUT)
        if kinds[span.id] == "model" and not was_sent and was_refused(span):
            kinds[span.id] = None
    return kinds


def kind_of(span: Span) -> str | None:
    attributes = span.attributes
    operation = attributes.first(*_OPERATION).text()
    if "embed" in (attributes.first(*MODEL).text() or "").lower():
        return "embedding"
    if span.name.startswith("execute_tool (merged"):  # ADK's summary of parallel calls
        return None
    if span.name == "ai.toolCall" or (not operation and attributes["gen_ai.tool.name"]):
        return "tool"
    if _VERCEL_TOTAL.fullmatch(operation or span.name):
        return "agent"
    return _KINDS.get((operation or "").lower())


def _model_calls(spans: list[Span], kinds: dict[str, str | None]) -> list[Span]:
    """Layers of instrumentation repeat one call on nested spans. Count the innermost with usage."""
    parents = parents_of(spans)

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
        if kinds[span.id] in ("model", None) and span.attributes.first(*INPUT)
    ]
    wrappers, outer = above(metered, same_call), above(metered, lambda _: True)
    counted = {
        span.id
        for span in metered
        if span.id not in wrappers and (span.id not in outer or span.attributes.first(*MODEL))
    }
    # A call that failed, or streamed without usage, is still a call unless a span around it counts.
    children: dict[str | None, list[str]] = {}
    for span in spans:
        children.setdefault(span.parent_id, []).append(span.id)
    covered, pending = wrappers | counted, list(counted)
    while pending:
        inside = [one for one in children.pop(pending.pop(), []) if same_call(one)]
        covered.update(inside)
        pending += inside
    unmetered = [span for span in spans if kinds[span.id] == "model" and span.id not in covered]
    counted |= {span.id for span in unmetered} - above(unmetered, same_call)
    return [span for span in spans if span.id in counted]
