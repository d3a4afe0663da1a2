"""Choose runs from the log itself, for the commands whose output is evidence.

`RunFilter.where` asks the same questions of the read models, which is quicker and proves nothing.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import datetime
from functools import cached_property
from typing import Any

from ledger.log.content_log import readable_events
from ledger.log.digests import find_user_keys, keyed_digest, read_secret
from ledger.log.json_value import to_json
from ledger.log.store import Store
from ledger.log.streams import is_run, read_stream, read_streams
from ledger.queries.expired import current_status
from ledger.queries.progress import Advance, ignore_advance
from ledger.queries.run_ids import resolve_runs
from ledger.queries.selection import RunFilter
from projections import events as ev
from projections.calls import Entry
from projections.chain import Head, Record, UnreadableEvent, decode
from projections.imported import ImportedRun
from projections.run_state import RunState
from projections.state import InconsistentLog, fold
from projections.values import label


class LoggedRun:
    """What the log says of one run. Events are decoded only as far as a question needs."""

    def __init__(self, store: Store, run_id: str, records: Iterable[Record]) -> None:
        self.store, self.id, self.records = store, run_id, list(records)
        # The filters could not be applied to it, so it was chosen in case it passes them.
        self.is_doubtful = False

    @cached_property
    def started(self) -> ev.RunStarted:
        """The first event. Like every fact here, it raises `InconsistentLog` for a broken chain."""
        head = Head()
        for record in self.records:
            if type(record.version) is not int or not record.follows(head):
                raise InconsistentLog(f"the chain of run {self.id} is broken")
            head = record.head
        if not self.records or not isinstance(first := decode(self.records[0]), ev.RunStarted):
            raise InconsistentLog(f"run {self.id} has no start")
        return first

    @cached_property
    def events(self) -> list[ev.Event]:
        if len(self.readable_events) < len(self.records):
            raise InconsistentLog(f"run {self.id} has an event that cannot be read")
        return [self.started, *(event for _, event in self.readable_events[1:])]

    @property
    def entries(self) -> list[Entry]:
        return [Entry(n, event) for n, event in enumerate(self.events, 1) if ev.is_run_event(event)]

    @cached_property
    def readable_events(self) -> list[tuple[int, ev.Event]]:
        """With their versions. It passes over damage."""
        return list(readable_events(self.records))

    @cached_property
    def state(self) -> RunState:
        state = fold(self.events)
        if state.stop_reason and state.finished is None:
            raise InconsistentLog(f"run {self.id} has lost the end that goes with its halt")
        return state

    @cached_property
    def imported(self) -> ImportedRun:
        return ImportedRun.of(self.events if self.started.source else ())

    @property
    def started_at(self) -> datetime | None:
        """By its source, for an imported run."""
        source = self.started.source
        return self.imported.totals(source).started_at if source else self.started.at

    @property
    def last_event_at(self) -> datetime:
        """An import with no times counts from its import. A corrected price does not count."""
        if (source := self.started.source) is None:
            return self.state.now
        times = (event.at for event in self.events if not isinstance(event, ev.Correction))
        return self.imported.totals(source).finished_at or max(times)

    @property
    def status(self) -> str:
        return current_status(self.store, self.id, self.state)

    @property
    def reason(self) -> str | None:
        if self.started.source:
            return self.imported.ending.stop_reason if self.imported.ending else None
        return self.state.finished.reason if self.state.finished else None

    @property
    def models(self) -> list[str | None]:
        """As they were asked for, and as they were served."""
        return [
            *(e.request.model for e in self.events if isinstance(e, ev.ModelDispatched)),
            *(e.served_model for e in self.events if isinstance(e, ev.ModelCompleted)),
            *(step.model for step in self.imported.steps),
        ]

    @property
    def tools(self) -> list[str]:
        return [
            *(event.name for event in self.events if isinstance(event, ev.ToolStarted)),
            *(tool.name for step in self.imported.steps for tool in step.tools),
        ]


RunTest = Callable[[LoggedRun], bool]


def _one_of(values: Callable[[LoggedRun], Iterable[str | None]]) -> Callable[..., RunTest]:
    def make(store: Store, wanted: Sequence[str]) -> RunTest:
        labels = set(map(label, wanted))
        return lambda run: not labels.isdisjoint(values(run))

    return make


def _has_tags(store: Store, wanted: Sequence[tuple[str, str | None]]) -> RunTest:
    return lambda run: all(
        label(key) in run.started.tags
        and (value is None or run.started.tags[label(key)] == label(value))
        for key, value in wanted
    )


def _is_of_user(store: Store, users: Sequence[str]) -> RunTest:
    """By the user's secret or by the run's own, so that the loss of either one hides no run."""
    keys = {key for user in users for key in find_user_keys(store, user)}
    ids = [to_json(user).data for user in users]

    def test(run: LoggedRun) -> bool:
        if run.started.user_key in keys:
            return True
        secret = read_secret(store, run.id) if run.started.user else None
        if secret is None or run.started.user not in [keyed_digest(secret, one) for one in ids]:
            return False
        if run.started.user_key and not run.started.ancestors:
            keys.add(run.started.user_key)  # a sub-run may have nothing but its parent's key
        return True

    return test


# For each field of `RunFilter`, what makes its test. Those that need only `run.started` are first.
TESTS: dict[str, Callable[[Store, Any], RunTest]] = {
    "name": _one_of(lambda run: [run.started.name]),
    "route": _one_of(lambda run: [run.started.route]),
    "tag": _has_tags,
    "since": lambda _, since: lambda run: (at := run.started_at) is not None and at >= since,
    "until": lambda _, until: lambda run: (at := run.started_at) is not None and at < until,
    "user": _is_of_user,
    "status": _one_of(lambda run: [run.status]),
    "reason": _one_of(lambda run: [run.reason]),
    "model": _one_of(lambda run: run.models),
    "tool": _one_of(lambda run: run.tools),
}


def logged_runs(
    store: Store,
    selection: RunFilter,
    names: Sequence[str] = (),
    also: RunTest | None = None,
    *,
    advance: Advance = ignore_advance,
) -> Iterator[LoggedRun]:
    """The named runs, or with no names all in the order of their ids, that pass the filters.

    One run is in memory at a time. Damage hides none: a run that cannot be tested is chosen, and
    marked `is_doubtful`. A wrong name is refused at once. `advance` is given 0 for each run that
    is looked at, so that a caller can stop while none is chosen.
    """
    given = {field: wanted for field, wanted in selection._asdict().items() if wanted}
    # A filter that has no test raises here, and is never passed over.
    tests = [TESTS[field](store, given[field]) for field in sorted(given, key=list(TESTS).index)]
    tests += [also] if also else []
    named = [(run_id, read_stream(store, run_id)) for run_id in resolve_runs(store, names)]

    def chosen() -> Iterator[LoggedRun]:
        for stream, records in named or read_streams(store):
            if not is_run(stream):
                continue
            advance(0)
            run = LoggedRun(store, stream, records)
            try:
                if not all(test(run) for test in tests):
                    continue
            except (UnreadableEvent, InconsistentLog):
                run.is_doubtful = True
            yield run

    return chosen()


def logged_run_ids(
    store: Store, selection: RunFilter, names: Sequence[str] = (), advance: Advance = ignore_advance
) -> list[str]:
    """The ids of `logged_runs`."""
    runs = logged_runs(store, selection, names, advance=advance)
    return [run.id for run in runs if isinstance(run.id, str)]
