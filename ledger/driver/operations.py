"""What the driver writes for the calls of one decision."""

from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import NamedTuple

from ledger.driver.policy import Verdict
from ledger.driver.progress import OpenStep
from ledger.driver.toolbox import CheckedCall
from ledger.gate import operations
from ledger.gate.approvals import keep_schema
from ledger.gate.draft import Draft
from ledger.gate.fingerprints import fingerprint
from ledger.gate.ownership import UNKNOWN_OUTCOME
from ledger.gate.writer import RunWriter
from ledger.log.json_value import to_json
from projections import events as ev
from projections.durations import MILLISECOND
from projections.requests import ProceedRequest
from projections.tool_charges import tool_request

_REPEATS_A_TIMEOUT = "the same call timed out before, which does not stop it from taking effect"


class CallWithVerdict(NamedTuple):
    """One call of a decision, with what the policy said of it."""

    place: int  # in the decision
    call: CheckedCall
    verdict: Verdict


class StartedTool(NamedTuple):
    """An admitted tool call: its number in the run, and how long it may take."""

    checked: CallWithVerdict
    number: int
    timeout: timedelta


def record_decision(draft: Draft, step: OpenStep) -> None:
    """Record the calls that the agent chose, and the model's message behind them."""
    draft.require_live()
    draft.add(
        ev.DecisionMade(
            at=draft.at,
            step=step.number,
            calls=draft.store_content(to_json([vars(call) for call in step.calls])),
            message=None if step.message is None else draft.store_content(to_json(step.message)),
        )
    )


def record_invalid(draft: Draft, step: int, index: int | None, detail: str) -> None:
    draft.require_live()
    kept = draft.store_content(to_json(detail))
    draft.add(ev.DecisionInvalid(at=draft.at, step=step, index=index, detail=kept))


def record_verdict(draft: Draft, step: int, checked: CallWithVerdict) -> ev.PolicyDecided:
    """Record the policy's verdict on one call. An abort also ends the run."""
    draft.require_live()
    spec, arguments, *_ = checked.call
    decision, reason = checked.verdict.decision, to_json(checked.verdict.reason)
    is_denial = decision == "deny"
    compared = is_denial and fingerprint(draft, spec.name, arguments, "policy_denied", reason)
    event = ev.PolicyDecided(
        at=draft.at,
        step=step,
        index=checked.place,
        name=spec.name,
        arguments=draft.store_content(arguments),
        effect=spec.effect,
        decision=decision,
        reason=draft.store_content(reason) if checked.verdict.reason or is_denial else None,
        fingerprint=compared.digest if compared else None,
        ignored=compared.ignored if compared else (),
    )
    (draft.stop if decision == "abort" else draft.add)(event)
    return event


def needs_a_person(writer: RunWriter, checked: CallWithVerdict) -> bool:
    """Whether the policy's verdict and the grant in hand would not let this call start."""
    spec, arguments, *_ = checked.call
    state, digest = writer.state, writer.digest(arguments.data)
    approval_state = state.approval_state
    if checked.verdict.decision not in ("allow", "require_approval"):
        return False
    return not (
        approval_state.clears(checked.place, spec.name, digest, checked.verdict.decision)
        and state.timed_out.clears(approval_state, checked.place, spec.name, digest)
    )


def start_tools(
    draft: Draft, step: int, batch: Sequence[CallWithVerdict], prices_micros: Mapping[str, int]
) -> list[StartedTool]:
    """Record each verdict, and start the calls that are not denied: all of them or none."""
    wanted = [checked for checked in batch if checked.verdict.decision != "deny"]
    if wanted:
        draft.check_or_halt(tool_request((each.call.spec.name for each in wanted), prices_micros))
    started, left = [], draft.time_left()
    for checked in batch:
        verdict = record_verdict(draft, step, checked)
        if verdict.decision == "deny":
            continue
        timeout = (
            checked.call.spec.timeout if left is None else min(checked.call.spec.timeout, left)
        )
        draft.add(
            ev.ToolStarted(
                at=draft.at,
                call=draft.state.tool_calls + 1,
                step=step,
                name=verdict.name,
                arguments=verdict.arguments,
                price_micros=prices_micros.get(verdict.name, 0),
                index=verdict.index,
                effect=verdict.effect,
                approval=draft.state.approval_state.grant_for(
                    verdict.index, verdict.name, verdict.arguments
                ),
                timeout_ms=timeout // MILLISECOND,
            )
        )
        started.append(StartedTool(checked, draft.state.tool_calls, timeout))
    return started


def never_ran(draft: Draft, started: list[StartedTool], error: BaseException) -> None:
    for tool in started:
        operations.never_ran(draft, tool.number, tool.checked.call.arguments, error)


def request_approval(
    draft: Draft,
    step: int,
    checked: CallWithVerdict,
    in_doubt: ev.ToolStarted | None,
    prices_micros: Mapping[str, int],
) -> None:
    """Record the verdict, and pause the run until a person decides."""
    # Nobody is asked to approve a call that a limit would then refuse.
    draft.check_or_halt(tool_request([checked.call.spec.name], prices_micros))
    verdict = record_verdict(draft, step, checked)
    timed_out = draft.state.timed_out.repeated_by(verdict.name, verdict.arguments)
    reason = verdict.reason
    if timed_out and verdict.decision == "allow":
        reason = draft.store_content(to_json(_REPEATS_A_TIMEOUT))
    schema = keep_schema(draft, checked.call.schema)
    _ask(draft, verdict, reason, in_doubt.call if in_doubt else timed_out, schema)


def request_second_try(draft: Draft, in_doubt: ev.ToolStarted) -> None:
    """A person hears of an unknown outcome whatever the policy would now say."""
    draft.check_or_halt(ProceedRequest())
    _ask(draft, in_doubt, draft.store_content(to_json(UNKNOWN_OUTCOME)), in_doubt.call)


def _ask(
    draft: Draft,
    call: ev.PolicyDecided | ev.ToolStarted,
    reason: str | None,
    repeats: int | None,
    schema: str | None = None,
) -> None:
    draft.add(
        ev.ApprovalRequested(
            **call.model_dump(include={"step", "index", "name", "arguments", "effect"}),
            at=draft.at,
            reason=reason,
            approval=draft.state.approval_state.approvals + 1,
            repeats=repeats,
            parameters=schema,
        )
    )
