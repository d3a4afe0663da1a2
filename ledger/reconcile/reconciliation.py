"""Compare the ledger with a bill, and record that it was done."""

from collections import Counter
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import TypedDict

from ledger.admin.custody import attribute
from ledger.log.store import Store
from ledger.log.streams import read_events
from ledger.queries.selection import RunFilter
from ledger.reconcile.bill_files import Bill
from ledger.reconcile.booked import read_booked
from projections.chain import Head, encode
from projections.reconciliation.bill import periods_of
from projections.reconciliation.comparison import (
    DIFFERENCES,
    ComparedRow,
    Figures,
    Tolerance,
    compare,
)
from projections.reconciliation.events import (
    RECONCILIATIONS_STREAM,
    Reconciled,
    Verdict,
    verdict_of,
)
from projections.reconciliation.providers import split_by_provider
from projections.reconciliation.rows import match


class OtherProvider(TypedDict):
    """Calls that were left out because another provider bills them."""

    provider: str
    model: str
    calls: int


class Reconciliation(TypedDict):
    verdict: Verdict
    tolerance: str
    files: Sequence[str]
    periods: list[tuple[datetime, datetime]]
    run_filters: list[str]
    models: list[str]
    rows: list[ComparedRow]
    total: Figures
    differences: int
    total_differs: bool
    unpriced_rows: int
    missing_pages: list[datetime]
    left_out_calls: dict[str, int]
    imported_calls: int
    other_providers: list[OtherProvider]


def reconcile(
    store: Store,
    bill: Bill,
    selection: RunFilter,
    tolerance: Tolerance,
    provider: str | None = None,
) -> Reconciliation:
    """Compare the buckets that lie wholly between the selection's times."""
    since, until, runs = selection.since, selection.until, selection.of_runs
    buckets = [
        bucket
        for bucket in bill.buckets
        if (since is None or since <= bucket.start) and (until is None or bucket.end <= until)
    ]
    missing_pages = [at for at in bill.missing_pages if until is None or at < until]
    booked, imported_calls = read_booked(store, buckets, runs)
    booked, others = split_by_provider(buckets, booked, provider)
    elsewhere = Counter[tuple[str, str]]()
    for calls in others:
        if any(bucket.start <= calls.at < bucket.end for bucket in buckets):
            elsewhere[calls.provider or "", calls.model] += calls.calls
    matched = match(buckets, booked, selection.model)
    rows, total, total_differs = compare(matched, tolerance)
    differences = total_differs + sum(row["result"] in DIFFERENCES for row in rows)
    unpriced_rows = sum(row["result"] == "unpriced" for row in rows)
    return {
        "verdict": verdict_of(len(rows), differences, unpriced_rows, bool(missing_pages)),
        "tolerance": str(tolerance),
        "files": bill.digests,
        "periods": [(a.astimezone(UTC), b.astimezone(UTC)) for a, b in periods_of(buckets)],
        "run_filters": [name for name, given in runs._asdict().items() if given],
        "models": sorted(matched.models),
        "rows": rows,
        "total": total,
        "differences": differences,
        "total_differs": total_differs,
        "unpriced_rows": unpriced_rows,
        "missing_pages": missing_pages,
        "left_out_calls": dict(sorted(matched.left_out.items())),
        "imported_calls": imported_calls,
        "other_providers": [
            {"provider": seller, "model": model, "calls": count}
            for (seller, model), count in sorted(elsewhere.items())
        ],
    }


def record_reconciliation(
    store: Store, result: Reconciliation, by: str, note: str | None, now: datetime
) -> None:
    total, signed = result["total"], attribute(store, [], by, note)
    # A report takes every call to a listed model as reconciled.
    partly_compared = {each["model"] for each in result["other_providers"]}
    event = Reconciled(
        at=now,
        by=signed.by,
        actor=signed.actor,
        note=signed.reason,
        files=tuple(result["files"]),
        periods=tuple(result["periods"]),
        models=tuple(model for model in result["models"] if model not in partly_compared),
        run_filters=tuple(result["run_filters"]),
        tolerance=result["tolerance"],
        billed_micros=total["billed_micros"],
        booked_micros=total["booked_micros"],
        explained_micros=total["explained_micros"],
        billed_tokens=total["billed_tokens"],
        booked_tokens=total["booked_tokens"],
        rows=len(result["rows"]),
        differences=result["differences"],
        unpriced_rows=result["unpriced_rows"],
        lacks_pages=bool(result["missing_pages"]),
        verdict=result["verdict"],
    )

    def append() -> None:
        heads = [Head(), *(record.head for record, _ in read_events(store, RECONCILIATIONS_STREAM))]
        store.append([encode(RECONCILIATIONS_STREAM, heads[-1], event)], [])

    store.transact([RECONCILIATIONS_STREAM], append)
