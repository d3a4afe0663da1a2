import shlex
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path

import click

from cli.options import command_line, given_db, json_option
from cli.terminal import paragraph, progress, say, say_json
from cli.views.evidence import extent, say_refusal
from ledger.evidence.keys import read_private_key
from ledger.evidence.seal import Contradiction, seal
from ledger.evidence.summaries import seal_summary
from ledger.log.connect import open_unmigrated
from ledger.queries.run_ids import count_streams

_FILE = click.Path(path_type=Path)


@click.command("seal")
@click.option("--key", metavar="KEY", type=_FILE, required=True, help="The private key.")
@click.option(
    "--out",
    metavar="FILE",
    type=_FILE,
    required=True,
    help="Where the checkpoint goes. It can replace only an earlier one of this ledger.",
)
@json_option
def command(key: Path, out: Path, as_json: bool) -> int:
    """Sign a checkpoint of all that the ledger holds.

    Keep it outside the database, for `verify`. Agents can keep running. If the log is damaged, or
    contradicts an earlier seal, nothing is signed and the command exits 1.
    """
    private = read_private_key(key)
    # `seal` migrates only if it has something to add, so a sealed, read-only copy needs no write.
    store = click.get_current_context().with_resource(closing(open_unmigrated(given_db(), "write")))
    try:
        with progress("Sealing", lambda: count_streams(store)) as advance:
            sealing = seal(store, private, out, lambda: datetime.now(UTC), advance)
    except Contradiction as refusal:
        verdict = (
            "Nothing was signed, because a new seal would vouch for this. Keep your checkpoints, "
            "and restore a backup that verifies against them."
        )
        return say_refusal(refusal.findings, verdict, as_json)
    if as_json:
        say_json(seal_summary(out, sealing))
        return 0
    added, sealed = sealing.added, sealing.sealed
    if added == sealed:
        paragraph(f"Sealed {extent(sealed)}.")
    else:
        news = f"Sealed {extent(added)}." if added.events else "Nothing is new since the last seal."
        paragraph(f"{news} In all, the checkpoint covers {extent(sealed)}.")
    paragraph(f"Wrote {out}. Keep a copy where the database's writers cannot reach. To check it:")
    files = shlex.join(["--checkpoint", str(out), "--key", f"{key}.pub"])
    say(f"  {command_line(f'verify {files}')}")
    return 0
