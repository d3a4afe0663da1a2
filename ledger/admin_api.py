"""The methods of `Ledger` that an operator has commands for: budgets, approvals, amendments."""

from abc import abstractmethod
from collections.abc import Mapping
from datetime import datetime
from typing import Any

from ledger.admin import breaker as breaker_admin
from ledger.admin import budgets
from ledger.admin.amend import amend_run
from ledger.admin.approvals import Answer, decide_approval
from ledger.admin.finish import finish_run
from ledger.admin.reopen import reopen_run
from ledger.fallback import Change
from ledger.gate.paid_tools import Amount
from ledger.gate.playback import is_replaying
from ledger.gate.writer import RunWriter
from ledger.log.ids import new_owner
from ledger.read_api import ReadApi
from projections.limits import Limits
from projections.shared.settings import Breaker, Budget, Override


class AdminApi(ReadApi):
    @abstractmethod
    def _define(self, what: str, change: Change) -> None:
        """Make a change to the budgets or the breaker that start-up code asks for."""

    def set_budget(
        self,
        budget: Budget,
        *,
        if_missing: bool = False,
        count_earlier: bool = False,
        by: str | None = None,
        note: str | None = None,
    ) -> None:
        """Bind every run from its next call, in every process. The same again writes nothing.

        With `if_missing`, a budget of this name stays as it is. With `count_earlier`, a new one,
        or one with a new period, opens with what that period already holds.
        """
        if not isinstance(budget, Budget):
            raise TypeError(f'budget is a {type(budget).__name__}; give Budget("NAME", ...)')
        self._define(
            f"budget {budget.name}",
            lambda context: budgets.set_budget(
                context,
                budget,
                by or new_owner(),
                note,
                if_missing=if_missing,
                count_earlier=count_earlier,
            ),
        )

    def override_budget(
        self,
        name: str,
        key: str,
        *,
        max_cost: Amount | None = None,
        max_runs: int | None = None,
        blocked: bool = False,
        until: datetime | None = None,
        by: str | None = None,
        note: str | None = None,
    ) -> None:
        """Give one user, route or tag value its own limits, or with `blocked` allow it nothing."""
        override = Override.model_validate(
            {"max_cost": max_cost, "max_runs": max_runs, "blocked": blocked, "until": until}
        )
        if not is_replaying():
            budgets.override_budget(self._context, name, key, override, by or new_owner(), note)

    def remove_override(
        self, name: str, key: str, *, by: str | None = None, note: str | None = None
    ) -> None:
        """Put a user, route or tag value back under its budget's own limits."""
        if not is_replaying():
            budgets.override_budget(self._context, name, key, None, by or new_owner(), note)

    def remove_budget(self, name: str, *, by: str | None = None, note: str | None = None) -> None:
        if not is_replaying():
            budgets.remove_budget(self._context, name, by or new_owner(), note)

    def set_breaker(
        self, breaker: Breaker | None, *, by: str | None = None, note: str | None = None
    ) -> None:
        """Watch every later run, in every process. None removes the breaker."""
        if not isinstance(breaker, Breaker | None):
            raise TypeError(f"breaker is a {type(breaker).__name__}; give Breaker(...) or None")
        self._define(
            "the breaker",
            lambda context: breaker_admin.set_breaker(context, breaker, by or new_owner(), note),
        )

    def approve(
        self,
        run_id: str,
        *,
        by: str,
        note: str | None = None,
        digest: str | None = None,
        skip: bool = False,
        arguments: Mapping[str, Any] | None = None,
    ) -> None:
        """Let a waiting run's tool run, once the run is resumed. An expired request is `Halted`.

        With `digest`, only that very request is approved. With `skip`, a tool whose outcome is
        unknown is not run again. `arguments` take the place of those that were asked for.
        """
        writer = RunWriter.load(self._context_for(run_id), run_id)
        decide_approval(
            writer, Answer("skipped" if skip else "approved", by, note, digest, arguments)
        )

    def reject(
        self,
        run_id: str,
        *,
        by: str,
        note: str | None = None,
        digest: str | None = None,
        go_on: bool = False,
    ) -> None:
        """Refuse a waiting run's tool. That cancels the run, unless it is to `go_on`."""
        writer = RunWriter.load(self._context_for(run_id), run_id)
        decide_approval(writer, Answer("rejected", by, note, digest, go_on=go_on))

    def amend(self, run_id: str, limits: Limits, *, by: str, note: str | None = None) -> None:
        """Change the fields that `limits` sets. They bind the run at its next request."""
        amend_run(self._context_for(run_id), run_id, limits, by, note)

    def reopen(
        self, run_id: str, limits: Limits | None = None, *, by: str, note: str | None = None
    ) -> None:
        """Lift a halt, and change the fields that `limits` sets. Spend stays; streaks restart."""
        reopen_run(self._context_for(run_id), run_id, limits, by, note)

    def finish(self, run_id: str, *, by: str | None = None, note: str | None = None) -> None:
        """End an idle run, so that its key starts a new one. During a turn it raises `RunBusy`."""
        if not is_replaying():
            finish_run(self._context_for(run_id), run_id, by or new_owner(), note)
