"""A run as a list of things that happened, with what repeats folded away."""

from collections.abc import Hashable, Iterator, Sequence
from datetime import datetime
from operator import itemgetter

from ledger.queries.rows import JsonRow
from ledger.queries.run.approvals import intervention, interventions, stop_detail, waiting_for
from ledger.queries.run.calls import (
    loose_ends,
    model_calls,
    observations,
    stands_out_as_overrun,
    with_content,
)
from ledger.queries.run.history import History
from ledger.queries.run.sub_runs import ancestors, named, tree
from projections import events as ev
from projections.streaks import LONGEST_PERIOD
from projections.values import saturate

_DECIDED_ENDINGS = {None: "complete", "goal_failed": "fail"}


def describe_run(history: History, now: datetime) -> JsonRow:
    return {
        **history.summary(),
        "ancestors": ancestors(history),
        "tree": tree(history),
        "detail": stop_detail(history),
        "intervention": intervention(history),
        "waiting_for": waiting_for(history, now),
        "timeline": list(_timeline(history)),
        **loose_ends(history, now),
    }


def repeats(signatures: Sequence[Hashable]) -> Iterator[tuple[int, int, int]]:
    """Cut a sequence into (start, period, times): a block, and how often it then comes again."""
    start = 0
    while start < len(signatures):
        best_period, best_times = 1, 0
        for period in range(1, LONGEST_PERIOD + 1):
            end = start + period
            while end < len(signatures) and signatures[end] == signatures[end - period]:
                end += 1
            times = (end - start) // period - 1
            if times * period > best_times * best_period:
                best_period, best_times = period, times
        yield start, best_period, best_times
        start += best_period * (best_times + 1)


def _timeline(history: History) -> Iterator[JsonRow]:
    bodies = {v: e.body for v, e in history.entries if isinstance(e, ev.ModelDispatched)}
    groups = _by_step(history)
    # After a tool, a request only adds that tool's result, which is shown already.
    new_prompt = True
    for start, period, times in repeats([_step_signature(group) for group in groups]):
        for group in groups[start : start + period]:
            for item in _fold_within(group):
                shown = with_content(history, item)
                if item["kind"] == "model_call":
                    fresh = new_prompt and item["attempt"] == 1
                    shown["prompt"] = _prompt(history, bodies[item["version"]]) if fresh else None
                elif item["kind"] == "sub_run":
                    shown |= named(history, item["id"])
                if item["kind"] in ("model_call", "tool_call", "policy_denied"):
                    new_prompt = item["kind"] == "model_call"
                yield shown
        if times:
            folded = groups[start + period : start + period * (times + 1)]
            yield _repeat("step", period, times, [item for group in folded for item in group])


def _by_step(history: History) -> list[list[JsonRow]]:
    """Each step followed by its work, and each stretch of work that is outside any step."""
    calls = model_calls(history.entries, history.state.limits)
    items = [*calls, *observations(history.entries), *interventions(history)]
    decided = {e.step: e.calls for _, e in history.entries if isinstance(e, ev.DecisionMade)}
    for version, event in history.entries:
        place = {"version": version, "at": event.at}
        if isinstance(event, ev.StepStarted):
            step = {"step": event.step, "calls": decided.get(event.step), "refused": None}
            items.append({"kind": "step", **place, **step, "ending": None})
        elif isinstance(event, ev.RetryScheduled):
            call = calls[event.request.call - 1]
            retry = {"step": call["step"], "call": call["call"], "wait_ms": event.wait_ms}
            items.append({"kind": "retry", **place, **retry})

    groups: list[list[JsonRow]] = []
    steps: dict[int, list[JsonRow]] = {}
    for item in sorted(items, key=itemgetter("version")):
        if item["kind"] == "step":
            groups.append(steps.setdefault(item["step"], [item]))
        elif item["step"] in steps:
            steps[item["step"]].append(item)
        elif groups and groups[-1][0]["kind"] != "step":
            groups[-1].append(item)
        else:
            groups.append([item])

    halt, before = history.state.halt, history.before_stop
    if halt and before and before.open_steps and halt.request.kind in ("model", "tool"):
        last, *work = steps[max(before.open_steps)]
        last["refused"] = None if work else halt.request.kind
    finished = history.state.finished
    if steps and finished and history.state.started.goal and finished.reason in _DECIDED_ENDINGS:
        steps[max(steps)][0]["ending"] = _DECIDED_ENDINGS[finished.reason]
    return groups


def _fold_within(group: list[JsonRow]) -> Iterator[JsonRow]:
    signatures = [_tool_signature(item) for item in group]
    for start, period, times in repeats(signatures):
        yield from group[start : start + period]
        if times:
            folded = group[start + period : start + period * (times + 1)]
            yield _repeat("tool_call", period, times, folded)


def _tool_signature(item: JsonRow) -> Hashable:
    """Equal for tool calls that did the same, and had nothing else worth a line."""
    is_plain = item["kind"] == "tool_call" and not (item["late"] or item["late_outcome"])
    return (item["fingerprint"] if is_plain else None) or int(item["version"])


def _step_signature(group: list[JsonRow]) -> Hashable:
    """Equal for steps that did the same. Token counts and a reply's wording around tools vary."""
    if group[0]["kind"] != "step" or group[0]["refused"] or group[0]["ending"]:
        return int(group[0]["version"])
    has_tools = any(item["kind"] in ("tool_call", "policy_denied") for item in group)

    def of(item: JsonRow) -> Hashable:
        if item["kind"] == "policy_denied":
            return item["kind"], item["fingerprint"]
        if item["kind"] in ("step", "retry", "invalid_decision"):
            return item["kind"], item.get("detail"), item.get("wait_ms")
        if item["kind"] != "model_call":
            return _tool_signature(item)
        if item["basis"] == "held" or stands_out_as_overrun(item):
            return item["version"], item["basis"]
        alike = itemgetter("model", "outcome", "basis", "status", "error")
        return alike(item), str(item["extras"]), None if has_tools else item["reply"]

    return tuple(map(of, group))


def _repeat(of: str, period: int, times: int, folded: list[JsonRow]) -> JsonRow:
    numbers = [item["step" if of == "step" else "call"] for item in folded if item["kind"] == of]
    calls = [item for item in folded if item["kind"] == "model_call"]
    costs = [call["cost_micros"] for call in calls]
    return {
        "kind": "repeat",
        "version": folded[0]["version"],
        "at": folded[0]["at"],
        "of": of,
        "period": period,
        "times": times,
        "first": numbers[0],
        "last": numbers[-1],
        "model_calls": len(calls),
        "input_tokens": saturate(sum(call["input_tokens"] for call in calls)),
        "output_tokens": saturate(sum(call["output_tokens"] for call in calls)),
        "cost_micros": None if None in costs else saturate(sum(costs)),
        "estimated": any(call["basis"] == "estimated" for call in calls),
    }


def _prompt(history: History, digest: str) -> JsonRow | None:
    """The last message of a conversation, or else the whole request."""
    content = history.content(digest)
    match content:
        case {"value": {"messages": [*_, last]} | [*_, {"role": _} as last], "form": form}:
            return {"value": last, "form": form}
    return content
