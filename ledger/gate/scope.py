"""Which run and step the calling code is in. Tasks inherit this; bare threads do not."""

from contextvars import Context, ContextVar, copy_context
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from ledger.gate.run import Run
    from ledger.replay.playback import Playback


class Scope(NamedTuple):
    run: "Run"
    step: int | None = None


_scope: ContextVar[Scope | None] = ContextVar("haltledger_scope", default=None)
current_playback: ContextVar["Playback | None"] = ContextVar("haltledger_playback", default=None)


def find_scope() -> Scope | None:
    return _scope.get()


def set_scope(scope: Scope | None) -> None:
    _scope.set(scope)


def scoped_context() -> Context:
    """A copy of the context, for work that is done elsewhere on the caller's behalf."""
    return copy_context()


def playback_of(run: "Run | None") -> "Playback | None":
    """The replay that the caller is in. A bare thread finds it through the run it was given."""
    return current_playback.get() or (run._playback if run else None)


def callers_step(run: "Run") -> int | None:
    scope = find_scope()
    return scope.step if scope is not None and scope.run is run else None
