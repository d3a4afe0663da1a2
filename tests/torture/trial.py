"""Writers spend two budgets to the end while faults fall. Then the ledger is recovered."""

import gc
import logging
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager, suppress
from decimal import Decimal
from functools import partial
from itertools import cycle
from random import Random
from typing import NamedTuple

import psycopg

from ledger import Breaker, Budget, Ledger, LedgerError
from ledger.admin.breaker import close_breaker
from tests.conftest import PRICES
from tests.ledger.driver.scene import lapse
from tests.support import raw_sql
from tests.support.ledger_reader import rows
from tests.support.processes import children, forking
from tests.support.provider import serving
from tests.torture import faults
from tests.torture.checks import broken_promises
from tests.torture.failover import Pair, url_at
from tests.torture.tally import Tally
from tests.torture.work import CALL_MICROS, JOBS, PROJECT, UNFINISHED, Writer, billing

CALLS_PER_CRASH = 100
REFUSALS_PER_OPENING = 2
# Only reached by a trial that is about to fail.
HUNG_SECONDS = 120


class Report(NamedTuple):
    happened: dict[str, int]
    problems: list[str]


class Trial:
    """`size` is the global budget, in model calls at their cap. No `server` means SQLite."""

    def __init__(self, folder, server, *, seed, size, writers):
        self.server, self.seed, self.size, self.writers = server, seed, size, writers
        self.db = server.url if server else str(folder / "torture.db")
        self.tally = Tally(folder / "tally")
        self.budgets = {"everyone": size * CALL_MICROS, "each": size * CALL_MICROS // 6}
        self.budgets["breaker"] = size * CALL_MICROS // 5  # what it lets pass between closings

    def run(self):
        with Ledger(self.db) as book:
            for name, per in ("everyone", None), ("each", "user"):
                dollars = Decimal(self.budgets[name]).scaleb(-6)
                book.set_budget(Budget(name, max_cost=dollars, window="30d", per=per))
        with serving() as self.provider:
            self.provider.script = billing(self._dice("provider"), self.tally)
            # So that no writer has anything left to import.
            self._in_peace(["paused", "proxied", "streamed", "keyed"])
            with Ledger(self.db) as book:
                dollars = Decimal(self.budgets["breaker"]).scaleb(-6)
                book.set_breaker(Breaker(max_cost_per_hour=dollars, window="1h", min_runs=None))
            self.tally.note("closed", "at first")
            with self._unreliable_store() as db, ExitStack() as stack:
                seats = [
                    stack.enter_context(children(partial(self._keep_seat_taken, db, seat)))[0]
                    for seat in range(self.writers)
                ]
                self._keep_closing_the_breaker(seats)
                for seat in seats:
                    seat.join()
                    if seat.exitcode:
                        self.tally.note("unexpected", f"a seat's exit code {seat.exitcode}")
            self._recover()
        return self._report()

    def _dice(self, *purpose):
        return Random(repr((self.seed, *purpose)))

    @contextmanager
    def _unreliable_store(self):
        if self.server is None:
            yield self.db
            return
        dice, crashes = self._dice("store"), max(1, self.size // CALLS_PER_CRASH)
        if isinstance(self.server, Pair):
            crashes = 1
        # Spending the budget takes more than twice its size in commits.
        commits = dice.sample(range(self.size // 2, self.size * 2), crashes)
        crash_at = {commit: dice.randint(1, self.writers * 4) for commit in commits}
        relays = [faults.Relay(self.server, dice, self.tally, crash_at)]
        if isinstance(self.server, Pair):
            # It comes first, so that a writer has to pass it over until it is promoted.
            relays.insert(0, faults.Relay(self.server.replica, dice, self.tally, {}))
        with faults.disk_filling(self.db, dice), ExitStack() as stack:
            yield url_at(*(stack.enter_context(relay.serving()) for relay in relays))

    def _keep_closing_the_breaker(self, seats):
        """Be the operator, who lets runs start again once a few have been refused."""
        refused = 0
        while any(seat.is_alive() for seat in seats):
            time.sleep(0.05)
            if self.tally.count("refused")["breaker",] >= refused + REFUSALS_PER_OPENING:
                self.tally.note("closing", "by ops")
                with suppress(LedgerError), Ledger(self.db, timeout="2s") as book:
                    if close_breaker(book._context, "ops", None):
                        self.tally.note("closed", "by ops")
                    refused = self.tally.count("refused")["breaker",]

    def _keep_seat_taken(self, db, seat):
        """Start a writer whenever the last one has been killed, until all has happened."""
        self.tally.use_in_child()
        logging.disable()
        gc.freeze()  # or each writer's collector would copy all of its parent's memory
        for life in range(self.size * 4):
            writer = forking.Process(target=self._write_until_killed, args=(db, seat, life))
            writer.start()
            writer.join(HUNG_SECONDS)
            if writer.exitcode != -signal.SIGKILL:
                self.tally.note("unexpected", f"a hang or a crash: exit code {writer.exitcode}")
                writer.kill()
                return
            self.tally.note("fault", faults.KILL)
            # This stands for 30 s passing. While the server is down, the lease has to wait.
            with suppress(psycopg.OperationalError):
                lapsed = f"UPDATE leases SET expires_ms = 1 WHERE owner LIKE '%:{writer.pid}:%'"
                self._patiently(lapsed)
            if all(self._happened().values()) or self.tally.notes("unexpected"):
                return

    def _patiently(self, sql):
        wait = [] if self.server else [f"PRAGMA busy_timeout = {HUNG_SECONDS * 1_000}"]
        raw_sql.execute(self.db, *wait, sql)

    def _write_until_killed(self, db, seat, life):
        fate = faults.Fate(self._dice("fate", seat, life), self.tally, has_files=not self.server)
        book = None
        while book is None:
            try:
                # An outage must outlast some waits, and a file stays full until a write gives up.
                timeout = "2s" if self.server else "300ms"
                book = Ledger(db, prices=PRICES, clock=fate, timeout=timeout)
            except LedgerError:
                time.sleep(0.1)  # the server is down
        dice = self._dice("work", seat, life)
        writer = Writer(book, self.provider, dice, self.tally, fate)
        first = (seat + life * self.writers) % len(JOBS)
        for job in cycle(JOBS[first:] + JOBS[:first]):
            self.tally.note("job", job)
            fate.between_jobs(failed=writer.attempt(job))

    def _recover(self):
        lapse(self.db)
        command = [sys.executable, "-m", "cli", "--db", self.db, "recover"]
        done = subprocess.run(command, cwd=PROJECT, capture_output=True, text=True)
        if done.returncode:
            self.tally.note("unexpected", f"recover: {done.stderr}")
        self._in_peace(["resume"] * len(rows(self.db, UNFINISHED)))
        with Ledger(self.db) as book:
            for (run_id,) in rows(self.db, "SELECT id FROM runs WHERE status = 'idle'"):
                with suppress(LedgerError):  # it is then reported as still open
                    book.finish(run_id)

    def _in_peace(self, jobs):
        with Ledger(self.db, prices=PRICES) as book:
            writer = Writer(book, self.provider, self._dice("peace"), self.tally)
            for job in jobs:
                if writer.attempt(job):
                    self.tally.note("unexpected", f"a LedgerError in a {job} job, with no fault")

    def _happened(self):
        """How often each thing happened that a trial is not complete without."""
        kinds = faults.ON_POSTGRES if self.server else faults.ON_SQLITE
        hits, jobs, refusals, billed, ran, got = map(
            self.tally.count, ("fault", "job", "refused", "billed", "ran", "got")
        )
        return {
            **{kind: hits[kind,] for kind in kinds},
            **{f"{job} jobs": jobs[job,] for job in JOBS},
            **{f"refusals by {name!r}": refusals[name,] for name in self.budgets},
            "turns of keyed runs": self.tally.count("turn").total(),
            **{what: got[what,] for what in ("whole streams", "answers through the proxy")},
            "requests billed": billed.total(),
            "tools run": ran.total(),
        }

    def _report(self):
        happened = self._happened()
        problems = list(broken_promises(self.db, self.tally, self.budgets))
        problems += [f"never happened: {what}" for what, times in happened.items() if not times]
        return Report(happened, problems)
