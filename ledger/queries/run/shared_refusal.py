"""What lay behind a halt outside the run, read from other streams as the gate saw them."""

from collections import Counter
from collections.abc import Iterator
from datetime import datetime
from typing import Literal, TypedDict

from ledger.log.streams import PAGE_RECORDS, read_back
from ledger.queries.rows import ShownContent
from ledger.queries.run.history import History
from ledger.queries.run.sub_runs import NamedRun, named
from projections import events as ev
from projections.actor import Actor
from projections.chain import UnreadableEvent, decode
from projections.charges import Totals
from projections.durations import MILLISECOND
from projections.halts import Halt
from projections.rules import decide
from projections.run_state import RunState
from projections.shared.allowance import window_at
from projections.shared.audit import UnreadableStream
from projections.shared.budget_periods import span_of
from projections.shared.events import BreakerOpened, SpendCorrected, SpendSettled
from projections.shared.meter import Meter
from projections.shared.state import SharedState

MOST_SPENDERS = 5
REASONS_OF_SPEND = ("limit_cost", "limit_tokens", "limit_model_calls")


Sharer = Literal["run", "descendants", "ancestor", "other_descendants"]


class Spender(NamedRun):
    cost_micros: int


class BudgetCause(TypedDict):
    name: str
    stream: str
    stream_version: int
    key: str | None
    user: ShownContent | None
    since: datetime
    until: datetime
    spenders: list[Spender]
    other_runs: int
    other_micros: int
    opening_micros: int  # spent in the period before the budget was set


class BreakerWindow(TypedDict):
    runs: int
    steps: int
    settled_micros: int
    held_micros: int


class BreakerCause(TypedDict):
    stream: str
    stream_version: int
    opened_at: datetime
    by: str | None
    actor: Actor | None
    note: str | None
    tripped_by: NamedRun | None
    window: BreakerWindow | None


class Share(TypedDict):
    who: Sharer
    settled: int
    held: int


class SharedCauses(TypedDict):
    budget: BudgetCause | None
    breaker: BreakerCause | None
    shares: list[Share]
    unreadable: str | None  # why another stream could not be read


def budget_behind(
    history: History, before: RunState, event: ev.HaltEvent, halt: Halt, shared_state: SharedState
) -> BudgetCause | None:
    if not halt.scope.startswith("budget:") or halt.cause in ("blocked", "no_key"):
        return None
    # A sub-run can be on two meters of one budget, such as its parent's route and its own.
    stream, budget = next(
        (stream, budget)
        for stream, budget in before.started.budgets.items()
        if stream in shared_state.meters
        and decide(before, event.request, event.at, shared_state.only([stream])) == halt
    )
    meter, key = shared_state.meters[stream], stream.split(":", 3)[-1]
    until = meter.now(event.at)
    since = until - window_at(budget, meter, event.at)
    spent = _spent_by_run(history, stream, meter, since) if halt.unit == "micros" else Counter()
    most = spent.most_common(MOST_SPENDERS)
    opening = budget.for_key.opening
    is_own_user = budget.per == "user" and key == before.started.user_key
    return {
        "name": budget.name,
        "stream": stream,
        "stream_version": meter.version,
        "key": key if budget.per not in (None, "user") else None,
        "user": history.user_id if is_own_user else None,
        "since": span.starts if (span := span_of(budget, event.at)) else since,
        "until": until,
        "spenders": [{**named(history, run), "cost_micros": micros} for run, micros in most],
        "other_runs": len(spent) - len(most),
        "other_micros": spent.total() - sum(micros for _, micros in most),
        "opening_micros": opening.micros if opening and opening.at > since else 0,
    }


def breaker_behind(history: History, halt: Halt, shared_state: SharedState) -> BreakerCause | None:
    # The run may have taken on another breaker since.
    stream = next((each for each in shared_state.meters if each.startswith("breaker:")), None)
    if halt.scope != "breaker" or stream is None:
        return None
    meter = shared_state.meters[stream]
    opening = meter.event(meter.opened or 0)
    if not isinstance(opening, BreakerOpened):
        return None
    window: BreakerWindow | None = None
    if opening.trip is not None:
        tripped = history.streams.meter(stream, (meter.opened or 0) - 1)
        reading = tripped.reading(opening.at, (opening.trip.window_ms or 0) * MILLISECOND)
        window = {
            "runs": reading.runs,
            "steps": reading.steps,
            "settled_micros": reading.settled_micros,
            "held_micros": reading.held_micros,
        }
    return {
        "stream": stream,
        "stream_version": meter.opened or 0,
        "opened_at": opening.operated_at or opening.at,
        "by": opening.by,
        "actor": opening.actor,
        "note": opening.note,
        "tripped_by": named(history, opening.run_id) if opening.run_id else None,
        "window": window,
    }


def shares(
    history: History, before: RunState, halt: Halt, shared_state: SharedState
) -> list[Share]:
    """Who used a limit that a run has in common with its sub-runs. The rows add up to the halt."""
    owner_id = halt.scope.removeprefix("ancestor:")
    owner = before if halt.scope == "run" else shared_state.ancestors.get(owner_id)
    if owner is None or halt.reason not in REASONS_OF_SPEND or halt.unit is None:
        return []
    below = owner.descendants
    if owner is before and not (
        below.model_calls or below.settled.cost_micros or below.held.cost_micros
    ):
        return []

    def share(who: Sharer, calls: int, settled: Totals, held: Totals) -> Share:
        if halt.unit == "calls":
            return {"who": who, "settled": calls, "held": 0}
        if halt.unit == "tokens":
            return {"who": who, "settled": settled.tokens, "held": held.tokens}
        return {"who": who, "settled": settled.cost_micros, "held": held.cost_micros}

    mine = share("run", before.model_calls, before.settled, before.held)
    others = share("descendants", below.model_calls, below.settled, below.held)
    if owner is before:
        return [mine, others]
    settled, held = others["settled"] - mine["settled"], others["held"] - mine["held"]
    theirs = share("ancestor", owner.model_calls, owner.settled, owner.held)
    return [theirs, mine, {"who": "other_descendants", "settled": settled, "held": held}]


def _spent_by_run(history: History, stream: str, meter: Meter, since: datetime) -> Counter[str]:
    spent: Counter[str] = Counter()
    changes: Counter[object] = Counter()  # met before their calls, going back
    for event in _back_to(history, stream, meter.version, since):
        if isinstance(event, SpendCorrected) and event.settled_version is not None:
            changes[event.run_id, event.tool, event.call] += event.change_micros
        elif isinstance(event, SpendSettled) and not event.provisional:
            change = changes.pop((event.run_id, event.tool, event.call), 0)
            spent[event.run_id or ""] += event.micros + change
    for call, hold in meter.holds.items():
        if hold.at > since:
            spent[call.partition("/")[0]] += hold.micros
    return +spent


def _back_to(history: History, stream: str, version: int, since: datetime) -> Iterator[ev.Event]:
    while page := read_back(history.store, stream, 0, version, PAGE_RECORDS):
        for record in reversed(page):
            try:
                event = decode(record)
            except UnreadableEvent as error:
                raise UnreadableStream(f"event {record.version} of {stream}: {error}") from None
            if event.at <= since:
                return
            yield event
        version = page[0].version - 1
