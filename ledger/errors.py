"""The exceptions that the ledger raises on its own account."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, Literal, NamedTuple


class Observation(NamedTuple):
    """What one tool call gave. `arguments` and `result` are JSON values."""

    tool: str | None
    arguments: Any
    kind: Literal[
        "tool_result", "tool_error", "policy_denied", "invalid_decision", "interrupted", "rejected"
    ]
    result: Any


class LedgerError(RuntimeError):
    """The ledger could not do what was asked. The message names the cause and the fix."""


class Halted(RuntimeError):
    """The run was stopped. `detail` is for engineers, and `message` for the end user."""

    def __init__(
        self,
        reason: str,
        detail: str,
        run_id: str,
        message: str,
        retryable: bool,
        partial: list[Observation] | Callable[[], list[Observation]],
    ) -> None:
        super().__init__(f"{reason}: {detail} (see: haltledger why {run_id})")
        self.reason = reason
        self.detail = detail
        self.run_id = run_id
        self.message = message
        self.retryable = retryable
        if callable(partial):
            self._read_partial = partial
        else:
            self.partial = partial

    @cached_property
    def partial(self) -> list[Observation]:
        """The tool calls that succeeded. Where they are large, they are read on first use."""
        return self._read_partial()

    def __reduce__(self) -> tuple[type["Halted"], tuple[Any, ...]]:
        # A halt must survive the trip back from a process pool.
        fields = (self.reason, self.detail, self.run_id, self.message, self.retryable, self.partial)
        return type(self), fields


class ApprovalNeeded(Halted):
    """A tool waits for a person. The turn is over, and no other begins until they decide."""


class ApprovalRejected(RuntimeError):
    """A person refused this call, and let the run go on. The message is for the model."""


class StoreUnavailable(LedgerError):
    """The database is down, out of room or too slow. The same request may work later."""


class RunBusy(LedgerError):
    """A keyed run is in the middle of another turn. Entering it may work later."""


class ChangedMeanwhile(LedgerError):
    """What a person acted on is no longer as they saw it, so nothing was written."""


class EventsLost(LedgerError):
    """The log lacks events of a live run that it had confirmed, so the run cannot go on."""


class NoLedger(LedgerError):
    """There is no ledger where one was to be opened."""


class NoSuchRun(LedgerError):
    """No run has the id, or the start of an id, that was given."""


class Superseded(LedgerError):
    """This process no longer owns the run."""
