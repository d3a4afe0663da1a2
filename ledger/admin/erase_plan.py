"""Which runs an erasure is about, and what it would leave behind."""

from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import NamedTuple, TypedDict

from ledger.admin.custody import batches, mentions
from ledger.log.statements import placeholders, read_time
from ledger.log.store import Store
from ledger.queries.logged_runs import LoggedRun, logged_runs
from ledger.queries.selection import RunFilter


class RunLabel(TypedDict):
    id: str
    name: str
    last_event_at: datetime | None


class Choice(NamedTuple):
    """An erasure cannot be undone, so it takes no run on a guess."""

    certain: list[str]
    doubtful: list[str]  # too damaged for the log to say whether they are meant


def runs_of_user(store: Store, user: str) -> Choice:
    return _sorted_by_doubt(logged_runs(store, RunFilter(user=(user,))))


def runs_quiet_since(store: Store, cutoff: datetime) -> Choice:
    """The runs whose last event is older."""
    return _sorted_by_doubt(
        logged_runs(store, RunFilter(), also=lambda run: run.last_event_at < cutoff)
    )


def _sorted_by_doubt(runs: Iterable[LoggedRun]) -> Choice:
    choice = Choice([], [])
    for run in runs:
        (choice.doubtful if run.is_doubtful else choice.certain).append(str(run.id))
    return choice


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
