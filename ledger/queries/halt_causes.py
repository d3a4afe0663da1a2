"""Tell a refusal for a missing cap or price from one for spend. They share their reason codes."""

from collections.abc import Sequence
from contextlib import suppress

from ledger.log.statements import placeholders
from ledger.log.store import Store
from projections import events as ev
from projections.chain import Record, UnreadableEvent, decode

_CAUSES = ("uncapped", "unpriced", "opaque")
CAUSED_REASONS = ("limit_cost", "limit_tokens", "limit_shared_cost", "breaker_open")
_TOPICS = [kind.type for kind in ev.HaltEvent.__subclasses__()]


def halt_causes(store: Store, runs_sql: str, values: Sequence[object]) -> dict[str, str]:
    """By run, why the worst case of the call that halted it could not be known.

    `runs_sql` selects the runs' ids. It asks the log, so that older ledgers have the answer too.
    """
    sql = (
        "SELECT originator_id, originator_version, topic, state, hash FROM events "
        f"WHERE originator_id IN ({runs_sql}) AND topic IN ({placeholders(len(_TOPICS))}) "
        "ORDER BY 1, 2"
    )
    causes: dict[str, str] = {}
    for row in store.select(sql, [*values, *_TOPICS]):
        with suppress(UnreadableEvent):  # which `audit` reports
            causes.pop(row[0], None)  # that halt was lifted
            halt = decode(Record(*row))
            if isinstance(halt, ev.HaltEvent) and halt.cause and halt.cause in _CAUSES:
                causes[row[0]] = halt.cause
    return causes
