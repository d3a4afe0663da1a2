from contextlib import closing
from dataclasses import asdict

import click

from cli.options import given_db, json_option
from cli.terminal import say, say_json
from ledger.log.connect import open_unmigrated
from ledger.log.migration import migrate


@click.command("migrate")
@json_option
def command(as_json: bool) -> None:
    """Bring a ledger up to this release's format.

    Opening a ledger for writing does the same, so this is needed only where agents have a
    PostgreSQL role that may not change tables. Run it as the ledger's owner. No event changes,
    and agents can keep running. Afterwards an older release can no longer open the ledger.
    """
    with closing(open_unmigrated(given_db(), "write")) as store:
        migration = migrate(store)
    if as_json:
        say_json(asdict(migration))
    elif migration.from_format == migration.to_format:
        say(f"The ledger already has format {migration.to_format}.")
    else:
        say(f"Migrated the ledger from format {migration.from_format} to {migration.to_format}.")
