"""Protect runs from erasure. A run has one hold at most."""

from collections.abc import Sequence

from ledger.admin.custody import Advance, Attribution, in_turn, next_record
from ledger.admin.erase_plan import sub_runs_left
from ledger.context import LedgerContext
from ledger.log.store import Store
from ledger.queries.custody import (
    RunCustody,
    describe_act,
    read_all_custody,
    read_custodies,
    read_custody,
)
from ledger.queries.rows import JsonRow
from projections.custody import Held, Released


def change_holds(
    context: LedgerContext,
    run_ids: Sequence[str],
    signed: Attribution,
    *,
    release: bool,
    advance: Advance,
) -> list[JsonRow]:
    """For each run, its `outcome` and the hold that was placed, released or already there."""
    store = context.store

    def change(batch: Sequence[str]) -> list[JsonRow]:
        event = (Released if release else Held)(at=context.now(), **signed._asdict())
        records, results = [], list[JsonRow]()
        for custody in read_custodies(store, batch):
            outcome, hold = _outcome(custody, release), custody.state.hold
            if outcome in ("held", "released"):
                records.append(next_record(custody, event))
                hold = event if isinstance(event, Held) else hold
            results.append({"id": custody.run_id, "outcome": outcome, "hold": describe_act(hold)})
        if records:
            store.append(records, [])
        return results

    return in_turn(store, run_ids, change, advance)


def holds_in_force(store: Store) -> list[JsonRow]:
    return [
        {"id": custody.run_id} | hold
        for custody in read_all_custody(store)
        if (hold := describe_act(custody.state.hold))
    ]


def unheld_sub_runs(store: Store, run_ids: Sequence[str]) -> list[str]:
    return [run for run in sub_runs_left(store, run_ids) if not read_custody(store, run).state.hold]


def _outcome(custody: RunCustody, release: bool) -> str:
    if custody.is_damaged:
        return "damaged"
    if release:
        return "released" if custody.state.hold else "not_held"
    if custody.state.erasure:
        return "erased"
    return "already_held" if custody.state.hold else "held"
