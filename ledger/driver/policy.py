"""A policy sees each call before it runs, and answers with one of the proposal's four verdicts."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from ledger.driver.decisions import PastStep
from projections.events import Effect


class Verdict(NamedTuple):
    """A policy's answer to a proposal."""

    decision: Literal["allow", "deny", "require_approval", "abort"]
    reason: str


@dataclass(frozen=True)
class Proposal:
    """A call that the agent wants to make. `arguments` are validated, with defaults filled in."""

    tool: str
    arguments: dict[str, Any]
    effect: Effect
    goal: Any
    steps: tuple[PastStep, ...]

    def allow(self, reason: str = "") -> Verdict:
        return Verdict("allow", reason)

    def deny(self, reason: str) -> Verdict:
        """The agent sees `reason` as a failure, and goes on."""
        return Verdict("deny", reason)

    def require_approval(self, reason: str) -> Verdict:
        """The run pauses until a person decides."""
        return Verdict("require_approval", reason)

    def abort(self, reason: str) -> Verdict:
        """The run halts."""
        return Verdict("abort", reason)

    def by_effect(self) -> Verdict:
        """The default policy's verdict."""
        if self.effect == "destructive":
            return self.deny("destructive tools are not allowed")
        if self.effect == "remote_mutation":
            return self.require_approval("it changes something outside this machine")
        return self.allow()


Policy = Callable[[Proposal], Verdict | Awaitable[Verdict]]
