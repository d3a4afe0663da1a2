"""Workers of the first release write on, while migrations are killed and then one succeeds."""

import os
import signal
import time
from contextlib import ExitStack, closing
from functools import partial
from itertools import count
from pathlib import Path

from ledger import Ledger
from ledger.log.connect import open_unmigrated
from ledger.log.migration import migrate
from tests.formats import releases
from tests.ledger.log.test_rebuild import rebuilt
from tests.support.ledger_reader import rows
from tests.support.processes import run_children
from tests.support.provider import serving
from tests.torture.checks import broken_promises
from tests.torture.trial import HUNG_SECONDS, Report, Trial
from tests.torture.work import billing

OLD_AGENT = Path(__file__).with_name("old_agent.py")
SET_BUDGETS = """
import sys
from ledger import Budget, Ledger
with Ledger(sys.argv[1]) as book:
    book.set_budget(Budget("everyone", max_cost="1000", window="30d"))
    book.set_budget(Budget("each", max_cost="1000", window="30d", per="user"))
"""
BUDGET_MICROS = 1_000 * 10**6
CALLS_PER_KILL = 30
STATEMENTS = 30  # fewer than a migration has, on either store


class Upgrade(Trial):
    def run(self):
        source = self.tally.path.with_name("first-release")
        source.mkdir()
        releases.unpack(releases.FIRST_RELEASE, source)
        assert releases.start_python(source, "-c", SET_BUDGETS, self.db).wait() == 0
        with serving() as self.provider:
            self.provider.script = billing(self._dice("provider"), self.tally)
            with ExitStack() as stack:
                place = (self.tally.path, self.db, str(self.provider.server_port))
                for seat in range(self.writers):
                    old = releases.start_python(source, OLD_AGENT, *place, str(seat))
                    stack.enter_context(old)
                    stack.callback(old.kill)
                self._upgrade()
            if errors := self.tally.count("unexpected"):
                return Report({}, [error for (error,) in errors])  # it may be half migrated
            self._recover()
        rebuilt(self.db)  # the last step of an upgrade
        happened = {
            "migrations killed": self.tally.count("fault").total(),
            "runs by the first release": self.tally.count("old run").total(),
            "requests billed": self.tally.count("billed").total(),
        }
        budgets = dict.fromkeys(self.budgets, BUDGET_MICROS)
        return Report(happened, list(broken_promises(self.db, self.tally, budgets)))

    def _upgrade(self):
        for done in self._dice("kills").sample(range(STATEMENTS), self._kills()):
            self._let_each_old_worker_run()
            if run_children(partial(self._migrate_and_die, done)) == [-signal.SIGKILL]:
                self.tally.note("fault", "migration killed")
            else:
                self.tally.note("unexpected", "a migration ended before it was killed")
            if rows(self.db, "SELECT format FROM haltledger") != [(1,)]:
                self.tally.note("unexpected", "a killed migration left the format raised")
                return
        self._let_each_old_worker_run()
        if run_children(lambda: Ledger(self.db).close(), 3) != [0, 0, 0]:
            self.tally.note("unexpected", "a migration failed")
        self._in_peace(["gate", "streamed", "family", "keyed", "driven"])
        self._let_each_old_worker_run()

    def _kills(self):
        return min(STATEMENTS, max(2, self.size // CALLS_PER_KILL))

    def _migrate_and_die(self, statements_done):
        with closing(open_unmigrated(self.db, "write")) as store:
            execute, sent = store.execute, count()

            def execute_singly(statements):
                for statement in statements:
                    if next(sent) > statements_done:
                        os.kill(os.getpid(), signal.SIGKILL)
                    execute([statement])

            store.execute = execute_singly
            migrate(store)

    def _let_each_old_worker_run(self):
        before, give_up_at = self.tally.count("old run"), time.monotonic() + HUNG_SECONDS
        while len(self.tally.count("old run") - before) < self.writers:
            if time.monotonic() > give_up_at:
                self.tally.note("unexpected", "a worker of the first release hung")
            if self.tally.count("unexpected"):
                return
            time.sleep(0.02)
