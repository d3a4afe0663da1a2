"""What an agent decides, what it is shown of its past, and how a run comes out."""

from dataclasses import dataclass, field
from typing import Any

from ledger.errors import Halted, Observation


@dataclass(frozen=True)
class Call:
    """Run a tool. `id` is the model's own name for the call, if it has one."""

    tool: str
    arguments: Any = field(default_factory=dict)
    id: str | None = None


@dataclass(frozen=True)
class Complete:
    """End the run with a result."""

    result: Any = None


@dataclass(frozen=True)
class Fail:
    """Give up on the goal."""

    reason: str = ""


Decision = Call | list[Call] | tuple[Call, ...] | Complete | Fail


@dataclass(frozen=True)
class PastStep:
    """A step's calls, with one observation each. An unusable decision has no calls, and one."""

    calls: tuple[Call, ...]
    observations: tuple[Observation, ...]
    message: Any = None  # the model's last message in the step, in its provider's shape

    @property
    def kind(self) -> str:
        """Of the last observation, as is `result`."""
        return self.observations[-1].kind

    @property
    def result(self) -> Any:
        return self.observations[-1].result


@dataclass(frozen=True)
class Outcome:
    """Where `run` or `resume` left a run. It is "running" only if another process has it."""

    run_id: str
    status: str
    reason: str | None = None
    result: Any = None
    detail: str | None = None  # why it waits, halted or failed
    halt: Halted | None = None
