"""Start runs in a local ledger while the server is away."""

import logging
import os
import threading
import time
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from ledger.context import LedgerContext
from ledger.errors import LedgerError, StoreUnavailable
from ledger.gate.run import Run
from ledger.gate.run_start import RunOptions
from ledger.log.ids import new_run_id
from ledger.log.leases import find_lapse, give_up_lease
from projections.values import label

Change = Callable[[LedgerContext], object]

_PAUSE_SECONDS = 0.25
_log = logging.getLogger("haltledger")


class Fallback:
    """A server's ledger and a local one. In an outage only a background thread tries the server."""

    def __init__(self, open_server: Callable[[], LedgerContext], local: LedgerContext) -> None:
        self.local, self._open_server = local, open_server
        self._away_since: str | None = None  # as a run's id, since those sort by time
        self._cause = ""
        self._changes: deque[Change] = deque()
        self._watcher: threading.Thread | None = None
        self._is_closed = False
        # By process, because a fork may come while one is held.
        self._changing: dict[int, threading.Lock] = defaultdict(threading.Lock)
        self._switching: dict[int, threading.Lock] = defaultdict(threading.Lock)
        with suppress(StoreUnavailable):
            if os.path.realpath(self.server().store.location) == os.path.realpath(
                local.store.location
            ):
                raise LedgerError("fallback names the ledger itself; name another file")

    def server(self) -> LedgerContext:
        """The server's ledger. During an outage it raises `StoreUnavailable` at once."""
        if self._is_closed:
            raise LedgerError("this ledger is closed; open a new Ledger")
        if self._away_since is not None:
            self._note_outage(self._cause)  # a forked child has no watcher yet
            raise StoreUnavailable(self._cause)
        with self.noting_outage():
            return self._prepared_server()

    def ledger_of(self, run_id: str) -> LedgerContext:
        """Where a run goes on. Once it has been copied, that is the server and never both."""
        if not _has_run(self.local, run_id := label(run_id)):
            return self.server()
        since = self._away_since
        # `copy` leaves a live run alone, and cannot have reached one that began in this outage.
        if (since is not None and run_id > since) or find_lapse(self.local.store, run_id) is None:
            return self.local
        server = self.server()
        with self.noting_outage():
            return server if _has_run(server, run_id) else self.local

    def change(self, change: Change, what: str) -> None:
        """Change the server's definitions now, or else before any run starts there again."""
        try:
            server = self.server()
            with self.noting_outage():
                change(server)
        except StoreUnavailable:
            self._changes.append(change)
            _log.warning("%s is set when the server is back, if this process still runs", what)

    @contextmanager
    def noting_outage(self) -> Iterator[None]:
        try:
            yield
        except StoreUnavailable as error:
            self._note_outage(str(error))
            raise

    def close(self) -> None:
        self._is_closed = True
        if self._changes:
            _log.warning("%d changes to budgets or the breaker were never made", len(self._changes))
        self.local.close()

    def try_server(self) -> bool:
        """Whether the outage is over. A mistake ends it too, so that the next run raises that."""
        try:
            server = self._prepared_server()
            # A write that changes nothing, because a standby answers reads.
            server.store.execute([give_up_lease(server.store, "", "")])
            if self._is_closed:
                server.close()
        except StoreUnavailable:
            return self._is_closed
        except LedgerError:
            pass
        with self._switching[os.getpid()]:
            self._away_since = self._watcher = None
        if not self._is_closed:
            where = self.local.store.location
            _log.warning("the server answers again; bring its runs home: haltledger copy %s", where)
        return True

    def _prepared_server(self) -> LedgerContext:
        server = self._open_server()
        if self._changes:
            with self._changing[os.getpid()]:
                while self._changes:
                    try:
                        self._changes[0](server)
                    except StoreUnavailable:
                        raise
                    except Exception:  # its caller has long gone
                        _log.exception("a change that waited for the server was refused")
                    self._changes.popleft()
        return server

    def _note_outage(self, cause: str) -> None:
        with self._switching[os.getpid()]:
            is_news = self._away_since is None
            if is_news:
                self._cause, self._away_since = cause, new_run_id()
            if self._watcher is None or not self._watcher.is_alive():
                self._watcher = threading.Thread(
                    target=_watch, args=[weakref.ref(self)], name="haltledger-fallback", daemon=True
                )
                self._watcher.start()
        if is_news:
            where = self.local.store.location
            _log.warning("new runs start in %s, outside shared budgets: %s", where, cause)


class RunWithFallback(Run):
    """A run that chooses its ledger as it is entered, and then stays there."""

    def __init__(self, fallback: Fallback, options: RunOptions) -> None:
        super().__init__(fallback.local, options)
        self._fallback = fallback

    def _open(self) -> None:
        fallback, parent = self._fallback, self._options.parent
        try:
            self._context = fallback.server() if parent is None else fallback.ledger_of(parent)
            if self._context is not fallback.local:
                with fallback.noting_outage():
                    return super()._open()
        except StoreUnavailable as error:
            if parent is not None:
                raise
            if self._options.key is not None:
                raise StoreUnavailable(
                    "a keyed run has no fallback, since only the server knows what it has spent "
                    f"and whether it is halted; try again, or run without the key: {error}"
                ) from None
        # The server may have taken the start and lost its answer. That run is ended when the
        # server is back, so this one needs an id of its own.
        self.id, self._context = new_run_id(), fallback.local
        self._options = self._options._replace(outside_budgets=True)
        return super()._open()


def _has_run(context: LedgerContext, run_id: str) -> bool:
    sql = "SELECT 1 FROM events WHERE originator_id = ? AND originator_version = 1"
    return bool(context.store.select(sql, (run_id,)))


def _watch(reference: "weakref.ref[Fallback]") -> None:
    while (fallback := reference()) is not None and not fallback.try_server():
        del fallback  # so that a ledger which nobody uses can go
        time.sleep(_PAUSE_SECONDS)
