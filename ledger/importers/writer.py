"""Write a source's run into the log: all that is news in one transaction, or nothing.

The comparison with the log takes no lock, so importing an unchanged file holds up nobody. Under
the lock, the streams that were compared must still be as they were, or it starts over.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from datetime import datetime
from functools import partial
from itertools import count
from typing import Literal, NamedTuple

from ledger.context import LedgerContext
from ledger.errors import LedgerError
from ledger.importers.counted_elsewhere import format_of, holders, runs_of_source
from ledger.importers.dedupe import Difference, agree, compare, may_be_erased
from ledger.importers.match_by_id import compare_by_id, has_moved_steps, stored_ids
from ledger.importers.source_run import SourceRun, SourceStep
from ledger.importers.stream_ids import start_of, stream_id
from ledger.importers.to_events import StepRecorder, store_sorted
from ledger.log.batches import in_groups
from ledger.log.content_log import with_inexact
from ledger.log.content_writer import ContentWriter
from ledger.log.digests import ensure_user_key, new_secret, read_secret
from ledger.log.imported_rows import IMPORT_LOCK, StoredImport
from ledger.log.json_value import to_json
from ledger.log.rebuild import derive_rows
from ledger.log.statements import RowChanges
from ledger.log.store import Store
from projections import events as ev
from projections.chain import Head, encode
from projections.imported import NO_LIMITS
from projections.limits import IGNORE_FIELDS, Limits
from projections.rules import RULES_VERSION
from projections.state import InconsistentLog
from projections.values import label

Change = Literal["new", "grown", "corrected", "unchanged", "erased"]

_BATCH = 500


class Labels(NamedTuple):
    """What the person says about the runs. A run keeps those of its first import."""

    name: str | None = None
    tags: Mapping[str, str] = {}
    route: str | None = None
    user: str | None = None
    limits: Limits = Limits.model_construct()  # of which only what to ignore is used


class Written(NamedTuple):
    """The run that an import went into, and how that changed."""

    run_id: str
    change: Change


class _Match(NamedTuple):
    """A run in the ledger that is the same as the source's."""

    stored: StoredImport
    recorder: StepRecorder
    difference: Difference


class ImportWriter:
    """`others` are the streams of the same file's other runs, which this one cannot be."""

    def __init__(
        self, context: LedgerContext, run: SourceRun, labels: Labels, others: Collection[str] = ()
    ) -> None:
        self._context, self._store, self._at = context, context.store, context.now()
        self._run, self._labels, self._others = run, labels, others
        self._rows = RowChanges()  # the content of the events that are not yet appended

    def write(self) -> Written:
        """Add the run, or what is new of it, and say what changed."""
        while True:
            versions, free_id = self._namesakes()
            match, erased = self._find(list(versions))
            if match is not None and self._change(match) == "unchanged":
                return Written(match.stored.run_id, "unchanged")
            # Growing a shorter run that began alike would bring the erased steps back too.
            if erased is not None and (match is None or erased.steps > match.stored.steps):
                return Written(erased.run_id, "erased")
            # Not in the transaction, where the user's live runs would wait for its end.
            if match is None and self._labels.user is not None:
                ensure_user_key(self._store, self._labels.user)
            commit = partial(self._commit, versions, free_id, match)
            if written := self._store.transact([IMPORT_LOCK], commit):
                return written

    def _commit(
        self, versions: dict[str, int], free_id: str, match: _Match | None
    ) -> Written | None:
        """None if the streams have changed since they were compared."""
        if self._namesakes()[0] != versions:
            return None
        self._rows = RowChanges()
        if match is None:
            self._append(free_id, Head(), self._whole_run(free_id))
            return Written(free_id, "new")
        self._append(match.stored.run_id, match.stored.head, self._news(match))
        return Written(match.stored.run_id, self._change(match))

    def _namesakes(self) -> tuple[dict[str, int], str]:
        """The version of each stream with this identity, and the id that one more would get."""
        versions, free_ids, start = dict[str, int](), {}, start_of(self._run)
        for time in dict.fromkeys((start, None)):
            taken = _taken_ids(self._store, self._run, time)
            versions |= taken
            free_ids[time] = stream_id(self._run, time, len(taken))
        if self._run.chat_identity:
            as_chat = replace(self._run, format="openai-chat", identity=self._run.chat_identity)
            versions |= _taken_ids(self._store, as_chat, None)
        for run_id in runs_of_source(self._store, self._run) if self._run.may_be_a_part else ():
            if format_of(self._store, run_id) == self._run.format:
                versions[run_id] = _version(self._store, run_id) or 0
        # An id from the future would be `last` in place of the runs that start until then.
        return versions, free_ids[start if start and start <= self._at else None]

    def _find(self, run_ids: list[str]) -> tuple[_Match | None, StoredImport | None]:
        """The stream nearest to this run, and the longest erased one that it may be."""
        matches, erased = [], []
        for run_id in run_ids:
            secret = read_secret(self._store, run_id)
            # Which of a file's runs an erased stream was is a guess, so it stands for each of them.
            if secret is not None and run_id in self._others:
                continue
            try:
                stored = StoredImport(self._store, run_id)
            except InconsistentLog as error:
                raise LedgerError(f"{error}; see: haltledger audit {run_id}") from None
            if secret is None:
                erased += [stored] if may_be_erased(stored, self._run) else []
                continue
            content = ContentWriter(run_id, secret, self._context.content)
            recorder = StepRecorder(stored.started, content, self._context.prices, self._at)
            goal = store_sorted(content, self._run.goal, RowChanges())
            is_reread = stored.source.format != self._run.format
            if not (self._run.may_be_a_part or is_reread or agree(stored.source.goal, goal)):
                continue
            if (difference := self._compare(stored, recorder, run_ids)) is not None:
                matches.append(_Match(stored, recorder, difference))
        longest = max(erased, key=lambda stored: stored.steps, default=None)
        return min(matches, key=self._distance, default=None), longest

    def _compare(
        self, stored: StoredImport, recorder: StepRecorder, run_ids: list[str]
    ) -> Difference | None:
        if self._run.may_be_a_part:
            parts = (StoredImport(self._store, one) for one in run_ids if one != stored.run_id)
            elsewhere = {one for part in parts for one in stored_ids(part)}
            return compare_by_id(stored, self._run, recorder, elsewhere)
        if has_moved_steps(stored, self._run):
            return compare_by_id(stored, self._run, recorder, ())
        return compare(stored, self._run, recorder)

    def _distance(self, match: _Match) -> tuple[int, int, bool]:
        extra_steps, corrected, _ = match.difference
        if self._run.may_be_a_part:  # each of its stored parts takes its own corrections
            return 0, -len(corrected), False
        return abs(extra_steps), len(corrected), self._has_new_ending(match)

    def _change(self, match: _Match) -> Change:
        if match.difference.extra_steps > 0:
            return "grown"
        is_corrected = match.difference.corrected or self._has_new_ending(match)
        return "corrected" if is_corrected else "unchanged"

    def _has_new_ending(self, match: _Match) -> bool:
        if self._run.is_excerpt:
            return match.difference.extra_steps > 0
        old, new, extra_steps = match.stored.ending, self._ending(), match.difference.extra_steps
        before = (old.stop_reason, old.succeeded) if old else (None, None)
        pairs = zip(before, (new.stop_reason, new.succeeded), strict=True)
        warned = old.warnings if old else ()
        # A warning is dropped only with news of the steps: an older copy may just lack the totals.
        # A lone part of a trace is bound to fall short of the totals that the whole meets.
        is_first = new.warnings and not warned and len(self._run.steps) >= match.stored.steps
        has_news = extra_steps > 0 or match.difference.corrected or is_first
        if extra_steps >= 0 and has_news and new.warnings != warned:
            return True
        # A copy of the same length that does not know how it ended is an older one.
        return extra_steps >= 0 and any(
            was != now and (now is not None or extra_steps > 0) for was, now in pairs
        )

    def _ending(self) -> ev.EndImported:
        reason = self._run.stop_reason and label(self._run.stop_reason)
        return ev.EndImported(
            at=self._at,
            stop_reason=reason,
            succeeded=self._run.succeeded,
            warnings=tuple(self._run.warnings),
        )

    def _whole_run(self, run_id: str) -> Iterator[ev.Event]:
        run, (name, tags, route, user, limits), secret = self._run, self._labels, new_secret()
        content = ContentWriter(run_id, secret, self._context.content)
        self._rows.insert("secrets", {"owner": run_id}, secret=secret)
        started = ev.RunStarted(
            at=self._at,
            name=label(name or run.name),
            limits=_only_what_to_ignore(limits),
            rules=RULES_VERSION,
            owner="import",
            tags={label(key): label(value) for key, value in tags.items()},
            route=route and label(route),
            user=None if user is None else content.keep(to_json(user), self._rows),
            user_key=None if user is None else ensure_user_key(self._store, user, self._rows),
            source=ev.Source(
                format=run.format,
                id=label(run.source_id),
                marks_failures=run.marks_failures,
                goal=store_sorted(content, run.goal, self._rows),
            ),
        )
        yield started
        recorder = StepRecorder(started, content, self._context.prices, self._at)
        steps = dict(enumerate(run.steps, start=1))
        yield from self._steps(recorder, steps, holders(self._store, run_id, run, steps))
        yield self._ending()

    def _news(self, match: _Match) -> Iterator[ev.Event]:
        stored, recorder, difference = match
        extra = {number: step for number, step in difference.steps.items() if number > stored.steps}
        yield from self._steps(recorder, difference.steps, difference.corrected)
        counted_in = holders(self._store, stored.run_id, self._run, extra)
        yield from self._steps(recorder, extra, counted_in)
        if self._has_new_ending(match):
            yield self._ending()

    def _steps(
        self,
        recorder: StepRecorder,
        steps: Mapping[int, SourceStep],
        counted_in: Mapping[int, str | None],
    ) -> Iterator[ev.Event]:
        for number, other_run in counted_in.items():
            step = steps[number]
            yield recorder.priced(recorder.event(number, step, other_run, self._rows), step)

    def _append(self, run_id: str, head: Head, events: Iterable[ev.Event]) -> None:
        for batch in in_groups((with_inexact(event, self._rows) for event in events), _BATCH):
            records = []
            for event in batch:
                records.append(encode(run_id, head, event))
                head = records[-1].head
            self._store.append(records, self._rows.statements())
            self._rows = RowChanges()
        for statements in in_groups(derive_rows(self._store, run_id), _BATCH):
            self._store.execute(statements)


def _taken_ids(store: Store, run: SourceRun, start: datetime | None) -> dict[str, int]:
    """The version of each stream that has one of the ids that `run` could get."""
    versions = {}
    for run_id in (stream_id(run, start, rank) for rank in count()):
        if (version := _version(store, run_id)) is None:
            break
        versions[run_id] = version
    return versions


def _version(store: Store, run_id: str) -> int | None:
    sql = "SELECT MAX(originator_version) FROM events WHERE originator_id = ?"
    version: int | None = store.select(sql, (run_id,))[0][0]
    return version


def _only_what_to_ignore(limits: Limits) -> Limits:
    """No limit held an imported run, but its observations are compared like any other's."""
    fields = set(IGNORE_FIELDS)
    tools = {
        name: ignored
        for name, own in limits.tools.items()
        if (ignored := own.model_dump(include=fields, exclude_defaults=True))
    }
    return Limits(**NO_LIMITS, **limits.model_dump(include=fields), tools=tools)
