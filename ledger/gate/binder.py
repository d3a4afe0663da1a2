"""Keep a live run bound by the budgets in force, at no extra round trip while nothing changes.

A draft assumes that the definitions are still the last that it knows. Its commit carries a guard
that fails if they are not, and only then does the writer read them.
"""

from collections.abc import Mapping
from datetime import datetime
from typing import Any, NamedTuple

from ledger.log.run_state import damage_explained
from ledger.log.statements import Statement, fail_if_changed
from ledger.log.stream_cache import StreamReader
from projections import events as ev
from projections.chain import Head
from projections.shared.budget_periods import dated
from projections.shared.definitions import DEFINITIONS_STREAM, lineage
from projections.shared.settings import Budget


class Binding(NamedTuple):
    """What binds a run at one version of the definitions."""

    version: int
    budgets: Mapping[str, Budget]
    breaker_fields: Mapping[str, Any]

    def streams(self) -> list[str]:
        return [*self.budgets, *filter(None, [self.breaker_fields["breaker_stream"]])]


class Binder:
    """What one writer knows of the budgets and the breaker that should bind its run."""

    def __init__(self, reader: StreamReader) -> None:
        self._reader, self._times_forgotten = reader, reader.times_forgotten
        self._latest, self._head = Binding(0, {}, {}), Head()

    def known(self, started: ev.RunStarted) -> Binding:
        """The run's binding by the newest definitions that it knows."""
        if (latest := self._latest).version > started.definitions:
            return latest
        return Binding(started.definitions, started.budgets, _breaker_fields(started))

    def change(self, started: ev.RunStarted, at: datetime) -> ev.BudgetsBound | None:
        """The event that the run needs before its next call, if any."""
        version, budgets, breaker = self.known(started)
        budgets = {stream: dated(budget, at) for stream, budget in budgets.items()}
        if budgets == started.budgets and breaker == _breaker_fields(started):
            return None
        return ev.BudgetsBound(at=at, definitions=version, budgets=budgets, **breaker)

    def guard(self, started: ev.RunStarted) -> Statement:
        return fail_if_changed(DEFINITIONS_STREAM, self.known(started)[0])

    def unrecorded(self, started: ev.RunStarted) -> Head:
        """The definitions that it goes by, where no event of the run names them yet."""
        return self._head if self._head.version > started.definitions else Head()

    def refresh(self, started: ev.RunStarted) -> bool:
        """Read the definitions, and say whether they had changed."""
        with damage_explained():
            self._reader.folded_definitions()
        return self.catch_up(started)

    def catch_up(self, started: ev.RunStarted) -> bool:
        """Take on the latest definitions that this process has read, and say if they are new."""
        if has_forgotten := self._times_forgotten != self._reader.times_forgotten:
            self._times_forgotten = self._reader.times_forgotten
            self._latest, self._head = Binding(0, {}, {}), Head()
        head, definitions = self._reader.known_definitions()
        is_bound = started.rules >= 2 and not started.outside_budgets
        if not is_bound or definitions.version <= self.known(started)[0]:
            return has_forgotten
        with damage_explained():
            runs = lineage(started, self._reader.event)
        budgets = definitions.budgets_of(runs, started.at)
        self._latest = Binding(definitions.version, budgets, definitions.breaker_fields())
        self._head = head
        return True


def _breaker_fields(started: ev.RunStarted) -> dict[str, Any]:
    return {"breaker": started.breaker, "breaker_stream": started.breaker_stream}
