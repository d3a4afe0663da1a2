"""Protect runs from erasure. A run has one hold for each matter that asks for it."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Literal, NamedTuple, TypedDict

from pydantic import ValidationError

from ledger.admin.custody import (
    Attribution,
    attribute,
    in_locked_batches,
    next_record,
    users_named_in,
)
from ledger.admin.erase_plan import runs_matching, sub_runs_left
from ledger.context import LedgerContext
from ledger.errors import LedgerError
from ledger.log.batches import batches
from ledger.log.digests import find_user_key
from ledger.log.store import Store
from ledger.queries.custody import (
    AFTER_EVERY_CUSTODY,
    Hold,
    RunCustody,
    describe_hold,
    read_all_custody,
    read_custodies,
    read_custody,
)
from ledger.queries.logged_runs import logged_run_ids
from ledger.queries.progress import Advance, Progress, no_progress
from ledger.queries.selection import RunFilter
from projections.custody import CUSTODY_PREFIX, Held, Released
from projections.values import MAX_LABEL_CHARS, label

HoldOutcome = Literal["held", "released", "already_held", "not_held", "erased", "damaged"]


class HoldChange(TypedDict):
    id: str
    outcome: HoldOutcome
    hold: Hold | None  # the one that was placed, released or already there


class HoldInForce(Hold):
    id: str


class HoldChanges(NamedTuple):
    runs: list[HoldChange]
    unheld_sub_runs: list[str]  # which an erasure can still reach, though their parent is held
    doubtful: list[str]  # too damaged to test against the filters: held in case, and never released


def hold_runs(
    context: LedgerContext,
    names: Sequence[str],
    selection: RunFilter,
    *,
    by: str,
    note: str | None,
    matter: str | None,
    release: bool,
    progress: Progress = no_progress,
) -> HoldChanges:
    """Hold or release the named runs, or with no names all that pass the filters."""
    store = context.store
    certain, doubtful = runs_matching(store, selection.with_expired, names)
    chosen = certain if release else [*certain, *doubtful]
    signed = attribute(store, chosen, by, note)
    if matter is not None:
        _check_matter(store, chosen, matter)
        matter = label(matter)
    elif release:
        matter = _matter_to_release(store, chosen, _name_from(store, chosen, note), bool(names))
    else:
        matter = _name_from(store, chosen, note)
    with progress(lambda: len(chosen)) as advance:
        runs = change_holds(
            context, chosen, signed, matter=matter, release=release, advance=advance
        )
    return HoldChanges(runs, [] if release else _unheld_sub_runs(store, chosen), doubtful)


def list_holds(
    store: Store, names: Sequence[str], selection: RunFilter
) -> tuple[list[HoldInForce], list[str]]:
    """The holds in force, and the runs whose record of holds is damaged."""
    is_everything = not names and selection.is_everything
    wanted = set() if is_everything else set(logged_run_ids(store, selection, names))
    holds, damaged = list[HoldInForce](), []
    for custody in read_all_custody(store):
        if is_everything or custody.run_id in wanted:
            holds += ({"id": custody.run_id, **describe_hold(h)} for h in custody.state.holds)
            damaged += [custody.run_id] if custody.is_damaged else []
    return holds, damaged


def change_holds(
    context: LedgerContext,
    run_ids: Sequence[str],
    signed: Attribution,
    *,
    matter: str | None = None,
    release: bool,
    advance: Advance,
) -> list[HoldChange]:
    """Place or end one hold on each run. A release with no matter ends a run's only hold."""
    store = context.store

    def change(batch: Sequence[str]) -> list[HoldChange]:
        placed = Held(at=context.now(), matter=matter, **signed._asdict())
        records, results = [], list[HoldChange]()
        for custody in read_custodies(store, batch):
            hold = custody.state.hold_named(matter if release else placed.name)
            outcome = _outcome(custody, hold, release)
            if outcome == "held":
                records.append(next_record(custody, hold := placed))
            elif outcome == "released" and hold:
                ended = Released(at=placed.at, matter=hold.name, **signed._asdict())
                records.append(next_record(custody, ended))
            described = describe_hold(hold) if hold else None
            results.append({"id": custody.run_id, "outcome": outcome, "hold": described})
        if records:
            store.append(records, [])
        return results

    return in_locked_batches(store, run_ids, change, advance)


def _unheld_sub_runs(store: Store, run_ids: Sequence[str]) -> list[str]:
    return [run for run in sub_runs_left(store, run_ids) if not read_custody(store, run).state.hold]


def _outcome(custody: RunCustody, hold: Held | None, release: bool) -> HoldOutcome:
    if custody.is_damaged:
        return "damaged"
    if release:
        return "released" if hold else "not_held"
    if not custody.state.has_content:
        return "erased"
    return "already_held" if hold else "held"


def _check_matter(store: Store, run_ids: Sequence[str], matter: str) -> None:
    if not matter.strip() or len(matter) > MAX_LABEL_CHARS:
        raise LedgerError(f"--matter takes 1 to {MAX_LABEL_CHARS} characters, such as: claim 88")
    if users_named_in(store, run_ids, matter) and label(matter) not in _matters_ever_held(store):
        raise LedgerError(
            "--matter holds a user's id, and would stay in the log for good; "
            "give a reference, such as a case's number"
        )


def _name_from(store: Store, run_ids: Sequence[str], note: str | None) -> str | None:
    """The matter that a note names. Notes that differ only in a user's id name different ones."""
    if not note:
        return None
    keys = sorted(find_user_key(store, id_) or "" for id_ in users_named_in(store, run_ids, note))
    words = attribute(store, run_ids, "", note).reason or ""
    return label(" ".join([words, *(key[:6] for key in keys if key)]))


def _matter_to_release(
    store: Store, run_ids: Sequence[str], noted: str | None, are_named: bool
) -> str | None:
    """The matter that a release without --matter means. None is each run's only hold."""
    # Even one that has ended, or repeating its release would end another matter's hold.
    if noted in _matters_ever_held(store):
        return noted
    held = [each.state.holds for batch in batches(run_ids) for each in read_custodies(store, batch)]
    names = sorted({hold.name for holds in held for hold in holds})
    if len(names) <= 1:
        return next(iter(names), None)
    if are_named and all(len(holds) <= 1 for holds in held):
        return None
    raise LedgerError(
        f"nothing was released, as there are holds for {len(names)} matters: "
        f"{', '.join(map(repr, names))}; say which with --matter"
    )


def _matters_ever_held(store: Store) -> set[str]:
    sql = (
        "SELECT DISTINCT state FROM events "
        "WHERE originator_id > ? AND originator_id < ? AND topic = ?"
    )
    names = set()
    for (data,) in store.select(sql, (CUSTODY_PREFIX, AFTER_EVERY_CUSTODY, Held.type)):
        with suppress(ValidationError):  # the audit reports it
            names.add(Held.model_validate_json(data).name)
    return names
