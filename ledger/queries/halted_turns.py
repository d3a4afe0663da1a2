"""Count the halts that ended only a turn, which no run's status shows."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress

from ledger.log.store import Store
from projections.chain import Record, UnreadableEvent, decode
from projections.events import TurnEnded


def halted_turns(store: Store, condition: str, values: Sequence[object]) -> dict[str, int]:
    """By reason, the commonest first. `condition` selects from the view `runs`."""
    sql = (
        "SELECT originator_id, originator_version, topic, state, hash FROM events "
        "WHERE originator_id = ? AND topic = ?"
    )
    runs_sql = f"SELECT id FROM runs WHERE halted_turns > 0 AND {condition}"
    reasons = Counter[str]()
    for (run_id,) in store.select(runs_sql, values):
        for row in store.select(sql, (run_id, TurnEnded.type)):
            with suppress(UnreadableEvent):  # which `audit` reports
                ending = decode(Record(*row))
                if isinstance(ending, TurnEnded) and ending.status == "halted" and ending.reason:
                    reasons[ending.reason] += 1
    return dict(reasons.most_common())
