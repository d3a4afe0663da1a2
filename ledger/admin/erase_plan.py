"""Which runs an erasure is about, and what it would leave behind."""

from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import NamedTuple, TypedDict

from ledger.admin.custody import mentions
from ledger.log.batches import batches
from ledger.log.store import Store
from ledger.log.streams import read_stream
from ledger.queries.custody import read_custodies
from ledger.queries.logged_runs import LoggedRun, logged_runs
from ledger.queries.run_starts import echoed_children, read_all_starts, read_starts
from ledger.queries.selection import RunFilter
from projections.chain import UnreadableEvent
from projections.events import RunStarted
from projections.state import InconsistentLog


class RunLabel(TypedDict):
    id: str
    name: str
    last_event_at: datetime | None


class ChosenRuns(NamedTuple):
    """An erasure cannot be undone, so it takes no run on a guess."""

    certain: list[str]
    doubtful: list[str]  # too damaged for the log to say whether they are meant


def runs_matching(store: Store, selection: RunFilter, names: Sequence[str]) -> ChosenRuns:
    return _sorted_by_doubt(logged_runs(store, selection, names))


def runs_of_user(store: Store, user: str) -> ChosenRuns:
    return _sorted_by_doubt(logged_runs(store, RunFilter(user=(user,))))


def runs_quiet_since(store: Store, cutoff: datetime) -> ChosenRuns:
    """The runs whose last event is older."""
    return _sorted_by_doubt(
        logged_runs(store, RunFilter(), also=lambda run: run.last_event_at < cutoff)
    )


def _sorted_by_doubt(runs: Iterable[LoggedRun]) -> ChosenRuns:
    choice = ChosenRuns([], [])
    for run in runs:
        (choice.doubtful if run.is_doubtful else choice.certain).append(str(run.id))
    return choice


def run_labels(store: Store, run_ids: Sequence[str]) -> list[RunLabel]:
    """What a person needs to tell whether these are the runs that they meant."""
    labels: list[RunLabel] = []
    for run_id in run_ids:
        run = LoggedRun(store, run_id, read_stream(store, run_id))
        try:
            labels.append(
                {"id": run_id, "name": run.started.name, "last_event_at": run.last_event_at}
            )
        except (UnreadableEvent, InconsistentLog):
            labels.append({"id": run_id, "name": "", "last_event_at": None})
    return labels


def sub_runs_left(store: Store, run_ids: Sequence[str]) -> list[str]:
    """Sub-runs of these runs that are not among them, and still have content.

    Both the parent and the sub-run record the link, so damage to either one hides none.
    """
    chosen = set(run_ids)
    starts = read_all_starts(store, b'"ancestors":["') if chosen else ()
    children = {run for run, started in starts if chosen.intersection(started.ancestors[:1])}
    children.update(run for batch in batches(run_ids) for run in echoed_children(store, batch))
    return [
        custody.run_id
        for batch in batches(sorted(children - chosen))
        for custody in read_custodies(store, batch)
        if custody.state.erasure is None
    ]


def runs_labelled_with(store: Store, run_ids: Sequence[str], user: str) -> list[str]:
    """The runs whose name, route, source or tags hold the user's id, where no erasure reaches."""
    found = []
    for batch in batches(run_ids):
        for run_id, started in read_starts(store, batch):
            if any(mentions(text, user) for text in labels_of(started)):
                found.append(run_id)
    return sorted(found)


def labels_of(started: RunStarted) -> list[str]:
    """The texts that stand in a run's first event, and so are never erased."""
    source_id, tags = started.source.id if started.source else None, started.tags
    return list(filter(None, (started.name, started.route, source_id, *tags, *tags.values())))
