"""A run as a list of things that happened, with what repeats folded away."""

from collections.abc import Hashable, Iterator
from datetime import datetime
from typing import Literal, assert_never

from ledger.queries.rows import ShownContent
from ledger.queries.run.approvals import Answer, describe_answer
from ledger.queries.run.calls import (
    ModelCallFigures,
    ObservationItem,
    Place,
    Proposal,
    describe_observation,
    describe_proposal,
    stands_out_as_overrun,
)
from ledger.queries.run.happenings import (
    Abort,
    Answered,
    Attempt,
    Ending,
    Happening,
    Step,
    happenings_by_step,
)
from ledger.queries.run.history import History
from ledger.queries.run.repeats import Repeat, Repeated, repeats
from ledger.queries.run.sub_runs import NamedRun, named
from ledger.queries.run.turns import TurnItem
from projections import events as ev
from projections.calls import ToolCall
from projections.figures import total_if_known
from projections.values import saturate


class StepItem(Place):
    kind: Literal["step"]
    calls: ShownContent | None
    refused: Literal["model", "tool"] | None
    ending: Ending | None


class ModelCallItem(ModelCallFigures):
    reply: ShownContent | None
    error: ShownContent | None
    prompt: ShownContent | None


class RetryItem(Place):
    kind: Literal["retry"]
    call: int
    wait_ms: int


class AbortItem(Place, Proposal):
    kind: Literal["policy_abort"]


class ApprovalRequestItem(Place, Proposal):
    kind: Literal["approval_request"]
    approval: int
    repeats: int | None


class ApprovalDecisionItem(Place, Answer):
    kind: Literal["approval_decision"]
    approval: int
    name: str | None
    waited_ms: int


class NewOwnerItem(Place):
    kind: Literal["resume", "takeover"]
    owner: str


class SubRunItem(Place, NamedRun):
    kind: Literal["sub_run"]


class RepeatItem(Repeat):
    version: int
    at: datetime
    model_calls: int
    input_tokens: int
    output_tokens: int
    cost_micros: int | None
    estimated: bool


InterventionItem = AbortItem | ApprovalRequestItem | ApprovalDecisionItem | NewOwnerItem
TimelineItem = (
    StepItem
    | ModelCallItem
    | RetryItem
    | ObservationItem
    | InterventionItem
    | SubRunItem
    | TurnItem
    | RepeatItem
)


def timeline(history: History) -> Iterator[TimelineItem]:
    # After a tool, a request only adds that tool's result, which is shown already.
    is_new_prompt = True
    groups = happenings_by_step(history)
    for start, period, times in repeats([_step_signature(group) for group in groups]):
        for group in groups[start : start + period]:
            for each in _fold_within(group):
                item = (
                    describe_happening(history, each, is_new_prompt)
                    if isinstance(each, Happening)
                    else each
                )
                if item["kind"] in ("model_call", "tool_call", "policy_denied"):
                    is_new_prompt = item["kind"] == "model_call"
                yield item
        if times:
            folded = groups[start + period : start + period * (times + 1)]
            yield _repeat("step", period, times, [each for group in folded for each in group])


def describe_happening(history: History, happening: Happening, is_new_prompt: bool) -> TimelineItem:
    place: Place = {"version": happening.version, "at": happening.at, "step": happening.step}
    match what := happening.what:
        case Step():
            calls = history.content(what.calls)
            return {
                "kind": "step",
                **place,
                "calls": calls,
                "refused": what.refused,
                "ending": what.ending,
            }
        case Attempt():
            has_prompt = is_new_prompt and what.figures["attempt"] == 1
            return {
                **what.figures,
                "reply": history.content(what.reply),
                "error": history.content(what.error),
                "prompt": _prompt(history, what.body) if has_prompt else None,
            }
        case ev.RetryScheduled():
            return {"kind": "retry", **place, "call": what.request.call, "wait_ms": what.wait_ms}
        case ToolCall() | ev.PolicyDecided() | ev.DecisionInvalid():
            return describe_observation(history, happening.version, what)
        case Abort():
            return {"kind": "policy_abort", **place, **describe_proposal(history, what.event)}
        case ev.ApprovalRequested():
            return {
                "kind": "approval_request",
                **place,
                **describe_proposal(history, what),
                "approval": what.approval,
                "repeats": what.repeats,
            }
        case Answered():
            return {
                "kind": "approval_decision",
                **place,
                "approval": what.event.approval,
                **describe_answer(history, what.event),
                "name": what.tool,
                "waited_ms": what.waited_ms,
            }
        case ev.RunResumed():
            return {"kind": "takeover" if what.lapse else "resume", **place, "owner": what.owner}
        case ev.TurnStarted():
            return {"kind": "turn", **place, "turn": what.turn, "owner": what.owner}
        case ev.ChildStarted():
            return {"kind": "sub_run", **place, **named(history, what.run_id)}
        case _:
            assert_never(what)


def _fold_within(group: list[Happening]) -> Iterator[Happening | RepeatItem]:
    for start, period, times in repeats([_tool_signature(each) for each in group]):
        yield from group[start : start + period]
        if times:
            folded = group[start + period : start + period * (times + 1)]
            yield _repeat("tool_call", period, times, folded)


def _tool_signature(happening: Happening) -> Hashable:
    """Equal for tool calls that did the same, and had nothing else worth a line."""
    match happening.what:
        case ToolCall(finished=ev.ToolFinished(late=False) as finished, returned=None, bill=bill):
            ran = finished.not_run, finished.unconfirmed, happening.what.is_observed
            return finished.fingerprint or happening.version, bill, ran
    return happening.version


def _step_signature(group: list[Happening]) -> Hashable:
    """Equal for steps that did the same. Token counts and a reply's wording around tools vary."""
    first, *work = group
    if not isinstance(first.what, Step) or first.what.refused or first.what.ending:
        return first.version
    has_tools = any(isinstance(each.what, ToolCall | ev.PolicyDecided) for each in work)

    def of(happening: Happening) -> Hashable:
        match what := happening.what:
            case ev.PolicyDecided():
                return what.type, what.fingerprint
            case ev.DecisionInvalid():
                return what.type, what.detail
            case ev.RetryScheduled():
                return what.type, what.wait_ms
            case Attempt(figures=call) if call["basis"] != "held" and not stands_out_as_overrun(
                call
            ):
                ending = call["outcome"], call["basis"], call["status"], what.error
                return call["model"], ending, str(call["extras"]), None if has_tools else what.reply
        return _tool_signature(happening)

    return tuple(map(of, work))


def _repeat(of: Repeated, period: int, times: int, folded: list[Happening]) -> RepeatItem:
    if of == "step":
        numbers = [each.what.number for each in folded if isinstance(each.what, Step)]
    else:
        numbers = [each.what.started.call for each in folded if isinstance(each.what, ToolCall)]
    calls = [each.what.figures for each in folded if isinstance(each.what, Attempt)]
    paid = [
        each.what.bill.charge
        for each in folded
        if isinstance(each.what, ToolCall) and each.what.bill
    ]
    return {
        "kind": "repeat",
        "version": folded[0].version,
        "at": folded[0].at,
        "of": of,
        "period": period,
        "times": times,
        "first": numbers[0],
        "last": numbers[-1],
        "model_calls": len(calls),
        "input_tokens": saturate(sum(call["input_tokens"] for call in calls)),
        "output_tokens": saturate(sum(call["output_tokens"] for call in calls)),
        "cost_micros": total_if_known(
            [*(call["cost_micros"] for call in calls), *(charge.cost_micros for charge in paid)]
        ),
        "estimated": "estimated"
        in [*(call["basis"] for call in calls), *(charge.basis for charge in paid)],
    }


def _prompt(history: History, digest: str) -> ShownContent:
    """The last message of a conversation, or else the whole request."""
    content = history.content(digest)
    match content["value"]:
        case {"contents": [*_, last]} | {"request": {"contents": [*_, last]}}:
            return {**content, "value": last}
        case {"messages": [*_, last]} | [*_, {"role": _} as last]:
            return {**content, "value": last}
    return content
