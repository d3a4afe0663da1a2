"""Open a bundle as a ledger that can only be read."""

from pathlib import Path

from ledger.errors import LedgerError
from ledger.evidence.files import read_checkpoint
from ledger.evidence.keys import read_public_key
from ledger.evidence.unpack import BundleStore
from ledger.evidence.verify_bundle import BundleCheck, check_bundle
from ledger.log.rebuild import derive_rows
from ledger.log.streams import is_run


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
