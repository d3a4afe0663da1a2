"""Protect runs from erasure. A run has one hold at most."""

from collections.abc import Sequence
from typing import Literal, NamedTuple, TypedDict

from ledger.admin.custody import Attribution, attribute, in_locked_batches, next_record
from ledger.admin.erase_plan import sub_runs_left
from ledger.context import LedgerContext
from ledger.log.store import Store
from ledger.queries.custody import (
    Act,
    RunCustody,
    describe_act,
    read_all_custody,
    read_custodies,
    read_custody,
)
from ledger.queries.logged_runs import logged_run_ids
from ledger.queries.progress import Advance, Progress, no_progress
from ledger.queries.selection import RunFilter
from projections.custody import Held, Released

HoldOutcome = Literal["held", "released", "already_held", "not_held", "erased", "damaged"]


class HoldChange(TypedDict):
    id: str
    outcome: HoldOutcome
    hold: Act | None  # the one that was placed, released or already there


class HoldInForce(Act):
    id: str


class HoldChanges(NamedTuple):
    runs: list[HoldChange]
    unheld_sub_runs: list[str]  # which an erasure can still reach, though their parent is held


def hold_runs(
    context: LedgerContext,
    names: Sequence[str],
    selection: RunFilter,
    *,
    by: str,
    note: str | None,
    release: bool,
    progress: Progress = no_progress,
) -> HoldChanges:
    """Hold or release the named runs, or with no names all that pass the filters."""
    store = context.store
    chosen = logged_run_ids(store, selection, names)
    signed = attribute(store, chosen, by, note)
    with progress(lambda: len(chosen)) as advance:
        runs = change_holds(context, chosen, signed, release=release, advance=advance)
    return HoldChanges(runs, [] if release else _unheld_sub_runs(store, chosen))


def list_holds(store: Store, names: Sequence[str], selection: RunFilter) -> list[HoldInForce]:
    """The holds in force. With no name and no filter, only the log is read."""
    is_everything = not names and selection.is_everything
    wanted = set() if is_everything else set(logged_run_ids(store, selection, names))
    return [
        {"id": custody.run_id, **hold}
        for custody in read_all_custody(store)
        if (hold := describe_act(custody.state.hold))
        and (is_everything or custody.run_id in wanted)
    ]


def change_holds(
    context: LedgerContext,
    run_ids: Sequence[str],
    signed: Attribution,
    *,
    release: bool,
    advance: Advance,
) -> list[HoldChange]:
    store = context.store

    def change(batch: Sequence[str]) -> list[HoldChange]:
        event = (Released if release else Held)(at=context.now(), **signed._asdict())
        records, results = [], list[HoldChange]()
        for custody in read_custodies(store, batch):
            outcome, hold = _outcome(custody, release), custody.state.hold
            if outcome in ("held", "released"):
                records.append(next_record(custody, event))
                hold = event if isinstance(event, Held) else hold
            results.append({"id": custody.run_id, "outcome": outcome, "hold": describe_act(hold)})
        if records:
            store.append(records, [])
        return results

    return in_locked_batches(store, run_ids, change, advance)


def _unheld_sub_runs(store: Store, run_ids: Sequence[str]) -> list[str]:
    return [run for run in sub_runs_left(store, run_ids) if not read_custody(store, run).state.hold]


def _outcome(custody: RunCustody, release: bool) -> HoldOutcome:
    if custody.is_damaged:
        return "damaged"
    if release:
        return "released" if custody.state.hold else "not_held"
    if custody.state.erasure:
        return "erased"
    return "already_held" if custody.state.hold else "held"
