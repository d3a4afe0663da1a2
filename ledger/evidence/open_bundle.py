"""Open a bundle as a ledger that can only be read."""

from pathlib import Path

from ledger.errors import LedgerError
from ledger.evidence.files import read_checkpoint
from ledger.evidence.keys import read_public_key
from ledger.evidence.unpack import BundleStore
from ledger.evidence.verify_bundle import BundleCheck, check_bundle
from ledger.evidence.verify_ledger import Extent, Verification
from ledger.log.rebuild import derive_rows
from ledger.log.streams import is_run
from ledger.queries.selection import RunFilter
from projections.evidence.index import Period


def open_bundle(path: Path) -> tuple[BundleStore, BundleCheck]:
    """Unpack a bundle, check all of it but the signature, and derive its read models.

    Damage is a `LedgerError`. A run that was wrongly decided is no damage: `audit` reports it.
    """
    store = BundleStore(path)
    with store.closed_on_error():
        check = check_bundle(store, None)
        if check.findings:
            kind, detail, stream, _ = check.findings[0]
            raise LedgerError(
                f"the bundle {path} is damaged, so nothing was read ({kind}"
                f"{f' in {stream}' if stream else ''}: {detail.rstrip('.')}); ask for it again, "
                f"or see: haltledger verify --bundle {path}"
            )
        for run_id in filter(is_run, store.streams):
            try:
                store.execute(derive_rows(store, run_id))
            except ValueError as error:
                raise LedgerError(
                    f"run {run_id} in the bundle {path} cannot be read ({error}); "
                    f"see: haltledger verify --bundle {path}"
                ) from None
        store.select("PRAGMA query_only = ON")
    return store, check


def check_against(store: BundleStore, checkpoint: Path, key: Path) -> BundleCheck:
    """Check an open bundle with a key. Its proofs lead only to the checkpoint that it holds."""
    if store.signed and store.signed.checkpoint != read_checkpoint(checkpoint).checkpoint:
        raise LedgerError(
            f"the bundle {store.location} was exported against another checkpoint than "
            f"{checkpoint}; give that one, or use: haltledger verify --bundle {store.location}"
        )
    return check_bundle(store, read_public_key(key))


def verify_for_report(
    store: BundleStore, checkpoint: Path, key: Path, selection: RunFilter
) -> Verification:
    """As `verify_ledger`, for a report on a period that the bundle proves whole."""
    check, newer = check_against(store, checkpoint, key), Extent()
    if not check.findings and not (check.index and _covers(check.period, selection)):
        raise LedgerError(
            f"the bundle {store.location} does not prove that it has every run of this report; "
            "give a --since and --until within its period, or leave out --checkpoint and --key"
        )
    for stream, events in check.unsealed.items():
        newer.add(stream, events)
    public = str(read_public_key(key))
    if check.findings:
        return Verification(public, check.findings)
    return Verification(public, [], check.sealed_at, check.sealed, newer)


def _covers(period: Period | None, selection: RunFilter) -> bool:
    since, until = selection.since, selection.until
    return (
        period is not None
        and (period.since is None or (since is not None and since >= period.since))
        and (period.until is None or (until is not None and until <= period.until))
    )
