"""Keep a live run bound by the budgets in force, at no extra round trip while nothing changes.

A draft assumes that the definitions are still the last that it knows. Its commit carries a guard
that fails if they are not, and only then does the writer read them.
"""

from collections.abc import Mapping
from datetime import datetime

from ledger.log.run_state import damage_explained
from ledger.log.statements import Statement, fail_if_changed
from ledger.log.stream_cache import StreamReader
from projections import events as ev
from projections.shared.budget_periods import dated
from projections.shared.definitions import DEFINITIONS_STREAM, lineage
from projections.shared.settings import Budget


class Binder:
    """What one writer knows of the budgets that should bind its run."""

    def __init__(self, reader: StreamReader) -> None:
        self._reader = reader
        self._latest: tuple[int, Mapping[str, Budget]] = 0, {}

    def known(self, started: ev.RunStarted) -> tuple[int, Mapping[str, Budget]]:
        """The newest version of the definitions that it knows, and the run's budgets by that."""
        latest = self._latest
        return latest if latest[0] > started.definitions else (started.definitions, started.budgets)

    def change(self, started: ev.RunStarted, at: datetime) -> ev.BudgetsBound | None:
        """The event that the run needs before its next call, if any."""
        version, budgets = self.known(started)
        budgets = {stream: dated(budget, at) for stream, budget in budgets.items()}
        if budgets == started.budgets:
            return None
        return ev.BudgetsBound(at=at, definitions=version, budgets=budgets)

    def guard(self, started: ev.RunStarted) -> Statement:
        return fail_if_changed(DEFINITIONS_STREAM, self.known(started)[0])

    def refresh(self, started: ev.RunStarted) -> bool:
        """Read the definitions, and say whether they had changed."""
        with damage_explained():
            self._reader.folded_definitions()
        return self.catch_up(started)

    def catch_up(self, started: ev.RunStarted) -> bool:
        """Take on the latest definitions that this process has read, and say if they are new."""
        definitions = self._reader.known_definitions().state
        is_bound = started.rules >= 2 and not started.outside_budgets
        if not is_bound or definitions.version <= self.known(started)[0]:
            return False
        with damage_explained():
            runs = lineage(started, self._reader.event)
        self._latest = definitions.version, definitions.budgets_of(runs, started.at)
        return True
