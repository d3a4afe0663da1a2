"""Count the halts that people lifted, which a run's status and reason no longer show."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress

from ledger.log.store import Store
from projections import events as ev
from projections.chain import Record, UnreadableEvent, decode


def lifted_halts(store: Store, condition: str, values: Sequence[object]) -> dict[str, int]:
    """By reason, among the runs that meet `condition`."""
    sql = (
        "SELECT originator_id, originator_version, topic, state, hash FROM events "
        f"WHERE originator_id IN (SELECT id FROM runs WHERE {condition} AND reopenings > 0) "
        "AND topic IN (?, ?) ORDER BY 1, 2"
    )
    counts, reason = Counter[str](), None
    for row in store.select(sql, [*values, ev.RunFinished.type, ev.RunReopened.type]):
        with suppress(UnreadableEvent):  # which `audit` reports
            if isinstance(event := decode(Record(*row)), ev.RunFinished):
                reason = event.reason
            elif reason is not None:
                counts[reason] += 1
    return dict(counts.most_common())
