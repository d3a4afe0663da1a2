"""The methods of `Ledger` that only read. Each calls the query of the command of its name."""

from abc import ABC, abstractmethod
from datetime import datetime
from typing import TYPE_CHECKING, Any, TypedDict, Unpack

from ledger.context import LedgerContext
from ledger.errors import LedgerError, NoSuchRun
from ledger.queries.approvals import ApprovalRequest, list_approvals
from ledger.queries.budgets import BudgetStatus, list_budgets
from ledger.queries.cost import GROUPINGS, CostFigures, cost_by
from ledger.queries.keywords import Filters, Names, names, require_among, run_filter
from ledger.queries.periods import read_zone
from ledger.queries.runs import SORT_KEYS, RunRow, list_runs
from projections.values import label

if TYPE_CHECKING:
    from ledger.queries.run.why import ExplainedImport, ExplainedRun


class Costs(TypedDict):
    since: datetime | None
    until: datetime | None
    timezone: str
    groups: list[dict[str, Any]]  # the keys that were asked for, and the figures of `total`
    total: CostFigures
    untimed_calls: int


class ReadApi(ABC):
    @property
    @abstractmethod
    def _context(self) -> LedgerContext: ...

    def _context_for(self, run_id: str) -> LedgerContext:
        """The ledger that has this run."""
        checked_run_id(run_id)
        return self._context

    def runs(
        self,
        *,
        limit: int | None = None,
        sort: str | None = None,
        timezone: str = "UTC",
        **filters: Unpack[Filters],
    ) -> list[RunRow]:
        """The runs that pass the filters: newest first, or with the greatest of `sort` first."""
        if limit is not None and (type(limit) is not int or limit < 1):
            raise ValueError(f"limit is {limit!r}; give 1 or more, or None for all")
        require_among("way to sort", [] if sort is None else [sort], SORT_KEYS)
        context = self._context
        selection = run_filter(filters, read_zone(timezone), context.now())
        return list_runs(context.store, selection, limit, sort)

    def why(self, run_id: str) -> "ExplainedRun | ExplainedImport":
        """Why a run stopped, or how near each limit came, as replayed from the log."""
        from ledger.queries.run.why import explain_run

        context = self._context_for(run_id)
        return explain_run(context.store, run_id, context.now())

    def cost(
        self, by: Names = "name", *, timezone: str = "UTC", **filters: Unpack[Filters]
    ) -> Costs:
        """What calls cost, in groups. `since`, `until` and `model` select calls, not runs."""
        keys, zone, context = names("by", by), read_zone(timezone), self._context
        untagged = (key for key in keys if not (key.startswith("tag:") and key != "tag:"))
        require_among("way to group", untagged, (*GROUPINGS, "tag:KEY"))
        cost = cost_by(context.store, run_filter(filters, zone, context.now()), keys, zone)
        return {**cost, "groups": [dict(group.flat()) for group in cost["groups"]]}

    def budgets(self) -> list[BudgetStatus]:
        """The budgets in force, with what is used and left of each."""
        return list_budgets(self._context)

    def approvals(self, run_id: str | None = None) -> list[ApprovalRequest]:
        """What waiting runs, or one of them, ask to do. Oldest first."""
        context = self._context if run_id is None else self._context_for(run_id)
        requests, failures = list_approvals(context, [] if run_id is None else [run_id])
        for run, cause in failures.items():
            raise LedgerError(f"cannot tell what run {run} waits for: {cause}")
        return requests


def checked_run_id(run_id: object) -> str:
    """Refuse what cannot be the id of any run."""
    if not isinstance(run_id, str):
        raise TypeError(f"run_id is a {type(run_id).__name__}; give outcome.run_id or run.id")
    if label(run_id) != run_id:  # no database would take it
        raise NoSuchRun(f"there is no run {run_id!r:.60}; give outcome.run_id or run.id")
    return run_id
