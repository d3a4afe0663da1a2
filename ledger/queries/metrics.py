"""The whole ledger's figures under a bounded set of labels, for a monitoring system.

All of it is read from the ledger, so it is the same after a restart and in every process.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable
from contextlib import suppress
from datetime import datetime, timedelta
from typing import NamedTuple, TypedDict

from ledger.context import LedgerContext
from ledger.errors import LedgerError
from ledger.log.run_state import read_state
from ledger.log.store import Store
from ledger.queries.budgets import BreakerStatus, BudgetStatus, breaker_status, list_budgets
from ledger.queries.cost import CostFigures, cost_by, total_figures
from ledger.queries.counters import reported_usage, spend_since
from ledger.queries.expired import WAITING, status_sql
from ledger.queries.halts import count_halts
from ledger.queries.selection import RunFilter
from ledger.queries.webhooks import WebhookStatus, list_webhooks
from projections.approval_expiry import expired_at

MAX_LABEL_VALUES = 50


class Label(NamedTuple):
    """A name or a model, or "other" for all those past the cap.

    "other" says which is the last to have its own label. If older runs are copied in and change
    what it covers, it thereby becomes a new series, where the old one would seem to jump.
    """

    value: str
    after: str | None = None


class BudgetGauge(TypedDict):
    """One limit of a budget. If it is kept apart by a key, this is of the key that is fullest."""

    budget: str
    used: int
    limit: int


class Metrics(TypedDict):
    at: datetime
    runs: dict[tuple[Label, str], int]  # by name and status
    halts: dict[str, int]  # by reason
    cost: dict[Label, CostFigures]  # by model
    reported: dict[Label, Counter[str]]  # by model
    last_hour_micros: dict[str, int]  # by basis
    webhooks: list[WebhookStatus]
    budget_micros: list[BudgetGauge]
    budget_runs: list[BudgetGauge]
    breaker: BreakerStatus | None
    waiting_since: list[datetime]  # of each request that a person can still decide


def read_metrics(context: LedgerContext) -> Metrics:
    store, now = context.store, context.now()
    groups = cost_by(store, RunFilter(), ["model"])["groups"]
    by_model = {group.keys["model"] or "unknown": group.figures for group in groups}
    usage = reported_usage(store)
    labels = _capped([*usage, *sorted(by_model)])
    cost, reported = defaultdict(list), defaultdict[Label, Counter[str]](Counter)
    for model, figures in by_model.items():
        cost[labels[model]].append(figures)
    for model, counts in usage.items():
        reported[labels[model]].update(counts)
    budgets = list_budgets(context)
    return {
        "at": now,
        "runs": _runs(store),
        "halts": count_halts(store),
        "cost": {label: total_figures(rows) for label, rows in cost.items()},
        "reported": dict(reported),
        "last_hour_micros": spend_since(store, now - timedelta(hours=1)),
        "webhooks": list_webhooks(store),
        "budget_micros": [gauge for each in budgets for gauge in _cost_gauge(each)],
        "budget_runs": [gauge for each in budgets for gauge in _runs_gauge(each)],
        "breaker": breaker_status(context),
        "waiting_since": _waiting_since(store, now),
    }


def _capped(in_order: Iterable[str]) -> dict[str, Label]:
    """The first keep their labels. Choosing the largest would move counts between series."""
    values = list(dict.fromkeys(in_order))
    return {
        value: Label(value)
        if place < MAX_LABEL_VALUES
        else Label("other", after=values[MAX_LABEL_VALUES - 1])
        for place, value in enumerate(values)
    }


def _runs(store: Store) -> dict[tuple[Label, str], int]:
    sql = f"SELECT name, {status_sql(store)}, COUNT(*), MIN(id) FROM runs GROUP BY 1, 2 ORDER BY 4"
    rows = store.select(sql)
    labels = _capped(row[0] for row in sorted(rows, key=lambda row: row[1] == "imported"))
    runs = Counter[tuple[Label, str]]()
    for name, status, count, _ in rows:
        runs[labels[name], status] += count
    return dict(runs)


def _cost_gauge(budget: BudgetStatus) -> list[BudgetGauge]:
    levels = [
        ((usage["settled_micros"] or 0) + (usage["held_micros"] or 0), usage["limit_micros"])
        for usage in budget["usage"]
    ]
    return _fullest(budget["name"], levels, budget["max_cost_micros"])


def _runs_gauge(budget: BudgetStatus) -> list[BudgetGauge]:
    levels = [(usage["runs"] or 0, usage["limit_runs"]) for usage in budget["usage"]]
    return _fullest(budget["name"], levels, budget["max_runs"])


def _fullest(
    name: str, levels: list[tuple[int, int | None]], usual: int | None
) -> list[BudgetGauge]:
    """A blocked key is left out, as it would hide all the others for good."""
    limited = [(used, limit) for used, limit in levels if limit]
    used, limit = max(limited, key=lambda level: level[0] / level[1], default=(0, usual))
    return [] if limit is None else [{"budget": name, "used": used, "limit": limit}]


def _waiting_since(store: Store, now: datetime) -> list[datetime]:
    times = []
    for (run_id,) in store.select(f"SELECT id FROM run_rows WHERE {WAITING}"):
        with suppress(LedgerError):  # the audit reports a damaged run
            state = read_state(store, run_id)
            approval = state.approval_state.approval
            is_open = state.status == "waiting" and expired_at(state, now) is None
            if is_open and approval is not None and approval.decided is None:
                times.append(approval.requested.at)
    return times
