"""The inside of a `Run`, for the ledger's own code.

These are functions and not methods, so that they add no names to the `Run` that users see.
"""
# ruff: noqa: SLF001

from collections.abc import Callable

from ledger.errors import LedgerError
from ledger.gate.playback import SupportsPlayback, current_playback
from ledger.gate.writer import RunWriter


class RunHandle:
    """The base of `Run`: all that a scope, a call or a transport needs of one."""

    id: str
    """Sorts in the order that runs were made."""

    _playback: SupportsPlayback | None = None

    def __init__(self, run_id: str) -> None:
        self.id = run_id
        self._writer: RunWriter | None = None  # until it has begun
        self._open_streams: dict[object, Callable[[], object]] = {}


def has_begun(run: RunHandle) -> bool:
    return run._writer is not None


def is_driven(run: RunHandle) -> bool:
    return run._writer is not None and run._writer.state.started.is_driven


def is_wrap_up(run: RunHandle) -> bool:
    return run._writer is not None and run._writer.wraps_up


def writer_of(run: RunHandle) -> RunWriter:
    """The writer of a run that has begun."""
    if run._writer is None:
        raise LedgerError("this run has not begun; use it as `with book.run(...) as run:`")
    return run._writer


def playback_of(run: RunHandle | None) -> SupportsPlayback | None:
    """The replay that the caller is in. A bare thread finds it through the run it was given."""
    return current_playback.get() or (run._playback if run else None)


def open_streams(run: RunHandle) -> dict[object, Callable[[], object]]:
    """The run's streamed replies that have no outcome yet, each with how to abandon it."""
    return run._open_streams


def abandon_open_streams(run: RunHandle) -> None:
    """Report what has come of each unfinished stream, before the run ends or pauses."""
    for abandon in run._open_streams.copy().values():
        abandon()
