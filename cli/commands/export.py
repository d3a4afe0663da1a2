import shlex
from functools import partial
from pathlib import Path

import click

from cli.options import filters, json_option, open_ledger
from cli.terminal import EXIT_FINDING, paragraph, progress, say, say_json
from cli.views import evidence as view
from cli.views.formats import counted
from ledger.evidence.export import export_runs
from ledger.evidence.files import read_checkpoint
from ledger.evidence.scope import scope
from ledger.evidence.seal import Contradiction
from ledger.evidence.summaries import export_summary
from ledger.evidence.verify_bundle import BundleCheck
from ledger.queries.selection import RunFilter

_FILE = click.Path(path_type=Path)


@click.command("export")
@click.argument("runs", metavar="[RUN]...", nargs=-1)
@click.option("--out", metavar="FILE", type=_FILE, required=True, help="Where the bundle goes.")
@click.option("--checkpoint", metavar="FILE", type=_FILE, help="Prove the runs against this seal.")
@click.option("--content", is_flag=True, help="Include prompts, replies, results and user ids.")
@filters
@json_option
def command(
    runs: tuple[str, ...],
    out: Path,
    checkpoint: Path | None,
    content: bool,
    selection: RunFilter,
    as_json: bool,
) -> int:
    """Write runs as one bundle that anyone can verify.

    It holds their events, reviews, holds, erasures and proofs, and what their audit needs. With
    only --since and --until, or nothing, it proves that it has every run of that time. The bundle
    is checked once written, and the command exits 1 on a finding.
    """
    signed, store = read_checkpoint(checkpoint) if checkpoint else None, open_ledger("read")
    try:
        count, check = export_runs(
            store,
            runs,
            selection,
            out,
            signed,
            content=content,
            writing=partial(progress, "Exporting"),
            checking=partial(progress, "Checking"),
        )
    except Contradiction as refusal:
        verdict = "Nothing was written, because this ledger has no proofs for that checkpoint."
        return view.say_refusal(refusal.findings, verdict, as_json)
    if as_json:
        say_json(export_summary(out, count, check))
    else:
        _say_export(out, check, content)
    return 0 if check.is_clean else EXIT_FINDING


def _say_export(out: Path, check: BundleCheck, content: bool) -> None:
    view.say_bundle_findings(check)
    paragraph(f"Wrote {counted(check.audit.runs, 'run')} to {out}, with {view.held_words(check)}.")
    for words in view.contents_words(check, content=content):
        paragraph(words)
    if warning := view.other_tenants_words(check):
        paragraph(warning, colour="yellow")
    if check.is_clean:
        paragraph(scope(check))
    view.say_coverage(check)
    if check.origin is None:
        paragraph("It has no proofs. For those, `seal` the ledger and give --checkpoint.")
    elif check.unsealed:
        paragraph("To prove all of it, `seal` again and export against the new checkpoint.")
    if not check.is_clean:
        paragraph("It will not verify, because of the findings above.", colour="red")
    say("To check it, with no database:")
    key = " --key KEY.pub" if check.origin else ""
    say(f"  haltledger verify --bundle {shlex.quote(str(out))}{key}")
