"""Run a command inside another program, which lends it a store and keeps what it prints."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # so that --help starts quickly
    from ledger.log.store import Store
    from ledger.queries.progress import Progress


@dataclass
class HostProgram:
    """What stands in for --db, the progress bar, standard output and standard error."""

    store: "Store"
    progress: "Progress"
    print_json: Callable[[str], None]
    warnings: list[str] = field(default_factory=list)


_host: ContextVar[HostProgram | None] = ContextVar("host", default=None)


@contextmanager
def embedded_in(host: HostProgram) -> Iterator[None]:
    token = _host.set(host)
    try:
        yield
    finally:
        _host.reset(token)


def current_host() -> HostProgram | None:
    return _host.get()
