"""Who may start a driven run's tools: its policy, and the people who approve.

A tool starts on the policy's word only once. To start after a `require_approval`, or a second time
after an unknown outcome, it needs a grant for exactly that tool and those arguments, and uses it.
"""

from collections.abc import Mapping
from datetime import datetime
from hashlib import sha256
from typing import NamedTuple, Self

from projections import events as ev

_STOPS = {"abort": "policy_abort", "rejected": "approval_rejected", "expired": "approval_expired"}


class Approval(NamedTuple):
    """A request for a person's approval, and the answer if there is one."""

    requested: ev.ApprovalRequested
    since: datetime  # the request, and later the decision
    decided: ev.ApprovalDecided | None = None

    @property
    def is_granted(self) -> bool:
        return self.decided is not None and self.decided.decision == "approved"


class ApprovalState(NamedTuple):
    """The policy's verdicts in the current step, and the approval that is open or unused."""

    approvals: int = 0
    approval: Approval | None = None  # the latest, until it is used or its step ends
    paused: bool = False
    verdicts: Mapping[int, ev.PolicyDecided] = {}  # of this step, by place in the decision
    started: frozenset[int] = frozenset()
    stop_reason: str | None = None

    def objection(self, event: ev.Event) -> str | None:
        """Why `event` cannot come now, if it cannot."""
        approval = self.approval
        undecided = approval is not None and approval.decided is None
        match event:
            case ev.ApprovalRequested() if self.paused or event.approval != self.approvals + 1:
                return f"approval {event.approval} cannot follow approval {self.approvals}"
            case ev.ApprovalDecided() if approval is None or event.approval != self.approvals:
                return f"approval {event.approval} is not open"
            case ev.ApprovalDecided() if not undecided and event.decision != "expired":
                return f"approval {event.approval} is already decided"
            case ev.RunResumed() if undecided:
                return f"approval {self.approvals} is not decided"
        return None

    def after(self, event: ev.Event, now: datetime) -> Self:
        if self.approval is not None and _voids(event, self.approval.requested):
            return self._replace(approval=None).after(event, now)
        match event:
            case ev.StepStarted() if (self.verdicts or self.approval) and not self.paused:
                return type(self)(self.approvals, stop_reason=self.stop_reason)
            case ev.PolicyDecided():
                verdicts = {**self.verdicts, event.index: event}
                return self._replace(verdicts=verdicts, stop_reason=_STOPS.get(event.decision))
            case ev.ApprovalRequested():
                approval = Approval(event, now)
                return self._replace(approvals=event.approval, approval=approval, paused=True)
            case ev.ApprovalDecided() if self.approval is not None:
                approval = self.approval._replace(since=now, decided=event)
                return self._replace(approval=approval, stop_reason=_STOPS.get(event.decision))
            case ev.RunResumed():
                return self._replace(paused=False)
            case ev.ToolStarted(index=int(index)):
                # Even a start that did not need the grant ends it, or it could cover a second try.
                kept = None if self.has_grant(index) else self.approval
                return self._replace(started=self.started | {index}, approval=kept)
        return self

    def has_grant(self, index: int) -> bool:
        if self.approval is None or self.paused:
            return False
        return self.approval.is_granted and self.approval.requested.index == index

    def grant_for(self, index: int, name: str, arguments: str) -> int | None:
        """The number of the unused grant for exactly this call."""
        if self.approval is None or not self.has_grant(index):
            return None
        asked = self.approval.requested
        return asked.approval if (asked.name, asked.arguments) == (name, arguments) else None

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
