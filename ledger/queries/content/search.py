"""Find the runs whose content holds a text. There is no index, so none can outlive an erasure."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import datetime
from typing import Literal, NamedTuple, TypedDict

from ledger.log.content import ContentReader
from ledger.log.store import Store
from ledger.queries.content.envelope import NOT_SEARCHED, without
from ledger.queries.content.matcher import Matcher
from ledger.queries.content.named import Kind, named_values
from ledger.queries.content.requests import fields_of
from ledger.queries.custody import read_custody
from ledger.queries.logged_runs import LoggedRun, logged_runs
from ledger.queries.progress import Progress, no_progress
from ledger.queries.rows import shown_content
from ledger.queries.selection import RunFilter
from projections.chain import UnreadableEvent
from projections.state import InconsistentLog

# Why some or all of a run could not be searched. A run counts under the first that applies.
Gap = Literal["damaged", "erased", "withheld", "redacted", "cut"]
GAPS: tuple[Gap, ...] = ("damaged", "erased", "withheld", "redacted", "cut")
_GAP_OF_FORM: dict[str, Gap | None] = {
    "exact": None,
    "repr": None,
    "redacted": "redacted",
    "cut": "cut",
    "missing": "withheld",
}


class Hit(TypedDict):
    run_id: str
    version: int
    at: datetime  # of the event, which for an imported run is the time of the import
    name: str
    kind: Kind
    excerpt: str


@dataclass
class SearchTotals:
    runs: int = 0
    matched_runs: int = 0
    imported_runs: int = 0
    gaps: Counter[Gap] = field(default_factory=Counter)  # in runs


class Search(NamedTuple):
    hits: Iterator[Hit]  # the search goes on as these are read
    totals: SearchTotals  # complete once the hits have run out


def search(
    store: Store, text: str, selection: RunFilter, progress: Progress = no_progress
) -> Search:
    """Each place where the chosen runs hold `text`, in the order of their ids and events."""
    matcher, totals = Matcher(text), SearchTotals()

    def count() -> int | None:
        sql = "SELECT COUNT(*) FROM run_rows"
        return store.select(sql)[0][0] if selection.is_everything else None

    def hits() -> Iterator[Hit]:
        with progress(count) as advance:
            for run in logged_runs(store, selection, advance=advance):
                found, gap = search_run(run, matcher)
                totals.runs += 1
                totals.matched_runs += bool(found)
                totals.imported_runs += gap != "damaged" and run.started.is_imported
                if gap:
                    totals.gaps[gap] += 1
                advance(1)
                yield from found

    return Search(hits(), totals)


def search_run(run: LoggedRun, matcher: Matcher) -> tuple[list[Hit], Gap | None]:
    """One run's hits, and why they may not be all."""
    if (access := run.store.content_access) is None:
        return _search_run(run, matcher)
    was_read = run.id in access.run_ids
    access.require(run.id)
    access.searched_runs += 1
    hits, gap = _search_run(run, matcher)
    if not hits and not was_read:  # nothing of it is given out
        access.run_ids.discard(run.id)
    return hits, gap


def _search_run(run: LoggedRun, matcher: Matcher) -> tuple[list[Hit], Gap | None]:
    try:
        entries = run.entries
    except (UnreadableEvent, InconsistentLog):
        return [], "damaged"
    reader, hits = ContentReader(run.store, run.id), list[Hit]()
    reader.load_all()
    gaps: set[Gap | None] = set()
    searched: dict[int, object] = {}
    seen: set[str] = set()
    for version, kind, digest in named_values(entries):
        content = shown_content(reader, digest)
        gaps.add(gap := _GAP_OF_FORM.get(content["form"], "damaged"))
        if gap == "damaged":
            continue
        value = content["value"]
        if kind == "prompt":
            fields = fields_of(value).items()
            value = {name: _new_items(each, searched) for name, each in fields}
        if kind in ("prompt", "reply"):
            value = without(NOT_SEARCHED, value)
        texts = list(dict.fromkeys(matcher.texts_in(value)))
        # A request repeats what was said before. Any other event is news, and has one hit.
        news = [text for text in texts if text not in seen] if kind == "prompt" else texts[:1]
        seen.update(texts)
        hits += [
            {
                "run_id": run.id,
                "version": version,
                "at": run.events[version - 1].at,
                "name": run.started.name,
                "kind": kind,
                "excerpt": matcher.excerpt(text),
            }
            for text in news
        ]
    if "withheld" in gaps and read_custody(run.store, run.id).state.erasure:
        gaps.add("erased")
    return hits, next((gap for gap in GAPS if gap in gaps), None)


def _new_items(value: object, searched: dict[int, object]) -> object:
    """A list less the messages of earlier requests, which the reader gives as the same objects."""
    if not isinstance(value, list):
        return value
    new = {id(item): item for item in value if id(item) not in searched}
    searched |= new
    return list(new.values())
