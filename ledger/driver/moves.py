"""What the driver writes for the calls of one decision."""

from collections.abc import Sequence
from datetime import timedelta
from typing import NamedTuple

from ledger.driver.policy import Verdict
from ledger.driver.progress import OpenStep
from ledger.driver.toolbox import CheckedCall
from ledger.gate import moves
from ledger.gate.draft import Draft
from ledger.gate.ownership import UNKNOWN_OUTCOME
from ledger.log.snapshots import snapshot
from projections import events as ev
from projections.durations import MILLISECOND
from projections.requests import ProceedRequest, ToolRequest


class Judged(NamedTuple):
    place: int  # in the decision
    call: CheckedCall
    verdict: Verdict


class Started(NamedTuple):
    judged: Judged
    number: int
    timeout: timedelta


def record_decision(draft: Draft, step: OpenStep) -> None:
    draft.require_live()
    draft.add(
        ev.DecisionMade(
            at=draft.at,
            step=step.number,
            calls=draft.keep(snapshot([vars(call) for call in step.calls])),
            message=None if step.message is None else draft.keep(snapshot(step.message)),
        )
    )


def record_invalid(draft: Draft, step: int, index: int | None, detail: str) -> None:
    draft.require_live()
    kept = draft.keep(snapshot(detail))
    draft.add(ev.DecisionInvalid(at=draft.at, step=step, index=index, detail=kept))


def record_verdict(draft: Draft, step: int, judged: Judged) -> ev.PolicyDecided:
    draft.require_live()
    spec, arguments, _ = judged.call
    decision, reason = judged.verdict.decision, snapshot(judged.verdict.reason)
    is_denial = decision == "deny"
    event = ev.PolicyDecided(
        at=draft.at,
        step=step,
        index=judged.place,
        name=spec.name,
        arguments=draft.keep(arguments),
        effect=spec.effect,
        decision=decision,
        reason=draft.keep(reason) if judged.verdict.reason or is_denial else None,
        fingerprint=(
            moves.fingerprint(draft, spec.name, arguments, "policy_denied", reason)
            if is_denial
            else None
        ),
    )
    (draft.stop if decision == "abort" else draft.add)(event)
    return event


def needs_a_person(draft: Draft, judged: Judged) -> bool:
    """Whether the policy's verdict and the grant in hand would not let this call start."""
    spec, arguments, _ = judged.call
    oversight, digest = draft.state.oversight, draft.content.digest(arguments.data)
    if judged.verdict.decision not in ("allow", "require_approval"):
        return False
    return not oversight.clears(judged.place, spec.name, digest, judged.verdict.decision)


def start_tools(draft: Draft, step: int, batch: Sequence[Judged]) -> list[Started]:
    """Record each verdict, and start the calls that are not denied: all of them or none."""
    wanted = [judged for judged in batch if judged.verdict.decision != "deny"]
    if wanted:
        draft.admit(ToolRequest(names=tuple(judged.call.spec.name for judged in wanted)))
    started, left = [], draft.time_left()
    for judged in batch:
        verdict = record_verdict(draft, step, judged)
        if verdict.decision == "deny":
            continue
        timeout = judged.call.spec.timeout if left is None else min(judged.call.spec.timeout, left)
        draft.add(
            ev.ToolStarted(
                at=draft.at,
                call=draft.state.tool_calls + 1,
                step=step,
                name=verdict.name,
                arguments=verdict.arguments,
                index=verdict.index,
                effect=verdict.effect,
                approval=draft.state.oversight.grant_for(
                    verdict.index, verdict.name, verdict.arguments
                ),
                timeout_ms=timeout // MILLISECOND,
            )
        )
        started.append(Started(judged, draft.state.tool_calls, timeout))
    return started


def never_ran(draft: Draft, started: list[Started], error: BaseException) -> None:
    for tool in started:
        moves.never_ran(draft, tool.number, tool.judged.call.arguments, error)


def request_approval(
    draft: Draft, step: int, judged: Judged, in_doubt: ev.ToolStarted | None
) -> None:
    # Nobody is asked to approve a call that a limit would then refuse.
    draft.admit(ToolRequest(names=(judged.call.spec.name,)))
    verdict = record_verdict(draft, step, judged)
    _ask(draft, verdict, verdict.reason, in_doubt.call if in_doubt else None)


def request_second_try(draft: Draft, in_doubt: ev.ToolStarted) -> None:
    """A person hears of an unknown outcome whatever the policy would now say."""
    draft.admit(ProceedRequest())
    _ask(draft, in_doubt, draft.keep(snapshot(UNKNOWN_OUTCOME)), in_doubt.call)


def _ask(
    draft: Draft, call: ev.PolicyDecided | ev.ToolStarted, reason: str | None, repeats: int | None
) -> None:
    draft.add(
        ev.ApprovalRequested(
            **call.model_dump(include={"step", "index", "name", "arguments", "effect"}),
            at=draft.at,
            reason=reason,
            approval=draft.state.oversight.approvals + 1,
            repeats=repeats,
        )
    )
