"""What all the runs of one `Ledger` share."""

import logging
import math
import time
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from time import monotonic
from typing import Protocol

from ledger.background.generator_runs import GeneratorRuns
from ledger.background.listener import Listener
from ledger.background.outcomes import Backlog
from ledger.declared_tools import DeclaredTools
from ledger.errors import LedgerError
from ledger.log.content_writer import ContentPolicy
from ledger.log.leases import Heartbeat
from ledger.log.store import Store
from ledger.log.stream_cache import StreamReader
from ledger.prices import PriceList
from projections.halts import Audience, Halt, describe_trip

Clock = Callable[[], datetime]

MAX_CLOCK_SKEW_SECONDS = 60
_ASK_SERVER_CLOCK_EVERY_SECONDS = 10
# A run whose time is up still needs a moment in which to record its halt.
_LEAST_WAIT_SECONDS = 2.0


def wall_clock() -> datetime:
    return datetime.now(UTC)


@dataclass(eq=False)
class LedgerContext:
    """The store, clock, prices and background work of one open ledger."""

    store: Store
    clock: Clock = wall_clock
    content: ContentPolicy = field(default_factory=ContentPolicy)
    prices: PriceList = field(default_factory=lambda: PriceList({}))
    messages: Mapping[str, str] = field(default_factory=dict)
    on_breaker_open: Callable[[str], object] | None = None
    audience: Audience = "python"
    tool_prices_micros: Mapping[str, int] = field(default_factory=dict)
    declared_tools: DeclaredTools = field(default_factory=DeclaredTools)
    listener: Listener | None = None
    backlog: Backlog = field(default_factory=Backlog)
    generator_runs: GeneratorRuns = field(default_factory=GeneratorRuns)
    heartbeat: Heartbeat = field(init=False)
    streams: StreamReader = field(init=False)
    # Its latest reading, and the monotonic clock's when that arrived.
    _server_clock_seconds: tuple[float, float] = field(init=False, default=(0, -math.inf))

    def __post_init__(self) -> None:
        self.heartbeat = Heartbeat(self.store, self.generator_runs.collect_if_quiet)
        self.streams = StreamReader(self.store)
        weakref.finalize(self, self.heartbeat.stop)

    def now(self) -> datetime:
        """The ledger's clock, in UTC."""
        now = self.clock()
        if not isinstance(now, datetime) or now.utcoffset() is None:
            raise LedgerError(
                f"the clock returned {now!r}; make it return an aware datetime, "
                "such as datetime.now(UTC)"
            )
        return now.astimezone(UTC)

    def store_wait_seconds(self, time_left: timedelta | None) -> float:
        """How long a run may wait for the store, given what its time limits leave."""
        limit = math.inf if time_left is None else time_left.total_seconds()
        return min(self.store.timeout_seconds, max(limit, _LEAST_WAIT_SECONDS))

    def check_wall_clock(self) -> None:
        """Raise `LedgerError` if this host's clock is over a minute from the database's.

        Budget windows use each host's own clock.
        """
        if not self.store.has_server:
            return
        server_seconds, read_at = self._server_clock_seconds
        if (age_seconds := monotonic() - read_at) < _ASK_SERVER_CLOCK_EVERY_SECONDS and (
            abs(time.time() - server_seconds - age_seconds) < MAX_CLOCK_SKEW_SECONDS / 2
        ):
            return  # a budget's lock may be held, so save the round trip
        before = time.time()
        [(server_ms,)] = self.store.select(f"SELECT {self.store.dialect.now_ms}")
        self._server_clock_seconds = server_ms / 1_000, monotonic()
        # The answer was made between the two readings, however long it waited for a connection.
        ahead, behind = before - server_ms / 1_000, server_ms / 1_000 - time.time()
        if max(ahead, behind) > MAX_CLOCK_SKEW_SECONDS:
            side = "ahead of" if ahead > 0 else "behind"
            raise LedgerError(
                f"this host's clock is {max(ahead, behind):.0f} s {side} "
                f"the server's at {self.store.location}, and shared limits allow "
                f"{MAX_CLOCK_SKEW_SECONDS} s; synchronise both with NTP"
            )

    def alert(self, trip: Halt) -> None:
        """Only the commit that opened the breaker calls this, so one process does, once."""
        log, detail = logging.getLogger("haltledger"), describe_trip(trip)
        log.warning("%s", detail)
        try:
            if self.on_breaker_open is not None:
                self.on_breaker_open(detail)
        except Exception:
            log.exception("on_breaker_open raised")

    def close(self) -> None:
        """Write what is still kept in memory, stop renewing leases and close the store."""
        try:
            self.generator_runs.close()
            self.backlog.close(self.store.timeout_seconds)
            if self.listener is not None:
                self.listener.close(self.store.timeout_seconds)
        finally:  # those can wait long enough for a Ctrl-C
            self.heartbeat.stop()
        self.store.close()


class HasContext(Protocol):
    """A `Ledger`, to the layers below it."""

    @property
    def _context(self) -> LedgerContext: ...

    def _context_for(self, run_id: str) -> LedgerContext: ...


def context_of(book: HasContext, run_id: str | None = None) -> LedgerContext:
    """The inside of a `Ledger`, which opens its store if need be. A replay refuses this."""
    return book._context if run_id is None else book._context_for(run_id)  # noqa: SLF001
