"""What a run's status and reason do not show: halted turns, lifted halts, and a halt's cause."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress

from ledger.log.schema import ENDED_IN_A_HALT
from ledger.log.statements import placeholders
from ledger.log.store import Store
from ledger.log.streams import read_where
from projections import events as ev
from projections.chain import UnreadableEvent, decode
from projections.reasons import ENDINGS

_CAUSES = ("uncapped", "unpriced", "opaque")
CAUSED_REASONS = ("limit_cost", "limit_tokens", "limit_shared_cost", "breaker_open")


def count_halts(store: Store) -> dict[str, int]:
    """Every halt so far, by reason, with those of single turns and those that were lifted."""
    sql = f"SELECT reason, COUNT(*) FROM run_rows WHERE {ENDED_IN_A_HALT} GROUP BY 1"
    lifted, earlier = lifted_halts(store, "TRUE", ()), None
    while lifted != earlier:  # or one that is lifted meanwhile would count twice, or not at all
        standing = dict(store.select(sql))
        lifted, earlier = lifted_halts(store, "TRUE", ()), lifted
    # A series that began at 1 would show no increase for the first halt.
    halts = Counter({reason: 0 for reason, ending in ENDINGS.items() if ending.status == "halted"})
    halts["approval_expired"] = 0  # its run is cancelled, but the audit counts it as a halt
    for counts in standing, lifted, halted_turns(store, "TRUE", ()):
        halts.update(counts)
    return dict(halts)


def halted_turns(store: Store, condition: str, values: Sequence[object]) -> dict[str, int]:
    """By reason, the commonest first. `condition` selects from the view `runs`."""
    runs_sql = f"SELECT id FROM runs WHERE halted_turns > 0 AND {condition}"
    reasons = Counter[str]()
    for (run_id,) in store.select(runs_sql, values):  # one at a time, as turns can be many
        for _, ending in _events(store, "?", [run_id], [ev.TurnEnded]):
            if isinstance(ending, ev.TurnEnded) and ending.status == "halted" and ending.reason:
                reasons[ending.reason] += 1
    return dict(reasons.most_common())


def lifted_halts(store: Store, condition: str, values: Sequence[object]) -> dict[str, int]:
    """By reason, among the runs that meet `condition`."""
    runs_sql = f"SELECT id FROM runs WHERE {condition} AND reopenings > 0"
    counts, reason = Counter[str](), None
    for _, event in _events(store, runs_sql, values, [ev.RunFinished, ev.RunReopened]):
        if isinstance(event, ev.RunFinished):
            reason = event.reason
        elif event is not None and reason is not None:
            counts[reason] += 1
    return dict(counts.most_common())


def halt_causes(store: Store, runs_sql: str, values: Sequence[object]) -> dict[str, str]:
    """By run, why the worst case of the call that halted it could not be known.

    `runs_sql` selects the runs' ids. It asks the log, so that older ledgers have the answer too.
    """
    causes: dict[str, str] = {}
    for run_id, halt in _events(store, runs_sql, values, ev.HaltEvent.__subclasses__()):
        causes.pop(run_id, None)  # that halt was lifted
        if isinstance(halt, ev.HaltEvent) and halt.cause and halt.cause in _CAUSES:
            causes[run_id] = halt.cause
    return causes


def _events(
    store: Store, runs_sql: str, values: Sequence[object], kinds: Sequence[type[ev.Event]]
) -> Iterator[tuple[str, ev.Event | None]]:
    """The runs' events of these kinds, in order. An unreadable one is None; `audit` reports it."""
    where = f"originator_id IN ({runs_sql}) AND topic IN ({placeholders(len(kinds))})"
    for record in read_where(store, where, [*values, *(kind.type for kind in kinds)]):
        event = None
        with suppress(UnreadableEvent):
            event = decode(record)
        yield record.stream, event
