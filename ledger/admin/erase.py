"""Remove runs' content, secrets and user ids, and leave their events whole.

Each run goes in one transaction with the event that says so. The users' secrets and the files'
freed space follow, and those steps are taken every time, so that erasing again completes an
erasure that was cut short.
"""

from collections import Counter
from collections.abc import Sequence
from datetime import datetime
from typing import Literal, NamedTuple, TypedDict

from ledger.admin import erase_plan
from ledger.admin.approvals import record_expiry
from ledger.admin.custody import Attribution, attribute, in_locked_batches, next_record
from ledger.admin.forget_users import forget_users, is_needed_by_a_budget, users_to_forget
from ledger.admin.kept_notes import keep_notes
from ledger.admin.mentions import Mention, mentions_elsewhere
from ledger.context import LedgerContext
from ledger.errors import LedgerError
from ledger.log.batches import batches
from ledger.log.statements import RowChanges, Statement, placeholders
from ledger.log.store import Store
from ledger.log.streams import read_stream
from ledger.queries.custody import Hold, RunCustody, describe_hold, read_custodies
from ledger.queries.expired import has_expired
from ledger.queries.logged_runs import LoggedRun
from ledger.queries.progress import Advance, Progress, ignore_advance, no_progress
from ledger.queries.run_ids import resolve_runs
from projections.actor import Actor
from projections.chain import Record, UnreadableEvent
from projections.custody import Erased, NotesErased, custody_stream
from projections.events import EndImported, RunFinished, RunReopened
from projections.state import InconsistentLog

Obstacle = Literal["damaged", "held", "running", "idle", "waiting", "interrupted"]


class ErasureTarget(NamedTuple):
    """Which runs to erase. Give just one of these."""

    names: Sequence[str] = ()
    user: str | None = None
    older_than: datetime | None = None


class RefusedRun(TypedDict):
    id: str
    cause: Obstacle
    hold: Hold | None  # the oldest of `holds`
    holds: list[Hold]


class _Removal(TypedDict):
    erased: list[str]
    already_erased: list[str]
    refused: list[RefusedRun]
    notes_kept: list[str]  # the runs whose review notes stay
    users_forgotten: int
    scrub_error: str | None  # why the files may still hold erased bytes


class Erasure(_Removal):
    """What was done, or in a preview what would be."""

    preview: bool
    older_than: datetime | None
    by: str
    actor: Actor | None
    reason: str | None
    sub_runs_left: list[str]
    labelled_with_user: list[str]
    mentioned_in: list[Mention]


class _Candidate(NamedTuple):
    custody: RunCustody
    obstacle: Obstacle | None
    keeps_notes: bool
    reopenings: int

    @property
    def run_id(self) -> str:
        return self.custody.run_id

    @property
    def is_due(self) -> bool:
        state = self.custody.state
        is_left = state.erasure is None if self.keeps_notes else state.has_content
        return self.obstacle is None and is_left


def erase_runs(
    context: LedgerContext,
    target: ErasureTarget,
    *,
    by: str,
    note: str | None,
    preview: bool,
    keep_review_notes: bool = False,
    progress: Progress = no_progress,
) -> Erasure:
    """Erase the target's runs, except those that are live or held. A preview changes nothing."""
    store, user = context.store, target.user
    if user:
        chosen, doubtful = erase_plan.runs_of_user(store, user)
    elif target.older_than:
        chosen, doubtful = erase_plan.runs_quiet_since(store, target.older_than)
    else:
        chosen, doubtful = resolve_runs(store, target.names), []
    signed = attribute(store, chosen, by, note, user)
    with progress(lambda: len(chosen)) as advance:
        removal = (
            _preview(context, chosen, advance, keep_review_notes, user)
            if preview
            else erase(context, chosen, signed, advance, keep_review_notes, user)
        )
    removal["refused"] = [_with_exact_cause(store, run) for run in removal["refused"]]
    removal["refused"] += [
        RefusedRun(id=run, cause="damaged", hold=None, holds=[]) for run in doubtful
    ]
    return {
        "preview": preview,
        "older_than": target.older_than,
        "by": signed.by,
        "actor": signed.actor,
        "reason": signed.reason,
        **removal,
        "sub_runs_left": erase_plan.sub_runs_left(store, chosen),
        "labelled_with_user": erase_plan.runs_labelled_with(store, chosen, user) if user else [],
        "mentioned_in": mentions_elsewhere(store, user, chosen) if user else [],
    }


def _preview(
    context: LedgerContext,
    run_ids: Sequence[str],
    advance: Advance,
    keep_review_notes: bool,
    user: str | None,
) -> _Removal:
    store, candidates = context.store, list[_Candidate]()
    for batch in batches(run_ids):
        candidates += (
            candidate._replace(obstacle=None)
            if _has_only_expired(context, candidate)
            else candidate
            for candidate in _candidates(store, batch, keep_review_notes)
        )
        advance(len(batch))
    removal = _removal_of(candidates)
    removal["users_forgotten"] = len(_users_to_forget(context, removal, user))
    return removal


def erase(
    context: LedgerContext,
    run_ids: Sequence[str],
    signed: Attribution,
    advance: Advance,
    keep_review_notes: bool = False,
    user: str | None = None,
) -> _Removal:
    store = context.store

    def erase_batch(batch: Sequence[str]) -> list[_Candidate]:
        candidates = _candidates(store, batch, keep_review_notes)
        if due := [candidate for candidate in candidates if candidate.is_due]:
            at, notes = context.now(), RowChanges()
            store.append([_erasure_record(store, each, at, signed, notes) for each in due], [])
            store.execute([*removals([each.run_id for each in due]), *notes.statements()])
        if erased := [each.run_id for each in candidates if not each.custody.state.has_content]:
            store.execute(removals(erased))  # whatever was put back since
        return candidates

    candidates = in_locked_batches(store, run_ids, erase_batch, advance)
    # These would wait for ever. Ending one takes locks of its own, so it comes between two passes.
    expired = [
        candidate.run_id for candidate in candidates if _has_only_expired(context, candidate)
    ]
    for run_id in expired:
        record_expiry(context, run_id)
    second_pass = in_locked_batches(store, expired, erase_batch, ignore_advance)
    again = {candidate.run_id: candidate for candidate in second_pass}
    removal = _removal_of([again.get(candidate.run_id, candidate) for candidate in candidates])
    keys = _users_to_forget(context, removal, user)
    if kept := forget_users(store, keys, user):
        removal["scrub_error"] = "a wrong read model kept a user's secret, so run `rebuild`"
    removal["users_forgotten"] = len(keys) - len(kept)
    try:
        store.scrub()
    except LedgerError as error:
        removal["scrub_error"] = str(error)
    return removal


def _erasure_record(
    store: Store, candidate: _Candidate, at: datetime, signed: Attribution, notes: RowChanges
) -> Record:
    """The event that says what goes. The copies of any notes that stay are added to `notes`."""
    custody = candidate.custody
    if custody.state.erasure:
        return next_record(custody, NotesErased(at=at, **signed._asdict()))
    kept = keep_notes(store, custody, notes) if candidate.keeps_notes else {}
    event = Erased(at=at, kept_notes=kept, reopenings=candidate.reopenings, **signed._asdict())
    return next_record(custody, event)


def _has_only_expired(context: LedgerContext, candidate: _Candidate) -> bool:
    """Whether all that keeps the run is an approval that has expired."""
    is_live = candidate.obstacle not in (None, "held", "damaged")
    return is_live and has_expired(context.store, candidate.run_id, context.now())


def _removal_of(candidates: list[_Candidate]) -> _Removal:
    removal = _Removal(
        erased=[], already_erased=[], refused=[], notes_kept=[], users_forgotten=0, scrub_error=None
    )
    for candidate in candidates:
        run_id = candidate.run_id
        if candidate.obstacle:
            holds = list(map(describe_hold, candidate.custody.state.holds))
            removal["refused"].append(
                {
                    "id": run_id,
                    "cause": candidate.obstacle,
                    "hold": next(iter(holds), None),
                    "holds": holds,
                }
            )
        else:
            (removal["erased"] if candidate.is_due else removal["already_erased"]).append(run_id)
            if candidate.keeps_notes:
                removal["notes_kept"].append(run_id)
    return removal


def _candidates(store: Store, run_ids: Sequence[str], keep_review_notes: bool) -> list[_Candidate]:
    """Whether each run can be erased. It takes two round trips, as live runs wait meanwhile."""
    marks = placeholders(len(run_ids))
    sql = (
        f"SELECT originator_id, topic FROM events WHERE originator_id IN ({marks}) "
        "AND topic IN (?, ?, ?) ORDER BY originator_version"
    )
    marked = store.select(sql, (*run_ids, RunFinished.type, EndImported.type, RunReopened.type))
    ended = {run for run, latest in dict(marked).items() if latest != RunReopened.type}
    reopenings = Counter(run for run, topic in marked if topic == RunReopened.type)
    return [
        _Candidate(
            custody,
            _obstacle(custody, custody.run_id in ended),
            keep_review_notes and _has_notes(custody),
            reopenings[custody.run_id],
        )
        for custody in read_custodies(store, run_ids)
    ]


def _has_notes(custody: RunCustody) -> bool:
    state = custody.state
    return state.has_content and any(review.note for review in state.reviews)


def _obstacle(custody: RunCustody, has_ended: bool) -> Obstacle | None:
    if custody.is_damaged:
        return "damaged"  # so nobody can tell whether it is held
    if custody.state.hold:
        return "held"
    return None if has_ended else "running"


def _with_exact_cause(store: Store, refused: RefusedRun) -> RefusedRun:
    """Name the way in which a run is live. It reads the run's events, so no lock is held."""
    if refused["cause"] != "running":
        return refused
    try:
        status = LoggedRun(store, refused["id"], read_stream(store, refused["id"])).status
    except (UnreadableEvent, InconsistentLog):
        return {**refused, "cause": "damaged"}
    if status == "interrupted":
        return {**refused, "cause": "interrupted"}
    if status == "idle":
        return {**refused, "cause": "idle"}
    return {**refused, "cause": "waiting"} if status in ("waiting", "expired") else refused


def removals(run_ids: Sequence[str]) -> list[Statement]:
    marks = placeholders(len(run_ids))
    of_notes = list(map(custody_stream, run_ids))
    return [
        Statement(f"DELETE FROM content WHERE run_id IN ({marks})", of_notes),
        Statement(f"DELETE FROM secrets WHERE owner IN ({marks})", of_notes),
        Statement(f"DELETE FROM content WHERE run_id IN ({marks})", run_ids),
        Statement(f"DELETE FROM prompt_sizes WHERE run_id IN ({marks})", run_ids),
        Statement(f"DELETE FROM secrets WHERE owner IN ({marks})", run_ids),
        Statement(f"DELETE FROM run_keys WHERE run_id IN ({marks})", run_ids),
        Statement(f"UPDATE run_rows SET user_id = NULL WHERE id IN ({marks})", run_ids),
    ]


def _users_to_forget(context: LedgerContext, removal: _Removal, user: str | None) -> list[str]:
    """Those left with no run. Unless `user` asked, one whom a budget still needs stays."""
    gone = {*removal["erased"], *removal["already_erased"]} - set(removal["notes_kept"])
    keys = users_to_forget(context.store, gone, set(removal["erased"]))
    return keys if user else [key for key in keys if not is_needed_by_a_budget(context, key)]
