"""Check what one event of a run claims: its decision, its charge and its permission.

A decision is made again and compared both ways: a halt must have been due, with that reason and
those numbers, and nothing may have been admitted that was due a halt.
"""

from collections.abc import Iterator
from typing import assert_never

from projections import events as ev
from projections.audit.findings import Mismatch, compare
from projections.charges import outcome_of_status, output_cap, overrun, project
from projections.corrections import CorrectableCalls
from projections.halts import Halt
from projections.reasons import ENDINGS, status_after
from projections.reply_charge import listed_micros
from projections.requests import (
    ApprovalCheck,
    Request,
)
from projections.rules import decide
from projections.run_state import RunState
from projections.shared.state import SharedState, involved
from projections.state import charge_of, open_call
from projections.tool_charges import charge_tool
from projections.tool_claims import objection_to_grant, objection_to_tool_event
from projections.turns import ends_only_the_turn
from projections.wrap_up import is_wrap_up

_NEED_NO_HALT = (None, "operator_cancelled", "caller_cancelled", "goal_failed", "agent_error")
_SINCE_RULES_2 = ("process_lost", "store_unavailable", "no_guarded_call")  # nor do these need one
_MAY_MEET_AN_IDLE_RUN = (ev.TurnStarted, ev.RunResumed, ev.RunFinished, ev.ApprovalDecided)
_ABOUT_A_TOOLS_RUNNING = ev.types_of(ev.ToolStarted, ev.ToolEntered, ev.ToolPaused, ev.ToolFinished)


def check_claims(
    state: RunState, event: ev.Event, request: Request | None, shared_state: SharedState
) -> Iterator[Mismatch]:
    if not ev.is_run_event(event):
        return  # the fold refuses it
    if request is not None and isinstance(event, ev.HaltEvent):
        yield from _check_halt(state, event, shared_state)
    elif request is not None:
        if event.saw:
            shared_state = shared_state.only(involved(state.started, request))
        if (due := decide(state, request, event.at, shared_state)) is not None:
            yield "halt_missed", f"admitted as {event.type}", due.model_dump(mode="json")
        elif state.ended and not is_wrap_up(request):
            yield "halt_missed", f"admitted as {event.type}", f"already {state.status}"
        elif state.is_idle and not (
            isinstance(event, _MAY_MEET_AN_IDLE_RUN) or is_wrap_up(request)
        ):
            yield "inconsistent", event.type, "the run was idle"
        elif state.approval_state.paused and not (
            state.is_idle or isinstance(request, ApprovalCheck)
        ):
            yield "no_grant", f"admitted as {event.type}", "the run was waiting for a person"

    if event.type in _ABOUT_A_TOOLS_RUNNING:
        if (objection := objection_to_grant(state, event)) is not None:
            yield "no_grant", event.type, objection
        if (objection := objection_to_tool_event(state, event)) is not None:
            yield "inconsistent", event.type, objection

    match event:
        case ev.StepStarted() | ev.StepFinished():
            pass  # as in the last case, but these are too common to wait for the cases between
        case ev.ModelDispatched():
            yield from _check_dispatch(state, event)
        case ev.ModelCompleted() | ev.ModelFailed():
            yield from _check_outcome(state, event)
        case ev.ToolStarted():
            yield from _check_permission(state, event)
        case ev.ToolFinished() | ev.ToolReturned() | ev.ToolSettled():
            yield from _check_tool_charge(state, event)
        case ev.RunFinished():
            yield from _check_ending(state, event)
        case ev.RetryScheduled():
            waits = {"wait_ms": event.wait_ms}, {"wait_ms": event.request.wait_ms}
            yield from compare("wrong_numbers", *waits)
        case ev.ApprovalDecided(decision="expired"):
            due = decide(state, ApprovalCheck(), event.at)
            yield from _compare_halts(event.expiry, due, "the approval had not expired")
        case ev.RunResumed() if not (state.approval_state.paused or state.is_reopened):
            yield from _check_lapse(event.lapse)
        case ev.TurnEnded(status="waiting", reason=None, lapse=None) if state.stop_reason is None:
            pass  # the fold requires its request
        case ev.TurnEnded():
            yield from _check_ending(state, event)
            if event.abandoned:
                yield from _check_lapse(event.lapse)
        case ev.Amendment() if not event.by.strip():
            yield "no_grant", f"{event.type} by nobody", "only a named person can do this"
        case (
            ev.RunStarted()
            | ev.RunResumed()
            | ev.TurnEvent()
            | ev.DecisionMade()
            | ev.BudgetsBound()
            | ev.DecisionInvalid()
            | ev.PolicyDecided()
            | ev.ApprovalRequested()
            | ev.ApprovalDecided()
            | ev.CallRepriced()
            | ev.ToolEntered()
            | ev.ToolPaused()
            | ev.ChildEvent()
            | ev.StepImported()
            | ev.Amendment()
            | ev.EndImported()
            | ev.LimitNotice()
            | ev.HaltEvent()
        ):
            pass  # it claims nothing beyond its decision, and its place in the fold
        case _:
            assert_never(event)


def _check_lapse(lapse: ev.Lapse | None) -> Iterator[Mismatch]:
    if lapse is None or lapse.expired_ms > lapse.seen_ms:
        lease = lapse.model_dump() if lapse else "no lapse"
        yield "wrong_takeover", lease, "a run is taken over only after its lease lapses"


def _check_halt(
    state: RunState, event: ev.HaltEvent, shared_state: SharedState
) -> Iterator[Mismatch]:
    due = decide(state, event.request, event.at, shared_state)
    yield from _compare_halts(event.halt, due, f"the {event.request.kind} request is admitted")
    expected = ev.halt_event_type(event)
    if due is not None and due.reason == event.reason and not isinstance(event, expected):
        yield "wrong_reason", {"type": event.type}, {"type": expected.type}


def _compare_halts(halt: Halt | None, due: Halt | None, if_not_due: str) -> Iterator[Mismatch]:
    recorded = halt.model_dump(mode="json") if halt else {}
    if due is None:
        yield "halt_not_due", recorded, if_not_due
    elif due.reason != recorded.get("reason"):
        yield "wrong_reason", recorded, due.model_dump(mode="json")
    else:
        yield from compare("wrong_numbers", recorded, due.model_dump(mode="json"))


def _check_permission(state: RunState, event: ev.ToolStarted) -> Iterator[Mismatch]:
    """Check that the policy or a person had allowed this tool to start."""
    approval_state = state.approval_state
    if event.index is None:
        # A tool may call others through the gate, but not the one that the policy held back.
        held_back = [v.name for v in approval_state.verdicts.values() if v.decision != "allow"]
        if event.name in held_back and not state.open_tools and not event.observed:
            yield "no_grant", f"{event.name} started", "the policy had not allowed it"
    elif not approval_state.permits(event.index, event.name, event.arguments):
        replayed = "neither the policy nor an unused grant allows these arguments"
        yield "no_grant", f"{event.name} started", replayed
    elif not state.timed_out.clears(approval_state, event.index, event.name, event.arguments):
        replayed = "it repeats a call that timed out, and nobody approved a second try"
        yield "no_grant", f"{event.name} started", replayed
    else:
        grant = approval_state.grant_for(event.index, event.name, event.arguments)
        yield from compare("no_grant", {"approval": event.approval}, {"approval": grant})


def _check_tool_charge(state: RunState, event: ev.ToolSettlement) -> Iterator[Mismatch]:
    due = charge_tool(state.tool_bills.get(event.call), event)
    if event.charge and due:
        yield from compare("wrong_charge", event.charge.model_dump(), due.model_dump())
    elif event.charge or due:
        recorded, replayed = (c.model_dump() if c else "no charge" for c in (event.charge, due))
        yield "wrong_charge", recorded, replayed


def _check_dispatch(state: RunState, event: ev.ModelDispatched) -> Iterator[Mismatch]:
    if event.step not in state.open_steps and not (state.ended or event.request.wrap_up):
        yield "inconsistent", event.type, f"step {event.step} is not open"
    cap, hold = output_cap(event.request, state.limits), project(event.request, state.limits)
    if (event.max_output_tokens, vars(event.hold)) != (cap, vars(hold)):
        yield from compare(
            "wrong_charge",
            {"max_output_tokens": event.max_output_tokens, **event.hold.model_dump()},
            {"max_output_tokens": cap, **hold.model_dump()},
        )


def _check_outcome(
    state: RunState, event: ev.ModelCompleted | ev.ModelFailed
) -> Iterator[Mismatch]:
    call = open_call(state, event.call)
    charge = charge_of(call, event)
    recorded, replayed = dict(vars(event.charge)), dict(vars(charge))
    if isinstance(event, ev.ModelCompleted):
        recorded |= {"overrun_tokens": event.overrun_tokens, "overrun_micros": event.overrun_micros}
        replayed["overrun_tokens"], replayed["overrun_micros"] = overrun(call.hold, charge)
        recorded["listed_micros"] = event.listed_micros
        replayed["listed_micros"] = listed_micros(call.dispatched.request, call.hold, event)
    elif event.status is not None:
        recorded["outcome"], replayed["outcome"] = (
            event.outcome,
            outcome_of_status(event.status, state.started.rules),
        )
    if recorded != replayed:
        yield from compare("wrong_charge", recorded, replayed)


def check_correction(calls: CorrectableCalls, event: ev.CallRepriced) -> Iterator[Mismatch]:
    due = calls.repricing(event.call, event.model, event.price, is_tool=event.tool)
    if isinstance(due, str):
        yield "wrong_charge", f"call {event.call} was repriced", f"it cannot be: {due}"
    else:
        replayed = due._asdict() | {"outcome_saw": dict(due.outcome_saw)}
        recorded = {name: getattr(event, name) for name in replayed}
        yield from compare(
            "wrong_charge", recorded | {"outcome_saw": dict(event.outcome_saw)}, replayed
        )


def _check_ending(state: RunState, event: ev.RunFinished | ev.TurnEnded) -> Iterator[Mismatch]:
    recorded = {"status": event.status, "reason": event.reason}
    reason = state.stop_reason or event.reason
    if reason is not None and reason not in ENDINGS:
        yield "wrong_reason", recorded, f"{reason!r} is no reason for which a run ends"
    elif state.started.rules < 2 and reason in _SINCE_RULES_2:
        yield "wrong_reason", recorded, f"{reason!r} is no reason in version 1 of the rules"
    elif state.started.rules >= 2 and event.abandoned != (reason == "process_lost"):
        yield (
            "wrong_reason",
            recorded,
            "'process_lost' is for the runs that recover ends, all of them",
        )
    elif isinstance(event, ev.RunFinished) and _leaves_the_run_idle(state, reason):
        yield "wrong_reason", recorded, "this ends only the turn of a keyed run"
    elif state.stop_reason is None and reason not in (*_NEED_NO_HALT, *_SINCE_RULES_2):
        yield "halt_not_due", recorded, "no halt was recorded before it"
    elif recorded != (replayed := {"status": status_after(reason), "reason": reason}):
        yield "wrong_reason", recorded, replayed


def _leaves_the_run_idle(state: RunState, reason: str | None) -> bool:
    if state.stop_reason is not None or state.started.key is None:
        return ends_only_the_turn(state.started, state.halt)
    return reason != "operator_cancelled" and not (reason is None and state.is_idle)
