"""Remove runs' content, secrets and user ids, and leave their events whole.

Each run goes in one transaction with the event that says so. The users' secrets and the files'
freed space follow, and those steps are taken every time, so that erasing again completes an
erasure that was cut short.
"""

from collections.abc import Sequence
from datetime import datetime
from typing import Literal, NamedTuple, TypedDict

from ledger.admin import erase_plan
from ledger.admin.custody import (
    Attribution,
    attribute,
    batches,
    in_locked_batches,
    next_record,
    users_of,
)
from ledger.context import LedgerContext
from ledger.errors import LedgerError
from ledger.log.statements import Statement, placeholders
from ledger.log.store import Store
from ledger.queries.custody import Act, RunCustody, describe_act, read_custodies
from ledger.queries.progress import Advance, Progress, no_progress
from ledger.queries.run_ids import resolve_runs
from projections.custody import Erased
from projections.events import EndImported, RunFinished

_UNERASED_RUNS = (
    "SELECT id FROM run_rows WHERE user_key = ? "
    "AND EXISTS (SELECT 1 FROM secrets WHERE owner = run_rows.id)"
)


Obstacle = Literal["damaged", "held", "running", "waiting", "interrupted"]


class ErasureTarget(NamedTuple):
    """Which runs to erase. Give just one of these."""

    names: Sequence[str] = ()
    user: str | None = None
    older_than: datetime | None = None


class RefusedRun(TypedDict):
    id: str
    cause: Obstacle
    hold: Act | None


class _Removal(TypedDict):
    erased: list[str]
    already_erased: list[str]
    refused: list[RefusedRun]
    users_forgotten: int
    scrub_error: str | None  # why the files may still hold erased bytes


class Erasure(_Removal):
    """What was done, or in a preview what would be."""

    preview: bool
    older_than: datetime | None
    by: str
    reason: str | None
    sub_runs_left: list[str]
    labelled_with_user: list[str]


class _Fate(NamedTuple):
    custody: RunCustody
    obstacle: Obstacle | None

    @property
    def is_due(self) -> bool:
        return self.obstacle is None and not self.custody.state.erasure


def erase_runs(
    context: LedgerContext,
    target: ErasureTarget,
    *,
    by: str,
    note: str | None,
    preview: bool,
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
            _preview(store, chosen, advance) if preview else erase(context, chosen, signed, advance)
        )
    removal["refused"] += [RefusedRun(id=run, cause="damaged", hold=None) for run in doubtful]
    return {
        "preview": preview,
        "older_than": target.older_than,
        "by": signed.by,
        "reason": signed.reason,
        **removal,
        "sub_runs_left": erase_plan.sub_runs_left(store, chosen),
        "labelled_with_user": erase_plan.runs_labelled_with(store, chosen, user) if user else [],
    }


def _preview(store: Store, run_ids: Sequence[str], advance: Advance) -> _Removal:
    fates = []
    for batch in batches(run_ids):
        fates += _fates(store, batch)
        advance(len(batch))
    erasure = _sorted_out(fates)
    erasure["users_forgotten"] = len(_users_left_with_no_run(store, erasure))
    return erasure


def erase(
    context: LedgerContext, run_ids: Sequence[str], signed: Attribution, advance: Advance
) -> _Removal:
    store = context.store

    def erase_batch(batch: Sequence[str]) -> list[_Fate]:
        fates = _fates(store, batch)
        if due := [fate.custody for fate in fates if fate.is_due]:
            event = Erased(at=context.now(), **signed._asdict())
            store.append([next_record(custody, event) for custody in due], [])
            store.execute(_removals([custody.run_id for custody in due]))
        return fates

    erasure = _sorted_out(in_locked_batches(store, run_ids, erase_batch, advance))
    keys = _users_left_with_no_run(store, erasure)
    sql = f"DELETE FROM secrets WHERE user_key = ? AND NOT EXISTS ({_UNERASED_RUNS})"
    for batch in batches(keys):
        store.execute(Statement(sql, (key, key)) for key in batch)
    erasure["users_forgotten"] = len(keys)
    try:
        store.scrub()
    except LedgerError as error:
        erasure["scrub_error"] = str(error)
    return erasure


def _sorted_out(fates: list[_Fate]) -> _Removal:
    erasure = _Removal(
        erased=[], already_erased=[], refused=[], users_forgotten=0, scrub_error=None
    )
    for fate in fates:
        run_id = fate.custody.run_id
        if fate.obstacle:
            hold = describe_act(fate.custody.state.hold)
            erasure["refused"].append({"id": run_id, "cause": fate.obstacle, "hold": hold})
        else:
            (erasure["erased"] if fate.is_due else erasure["already_erased"]).append(run_id)
    return erasure


def _fates(store: Store, run_ids: Sequence[str]) -> list[_Fate]:
    """Whether each run can be erased. It takes three round trips, as live runs wait meanwhile."""
    marks = placeholders(len(run_ids))
    sql = f"SELECT originator_id FROM events WHERE originator_id IN ({marks}) AND topic IN (?, ?)"
    ended = {run for (run,) in store.select(sql, (*run_ids, RunFinished.type, EndImported.type))}
    shown = dict(store.select(f"SELECT id, status FROM runs WHERE id IN ({marks})", run_ids))
    return [
        _Fate(custody, _obstacle(custody, custody.run_id in ended, shown.get(custody.run_id)))
        for custody in read_custodies(store, run_ids)
    ]


def _obstacle(custody: RunCustody, has_ended: bool, shown_status: str | None) -> Obstacle | None:
    if custody.is_damaged:
        return "damaged"  # so nobody can tell whether it is held
    if custody.state.hold:
        return "held"
    if has_ended:
        return None
    # The log says that it is live. The read model only names the way in which it is.
    if shown_status == "waiting":
        return "waiting"
    return "interrupted" if shown_status == "interrupted" else "running"


def _removals(run_ids: Sequence[str]) -> list[Statement]:
    marks = placeholders(len(run_ids))
    return [
        Statement(f"DELETE FROM content WHERE run_id IN ({marks})", run_ids),
        Statement(f"DELETE FROM prompt_sizes WHERE run_id IN ({marks})", run_ids),
        Statement(f"DELETE FROM secrets WHERE owner IN ({marks})", run_ids),
        Statement(f"UPDATE run_rows SET user_id = NULL WHERE id IN ({marks})", run_ids),
    ]


def _users_left_with_no_run(store: Store, erasure: _Removal) -> list[str]:
    """The keys of users to forget. One with a run left keeps the secret that finds that run."""
    gone = [*erasure["erased"], *erasure["already_erased"]]
    keys, is_gone = {key for key, _ in users_of(store, gone)}, set(gone).__contains__
    return [
        key
        for key in sorted(keys)
        if store.select("SELECT 1 FROM secrets WHERE user_key = ?", (key,))
        and all(is_gone(run_id) for (run_id,) in store.select(_UNERASED_RUNS, (key,)))
    ]
