"""What each request and each outcome writes: operations, which add events to a draft."""

import asyncio
from collections.abc import Callable
from datetime import datetime
from functools import partial
from typing import NamedTuple

from ledger.errors import StoreUnavailable
from ledger.frameworks.classes import is_disconnect
from ledger.gate.call_results import ModelFailure, ModelReply, RecordedError, ToolReturn
from ledger.gate.draft import Draft
from ledger.gate.fingerprints import arguments_fingerprint, fingerprint
from ledger.gate.paid_tools import close_held_tools, waive, with_charge
from ledger.gate.wrap_up_request import check_wrap_up, fitted
from ledger.log.json_value import JsonValue, to_json
from ledger.log.request_parts import RequestParts
from projections import events as ev
from projections.actor import Actor
from projections.charges import (
    Charge,
    charge_failure,
    is_possible,
    output_cap,
    overrun,
    project,
)
from projections.durations import MILLISECOND
from projections.money import format_dollars
from projections.reasons import status_after
from projections.reply_charge import listed_micros
from projections.requests import ExitRequest, LinePlace, ModelRequest, StepRequest, UsageCheck
from projections.run_state import OpenCall, RunState
from projections.state import charge_of
from projections.values import label


class AdmittedCall(NamedTuple):
    """An admitted model call."""

    call: int
    at: datetime
    max_output_tokens: int | None
    timeout: float | None


def seconds_left(draft: Draft) -> float | None:
    left = draft.time_left()
    return None if left is None else left.total_seconds()


def start_step(
    draft: Draft,
    *,
    implicit: bool = False,
    body: RequestParts | None = None,
    place: LinePlace | None = None,
) -> int:
    """Open the next step if the limits allow, closing any that was opened implicitly."""
    for step, started in list(draft.state.open_steps.items()):
        if started.implicit:
            finish_step(draft, step)
    draft.check_or_halt(StepRequest(place=place), body)
    draft.add(
        ev.StepStarted(
            at=draft.at,
            step=draft.state.steps + 1,
            implicit=implicit,
            place=place,
        )
    )
    return draft.state.steps


def finish_step(draft: Draft, step: int) -> None:
    if step in draft.state.open_steps and not draft.is_fenced:
        draft.add(ev.StepFinished(at=draft.at, step=step))


def current_step(draft: Draft, callers_step: int | None) -> int | None:
    """The caller's own step. A thread that did not inherit one joins the latest that is open."""
    open_steps = draft.state.open_steps
    return callers_step if callers_step in open_steps else max(open_steps, default=None)


def dispatch(
    draft: Draft,
    request: ModelRequest,
    body: RequestParts,
    callers_step: int | None,
    attempt: int = 1,
    *,
    is_turn: bool = True,
    place: LinePlace | None = None,
    provider: str | None = None,
) -> AdmittedCall:
    """Admit a model call and hold its worst case, opening a step for it if need be."""
    draft.take_streams_of(request)
    state = draft.state
    request = with_inherited_cap(state, request)
    step = current_step(draft, callers_step)
    if draft.wraps_up:
        request, step, place = fitted(state, request), state.steps, None
        check_wrap_up(draft, request)
    else:
        if step is None or (state.open_steps[step].implicit and is_turn and attempt == 1):
            step = start_step(draft, implicit=True, body=body, place=place)
        draft.check_or_halt(request, body)
    cap = output_cap(request, state.limits)
    draft.add(
        ev.ModelDispatched(
            at=draft.at,
            call=state.model_calls + 1,
            step=step,
            attempt=attempt,
            request=request,
            max_output_tokens=cap,
            hold=project(request, state.limits),
            body=draft.store_content(body),
            place=place,
            provider=provider if state.started.rules >= 2 else None,
        )
    )
    timeout = None if draft.wraps_up else seconds_left(draft)  # its time may be what ran out
    return AdmittedCall(state.model_calls, draft.at, cap, timeout)


def with_inherited_cap(state: RunState, request: ModelRequest) -> ModelRequest:
    """An ancestor's cap binds a run that only observes its own."""
    cap = state.started.inherited_cap
    if cap is None or state.limits.enforce:
        return request
    return request.model_copy(update={"imposed_cap": cap})


def record_reply(draft: Draft, call: int, given: ModelReply) -> Charge | None:
    """Charge a reply in place of its hold. A call that is already closed stays as it is."""
    if (pending := draft.state.open_calls.get(call)) is None:
        return None
    draft.take_streams_of(pending.dispatched.request)
    event = _charged(pending, given, draft.at)
    error = draft.store_content(given.error.text) if given.error else None
    draft.add(event.model_copy(update={"reply": draft.store_content(given.reply), "error": error}))
    if given.usage is not None and not is_possible(given.usage):
        draft.check_or_halt(UsageCheck())
    return event.charge


def _charged(pending: OpenCall, given: ModelReply, at: datetime) -> ev.ModelCompleted:
    """A reply's event, but for its content."""
    request, hold = pending.dispatched.request, pending.hold
    facts = ev.ModelCompleted(
        at=at,
        call=pending.dispatched.call,
        charge=hold,
        usage=given.usage,
        extras={unit: count for unit, count in given.extras.items() if count},
        rates=None if given.rates == request.rates else given.rates,
        served_model=given.served_model and label(given.served_model),
        request_id=given.request_id and label(given.request_id),
        reply="",
        error_type=given.error.type if given.error else None,
        stated_micros=given.stated_micros,
        own_price=given.own_price,
        served_unpriced=given.served_unpriced,
        partial_usage=given.partial_usage,
        failed_before_output=given.failed_before_output,
        empty=given.empty,
        pending_id=given.pending_id and label(given.pending_id),
    )
    charge = charge_of(pending, facts)
    overrun_tokens, overrun_micros = overrun(hold, charge)
    return facts.model_copy(
        update={
            "charge": charge,
            "overrun_tokens": overrun_tokens,
            "overrun_micros": overrun_micros,
            "listed_micros": listed_micros(request, hold, facts),
        }
    )


def describe_reply(state: RunState, call: int, given: ModelReply) -> str:
    """What a person needs to account for a reply by hand."""
    text = f"the reply to model call {call}"
    if given.request_id:
        text += f" (request {label(given.request_id)!r})"
    if (pending := state.open_calls.get(call)) is None:
        return text
    request = pending.dispatched.request
    charge = _charged(pending, given, state.now).charge
    cost = "no known cost" if charge.cost_micros is None else format_dollars(charge.cost_micros)
    return (
        f"{text} to {request.model!r}, {charge.basis} as {charge.input_tokens:,} input and "
        f"{charge.output_tokens:,} output tokens, {cost}"
    )


def never_sent(draft: Draft, admitted: AdmittedCall, error: BaseException) -> None:
    """Free the hold of a call that was admitted after its caller had given up."""
    record_failure(draft, admitted.call, ModelFailure("refused", RecordedError.of(error)))


def never_ran(draft: Draft, call: int, arguments: JsonValue, error: BaseException) -> None:
    """Close a tool that was admitted after its caller had given up."""
    waive(draft, call)
    failed = ToolReturn.failure(error)
    result = to_json(f"the tool did not run: {failed.result.value()}")
    finish_tool(draft, call, arguments, failed._replace(result=result))


def record_failure(draft: Draft, call: int, failure: ModelFailure) -> None:
    """Close a call that got no reply. A call that is already closed stays as it is."""
    if (pending := draft.state.open_calls.get(call)) is None:
        return
    draft.add(
        ev.ModelFailed(
            at=draft.at,
            call=call,
            charge=charge_failure(pending.hold, failure.outcome),
            outcome=failure.outcome,
            status=failure.status,
            provisional=failure.provisional,
            request_id=failure.request_id and label(failure.request_id),
            error_type=failure.error.type,
            error=draft.store_content(failure.error.text),
        )
    )


def close_held_calls(draft: Draft, why: str) -> None:
    """Charge each call in flight its projection. Its real outcome can still replace that."""
    for call, pending in list(draft.state.open_calls.items()):
        if pending.counted.basis == "held":
            record_failure(
                draft, call, ModelFailure("ambiguous", RecordedError.of(why), provisional=True)
            )
    close_held_tools(draft)


def start_tool(
    draft: Draft,
    name: str,
    arguments: JsonValue,
    step: int | None,
    *,
    price_micros: int = 0,
    observed: bool = False,
    asked_by: int | None = None,
    asked_as: str | None = None,
    approval: int | None = None,
) -> int:
    """Record a tool that has just been admitted."""
    draft.add(
        ev.ToolStarted(
            at=draft.at,
            call=draft.state.tool_calls + 1,
            step=step,
            name=name,
            arguments=draft.store_content(arguments),
            observed=observed,
            asked_by=asked_by,
            asked_as=label(asked_as) if asked_as and draft.state.started.key else None,
            arguments_fingerprint=arguments_fingerprint(draft, name, arguments)
            if asked_by
            else None,
            price_micros=price_micros,
            approval=approval,
        )
    )
    return draft.state.tool_calls


def finish_tool(
    draft: Draft,
    call: int,
    arguments: JsonValue,
    returned: ToolReturn,
    *,
    overdue: bool = False,
) -> None:
    """Record an observation, or else what a tool returned after it had been given up on."""
    at, state = draft.at, draft.state
    outcome, result, error_type, stated_micros, *_ = returned
    if call in state.overdue_tools and not overdue:
        kept = draft.store_content(result)
        late = ev.ToolReturned(
            at=at,
            call=call,
            outcome=outcome,
            result=kept,
            error_type=error_type,
            stated_micros=stated_micros,
        )
        draft.add(with_charge(draft, late))
    elif call in state.open_tools:
        started = state.open_tools[call].started
        taken_ms = (at - started.at) // MILLISECOND
        compared = fingerprint(draft, started.name, arguments, outcome, result)
        finished = ev.ToolFinished(
            at=at,
            call=call,
            outcome=outcome,
            result=draft.store_content(result),
            fingerprint=compared.digest,
            ignored=compared.ignored,
            error_type=error_type,
            overdue=overdue,
            not_run=returned.not_run,
            unconfirmed=returned.unconfirmed,
            late=not overdue and started.timeout_ms is not None and taken_ms > started.timeout_ms,
            stated_micros=stated_micros,
        )
        draft.add(with_charge(draft, finished))


def invalid_decision(draft: Draft, detail: JsonValue, callers_step: int | None) -> None:
    draft.require_live()
    step = current_step(draft, callers_step)
    draft.add(ev.DecisionInvalid(at=draft.at, step=step, detail=draft.store_content(detail)))


class NoGuardedCall(Exception):
    """Ends the run of a command that succeeded, but made no call through the gate."""


def end_on_exit(error: BaseException | None) -> Callable[[Draft], None]:
    """The operation that ends a run whose block is left, by `error` or in the ordinary way."""
    recorded = None if error is None else RecordedError.of(error)
    is_hang_up = isinstance(error, asyncio.CancelledError | GeneratorExit) or is_disconnect(error)
    reason = "store_unavailable" if _is_outage(error) else "agent_error"
    reason = "no_guarded_call" if isinstance(error, NoGuardedCall) else reason
    return partial(end_run, error=recorded, reason="caller_cancelled" if is_hang_up else reason)


def _is_outage(error: BaseException | None) -> bool:
    if isinstance(error, BaseExceptionGroup):  # as from a task group
        return all(map(_is_outage, error.exceptions))
    return isinstance(error, StoreUnavailable)


def end_run(
    draft: Draft,
    error: RecordedError | None,
    result: JsonValue | None = None,
    reason: str = "agent_error",
) -> None:
    """End the run, or a keyed run's turn, as completed, or with `error` for `reason`."""
    if reason == "store_unavailable" and draft.state.started.rules < 2:
        reason = "agent_error"
    if not draft.is_fenced:
        close_held_calls(draft, "the run ended while this call was in flight")
    if status_after(reason) == "cancelled":
        draft.require_live()
    else:
        halted_run = error.halted_run if error else None
        draft.check_or_halt(ExitRequest(failed=error is not None, halted_run=halted_run))
    ending = ev.RunFinished if draft.state.started.key is None else ev.TurnEnded
    if error is not None:
        text, status = draft.store_content(error.text), status_after(reason)
        draft.add(
            ending(at=draft.at, status=status, reason=reason, error_type=error.type, error=text)
        )
    elif result:
        kept = draft.store_content(result)
        draft.add(ev.RunFinished(at=draft.at, status="completed", result=kept))
    else:
        draft.add(ending(at=draft.at, status="completed"))


def cancel(draft: Draft, by: str | None, note: str | None, actor: Actor | None = None) -> bool:
    """End a run on an operator's word. False if it had already ended."""
    if draft.state.ended:
        return False
    draft.add(
        ev.RunFinished(
            at=draft.at,
            status="cancelled",
            reason="operator_cancelled",
            by=by and label(by),
            actor=actor,
            note=draft.store_content(to_json(note)) if note else None,
        )
    )
    return True
