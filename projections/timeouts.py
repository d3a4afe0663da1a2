"""When a driven call repeats one that timed out, and so needs a person (rules version 2).

The agent was told that the first gave no result, but it may have taken effect. That doubt ends when
the first fails after all, or when its late result is handed to the agent in place of a repeat.
"""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from projections import events as ev
from projections.approvals import ApprovalState


class TimedOutTools(NamedTuple):
    """The mutating calls that timed out, of whose effect the agent knows nothing."""

    calls: Mapping[int, ev.ToolStarted] = {}

    def after_finish(self, started: ev.ToolStarted, finished: ev.ToolFinished) -> "TimedOutTools":
        is_timeout = finished.overdue and finished.outcome == "tool_error"
        if not is_timeout or started.effect in (None, "read_only"):
            return self
        return TimedOutTools({**self.calls, started.call: started})

    def after_return(self, returned: ev.ToolReturned) -> "TimedOutTools":
        return self._without(returned.call) if returned.outcome == "tool_error" else self

    def after_resume(self, approvals: ApprovalState, overdue: Collection[int]) -> "TimedOutTools":
        asked = approvals.approval if approvals.paused else None
        call = asked.requested.repeats if asked else None
        return self if call is None or call in overdue else self._without(call)

    def repeated_by(self, name: str, arguments: str) -> int | None:
        """The latest of them with this tool and these arguments."""
        same = (n for n, c in self.calls.items() if (c.name, c.arguments) == (name, arguments))
        return max(same, default=None)

    def clears(self, approvals: ApprovalState, index: int, name: str, arguments: str) -> bool:
        """Whether a call repeats none of them, or a person has approved it as a second try."""
        if self.repeated_by(name, arguments) is None:
            return True
        is_granted = approvals.grant_for(index, name, arguments) is not None
        return bool(is_granted and approvals.approval and approvals.approval.requested.repeats)

    def _without(self, call: int) -> "TimedOutTools":
        return TimedOutTools({n: started for n, started in self.calls.items() if n != call})
