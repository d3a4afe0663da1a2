"""Which runs an erasure is about, and what it would leave behind."""

from collections.abc import Sequence
from datetime import datetime
from typing import TypedDict

from ledger.admin.custody import batches, mentions
from ledger.log.digests import find_user_key
from ledger.log.statements import placeholders, read_time, sql_time
from ledger.log.store import Store
from ledger.log.streams import read_events
from projections.events import Correction
from projections.values import MAX_LABEL_CHARS, label


class RunLabel(TypedDict):
    id: str
    name: str
    last_event_at: datetime | None


def runs_of_user(store: Store, user: str) -> list[str]:
    # By the id too: a run that starts while its user's secret goes keeps a key that leads nowhere.
    whole_id = label(user) if len(label(user)) < MAX_LABEL_CHARS else None
    sql = "SELECT id FROM run_rows WHERE user_key = ? OR user_id = ? ORDER BY id"
    return [run_id for (run_id,) in store.select(sql, (find_user_key(store, user), whole_id))]


def runs_quiet_since(store: Store, cutoff: datetime) -> list[str]:
    """The runs whose last event is older. An import with no times counts from its import."""
    sql = (
        "SELECT id, last_event_at FROM run_rows "
        "WHERE last_event_at < ? OR last_event_at IS NULL ORDER BY id"
    )
    return [
        run_id
        for run_id, last_event_at in store.select(sql, (sql_time(cutoff),))
        if last_event_at
        or all(e.at < cutoff or isinstance(e, Correction) for _, e in read_events(store, run_id))
    ]


def recognisable(store: Store, run_ids: Sequence[str]) -> list[RunLabel]:
    """What a person needs to tell whether these are the runs that they meant."""
    sql = "SELECT name, last_event_at FROM run_rows WHERE id = ?"
    return [
        {"id": run_id, "name": name, "last_event_at": at and read_time(at)}
        for run_id in run_ids
        for name, at in store.select(sql, (run_id,)) or [("", None)]
    ]


def sub_runs_left(store: Store, run_ids: Sequence[str]) -> list[str]:
    """Sub-runs of these runs that are not among them, and still have content."""
    chosen = set(run_ids)
    sql = (
        "SELECT id, parent_id FROM run_rows WHERE parent_id IS NOT NULL "
        "AND EXISTS (SELECT 1 FROM secrets WHERE owner = run_rows.id) ORDER BY id"
    )
    return [run for run, parent in store.select(sql) if parent in chosen and run not in chosen]


def runs_labelled_with(store: Store, run_ids: Sequence[str], user: str) -> list[str]:
    """The runs whose name, route, source or tags hold the user's id, where no erasure reaches."""
    found = set()
    for batch in batches(run_ids):
        marks = placeholders(len(batch))
        for sql in (
            f"SELECT id, name, route, source_id FROM run_rows WHERE id IN ({marks})",
            f"SELECT run_id, key, value FROM run_tags WHERE run_id IN ({marks})",
        ):
            for run_id, *labels in store.select(sql, batch):
                if any(text and mentions(text, user) for text in labels):
                    found.add(run_id)
    return sorted(found)
