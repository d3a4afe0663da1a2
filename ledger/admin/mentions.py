"""Where a user's id stands in runs that are not theirs, which their erasure leaves."""

from collections.abc import Iterator, Sequence
from typing import TypedDict

from ledger.admin.custody import mentions
from ledger.admin.erase_plan import labels_of
from ledger.log.content import ContentReader
from ledger.log.store import Store
from ledger.queries.content.matcher import Matcher
from ledger.queries.content.named import named_values
from ledger.queries.content.search import search_run
from ledger.queries.custody import describe_custody, read_all_custody
from ledger.queries.logged_runs import LoggedRun, logged_runs
from ledger.queries.rows import shown_content
from ledger.queries.selection import RunFilter


class Mention(TypedDict):
    id: str
    places: list[str]  # the kinds of content, "label" and "review"


def mentions_elsewhere(store: Store, user: str, own_runs: Sequence[str]) -> list[Mention]:
    """The other runs that hold the id as a whole word. A damaged run is not searched."""
    own, matcher = set(own_runs), Matcher(user)

    def holds_id(value: object) -> bool:
        return any(mentions(text, user) for text in matcher.texts_in(value))

    def places_in(run: LoggedRun) -> Iterator[str]:
        hits, gap = search_run(run, matcher)
        if (gap != "damaged" or hits) and holds_id(labels_of(run.started)):
            yield "label"
        # The search also finds the id inside a longer one, so its hits are read again.
        if versions := {hit["version"] for hit in hits}:
            reader = ContentReader(store, run.id)
            for version, kind, digest in named_values(run.entries):
                if version in versions and holds_id(shown_content(reader, digest)["value"]):
                    yield kind

    found: dict[str, set[str]] = {}
    for run in logged_runs(store, RunFilter()):
        if run.id not in own and (places := set(places_in(run))):
            found[run.id] = places
    for custody in read_all_custody(store):
        if custody.run_id not in own and custody.state.reviews:
            reviews = describe_custody(store, custody)["reviews"]
            if holds_id([review["note"]["value"] for review in reviews if review["note"]]):
                found.setdefault(custody.run_id, set()).add("review")
    return [{"id": run_id, "places": sorted(found[run_id])} for run_id in sorted(found)]
