from pathlib import Path

import click

from cli.options import json_option, open_ledger
from cli.terminal import EXIT_FINDING, progress, say_json
from cli.views.evidence import say_bundle, say_verification
from ledger.evidence.keys import read_public_key
from ledger.evidence.open_bundle import check_against
from ledger.evidence.summaries import bundle_summary, verification_summary
from ledger.evidence.unpack import BundleStore
from ledger.evidence.verify_bundle import BundleCheck, verify_bundle
from ledger.evidence.verify_ledger import verify_ledger
from ledger.queries.run_ids import count_streams

_FILE = click.Path(path_type=Path)


@click.command("verify")
@click.option("--checkpoint", metavar="FILE", type=_FILE, help="From `seal`. It needs --key.")
@click.option("--bundle", metavar="FILE", type=_FILE, help="From `export`. It needs no database.")
@click.option("--key", metavar="KEY.pub", type=_FILE, help="The public key.")
@json_option
def command(checkpoint: Path | None, bundle: Path | None, key: Path | None, as_json: bool) -> int:
    """Check the ledger against a checkpoint, or check a bundle.

    It names what is missing or changed, and says how much is newer than the seal. A bundle's
    halts are audited too. Exits 1 if there is a finding, which a wrong key is, or if a key is
    given and part of the bundle has no proof.
    """
    if bundle and checkpoint:
        raise click.UsageError("give --checkpoint or --bundle, not both; a bundle holds its own")
    if bundle:
        with progress("Verifying", lambda: None) as advance:
            check = verify_bundle(bundle, read_public_key(key) if key else None, advance)
        return _say_check(check, key, as_json)
    if not (checkpoint and key):
        raise click.UsageError("give --checkpoint FILE with --key KEY.pub, or give --bundle FILE")
    store = open_ledger("read")
    if isinstance(store, BundleStore):
        return _say_check(check_against(store, checkpoint, key), key, as_json)
    with progress("Verifying", lambda: count_streams(store)) as advance:
        result = verify_ledger(store, checkpoint, key, advance)
    if as_json:
        say_json(verification_summary(result))
    else:
        say_verification(result)
    return EXIT_FINDING if result.findings else 0


def _say_check(check: BundleCheck, key: Path | None, as_json: bool) -> int:
    if as_json:
        say_json(bundle_summary(check))
    else:
        say_bundle(check)
    # Whoever gives a key asks for proof, and a forger would simply leave the proofs out.
    return 0 if (check.is_proven if key else check.is_clean) else EXIT_FINDING
