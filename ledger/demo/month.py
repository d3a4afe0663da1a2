"""When each piece of work happens, and what the operators do about it."""

from bisect import insort
from collections.abc import Callable, Iterator
from datetime import datetime, timedelta
from functools import partial
from random import Random

from ledger.admin.reviews import review_run
from ledger.api import Ledger
from ledger.context import context_of
from ledger.demo.agents import MARK, MARK_TAG, TENANT_TAG, TENANTS, Agents
from ledger.demo.script import PRICES, ScriptedClock
from ledger.errors import Halted, LedgerError
from ledger.log.connect import Database
from ledger.log.streams import read_first_records
from projections.shared.settings import Breaker, Budget

DAYS = 30
_SEED = 7
_TENANT_BUDGET = "demo-tenant-daily"
_REVIEWED_UNTIL_DAYS_AGO = 5
_REVIEW_NOTES = {
    "loop_detected": "The search index was being rebuilt, so nothing was found. A right halt.",
    "limit_cost": "It asked for more sources than a report needs. The limit stays.",
    "limit_steps": "The product does not exist, and the agent kept on paging.",
    "repeated_tool_failures": "The accounts system was down. The next sync copied the invoices.",
}

Work = Callable[[], object]


def write_history(db: Database, now: datetime, runs_a_day: int = 4) -> None:
    """Fill an empty ledger with the month before `now`. The same incidents always happen."""
    dice = Random(_SEED)
    clock = ScriptedClock(now - timedelta(days=DAYS), dice)
    with Ledger(db, prices=PRICES, clock=clock) as book:
        context = context_of(book)
        if next(read_first_records(context.store), None):
            raise LedgerError(
                f"{context.store.location} is not empty, and made-up history must not mix with "
                "what it holds; name a new ledger, as in: haltledger --db month.db demo --history"
            )
        _set_shared_limits(book)
        agents = Agents(book, clock, dice)
        plan = [*_routine(agents, dice, now, runs_a_day), *_incidents(book, agents, now)]
        plan.sort(key=_when)
        while plan:
            at, work = plan.pop(0)
            clock.now = max(clock.now, at)
            try:
                work()
            except Halted as halt:
                is_old = now - at > timedelta(days=_REVIEWED_UNTIL_DAYS_AGO)
                if is_old and (note := _REVIEW_NOTES.get(halt.reason)):
                    review: Work = partial(review_run, context, halt.run_id, "on-call", note)
                    insort(plan, (at + timedelta(hours=3), review), key=_when)


def _when(planned: tuple[datetime, Work]) -> datetime:
    return planned[0]


def _set_shared_limits(book: Ledger) -> None:
    """The budgets go by tags that only these runs have."""
    everyone, each_tenant = f"tag:{MARK_TAG}={MARK}", f"tag:{TENANT_TAG}"
    for budget in (
        Budget("demo-30-days", window="30d", max_cost="40", per=everyone, warn_at="0.8"),
        Budget(_TENANT_BUDGET, window="1d", max_cost="3", per=each_tenant, warn_at="0.8"),
    ):
        book.set_budget(budget, by="finance", note="Made up for the demo.")
    breaker = Breaker(max_average_steps=5, min_runs=4, window="15m", cool_down="30m")
    book.set_breaker(breaker, by="on-call", note="Made up for the demo.")


def _routine(
    agents: Agents, dice: Random, now: datetime, runs_a_day: int
) -> Iterator[tuple[datetime, Work]]:
    weights: dict[Work, int] = {
        agents.track_order: 6,
        agents.search_catalogue: 4,
        agents.triage_ticket: 4,
        agents.sync_invoices: 2,
        lambda: agents.refund_order(dice.randint(9, 49) * 100 + 90): 3,
        lambda: agents.write_report(dice.randint(1, 3)): 2,
    }
    for day in range(DAYS):
        count = round(runs_a_day * dice.uniform(0.5, 1.2) * (0.7 + day / DAYS * 0.7))
        for work in dice.choices(list(weights), list(weights.values()), k=count):
            yield now - timedelta(days=DAYS - day, hours=-dice.uniform(0, 22)), work


def _incidents(book: Ledger, agents: Agents, now: datetime) -> Iterator[tuple[datetime, Work]]:
    loop, wander = (partial(agents.search_catalogue, trouble) for trouble in ("loop", "wander"))
    busy_tenant = TENANTS[0]
    long_report = partial(agents.write_report, 9, tenant=busy_tenant)
    override = partial(
        book.override_budget,
        _TENANT_BUDGET,
        busy_tenant,
        max_cost="6",
        by="finance",
        note="They have moved to the larger plan.",
    )
    by_days_ago: dict[float, list[Work]] = {
        27.3: [loop],
        25.6: [partial(agents.refund_order, 12_900, "approve")],
        23.4: [partial(agents.sync_invoices, "down")],
        21.2: [partial(agents.write_report, 9)],
        19.5: [partial(agents.write_report, 6, more="amend")],
        17.7: [partial(agents.refund_order, 24_000, "reduce")],
        15.4: [wander] * 6,  # which opens the breaker
        12.3: [partial(agents.sync_invoices, "slow")],
        9.5: [long_report] * 3,  # which uses up the tenant's budget
        9.4: [override, partial(agents.write_report, 3, tenant=busy_tenant)],
        6.6: [partial(agents.write_report, 9, more="reopen")],
        4.2: [partial(agents.refund_order, 8_990, "reject")],
        2.4: [partial(agents.sync_invoices, "down")],
        1.3: [wander],
        0.4: [partial(agents.write_report, 9, tenant=TENANTS[1])],
        0.2: [loop],
        0.06: [partial(agents.refund_order, 18_450)],
        0.03: [partial(agents.refund_order, 7_490)],
        0.02: [agents.search_catalogue, agents.track_order],
        0.01: [partial(agents.refund_order, 32_000)],
    }
    for days_ago, works in by_days_ago.items():
        for work in works:
            yield now - timedelta(days=days_ago), work
