"""Who may start a run's tools: a driver's policy, and the people who approve.

A tool starts on the policy's word only once. To start after a `require_approval`, or a second time
after an unknown outcome, it needs a grant for exactly that tool and those arguments, and uses it.
A keyed run has no policy, and keeps each grant from turn to turn until it is used.
"""

from collections.abc import Mapping
from datetime import datetime, timedelta
from hashlib import sha256
from typing import NamedTuple, Self

from projections import events as ev
from projections.durations import MILLISECOND

_STOPS = {"abort": "policy_abort", "rejected": "approval_rejected", "expired": "approval_expired"}
# These stop a tool from outside, as when a client hangs up, so they say nothing of its effect.
_CUT_SHORT = ("CancelledError", "KeyboardInterrupt", "SystemExit")
_MAY_BE_OUT_OF_TURN = ev.types_of(
    ev.ApprovalRequested, ev.ApprovalDecided, ev.RunResumed, ev.TurnStarted, ev.TurnEnded
)
# Until one of these comes, no other event has anything to change.
_FIRST_TO_MATTER = ev.types_of(ev.PolicyDecided, ev.ApprovalRequested, ev.ToolStarted)


class Approval(NamedTuple):
    """A request for a person's approval, and the answer if there is one."""

    requested: ev.ApprovalRequested
    since: datetime  # the request, and later the decision
    decided: ev.ApprovalDecided | None = None

    @property
    def is_granted(self) -> bool:
        return self.decided is not None and self.decided.decision == "approved"

    @property
    def arguments(self) -> str:
        """The digest of the arguments that would run."""
        return (self.decided and self.decided.arguments) or self.requested.arguments

    def is_about(self, name: str, arguments: str) -> bool:
        """Whether this is the call, as it was asked for or as it was edited."""
        is_alike = arguments in (self.requested.arguments, self.arguments)
        return name == self.requested.name and is_alike

    def allows(self, name: str, arguments: str, at: datetime, ttl: timedelta | None) -> bool:
        is_in_time = not ttl or (at - self.since) // MILLISECOND <= ttl // MILLISECOND
        is_exact = (self.requested.name, self.arguments) == (name, arguments)
        return self.is_granted and is_exact and is_in_time


class ApprovalState(NamedTuple):
    """The policy's verdicts in the current step, and the approval that is open or unused."""

    approvals: int = 0
    approval: Approval | None = None  # the latest, until it is used or its step ends
    paused: bool = False
    verdicts: Mapping[int, ev.PolicyDecided] = {}  # of this step, by place in the decision
    started: frozenset[int] = frozenset()
    stop_reason: str | None = None
    # The rest is a keyed run's.
    answers: Mapping[int, Approval] = {}  # by number: unused grants, and this turn's refusal
    always: frozenset[str] = frozenset()  # the tools of which every call needs a grant
    in_doubt: Mapping[int, Approval] = {}  # by tool call: used grants with no known outcome

    @property
    def is_undecided(self) -> bool:
        return self.approval is not None and self.approval.decided is None

    def objection(self, event: ev.Event) -> str | None:
        """Why `event` cannot come now, if it cannot."""
        if event.type not in _MAY_BE_OUT_OF_TURN:
            return None
        approval, undecided = self.approval, self.is_undecided
        match event:
            case ev.ApprovalRequested() if self.paused or event.approval != self.approvals + 1:
                return f"approval {event.approval} cannot follow approval {self.approvals}"
            case ev.ApprovalDecided() if approval is None or event.approval != self.approvals:
                return f"approval {event.approval} is not open"
            case ev.ApprovalDecided() if not undecided and event.decision != "expired":
                return f"approval {event.approval} is already decided"
            case ev.ApprovalDecided(arguments=str()) if event.decision != "approved":
                return "only an approval can change the arguments"
            case ev.ApprovalDecided(goes_on=True) if event.decision != "rejected":
                return "only a rejection can say that the run goes on"
            case ev.TurnEnded(status="waiting") if not undecided:
                return "no request for approval is open"
            case ev.RunResumed() | ev.TurnStarted() if undecided:
                return f"approval {self.approvals} is not decided"
        return None

    def after(self, event: ev.Event, now: datetime) -> Self:
        if self is NO_APPROVALS and event.type not in _FIRST_TO_MATTER:
            return self
        if self.approval is not None and _voids(event, self.approval.requested):
            return self._replace(approval=None).after(event, now)
        match event:
            case ev.StepStarted() if (self.verdicts or self.approval) and not self.paused:
                return type(self)(self.approvals, stop_reason=self.stop_reason)
            case ev.PolicyDecided():
                verdicts = {**self.verdicts, event.index: event}
                return self._replace(verdicts=verdicts, stop_reason=_STOPS.get(event.decision))
            case ev.ApprovalRequested():
                call = event.name, event.arguments
                return self._replace(
                    approvals=event.approval,
                    approval=Approval(event, now),
                    paused=True,
                    answers={n: a for n, a in self.answers.items() if not a.is_about(*call)},
                    always=self.always | {event.name} if event.always else self.always,
                )
            case ev.ApprovalDecided() if self.approval is not None:
                approval = self.approval._replace(since=now, decided=event)
                stop_reason = None if event.goes_on else _STOPS.get(event.decision)
                return self._replace(approval=approval, stop_reason=stop_reason)
            case ev.RunResumed():
                return self._replace(paused=False)
            case ev.ToolStarted(index=int(index)):
                # Even a start that did not need the grant ends it, or it could cover a second try.
                kept = None if self.has_grant(index) else self.approval
                return self._replace(started=self.started | {index}, approval=kept)
            case ev.TurnStarted():
                answers = {n: each for n, each in self.answers.items() if each.is_granted}
                if self.approval is not None:
                    answers[self.approvals] = self.approval
                return self._replace(answers=answers, approval=None, paused=False)
            case ev.ToolStarted(approval=int(used)) | ev.ToolEntered(approval=int(used)) if (
                used in self.answers
            ):
                answers = dict(self.answers)
                in_doubt = {**self.in_doubt, event.call: answers.pop(used)}
                return self._replace(answers=answers, in_doubt=in_doubt)
            case ev.ToolFinished(overdue=False) | ev.ToolReturned() if (
                event.call in self.in_doubt and event.error_type not in _CUT_SHORT
            ):
                in_doubt = {n: each for n, each in self.in_doubt.items() if n != event.call}
                return self._replace(in_doubt=in_doubt)
        return self

    def answer_to(self, name: str, arguments: str) -> Approval | None:
        """In a keyed run, the unused grant for this call, or else its refusal."""
        about = (each for each in self.answers.values() if each.is_about(name, arguments))
        return max(about, key=lambda each: each.is_granted, default=None)

    def needs_grant(self, name: str, arguments: str) -> bool:
        """Whether a keyed run has put this call, or every call of its tool, before a person."""
        return name in self.always or self.answer_to(name, arguments) is not None

    def watches(self, name: str) -> bool:
        """Whether `needs_grant` holds for any arguments."""
        return name in self.always or any(a.requested.name == name for a in self.answers.values())

    def repeated_by(self, name: str, arguments: str) -> int | None:
        """The latest approved call like this one, which may have taken effect."""
        alike = (call for call, each in self.in_doubt.items() if each.is_about(name, arguments))
        return max(alike, default=None)

    def has_grant(self, index: int) -> bool:
        if self.approval is None or self.paused:
            return False
        return self.approval.is_granted and self.approval.requested.index == index

    def grant_for(self, index: int, name: str, arguments: str) -> int | None:
        """The number of the unused grant for exactly this call."""
        if self.approval is None or not self.has_grant(index):
            return None
        asked = self.approval.requested
        return (
            asked.approval if (asked.name, self.approval.arguments) == (name, arguments) else None
        )

    def clears(self, index: int, name: str, arguments: str, decision: str) -> bool:
        """Whether a call on which the policy says `decision` may start."""
        if decision == "allow" and index not in self.started:
            return True
        is_open = decision in ("allow", "require_approval")
        return is_open and self.grant_for(index, name, arguments) is not None

    def permits(self, index: int, name: str, arguments: str) -> bool:
        """Whether the policy's recorded verdict was on this very call, and clears it."""
        verdict = self.verdicts.get(index)
        if verdict is None or (verdict.name, verdict.arguments) != (name, arguments):
            return False
        return self.clears(index, name, arguments, verdict.decision)


NO_APPROVALS = ApprovalState()


def _voids(event: ev.Event, asked: ev.ApprovalRequested) -> bool:
    """Whether `event` refuses the approved call after all, which leaves no grant behind."""
    match event:
        case ev.DecisionInvalid() | ev.PolicyDecided(decision="deny"):
            return event.index == asked.index
    return False


def approval_digest(run_id: str, asked: ev.ApprovalRequested) -> str:
    """Names one request to run one tool with exactly these arguments."""
    text = f"{run_id}\n{asked.approval}\n{asked.arguments}\n{asked.name}"
    return sha256(text.encode()).hexdigest()[:16]
