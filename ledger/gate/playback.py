"""What a replay offers the gate. While one plays, runs, clients and tools hand their work to it."""

from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import Any, NoReturn, Protocol

from ledger.gate.run_start import RunOptions
from projections.approvals import Approval


class SupportsPlayback(Protocol):
    """Answers from a recording. `http` is the client's own module, httpx2 or httpx."""

    answers: dict[int, Approval]
    """The decisions that the turn began with, less the grants that the code has used."""

    @property
    def breaker_was_open(self) -> bool: ...

    def refuse(self, why: str) -> NoReturn: ...

    def run(self, options: RunOptions, messages: Mapping[str, str]) -> Any:
        """A `Run` that writes nothing."""

    def respond(self, request: Any, http: Any) -> Any: ...

    async def arespond(self, request: Any, http: Any) -> Any: ...

    def call_tool(self, name: str, function: Callable[..., Any], arguments: object) -> Any: ...

    async def acall_tool(
        self, name: str, function: Callable[..., Any], arguments: object
    ) -> Any: ...


current_playback: ContextVar[SupportsPlayback | None] = ContextVar(
    "haltledger_playback", default=None
)


def is_replaying() -> bool:
    return current_playback.get() is not None
