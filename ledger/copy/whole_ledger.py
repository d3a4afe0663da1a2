"""Copy a ledger: first its id and definitions, then its runs, and last its seals."""

from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial

from ledger.copy.custody import carry, custody_statements, forget_user_of
from ledger.copy.heads import COPY_LOCK, read_head
from ledger.copy.outcome import Copied, Refusal
from ledger.copy.plan import CopyContext
from ledger.copy.runs import copy_runs
from ledger.copy.shared_streams import (
    DamagedDefinitions,
    admit_if_backed,
    extend,
    limits_in_force,
    shared_definitions,
)
from ledger.errors import LedgerError
from ledger.log.digests import MERGED_LEDGERS, add_ledger_id, ledger_ids
from ledger.log.past_streams import PastStreams
from ledger.log.schema import FORMAT_VERSION
from ledger.log.statements import Statement
from ledger.log.store import Store
from ledger.log.streams import is_run, read_stream
from ledger.queries.progress import Advance, ignore_advance
from ledger.queries.run_ids import streams_under
from projections.access import READS_STREAM
from projections.custody import custody_stream
from projections.evidence.events import SEALS_STREAM
from projections.shared.definitions import DEFINITIONS_STREAM

# On SQLite, writers wait while a batch is committed, so batches are small.
BATCH_STREAMS = 50


def copy_ledger(
    source: Store,
    target: Store,
    open_source_to_erase: Callable[[], Store],
    *,
    with_budgets: bool = False,
    advance: Advance = ignore_advance,
) -> Copied:
    """Add to `target` all of `source` that soundly can be, and name the rest."""
    _share_ids(source, target)
    result = Copied(
        source=source.location,
        target=target.location,
        same_ledger=source.ledger_id == target.ledger_id,
        new=0,
        extended=0,
        unchanged=0,
        events=0,
        erased_in_target=[],
        erased_in_source=[],
        limits_changed=[],
        streams_left=[],
        problems=[],
    )
    before, refused = limits_in_force(target), dict[str, Refusal]()
    why_not = _copy_definitions(source, target, with_budgets, result, refused)
    shared = shared_definitions(source, target)
    context = CopyContext(source, target, PastStreams(source), shared, why_not, refused, {})
    runs, to_erase = 0, list[str]()
    for streams in _stream_batches(source):
        if run_ids := list(filter(is_run, streams)):
            to_erase += copy_runs(context, run_ids, result)
        runs += len(run_ids)
        advance(len(streams))
    done = result["new"] + result["extended"] + sum(map(is_run, refused))
    result["unchanged"] = max(0, runs - done)
    refused |= context.held
    _copy_other_streams(context, result)
    _erase_in_source(context, open_source_to_erase, sorted(set(to_erase)), result)
    if result["erased_in_target"]:
        _scrub(target, result["erased_in_target"], refused)
    after = limits_in_force(target)
    result["limits_changed"] = sorted(
        name for name in before | after if before.get(name) != after.get(name)
    )
    result["problems"] = [
        {"id": stream, "cause": each.cause, "detail": each.detail}
        for stream, each in sorted(refused.items())
    ]
    return result


def _share_ids(source: Store, target: Store) -> None:
    """An empty target becomes the same ledger. Any other learns the ids that key the users."""
    theirs = ledger_ids(source)

    def is_unused() -> bool:
        taken = f"SELECT 1 FROM secrets WHERE {MERGED_LEDGERS}"  # by a copy that has just begun
        return not target.select("SELECT 1 FROM events LIMIT 1") and not target.select(taken)

    def share() -> None:
        if is_unused():
            # PostgreSQL's locks are named after the id, so here only the row's lock will do.
            target.execute([Statement("UPDATE haltledger SET id = id")])
            if is_unused():
                target.execute([Statement("UPDATE haltledger SET id = ?", (source.ledger_id,))])
        target.execute(map(add_ledger_id, sorted({target.ledger_id, *theirs})))

    if source.select("SELECT 1 FROM events LIMIT 1"):
        target.transact([COPY_LOCK], share)
        target.read_format()


def _copy_definitions(
    source: Store, target: Store, with_budgets: bool, result: Copied, refused: dict[str, Refusal]
) -> str:
    """Return why a run that saw later definitions than the target now shares is refused."""
    shared, seen = shared_definitions(source, target), "it started under the source's budgets"
    if shared < read_head(source, DEFINITIONS_STREAM).version:
        try:
            theirs = limits_in_force(source)
            is_wanted = with_budgets or result["same_ledger"] or theirs == limits_in_force(target)
            if shared == read_head(target, DEFINITIONS_STREAM).version and not is_wanted:
                result["streams_left"].append(DEFINITIONS_STREAM)
                return f"{seen} or breaker; --with-budgets makes those the target's too"
            result["events"] += sum(extend(source, target, DEFINITIONS_STREAM, lambda event: None))
        except DamagedDefinitions as error:
            refused[DEFINITIONS_STREAM] = Refusal("damaged", str(error))
        except Refusal:
            result["streams_left"].append(DEFINITIONS_STREAM)
            return f"{seen} or breaker, whose history conflicts with the target's"
    return "its budgets changed during the copy, or are damaged; copy again"


def _stream_batches(source: Store) -> Iterator[list[str]]:
    sql = "SELECT DISTINCT originator_id FROM events WHERE originator_id > ? ORDER BY 1 LIMIT ?"
    after = ""
    while streams := [stream for (stream,) in source.select(sql, (after, BATCH_STREAMS))]:
        yield streams
        after = streams[-1]


def _copy_other_streams(context: CopyContext, result: Copied) -> None:
    source, target = context.source, context.target
    streams = []
    if context.shared_definitions == read_head(source, DEFINITIONS_STREAM).version:
        streams += [*streams_under(source, "breaker:"), *streams_under(source, "budget:")]
    records = {*streams_under(source, "admin:"), *streams_under(source, READS_STREAM)}
    records.discard(DEFINITIONS_STREAM)
    # Seals come last, as they cover all the rest.
    for stream in [*streams, *sorted(records, key=lambda each: (each == SEALS_STREAM, each))]:
        if stream in records and not result["same_ledger"]:
            result["streams_left"].append(stream)
            continue
        try:
            for added in extend(source, target, stream, partial(admit_if_backed, target)):
                result["events"] += added
        except Refusal as refusal:
            if refusal.cause == "diverged":
                result["streams_left"].append(stream)
            else:
                context.refused[stream] = refusal


def _erase_in_source(
    context: CopyContext, open_source: Callable[[], Store], run_ids: list[str], result: Copied
) -> None:
    def erase(source: Store, run_id: str) -> bool:
        stream = custody_stream(run_id)
        given, own = (list(read_stream(each, stream)) for each in (context.target, source))
        carried = carry(run_id, given, own, with_reviews=True)
        if carried.is_stopped_by_hold:
            detail = "the target erased it and the source holds it, so its content stays there"
            raise Refusal("held", f"{detail} until the hold is released")
        if carried.erases:
            source.execute(custody_statements(context.target, carried))
            forget_user_of(source, run_id)
        return carried.erases

    if not run_ids:
        return
    left = set(run_ids)
    try:
        if context.source.format < FORMAT_VERSION:
            raise LedgerError("it has an older format, and a copy never changes such a ledger")
        with closing(open_source()) as source:
            for run_id in run_ids:
                try:
                    locks = [COPY_LOCK, run_id, custody_stream(run_id)]
                    if source.transact(locks, partial(erase, source, run_id)):
                        result["erased_in_source"].append(run_id)
                except Refusal as refusal:
                    context.refused[run_id] = refusal
                left.remove(run_id)
            if result["erased_in_source"]:
                _scrub(source, result["erased_in_source"], context.refused)
    except LedgerError as error:
        detail = f"the target erased it, but the source still has its content ({error})"
        context.refused.update(
            dict.fromkeys(left, Refusal("not_erased", f"{detail}; run `erase` on the source"))
        )


def _scrub(store: Store, erased: list[str], refused: dict[str, Refusal]) -> None:
    try:
        store.scrub()
    except LedgerError as error:
        detail = f"{store.location} may still hold its erased bytes ({error}); run `erase` there"
        refused.update(dict.fromkeys(erased, Refusal("not_erased", detail)))
